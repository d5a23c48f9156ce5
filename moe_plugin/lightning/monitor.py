"""Routing diagnostics as a `Trainer` callback."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from moe_plugin.config.fields import build
from moe_plugin.diagnostics.files import Finding
from moe_plugin.diagnostics.interval import Interval
from moe_plugin.diagnostics.monitor import Monitor
from moe_plugin.diagnostics.options import Monitoring, Thresholds
from moe_plugin.errors import ConfigError
from moe_plugin.lightning.driver import has_trained
from moe_plugin.notices import logger

_STEPS = "optimizer steps"  # in the state dict, beside the layers' names


class RoutingMonitor(Callback):
    """Sends routing metrics to the Trainer's loggers, writes the routing files, and raises alarms.

    It watches our layers and stock Megatron's. `findings` holds this fit's alarms, the same on all ranks.

    Args:
        folder: for the files; by default `routing` in the Trainer's `log_dir`.
        checkpoint: at the first alarm of each kind, save `alarm-step-N.ckpt` there to branch from.
        stop: end the fit at the first alarm.
        other_terms: names under which the module logs weighted terms that its loss includes, such as an LM z-loss.
        every, sampled_layers, log_layers, alarm: the fields of `Monitoring`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        checkpoint: bool = False,
        stop: bool = False,
        other_terms: Sequence[str] = (),
        every: int = Monitoring.every,
        sampled_layers: int = Monitoring.sampled_layers,
        log_layers: bool = Monitoring.log_layers,
        alarm: dict[str, Any] | Thresholds | None = None,
    ) -> None:
        # LightningCLI reads this signature, so it names each option.
        options = {"every": every, "sampled_layers": sampled_layers, "log_layers": log_layers, "alarm": alarm or {}}
        build(Monitoring, options)  # A bad value fails here, not when the fit starts.
        self.folder, self.checkpoint, self.stop, self.other_terms = folder, checkpoint, stop, tuple(other_terms)
        self.findings: list[Finding] = []
        self._options = options
        self._monitor: Monitor | None = None
        self._step = 0
        self._stepped = False  # Under manual optimization: whether an optimizer has stepped in this batch.
        self._hooks: list[Any] = []
        self._loaded: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy watches nothing until its own fit starts."""
        return vars(self) | {"_monitor": None, "_hooks": []}

    @override
    def state_dict(self) -> dict[str, Any]:
        return (self._monitor.state_dict() if self._monitor else {}) | {_STEPS: self._step + self._stepped}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder = Path(self.folder or Path(trainer.log_dir or trainer.default_root_dir) / "routing")
        kind = Monitor
        if "megatron.core" in sys.modules:  # Otherwise the model has no Megatron layer, and need not wait for it.
            from moe_plugin.megatron.monitor.monitor import MegatronMonitor

            kind = MegatronMonitor
        steps = self._loaded.get(_STEPS, self._step or trainer.global_step)
        self._monitor, self._step, self.findings = kind(folder, **self._options), trainer.global_step, []
        if not pl_module.automatic_optimization:  # `global_step` then counts each optimizer's steps, and no bare one's.
            self._step, self._stepped = steps if has_trained(trainer) else 0, False
            self._hooks = [optimizer.register_step_post_hook(self._note_step) for optimizer in trainer.optimizers]
        self._monitor.attach(pl_module)
        self._monitor.open(self._step)
        self._monitor.load_state_dict(self._loaded)
        self._loaded = {}

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        assert self._monitor is not None
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None:
            other = sum(self._term(trainer, name) for name in self.other_terms)
            # Lightning hands on the loss after dividing it for accumulation.
            self._monitor.add_loss(loss * trainer.accumulate_grad_batches - other)
            self._monitor.add_loss(other, term="other")
        step = trainer.global_step if pl_module.automatic_optimization else self._step + self._stepped
        if step > self._step:
            self._step, self._stepped = step, False
            self._publish(trainer, self._monitor.end_step(step))

    def _note_step(self, *_: Any) -> None:
        self._stepped = True

    def flush(self, trainer: Trainer) -> None:
        """End the interval now. Call it on all ranks."""
        if self._monitor is not None:
            self._publish(trainer, self._monitor.flush())

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.flush(trainer)
        self._detach()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._detach()  # The other ranks may be gone, so nothing is reduced.

    def _detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if self._monitor is not None:
            self._monitor.detach()
            self._monitor = None

    def _term(self, trainer: Trainer, name: str) -> Any:
        if name not in trainer.callback_metrics:
            raise ConfigError(f"other_terms names {name!r}, which the module did not log; log it in training_step.")
        return trainer.callback_metrics[name]

    def _publish(self, trainer: Trainer, interval: Interval | None) -> None:
        if interval is None:
            return
        assert self._monitor is not None
        if trainer.is_global_zero and trainer.loggers:
            scalars = interval.scalars(self._monitor.options.log_layers)
            for destination in trainer.loggers:
                destination.log_metrics(scalars, self._step - 1)  # Lightning numbers its own entries from 0.
        # Weights that give non-finite scores are nothing to branch from.
        known = {"nonfinite_scores", *(finding.kind for finding in self.findings)}
        self.findings += interval.findings
        if self.checkpoint and any(finding.kind not in known for finding in interval.findings):
            path = Path(self._monitor.folder).expanduser() / f"alarm-step-{self._step:08d}.ckpt"
            trainer.save_checkpoint(path, weights_only=False)
            if trainer.is_global_zero:
                logger.warning("Saved %s to branch from.", path)
        if self.stop and interval.findings:
            trainer.should_stop = True
