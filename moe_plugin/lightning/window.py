"""A loader that can show the whole accumulation window ahead, for the routing prepass."""

import copy
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any


class WindowLoader:
    """Wraps the training loader where `balance.scope=exact_global` accumulates gradients.

    Lightning cannot put a `DistributedSampler` into a wrapped loader, so give the inner one its own. If the inner
    one has `state_dict`, so does this, and a resume goes on after the last batch that was handed out.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._source: Iterator[Any] = iter(())
        self._handed: deque[Any] = deque(maxlen=2)  # Lightning fetches at most one batch beyond the current one.
        self._ahead: deque[tuple[Any, Any]] = deque()  # each batch with the loader's state after it
        self._state: Any = None  # the loader's state after the last batch that was handed out
        self._resumable = hasattr(loader, "state_dict")
        if self._resumable:  # Lightning takes a loader that has these two to be resumable.
            self.state_dict, self.load_state_dict = self._state_dict, self._load_state_dict

    def _state_dict(self) -> Any:
        return self._state if self._ahead else self._loader_state()

    def _load_state_dict(self, state: Any) -> None:
        self._ahead.clear()
        self.loader.load_state_dict(state)  # type: ignore[attr-defined]

    def _loader_state(self) -> Any:
        return copy.deepcopy(self.loader.state_dict()) if self._resumable else None  # type: ignore[attr-defined]

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    @property
    def sampler(self) -> Any:
        """Lightning calls `set_epoch` on this."""
        return getattr(getattr(self.loader, "batch_sampler", None), "sampler", getattr(self.loader, "sampler", None))

    def __iter__(self) -> Iterator[Any]:
        self._source = iter(self.loader)
        self._handed.clear()
        self._ahead.clear()
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        while self._read_ahead(1):
            batch, self._state = self._ahead.popleft()
            self._handed.append(batch)
            yield batch

    def window(self, size: int) -> list[Any]:
        """The current batch and those that follow: `size` in all, or fewer at the end of the data."""
        self._read_ahead(size - len(self._handed))
        return [*self._handed, *(batch for batch, _ in self._ahead)][:size]

    def advance(self) -> None:
        """The current batch is done with."""
        self._handed.popleft()

    def _read_ahead(self, count: int) -> int:
        for batch in itertools.islice(self._source, max(0, count - len(self._ahead))):
            self._ahead.append((batch, self._loader_state()))
        return len(self._ahead)
