"""One progress bar over the whole run's steps."""

import sys
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm
from typing_extensions import override

_FIELDS = {
    "loss": "loss {:.3f}",
    "tokens_per_s": "{:,.0f} tokens/s",
    "imbalance": "worst imbalance {:.2f}",
    "val_loss": "held-out {:.3f}",
}


class StepProgress(ProgressBar):
    """Lightning's own bars count an epoch's batches, and a pretraining run has no epochs."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar = tqdm(disable=True)

    @override
    def disable(self) -> None:
        self._enabled = False

    @override
    def enable(self) -> None:
        self._enabled = True

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar = tqdm(
            total=trainer.max_steps,
            initial=trainer.global_step,
            disable=not self._enabled,
            file=sys.stdout,
            mininterval=0.2 if sys.stdout.isatty() else 10,  # A log file keeps every redraw.
            dynamic_ncols=True,
            bar_format="{n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}",
        )

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._show(trainer)
        self._bar.update()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._show(trainer)
        self._bar.close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._bar.close()

    def _show(self, trainer: Trainer) -> None:
        metrics = trainer.progress_bar_metrics
        shown = [text.format(metrics[name]) for name, text in _FIELDS.items() if name in metrics]
        self._bar.set_postfix_str(", ".join(shown), refresh=False)
