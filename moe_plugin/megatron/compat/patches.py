"""Where we replace or look into Megatron's own code because it offers no hook. `cpu.py` has the patches for a CPU."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import router as router_module


def intercept_routing(router: Any, wrapper: Callable[..., Any] | None) -> None:
    """Have one stock router call `wrapper(routing, ...)` in place of its `routing` method, or with None undo that.

    All versions: no hook sees the logits, which pass from one of the router's methods to the next.
    """
    vars(router).pop("routing", None)
    if wrapper is not None:
        router.routing = _Intercepted(wrapper, router.routing)


@contextlib.contextmanager
def noting_requests() -> Iterator[list[tuple[Any, Any]]]:
    """Collects the weights and the map that a stock router gives to its capacity. All versions return only the rest."""
    drop, seen = router_module.apply_router_token_dropping, []

    def note_and_drop(probs: Any, routing_map: Any, *args: Any, **kwargs: Any) -> Any:
        seen.append((probs.detach(), routing_map))
        return drop(probs, routing_map, *args, **kwargs)

    router_module.apply_router_token_dropping = note_and_drop
    try:
        yield seen
    finally:
        router_module.apply_router_token_dropping = drop


def turn_off_stock_balancing(router: Any, needs_bias: bool, keeps_selection: bool) -> None:
    """Stop one stock router's balance losses, z-loss and bias update. It goes on selecting with its bias.

    All versions: the config is shared with the trainer, whose logs and checkpoints must go on describing the job.
    """
    if not keeps_selection:  # Sinkhorn and the quantile estimators are ways to select, and have no loss.
        router.routing_type = "none"
        router.qb_histogram = None
    router.apply_z_loss = _without_z_loss
    router.enable_expert_bias = False  # Its counts stay at zero, for which `finalize_model_grads` moves no bias.
    if needs_bias and router.expert_bias is None and not getattr(router, "is_hash_layer", False):
        device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else "cpu"
        del router.expert_bias
        router.register_buffer("expert_bias", torch.zeros(len(router.weight), dtype=torch.float32, device=device))


def widen_router_state(router: Any) -> None:
    """Undo a 16-bit cast of a stock router's biases. 0.21 does so in a private method, which its `forward` calls."""
    router._maintain_float32_expert_bias()


def allow_bias_in_place(experts: Any) -> None:
    """0.16 to 0.21: on one rank, a sequential expert adds its bias in place to a view, which autograd refuses."""
    for expert in experts.local_experts:
        if not getattr(expert.linear_fc2, "explicit_expert_comm", True):
            expert.linear_fc2.register_forward_hook(_with_copied_output)


def _with_copied_output(module: Any, inputs: Any, result: tuple[Any, Any]) -> tuple[Any, Any]:
    return result[0].clone(), result[1]


def _without_z_loss(logits: Any, padding_mask: Any = None) -> Any:
    return logits


class _Intercepted(functools.partial[Any]):
    pass


def is_intercepted(router: Any) -> bool:
    return isinstance(router.routing, _Intercepted)


def config_of_running_schedule() -> TransformerConfig | None:
    """The config of the Megatron schedule that is running this forward, if one is.

    All versions: a layer that a bare `install` built has no other way to it than the call stack, since hybrid,
    heterogeneous and some multi-token prediction layers are built from copies of the model's config.
    """
    return _variable_of_schedule("config", TransformerConfig)


def microbatches_of_running_schedule() -> int | None:
    """Likewise, since `finalize_model_grads_func` is not told."""
    return _variable_of_schedule("num_microbatches", int)


def _variable_of_schedule(name: str, kind: type) -> Any:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        in_schedule = frame.f_globals.get("__name__", "").startswith("megatron.core.pipeline_parallel.")
        if in_schedule and isinstance(value := frame.f_locals.get(name), kind):
            return value
        frame = frame.f_back
    return None
