"""Has every rank act on a SIGTERM after the same step, whichever of them the signal reached."""

from typing import Any

from lightning.pytorch import Trainer

from moe_plugin.lightning.compat import replace_sigterm_handler, set_received_sigterm


class Termination:
    """Takes the place of Lightning's handler, which starts a collective of its own wherever the signal finds a rank."""

    def __init__(self) -> None:
        self.signalled = False  # on this rank; the strategy sums this with each batch's loss
        self.agreed = False

    def listen(self, trainer: Trainer) -> None:
        """Call this before Lightning registers its handlers."""
        self.signalled = self.agreed = False
        replace_sigterm_handler(trainer, self._note)

    def _note(self, *_: Any) -> None:
        self.signalled = True

    def tell(self, trainer: Trainer, now: bool = True) -> None:
        """Lightning raises `SIGTERMException` after the batch, unless that is put off."""
        set_received_sigterm(trainer, self.agreed and now)
