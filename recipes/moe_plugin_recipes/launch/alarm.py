"""The routing monitor in Megatron's trainer, and what its alarm may do there."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from moe_plugin import ConfigError
from moe_plugin.diagnostics.files import Finding
from moe_plugin.megatron import RoutingWatch
from moe_plugin.megatron.compat.trainer import set_trainer_flag
from moe_plugin.notices import warn_once
from moe_plugin_recipes.launch.settings import Monitor


def monitor_folder(monitor: Monitor, args: Any) -> tuple[Path | None, str]:
    """Where the monitor writes, if it runs, and that in words."""
    if monitor.enabled is False:
        return None, "off"
    if monitor.checkpoint and not args.save:
        raise ConfigError("monitor.checkpoint needs a job that saves checkpoints; give --save.")
    parent = args.save or args.tensorboard_dir
    if monitor.folder or (parent and "://" not in parent):
        folder = Path(monitor.folder).expanduser() if monitor.folder else Path(parent) / "routing"
        return folder, f"writes to {folder}"
    if monitor.asked_for:
        raise ConfigError("The monitor has nowhere to write; set monitor.folder, or give --save or --tensorboard-dir.")
    return None, "off, for want of monitor.folder, --save or --tensorboard-dir"


class RoutingAlarm:
    def __init__(self, folder: Path, monitor: Monitor, model: list[Any]) -> None:
        self.folder, self.monitor = folder, monitor
        self._kinds = {"nonfinite_scores"}  # Weights that give those are nothing to branch from.
        self._save = False
        self._watch = RoutingWatch(folder, on_alarm=self._react, **monitor.monitoring)
        self._watch.attach(model)

    def between_steps(self, iteration: int, save_to: Callable[[Path], None]) -> None:
        """An alarm comes in the middle of a step, when the trainer's state cannot be saved."""
        if self._save:
            self._save, path = False, self.folder / f"alarm-step-{iteration:08d}"
            save_to(path)
            warn_once(f"Saved {path} to branch from, with --load.")

    def close(self) -> None:
        self._watch.on_alarm = None
        self._watch.close()

    def _react(self, findings: list[Finding]) -> None:
        kinds = {finding.kind for finding in findings}
        self._save |= self.monitor.checkpoint and not kinds <= self._kinds
        self._kinds |= kinds
        if self.monitor.stop:
            # Megatron's own way out: it finishes the step, saves under --save, and exits on every rank.
            set_trainer_flag("train", "exit_interval", self._watch.step)
            if "nonfinite_scores" in kinds:
                set_trainer_flag("checkpoint", "save", None)  # The last sound checkpoint stays the latest.
            warn_once(f"Stopping after step {self._watch.step}, since monitor.stop is set.")
