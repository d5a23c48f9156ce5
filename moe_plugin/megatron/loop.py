"""Balancing inside Megatron's own schedule, with no edit to the loop that calls it."""

import copy
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor, nn

from moe_plugin.balancer import Balancer
from moe_plugin.errors import ConfigError
from moe_plugin.notices import warn_once
from moe_plugin.step import LayerReport, Step


def loop_scale(config: TransformerConfig, step_scale: Tensor | float | None) -> Tensor | float:
    """The factor on this microbatch's loss. Megatron's schedule publishes it, loss scale included."""
    if MoEAuxLossAutoScaler.main_loss_backward_scale is not None:
        return MoEAuxLossAutoScaler.main_loss_backward_scale
    if step_scale is not None:
        return step_scale * config.context_parallel_size  # Megatron's DDP averages over context ranks as well.
    warn_once(
        "Neither Megatron's schedule nor a moe_plugin.Step drives this model: balance losses ignore gradient "
        "accumulation, and no bias moves. Call Step.begin and Step.end around each step."
    )
    return 1.0


def join_loop(config: TransformerConfig, balancer: Balancer) -> None:
    """Have the schedule end the step, unless a `Step` of the caller's does.

    This runs in every training forward, since trainers assign `finalize_model_grads_func` after building the model.
    """
    if balancer.step_scale is not None:
        return
    if config.fp16 and balancer.control.moves:
        raise ConfigError(
            "bias.rate cannot be used with fp16 in a loop that does not report skipped steps; train in bf16, use "
            "MegatronStrategy, or call Step.begin and Step.end(skipped=...) around each step."
        )
    if not isinstance(config.finalize_model_grads_func, _EndOfStep):
        config.finalize_model_grads_func = _EndOfStep(config.finalize_model_grads_func)
    arguments = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    if (iteration := getattr(arguments, "curr_iteration", None)) is not None:
        balancer.number = iteration
    elif any(isinstance(value, tuple) for value in (*balancer.coefficients.values(), balancer.control.rate)):
        warn_once("Schedules count this process's steps from 0; in a loop that resumes, call Step.begin(number=...).")


class _EndOfStep:
    """Megatron's `finalize_model_grads_func`, then the end of our step. `reports` holds the last step's."""

    def __init__(self, finalize: Callable[..., None] | None) -> None:
        self.finalize = finalize
        self.reports: dict[str, LayerReport] = {}

    def __call__(self, model: list[nn.Module], *args: Any, **kwargs: Any) -> None:
        if self.finalize is not None:
            self.finalize(model, *args, **kwargs)
        step = Step(model)
        if all(balancer.step_scale is None for balancer in step.balancers.values()):
            self.reports = step.end()


def with_prepass(forward_backward: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron's schedule, preceded by the routing prepass in each training step that needs one for `exact_global`.

    >>> forward_backward = with_prepass(get_forward_backward_func())
    """
    wanted: bool | None = None

    @functools.wraps(forward_backward)
    def run(*, data_iterator: Any, model: Any, num_microbatches: int, forward_only: bool = False, **kwargs: Any) -> Any:
        nonlocal wanted
        schedule = functools.partial(forward_backward, model=model, num_microbatches=num_microbatches, **kwargs)
        if not forward_only and num_microbatches > 1:
            wanted = _any_stage_is_exact(model) if wanted is None else wanted
            if wanted:
                data_iterator = _each(_Rewinding, data_iterator)
                states = {name: _cloned(state) for name, state in get_cuda_rng_tracker().get_states().items()}
                with Step(model).prepass():
                    schedule(data_iterator=data_iterator, forward_only=True)
                get_cuda_rng_tracker().set_states(states)
                _each(_Rewinding.rewind, data_iterator)
        return schedule(data_iterator=data_iterator, forward_only=forward_only)

    return run


def _any_stage_is_exact(model: Any) -> bool:
    """A stage with only dense layers has to join the prepass too."""
    stages = [None] * parallel_state.get_pipeline_model_parallel_world_size()
    exact = any("exact_global" in balancer.coefficients for balancer in Step(model).balancers.values())
    dist.all_gather_object(stages, exact, parallel_state.get_pipeline_model_parallel_group())
    return any(stages)


def _cloned(state: Tensor | torch.Generator) -> Tensor | torch.Generator:
    return state.clone_state() if isinstance(state, torch.Generator) else state.clone()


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
