"""Keeps a command running when nobody reads its output any more."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO, cast


@contextlib.contextmanager
def outliving_readers() -> Iterator[None]:
    """Inside, a closed pipe or a lost terminal discards what is printed. Training must not end with `| head`."""
    with contextlib.ExitStack() as stack:
        for stream, redirect in ((sys.stdout, contextlib.redirect_stdout), (sys.stderr, contextlib.redirect_stderr)):
            # Python gives None for a descriptor that was closed at the start, as by `>&-`.
            guarded = _Stream(stream or stack.enter_context(open(os.devnull, "w")))
            stack.enter_context(redirect(cast(TextIO, guarded)))
            stack.callback(guarded.flush)  # Python's own flush at exit would change the status.
        yield


class _Stream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.EBADF):
                raise
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
