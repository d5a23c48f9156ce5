"""The routing monitor in Megatron's trainer, and what its alarm may do there."""

from pathlib import Path
from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.training import get_args, get_run_config, training
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.checkpointing import save_checkpoint

from moe_plugin import ConfigError
from moe_plugin.diagnostics.files import Finding
from moe_plugin.megatron import RoutingWatch
from moe_plugin.megatron.adoption.support import against_monitor
from moe_plugin.notices import warn_once
from moe_plugin_recipes.launch.settings import Monitor


def monitor_folder(
    monitor: Monitor, args: Any, config: TransformerConfig, stock_router: bool
) -> tuple[Path | None, str]:
    """Where the monitor writes, if it runs, and that in words."""
    if monitor.enabled is False:
        return None, "off"
    if monitor.checkpoint and not args.save:
        raise ConfigError("monitor.checkpoint needs a job that saves checkpoints; give --save.")
    obstacles, parent = against_monitor(config, stock_router), args.save or args.tensorboard_dir
    if obstacles and monitor.asked_for:
        raise ConfigError(f"The monitor cannot count under {obstacles[0]}; turn that off, or drop the monitor.* keys.")
    if obstacles:
        return None, "off, held back by " + "; ".join(obstacles)
    if monitor.folder or (parent and "://" not in parent):
        folder = Path(monitor.folder).expanduser() if monitor.folder else Path(parent) / "routing"
        return folder, f"writes to {folder}"
    if monitor.asked_for:
        raise ConfigError("The monitor has nowhere to write; set monitor.folder, or give --save or --tensorboard-dir.")
    return None, "off, for want of monitor.folder, --save or --tensorboard-dir"


class RoutingAlarm(Callback):
    def __init__(self, folder: Path, monitor: Monitor) -> None:
        self.folder, self.monitor = folder, monitor
        self._kinds = {"nonfinite_scores"}  # Weights that give those are nothing to branch from.
        self._save = False

    def on_train_start(self, context: CallbackContext) -> None:
        self._watch = RoutingWatch(self.folder, on_alarm=self._react, **self.monitor.monitoring)
        self._watch.attach(context.model)

    def on_train_step_start(self, context: CallbackContext) -> None:
        """An alarm comes in the middle of a step. This is the first moment at which the trainer's state is whole."""
        if not self._save:
            return
        self._save, state = False, context.train_state
        if training.should_disable_forward_pre_hook(get_args(), context.optimizer):
            training.force_param_sync(context.model, optimizer=context.optimizer)
        path = self.folder / f"alarm-step-{state.iteration:08d}"
        save_checkpoint(
            state.iteration,
            context.model,
            context.optimizer,
            context.scheduler,
            state.num_floating_point_operations_so_far,
            preprocess_common_state_dict_fn=training.preprocess_common_state_dict,
            save=str(path),
        )
        warn_once(f"Saved {path} to branch from, with --load.")

    def on_train_end(self, context: CallbackContext) -> None:
        self._watch.on_alarm = None
        self._watch.close()

    def _react(self, findings: list[Finding]) -> None:
        kinds, run = {finding.kind for finding in findings}, get_run_config()
        self._save |= self.monitor.checkpoint and not kinds <= self._kinds
        self._kinds |= kinds
        if self.monitor.stop:
            # Megatron's own way out: it finishes the step, saves under --save, and exits on every rank.
            run.train.exit_interval = self._watch.step
            if "nonfinite_scores" in kinds:
                run.checkpoint.save = None  # The last sound checkpoint stays the latest.
            warn_once(f"Stopping after step {self._watch.step}, since monitor.stop is set.")
