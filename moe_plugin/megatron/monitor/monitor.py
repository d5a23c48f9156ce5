"""The monitor for Megatron models, whose MoE layers may be ours or stock."""

import functools
import os
from typing import Any

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor
from typing_extensions import override

from moe_plugin.balancing.step import Step
from moe_plugin.diagnostics.interval import Interval
from moe_plugin.diagnostics.monitor import Monitor
from moe_plugin.diagnostics.names import POSITION_BINS
from moe_plugin.diagnostics.watched import WatchedLayer, capacity_of, describe, widths_of
from moe_plugin.megatron.modules.layer import PluginMoELayer
from moe_plugin.megatron.modules.tokens import TokenLayout
from moe_plugin.megatron.monitor.mtp import PredictionLoss, predicts_further_tokens
from moe_plugin.megatron.monitor.stock import StockWatcher, stock_options


class MegatronMonitor(Monitor):
    def __init__(self, folder: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(folder, **options)
        self._watchers: dict[str, StockWatcher] = {}
        self._predictions: list[PredictionLoss] = []
        self._marked_losses: Tensor | None = None

    @override
    def _watched(self, path: str, module: Any) -> WatchedLayer | None:
        if not isinstance(module, MoELayer):
            return super()._watched(path, module)
        router, config, ours = module.router, module.config, isinstance(module, PluginMoELayer)
        name = self._name(path, router)
        options = module.options if ours else stock_options(router)
        balancer = router.balancer if ours else self._watchers.setdefault(name, StockWatcher(router, options)).balancer
        capacity: dict[str, Any] = {}
        if ours and (admitting := module.transport or module.capacity) is not None:
            capacity = capacity_of(admitting)
        elif (factor := config.moe_expert_capacity_factor) is not None:
            capacity = {"policy": "megatron", "factor": factor, "order": config.moe_token_drop_policy}
        layer = describe(name, options, balancer, module.ep_group, **capacity)
        places, width_group = functools.partial(_places, router), module.token_dispatcher.tp_group
        shared = module.shared_experts
        return WatchedLayer(layer, module, shared, balancer, widths_of(options), places, module.ep_group, width_group)

    def _name(self, path: str, router: Any) -> str:
        """Layer numbers, unlike paths, are the same at any pipeline layout."""
        if router.layer_number is None:
            return path
        name = f"{'mtp' if 'mtp' in path.split('.') else 'layers'}.{router.layer_number - 1}"
        return path if name in self._observers else name

    @override
    def attach(self, model: Any) -> None:
        super().attach(model)
        for watcher in self._watchers.values():
            watcher.attach()
        for module in filter(predicts_further_tokens, self._models[-1].modules()):
            self._predictions.append(PredictionLoss(module, functools.partial(self.add_loss, term="mtp")))

    @property
    def watching(self) -> Step:
        """The balancers that watch stock routers. They lie outside the model, so the monitor ends their steps."""
        return Step({name: watcher.balancer for name, watcher in self._watchers.items()})

    def mark(self) -> None:
        """Between steps: remember what has been counted, for `restart_step`."""
        self._queue.mark()
        self._marked_losses = None if self._losses is None else self._losses.clone()

    def restart_step(self) -> None:
        """Forget all that was counted since `mark`."""
        self.watching.restart()
        self._queue.revert()
        if self._losses is not None:
            self._losses.zero_().add_(0 if self._marked_losses is None else self._marked_losses)

    @override
    def end_step(self, step: int, loss: Tensor | float | None = None) -> Interval | None:
        self.watching.end()
        return super().end_step(step, loss)

    @override
    def detach(self) -> None:
        super().detach()
        while self._watchers:
            self._watchers.popitem()[1].detach()
        while self._predictions:
            self._predictions.pop().close()


def _places(router: Any, shape: torch.Size) -> Tensor:
    """The position bin of each of this rank's tokens `[length, sequences]`."""
    layout = TokenLayout.of(router.config, router.tp_group, router.cp_group)
    positions, whole = layout.positions(shape[0], router.weight.device)
    return (positions * POSITION_BINS // max(whole, 1)).repeat_interleave(shape[1])
