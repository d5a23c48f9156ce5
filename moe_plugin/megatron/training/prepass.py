"""The routing prepass of the exact_global scope, around Megatron's own schedule."""

import contextlib
import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from megatron.core.utils import get_model_config

from moe_plugin.balancing.step import Step
from moe_plugin.groups import gathered_objects
from moe_plugin.megatron.compat.recorders import unrecorded
from moe_plugin.megatron.compat.versions import mlp_chunks


def with_prepass(forward_backward: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron's schedule, preceded by the routing prepass in each training step that needs one for `exact_global`.

    >>> forward_backward = with_prepass(get_forward_backward_func())
    """

    @functools.wraps(forward_backward)
    def run(*, data_iterator: Any, model: Any, num_microbatches: int, forward_only: bool = False, **kwargs: Any) -> Any:
        schedule = functools.partial(forward_backward, model=model, num_microbatches=num_microbatches, **kwargs)
        calls = num_microbatches * mlp_chunks(get_model_config(model[0] if isinstance(model, list) else model))
        if not forward_only and calls > 1 and _any_stage_is_exact(step := Step(model)):
            data_iterator = _each(_Rewinding, data_iterator)
            with step.prepass(), _leaving_no_trace(), unrecorded():
                schedule(data_iterator=data_iterator, forward_only=True)
            _each(_Rewinding.rewind, data_iterator)
        return schedule(data_iterator=data_iterator, forward_only=forward_only)

    return run


def _any_stage_is_exact(step: Step) -> bool:
    """A stage with only dense layers has to join the prepass too. A callback may change the scope between steps."""
    return any(gathered_objects(step.has_exact_global, parallel_state.get_pipeline_model_parallel_group()))


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Put back Megatron's own random states, and the multi-token prediction losses that it logs in each forward."""
    tracker, logged = get_cuda_rng_tracker(), MTPLossLoggingHelper.tracker
    states = tracker.get_states()
    saved = {name: s.get_state() if isinstance(s, torch.Generator) else s.clone() for name, s in states.items()}
    MTPLossLoggingHelper.tracker = {}
    try:
        yield
    finally:
        MTPLossLoggingHelper.tracker = logged
        # Generators are reset in place, since CUDA graphs hold on to them.
        tracker.set_states(
            {n: s.set_state(saved[n]) if isinstance(s, torch.Generator) else saved[n] for n, s in states.items()}
        )


def _each(function: Callable[[Any], Any], iterators: Any) -> Any:
    """Interleaved schedules take a list of iterators, and ranks that read no data have None."""
    if isinstance(iterators, list):
        return [_each(function, iterator) for iterator in iterators]
    return None if iterators is None else function(iterators)


class _Rewinding:
    """Gives what it gave before `rewind` once more."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.source = source
        self.seen: deque[Any] = deque()
        self.rewound = False

    def __iter__(self) -> "_Rewinding":
        return self

    def __next__(self) -> Any:
        if self.rewound:
            return self.seen.popleft() if self.seen else next(self.source)
        self.seen.append(next(self.source))
        return copy.copy(self.seen[-1])  # A forward step may pop or replace a batch's entries.

    def rewind(self) -> None:
        self.rewound = True
