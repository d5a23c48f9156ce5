"""A loader that can show the whole accumulation window ahead, for the routing prepass."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any


class WindowLoader:
    """Wraps the training loader where `balance.scope=exact_global` accumulates gradients.

    Lightning cannot put a `DistributedSampler` into a wrapped loader, so give the inner one its own.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._source: Iterator[Any] = iter(())
        self._handed: deque[Any] = deque(maxlen=2)  # Lightning fetches at most one batch beyond the current one.
        self._ahead: deque[Any] = deque()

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
            self._handed.append(self._ahead.popleft())
            yield self._handed[-1]

    def window(self, size: int) -> list[Any]:
        """The current batch and those that follow: `size` in all, or fewer at the end of the data."""
        self._read_ahead(size - len(self._handed))
        return [*self._handed, *self._ahead][:size]

    def advance(self) -> None:
        """The current batch is done with."""
        self._handed.popleft()

    def _read_ahead(self, count: int) -> int:
        self._ahead.extend(itertools.islice(self._source, max(0, count - len(self._ahead))))
        return len(self._ahead)
