"""What `torch.compile` is shown in place of code that it cannot, or must not, trace."""

import functools
import itertools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")
_NOTHING = nullcontext()


def operator(fake: Callable[..., Any], *, stateful: bool = False) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a function as `torch.ops.moe_plugin.<its name>`, with `fake` to give the shapes of its results.

    Eager code calls the function itself, and so pays for neither the dispatcher nor importing the compiler.
    A `stateful` one changes an object that it finds through a `Handle`. Nothing tells the compiler of that, so it
    stays in a graph, and in its place, only through its arguments and a result that is used.
    """

    def register(function: Callable[P, R]) -> Callable[P, R]:
        name = function.__name__.lstrip("_")
        registered = (_define_stateful if stateful else _define)(name, function, fake)

        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            return (registered if torch.compiler.is_compiling() else function)(*arguments, **keywords)

        return call

    return register


def _define(name: str, function: Callable[..., R], fake: Callable[..., Any], **options: Any) -> Callable[..., R]:
    torch.library.custom_op(f"moe_plugin::{name}", function, mutates_args=(), **options).register_fake(fake)
    return getattr(torch.ops.moe_plugin, name).default


def _define_stateful(name: str, function: Callable[..., R], fake: Callable[..., Any]) -> Callable[..., R]:
    """The compiler merges calls with equal arguments, but never two `empty` tensors. So each call gets one, last."""
    registered = _define(
        name,
        lambda *arguments: function(*arguments[:-1]),
        lambda *arguments: fake(*arguments[:-1]),
        schema=torch.library.infer_schema(function, mutates_args=()).replace(") -> ", ", Tensor occasion) -> "),
        tags=(torch.Tag.cudagraph_unsafe,),
    )
    return lambda *arguments: registered(*arguments, torch.empty(0, device="cpu"))


def autocast_dtype(operand: Tensor) -> torch.dtype | None:
    """The dtype to which autocast would cast `operand` for a product, if it would."""
    device = operand.device.type
    casts = device != "meta" and torch.is_autocast_enabled(device) and operand.dtype != torch.float64
    return torch.get_autocast_dtype(device) if casts else None


def without_autocast(operand: Tensor) -> AbstractContextManager[Any]:
    """Entering `torch.autocast` takes as long as a launch. A graph keeps it, as its backward may run under autocast."""
    device = operand.device.type
    needed = device != "meta" and (torch.compiler.is_compiling() or torch.is_autocast_enabled(device))
    return torch.autocast(device, enabled=False) if needed else _NOTHING


def constant(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.assume_constant_result`, without the seconds that importing the compiler takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, likewise without importing the compiler. A call breaks the graph."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*arguments, **keywords)

    return call


class Handle:
    """Lets an operator find `owner` when a graph runs. A copy of the owner gets a handle of its own.

    `key` is a tensor on the host, so it is an input of the graph, and all layers share one compiled graph.
    `anchor` is the same number and requires a gradient: returning one for it keeps an operator in a backward graph.
    That gradient means nothing, and is never read.
    """

    _owners: ClassVar[weakref.WeakValueDictionary[int, Any]] = weakref.WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, owner: object) -> None:
        self._number = next(self._numbers)
        self._owners[self._number] = owner
        self.key = torch.tensor([self._number], dtype=torch.float64, device="cpu")
        self.anchor = self.key.clone().requires_grad_()

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self._owners[self._number],)

    @classmethod
    def owner(cls, key: Tensor) -> Any:
        return cls._owners[int(key.tolist()[0])]
