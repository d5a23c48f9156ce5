"""Has every rank act on a SIGTERM after the same step, whichever of them the signal reached."""

from typing import Any

from lightning.pytorch import Trainer


class Termination:
    """Takes the place of Lightning's handler, which starts a collective of its own wherever the signal finds a rank."""

    def __init__(self) -> None:
        self.signalled = False  # on this rank; the strategy sums this with each batch's loss
        self.agreed = False

    def listen(self, trainer: Trainer) -> None:
        """Call this before Lightning registers its handlers."""
        self.signalled = self.agreed = False
        trainer._signal_connector._sigterm_notifier_fn = self._note  # type: ignore[method-assign,assignment]

    def _note(self, *_: Any) -> None:
        self.signalled = True

    def tell(self, trainer: Trainer, now: bool = True) -> None:
        """Lightning raises `SIGTERMException` after the batch, unless that is put off."""
        trainer._signal_connector.received_sigterm = self.agreed and now
