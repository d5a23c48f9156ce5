"""Balancing and the monitor in transformers' `Trainer`, and so in TRL's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, Trainer, TrainerCallback

from moe_plugin.balancing.finite import FiniteWatch
from moe_plugin.balancing.step import Step, summarize
from moe_plugin.diagnostics.monitor import Monitor
from moe_plugin.errors import ConfigError
from moe_plugin.transformers import compat
from moe_plugin.transformers.pretrained import load_pretrained

_WRAPPED = ("get_batch_samples", "training_step", "log")
_MODEL_INPUTS = ("input_ids", "inputs_embeds")


class BalancingCallback(TrainerCallback):
    """Applies the balance losses and moves the biases of an attached model, and adds their metrics to the log.

    >>> trainer.add_callback(BalancingCallback(trainer, monitor=Monitor("run/routing")))

    It needs the `trainer` itself, since callbacks are not shown the accumulation window or the loss scale.
    """

    def __init__(self, trainer: Trainer, *, monitor: Monitor | None = None) -> None:
        if isinstance(trainer.model, FSDPModule) and not trainer.is_fsdp_enabled:
            raise ConfigError(
                "transformers' Trainer wraps the model itself, and cannot train one from moe_plugin.shard; leave that "
                "call out, or train under Lightning or in your own loop."
            )
        self.trainer, self.monitor = trainer, monitor
        self._inner = {name: getattr(trainer, name) for name in _WRAPPED}
        self._shadowed = {name: vars(trainer).get(name) for name in _WRAPPED}
        self._window: list[Any] = []
        self._metrics: dict[str, Any] = {}
        self._watch = FiniteWatch()
        compat.after_loading_weights(trainer, self._load_experts)

    def _load_experts(self, folder: str) -> None:
        """Adapters and sharded models have loaders of their own, which lose nothing."""
        model = self.trainer.model
        whole = not (self.trainer.is_fsdp_enabled or any(isinstance(w, DTensor) for w in model.parameters()))
        if whole and isinstance(model, PreTrainedModel) and any(Path(folder).glob("model*.safetensors")):
            load_pretrained(model, folder)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.trainer.is_deepspeed_enabled or args.n_gpu > 1:
            raise ConfigError(
                "BalancingCallback cannot follow DeepSpeed or DataParallel; launch one process a GPU, with DDP or FSDP."
            )
        self._step = Step(self.trainer.model)
        self._step.discard()  # An earlier call of `train` may have stopped in the middle of a step.
        self._watch.clear()
        for name in _WRAPPED:
            compat.replace_method(self.trainer, name, getattr(self, f"_{name}"))
        if self.monitor:
            self.monitor.detach()  # An earlier call of `train` may have ended with an error.
            self.monitor.attach(self.trainer.model)
            self.monitor.open(state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        scaler = self.trainer.accelerator.scaler
        scale = 1.0 if scaler is None else scaler.scale(torch.ones((), device=args.device))
        self._step.begin(len(self._window), loss_scale=scale, number=state.global_step)
        if self._step.needs_prepass:
            self._prepass()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        reports = self._step.end(skipped=self.trainer.accelerator.optimizer_step_was_skipped)
        self._metrics.update(summarize(reports.values()))
        self._watch.note(state.global_step + 1, reports)
        self._watch.check()  # The `Trainer` waits for the device in every step anyway, and may save after this one.
        if self.monitor and (interval := self.monitor.end_step(state.global_step + 1)):
            self._metrics.update(interval.scalars(self.monitor.options.log_layers))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for name, method in self._shadowed.items():
            compat.replace_method(self.trainer, name, method)
        if self.monitor:
            self.monitor.close()

    def _get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._window, items = self._inner["get_batch_samples"](*args, **kwargs)
        return self._window, items

    def _training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = self._inner["training_step"](*args, **kwargs)
        if self.monitor:
            self.monitor.add_loss(loss * len(self._window))  # It comes divided for accumulation.
        return loss

    def _log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update({name: float(value) for name, value in self._metrics.items()})
            self._metrics = {}
        self._inner["log"](logs, *args, **kwargs)

    def _prepass(self) -> None:
        """Calls the model, and not `compute_loss`, in which subclasses keep running totals."""
        if not all(isinstance(batch, Mapping) and batch.keys() & _MODEL_INPUTS for batch in self._window):
            raise ConfigError(
                "with accumulation runs each batch through the model ahead of the step, "
                "and these batches have no input_ids; use online_global.",
                "balance.scope",
                "exact_global",
                quoted=False,
            )
        model: Any = self.trainer.model_wrapped
        model.train()
        with self._step.prepass(), self.trainer.compute_loss_context_manager():
            for batch in self._window:
                inputs = {name: value for name, value in batch.items() if not name.endswith("labels")}
                model(**compat.to_device(self.trainer, inputs))
