"""Times the phases of one forward of a layer, with no wait for the device until the result is read."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from moe_plugin.compat import in_backward
from moe_plugin.notices import log_once

DISPATCH, EXPERTS, COMBINE, SHARED, DONE = range(5)


class Stopwatch:
    """`layer` has a `router` and `experts`. The time of its `shared` expert belongs to no phase.

    Args:
        training: whether the forward that is running belongs to a training microbatch.
    """

    def __init__(self, layer: Any, shared: nn.Module | None, training: Callable[[], bool]) -> None:
        # While armed, each forward is timed and the last is kept, since a step's first may wait for its weights.
        self.armed = False
        self._training, self._on_gpu = training, False
        self._running: list[tuple[int, Any]] = []  # each phase with its start
        self._finished: list[tuple[int, Any]] = []
        self._hooks = [
            layer.router.register_forward_hook(self._start),
            layer.experts.register_forward_pre_hook(self._before_experts),
            layer.experts.register_forward_hook(self._after_experts),
            layer.register_forward_hook(self._stop),
        ]
        if shared is not None:
            self._hooks.append(shared.register_forward_pre_hook(self._before_shared))
            self._hooks.append(shared.register_forward_hook(self._after_shared))

    def read(self) -> list[float] | None:
        """Milliseconds of dispatch, experts and combine, if a forward was timed since the last call."""
        marks, self._finished = self._finished, []
        if not marks:
            return None
        if self._on_gpu:
            marks[-1][1].synchronize()
        spent = [0.0] * DONE
        for (phase, start), (_, end) in pairwise(marks):
            spent[phase] += start.elapsed_time(end) if self._on_gpu else 1000 * (end - start)
        return spent[:SHARED]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def __getstate__(self) -> dict[str, Any]:
        """The hooks go along when the model is copied or pickled. There they stay idle."""
        return {"armed": False, "_running": []}

    def _start(self, router: Any, *_: Any) -> None:
        if torch.compiler.is_compiling():  # Timing would break the graph, and then measure other code than trains.
            log_once("The monitor does not time compiled layers, so expert_ms, dispatch_ms and wait_ms are left out.")
            return
        self._running = []
        if self.armed and self._training() and not in_backward():
            self._on_gpu = router.weight.is_cuda
            if not (self._on_gpu and torch.cuda.is_current_stream_capturing()):
                self._running = [(DISPATCH, self._now())]

    def _mark(self, phase: int) -> None:
        if self._running:
            self._running.append((phase, self._now()))

    def _before_experts(self, *_: Any) -> None:
        self._mark(EXPERTS)

    def _after_experts(self, *_: Any) -> None:
        self._mark(COMBINE)

    def _before_shared(self, *_: Any) -> None:
        self._mark(SHARED)

    def _after_shared(self, *_: Any) -> None:
        if self._running:
            self._mark(self._running[-2][0])

    def _stop(self, *_: Any) -> None:
        # Under Megatron's partial CUDA graphs, a forward can return right after routing.
        if any(phase == EXPERTS for phase, _ in self._running):
            self._mark(DONE)
            self._finished, self._running = self._running, []

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
