"""Writes each step into the run folder: its line of metrics, then its checkpoint if one is due."""

import math
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from moe_plugin.lightning import MegatronStrategy, RoutingMonitor
from moe_plugin_recipes.recipe import Recipe
from moe_plugin_recipes.training.folder import RunFolder
from moe_plugin_recipes.training.pretrained import load_pretrained
from moe_plugin_recipes.training.resume import STATE_KEY, Start

_UNPROVEN = "moe_plugin_unproven"  # in a checkpoint: its weights had not yet given a finite loss


class RunRecord(Callback):
    """`last` holds the newest step's metrics. The Trainer must call `monitor`, if there is one, before this."""

    def __init__(self, recipe: Recipe, folder: RunFolder, identity: dict[str, Any]) -> None:
        self.recipe, self.folder, self.identity = recipe, folder, identity
        self.start = Start()  # The ranks find the true one once they have met.
        self.last: dict[str, float] = {}
        self._awaits_validation = False
        self._awaits_pruning = False
        options = dict(vars(recipe.monitor))
        self.monitor = (
            RoutingMonitor(folder.routing, **options) if options.pop("enabled") and not recipe.is_dense else None
        )

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _strategy(trainer).before_publish = self.folder.require_claim
        if self.start.weights is not None:
            _strategy(trainer).load_weights(self.start.weights)
        if self.start.imported is not None:
            load_pretrained(_strategy(trainer), self.start.imported)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self.folder.begin(self.recipe, self.start.step)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.folder.require_claim()
        checkpoint[STATE_KEY] = self.identity
        checkpoint[_UNPROVEN] = "val_loss" not in self.last

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._awaits_pruning = checkpoint.get(_UNPROVEN, False)  # The job that saved it may have ended there.

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        train, step = self.recipe.train, trainer.global_step
        self.last = {name: float(value) for name, value in trainer.callback_metrics.items() if name != "val_loss"}
        overflow_is_routine, router = train.precision == "fp16", _strategy(trainer).non_finite
        loss, norm = self.last["loss"], self.last["grad_norm"]
        if router or not (math.isfinite(loss) and (overflow_is_routine or math.isfinite(norm))):
            self._flush_routing(trainer)
            self._write(trainer, save=False)
            raise self._ruined(step, router or f"Its loss is {loss} and its gradient norm {norm}.", weights=step - 1)
        if self._awaits_pruning:
            self._prune(trainer)
        if step == train.steps:
            trainer.should_stop = True  # This makes Lightning validate once more.
        if self._saves(trainer):
            self._flush_routing(trainer)  # An alarm in these last steps may stop the run.
        self._awaits_validation = train.validation_batches > 0 and self._due(trainer, train.validate_every)
        if not self._awaits_validation:
            self._write(trainer, save=self._saves(trainer))

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._awaits_validation:  # Lightning may repeat a validation after a resume.
            self._awaits_validation = False
            self.last["val_loss"] = float(trainer.callback_metrics["val_loss"])
            if not math.isfinite(loss := self.last["val_loss"]):
                self._flush_routing(trainer)
                self._write(trainer, save=False)
                raise self._ruined(trainer.global_step, f"Its validation loss is {loss}.", trainer.global_step)
            self._write(trainer, save=self._saves(trainer))

    def _ruined(self, step: int, cause: str, weights: int) -> FloatingPointError:
        """`weights` is the step whose weights gave the result that is not finite."""
        saved = self.folder.checkpoint_steps()
        fix = f"Resume from the last checkpoint with run_dir={self.recipe.run_dir} and a lower train.lr."
        if not saved:
            fix = "There is no checkpoint yet; start again with a lower train.lr."
        elif len(saved) > 1 and saved[-1] == weights:
            fix = (
                "The last checkpoint holds the weights that gave this, so branch from the one before: set a new "
                f"run_dir, train.resume_from={self.folder.checkpoint(saved[-2])} and a lower train.lr."
            )
        return FloatingPointError(f"Step {step} is not finite, and was not saved. {cause} {fix}")

    def _due(self, trainer: Trainer, every: int) -> bool:
        return trainer.should_stop or (every > 0 and trainer.global_step % every == 0)

    def _saves(self, trainer: Trainer) -> bool:
        return self._due(trainer, self.recipe.train.checkpoint_every) or _strategy(trainer).termination.agreed

    def _flush_routing(self, trainer: Trainer) -> None:
        if self.monitor:
            self.folder.require_claim()
            self.monitor.flush(trainer)

    def _write(self, trainer: Trainer, save: bool) -> None:
        if trainer.is_global_zero:
            self.folder.append(trainer.global_step, self.last)
        if save:
            self._flush_routing(trainer)  # A run that resumes here then has no gap in its routing files.
            if trainer.is_global_zero:
                self.folder.sync_logs()
            trainer.save_checkpoint(self.folder.checkpoint(trainer.global_step), weights_only=False)
            if trainer.is_global_zero:
                self.folder.mark_saved()
            # Finite weights may still be ruined, so older checkpoints stay until these have given a finite loss.
            self._awaits_pruning = True
            if "val_loss" in self.last:
                self._prune(trainer)

    def _prune(self, trainer: Trainer) -> None:
        self._awaits_pruning = False
        if trainer.is_global_zero:
            self.folder.prune(self.recipe.train.keep_checkpoints)


def _strategy(trainer: Trainer) -> MegatronStrategy:
    return cast(MegatronStrategy, trainer.strategy)
