"""Runs jobs in child processes, which are replaced after a failure.

No `except` recovers from a crash, a hang or a CUDA fault, which spoils its whole process. Children also keep whatever
a library prints away from stdout.
"""

import contextlib
import importlib
import math
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Self

Outcome = dict[str, Any]  # figures, or the cause under "failed" or "missing"


@dataclass(frozen=True)
class Team:
    size: int
    mine: tuple[int, ...]  # the ranks that this process starts
    on_node: int
    by_torchrun: bool = False

    @staticmethod
    def of(size: int) -> "Team":
        return Team(size, tuple(range(size)), size)

    @staticmethod
    def launched() -> "Team":
        size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
        return Team(size, (rank,), int(os.environ.get("LOCAL_WORLD_SIZE", size)), by_torchrun=True)


@dataclass(frozen=True)
class Seat:
    """One child's place in its team."""

    team: Team
    rank: int
    meeting: str  # a URL for `torch.distributed.rendezvous`
    first_job: int  # Tells this meeting from those of the children that came before.


class Workers:
    """Children call `start(seat)` of the module named `entry` once, then its `run(job)` for each job."""

    def __init__(self, entry: str, team: Team, timeout: float) -> None:
        self._entry, self._team, self._timeout = entry, team, timeout
        self._children: dict[Connection, Any] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="moe-plugin-bench-")
        self._jobs = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._team.by_torchrun:
            time.sleep(1)  # Another launcher's child may still be inside the last collective.
        self._stop()
        self._folder.cleanup()

    def run(self, job: Any, seconds: float = math.inf) -> Outcome:
        """The first rank's outcome, or the first failure of any, within both the timeout and `seconds`."""
        if not self._children:
            self._start()
        self._jobs += 1
        for pipe in self._children:
            with contextlib.suppress(OSError):  # Reading from a dead child gives the cause.
                pipe.send(job)
        deadline, outcomes = time.monotonic() + min(self._timeout, seconds), dict[Connection, Outcome]()
        while pending := [pipe for pipe in self._children if pipe not in outcomes]:
            if wait(pending, deadline - time.monotonic()):
                pipe = next(pipe for pipe in pending if pipe.poll())
                outcome = outcomes[pipe] = self._receive(pipe)
            else:
                outcome = {"failed": f"no result in {self._timeout:g} s; raise --timeout", "hung": True}
            if outcome.pop("fatal", False) or "hung" in outcome:
                self._stop()
                return outcome
        return outcomes[next(iter(self._children))]

    def _receive(self, pipe: Connection) -> Outcome:
        try:
            return pipe.recv()
        except (EOFError, OSError):
            self._children[pipe].join(5)
            return {"failed": f"its process died with exit code {self._children[pipe].exitcode}", "fatal": True}

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        meeting = "env://" if self._team.by_torchrun else f"file://{self._folder.name}/{self._jobs}"
        for rank in self._team.mine:
            ours, theirs = context.Pipe()
            seat = Seat(self._team, rank, meeting, self._jobs)
            child = context.Process(target=_serve, args=(self._entry, seat, theirs))
            child.start()
            theirs.close()
            self._children[ours] = child

    def _stop(self) -> None:
        # An orderly exit can hang in NCCL, and children hold nothing that needs one.
        for child in self._children.values():
            child.kill()
        for pipe, child in self._children.items():
            child.join()
            pipe.close()
        self._children = {}


def _serve(entry: str, seat: Seat, pipe: Connection) -> None:
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles it.
    try:
        module = importlib.import_module(entry)
        module.start(seat)
        while True:
            pipe.send(module.run(pipe.recv()))
    except Exception as error:
        traceback.print_exc()
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        pipe.send({"failed": cause[:300], "fatal": True})
