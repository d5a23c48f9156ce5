"""Stops every rank, with the cause, when one fails or dies. NCCL alone would wait for it until a timeout."""

import contextlib
import datetime
import os
import socket
import sys
import threading
from types import TracebackType

import psutil
import torch
import torch.distributed as dist

from moe_plugin.errors import ConfigError, RankError, StorageError
from moe_plugin.groups import gathered_objects

GRACE = 5.0  # seconds for a rank that has heard of a failure to stop by itself
_HEARING = 2.0  # seconds for the cause to arrive, after an error that may be only its echo
_PATIENCE = datetime.timedelta(seconds=30)
_FOREVER = datetime.timedelta(days=3650)
_BYTES = 1024
# A host is gone after 30 idle seconds and then three probes, 10 seconds apart, without an answer.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class Lifeline:
    """A ring of idle gloo connections, around a block that all ranks enter.

    Each rank sends one message, to the next: why the run has failed, or nothing when its part is done. A thread waits
    for the previous rank's and passes a failure on. The system closes a dead rank's connection, which the thread
    takes for one. Nothing is sent while training runs, so a slow rank is never taken for dead. A host that
    vanishes closes nothing, so the connections have TCP keepalive, which the other host's kernel answers.
    """

    def __enter__(self) -> None:
        self._rank, ranks = dist.get_rank(), dist.get_world_size()
        self._previous, self._next = (self._rank - 1) % ranks, (self._rank + 1) % ranks
        earlier = _connections()
        group = dist.new_group(backend="gloo")
        assert isinstance(group, dist.ProcessGroup)  # Only a rank that a group leaves out gets anything else.
        self._group = group
        self._names = gathered_objects(
            f"Rank {self._rank} (process {os.getpid()} on {socket.gethostname()})", self._group
        )
        for descriptor in _connections() - earlier:
            _keep_alive(descriptor)
        self._heard = ""
        self._unsent, self._answered, self._leaving = threading.Lock(), threading.Event(), threading.Event()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        self._leaving.set()
        own = error is None or isinstance(error, ConfigError | StorageError | FloatingPointError | SystemExit)
        echo = not own and self._answered.wait(_HEARING) and self._heard
        self._send("" if error is None else echo or f"{self._names[self._rank]} stopped: {_line(error)}")
        self._listener.join(_PATIENCE.total_seconds())
        if not self._listener.is_alive():
            dist.destroy_process_group(self._group)
        if echo:
            raise RankError(echo) from error

    def _listen(self) -> None:
        message = torch.zeros(_BYTES, dtype=torch.uint8)
        try:
            self._group.recv([message], self._previous, 0).wait(_FOREVER)
            self._heard = bytes(message.tolist()).rstrip(b"\0").decode(errors="replace")
        except RuntimeError:
            self._heard = (
                f"{self._names[self._previous]} died: it was killed, perhaps for memory, or it crashed, or its host "
                "is gone. The same command resumes from the last checkpoint."
            )
        self._answered.set()
        if self._heard:
            self._send(self._heard)
            if not self._leaving.wait(GRACE):  # The main thread is in a collective that will never end.
                with contextlib.suppress(OSError):
                    print(f"moe-plugin: error: {self._heard}", file=sys.stderr, flush=True)
                os._exit(1)

    def _send(self, cause: str) -> None:
        if self._unsent.acquire(blocking=False):
            message = torch.tensor(
                list(cause.encode(errors="replace")[:_BYTES].ljust(_BYTES, b"\0")), dtype=torch.uint8
            )
            with contextlib.suppress(RuntimeError):  # The next rank may be the one that died.
                self._group.send([message], self._next, 0).wait(_PATIENCE)


def _connections() -> set[int]:
    """This process's TCP sockets. Gloo does not say which are a group's."""
    return {connection.fd for connection in psutil.Process().net_connections("tcp")}


def _keep_alive(descriptor: int) -> None:
    # Another thread may have closed one of its own since it was listed.
    with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _line(error: BaseException | None) -> str:
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return "it was interrupted."
    return " ".join(f"{type(error).__name__}: {error}".splitlines())
