"""Where we replace or look into Megatron's own code because it offers no hook. `cpu.py` has the patches for a CPU."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from megatron.core.transformer import TransformerConfig


def intercept_routing(router: Any, wrapper: Callable[..., Any] | None) -> None:
    """Have one stock router call `wrapper(routing, ...)` in place of its `routing` method, or with None undo that.

    All versions: no hook sees the logits, which pass from one of the router's methods to the next.
    """
    vars(router).pop("routing", None)
    if wrapper is not None:
        router.routing = _Intercepted(wrapper, router.routing)


class _Intercepted(functools.partial[Any]):
    pass


def is_intercepted(router: Any) -> bool:
    return isinstance(router.routing, _Intercepted)


def config_of_running_schedule() -> TransformerConfig | None:
    """The config of the Megatron schedule that is running this forward, if one is.

    All versions: a layer that a bare `install` built has no other way to it than the call stack, since hybrid,
    heterogeneous and some multi-token prediction layers are built from copies of the model's config.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        in_schedule = frame.f_globals.get("__name__", "").startswith("megatron.core.pipeline_parallel.")
        if in_schedule and isinstance(config := frame.f_locals.get("config"), TransformerConfig):
            return config
        frame = frame.f_back
    return None
