"""FSDP2 with expert parallelism in a stock Lightning `Trainer`."""

import os
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy, ParallelStrategy
from torch import nn
from torch.distributed.fsdp import FSDPModule
from typing_extensions import override

from moe_plugin.errors import ConfigError
from moe_plugin.lightning import compat
from moe_plugin.sharding import build_mesh, make_replicas_equal, require_experts, shard_on


class ExpertParallelStrategy(ModelParallelStrategy):
    """Applies `moe_plugin.shard` to each model that the `LightningModule` holds. Every rank reads its own batches.

    Args:
        expert_parallel: the number of ranks over which each layer's experts are spread.
        pretrained: a transformers folder. The module's transformers models that are on the meta device are filled
            from it, and each rank reads only its own slices.
        **options: `save_distributed_checkpoint`, `process_group_backend` and `timeout`, as in the base class.
    """

    def __init__(
        self, expert_parallel: int = 1, *, pretrained: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        if expert_parallel < 1:
            raise ConfigError("must be at least 1.", "expert_parallel", expert_parallel)
        super().__init__(data_parallel_size="auto", tensor_parallel_size=1, **options)
        self.expert_parallel, self.pretrained = expert_parallel, pretrained

    @override
    def setup_environment(self) -> None:
        compat.set_data_parallel_size(self, self.num_nodes * self.num_processes)
        super().setup_environment()

    @override
    def setup(self, trainer: Trainer) -> None:
        module = self.lightning_module
        assert module is not None
        models = [model for model in _models_in(module) if not isinstance(model, FSDPModule)]
        if models:  # A second call of the Trainer finds none, and `configure_model` may have called `shard` itself.
            self.precision_plugin.convert_module(module)
            self._shard(module, models)
        empty = [model for model in _models_in(module) if any(weight.is_meta for weight in model.parameters())]
        self._load([model for model in empty if _transformers_models(model)], fresh=bool(models))
        for model in empty:
            if any(weight.is_meta for weight in model.parameters()):
                compat.materialize(model, self.root_device)
                make_replicas_equal(model)
        ParallelStrategy.setup(self, trainer)  # The base class's own would insist on a `configure_model`.

    def _shard(self, module: nn.Module, models: list[nn.Module]) -> None:
        held = [id(parameter) for model in _models_in(module) for parameter in model.parameters()]
        for name, parameter in module.named_parameters():
            if held.count(id(parameter)) != 1:
                raise ConfigError(
                    f"{name} belongs to the LightningModule itself, or to two of its children, so FSDP cannot tell "
                    "when it is used. Put the network into one nn.Module, and call that in training_step."
                )
        if self.expert_parallel > 1:
            require_experts(module)
        mesh = build_mesh(self.expert_parallel, self.root_device.type)
        for model in models:
            shard_on(model, mesh, needs_experts=False)

    def _load(self, models: list[nn.Module], fresh: bool) -> None:
        if models and self.pretrained is None:
            raise ConfigError(
                "A transformers model is on the meta device; give ExpertParallelStrategy its folder as pretrained=."
            )
        if self.pretrained is None or not (models or fresh):
            return
        if not models:
            raise ConfigError(
                "fills only a transformers model on the meta device, and the module holds none; build it under "
                "torch.device('meta'), or leave this out.",
                "pretrained",
                str(self.pretrained),
            )
        from moe_plugin.transformers import load_pretrained

        for model in models:
            load_pretrained(model, self.pretrained)


def _models_in(module: nn.Module) -> Iterator[nn.Module]:
    """The children that have parameters and a forward. Lightning does not call the module's own forward."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _models_in(child)
        elif any(True for _ in child.parameters()) and type(child).forward is not nn.Module.forward:
            yield child


def _transformers_models(model: nn.Module) -> bool:
    """Without importing transformers, which may not be installed."""
    return any(hasattr(module, "save_pretrained") for module in model.modules())
