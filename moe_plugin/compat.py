"""Every private name of PyTorch that the core uses, each with its reason. All exist in PyTorch 2.11 to 2.14."""

import contextlib
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch

from moe_plugin.errors import ConfigError

_HARMLESS_HOOKS = "moe_plugin.", "megatron.core.distributed.distributed_data_parallel"


def without_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    """Hides work from PyTorch's own dispatch modes.

    Selective checkpointing is one. It expects a forward and its recompute to run the same operations.
    """
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    watched = any(type(mode).__module__.startswith("torch.") for mode in modes)
    return _python_dispatch._disable_current_modes() if watched else contextlib.nullcontext()


def require_on_device(holds: Tensor, message: str) -> None:
    """On a GPU or in a graph the check is an assertion on the device, which has no public name and no host wait."""
    if not holds.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(holds, message)
    elif not holds:
        raise ConfigError(message)


def group_named(name: str) -> dist.ProcessGroup:
    """Operators and constant functions take a group's name, and 2.11 to 2.13 have no public way back to the group."""
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def backward_id() -> int | None:
    """A number for the backward pass that is running on this thread, if one is."""
    number = torch._C._current_graph_task_id()
    return None if number == -1 else number


def in_backward() -> bool:
    return backward_id() is not None


def inside_autograd_function() -> bool:
    """Whether an autograd function's forward is running. Unlike `no_grad`, that turns forward-mode gradients off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@contextlib.contextmanager
def autograd_enabled() -> Iterator[None]:
    """`enable_grad` that also works inside a custom operator, which PyTorch runs below autograd."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        yield


def running_autograd_functions() -> list[Any]:
    """The `ctx` of each autograd function whose forward is running: reentrant checkpoints and compiled graphs.

    No public call gives them. Each becomes the autograd node whose backward may run that forward again.
    """
    contexts = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            contexts.append(frame.f_locals.get(code.co_varnames[0]))
        frame = frame.f_back
    return [context for context in contexts if isinstance(context, BackwardCFunction)]


def current_autograd_node() -> Any:
    return torch._C._current_autograd_node()


def checkpoint_frames() -> tuple[list[Any], Any]:
    """The non-reentrant checkpoints whose forward is running, and the one that is being recomputed, if any.

    PyTorch and Transformer Engine both keep one object for each, which only their saved-tensor hooks refer to.
    """
    autograd: Any = torch._C._autograd
    stack = []
    while (hooks := autograd._top_saved_tensors_default_hooks(False)) is not None:
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        autograd._push_saved_tensors_default_hooks(*hooks)
    running: list[Any] = []
    for pack, _ in stack:
        name = getattr(pack, "__qualname__", "")
        if name.startswith("_recomputation_hook"):
            variables = _closure(pack)
            return running, variables["frame"] if "frame" in variables else variables["target_frame_ref"]()
        if name.startswith("_checkpoint_hook"):
            running.append(_closure(pack)["frame"])
    return running, None


def _closure(function: Callable[..., Any]) -> dict[str, Any]:
    plain = inspect.unwrap(function)
    return dict(zip(plain.__code__.co_freevars, (cell.cell_contents for cell in plain.__closure__), strict=True))


def gradient_destination(weight: Tensor | None) -> Literal["accumulated", "returned"] | None:
    """In backward: whether the gradient of `weight` goes to `.grad`, is returned by `autograd.grad`, or neither.

    Without a `weight`, any parameter upstream of the running node stands for it.
    """
    if torch.autograd._is_checkpoint_valid():  # A plain `backward()`, which reaches everything.
        return "accumulated"
    queue, seen = deque([current_autograd_node()]), set()
    while queue:
        node = queue.popleft()
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) if weight is None else leaf is weight or node is weight.grad_fn:
            try:
                if torch._C._will_engine_execute_node(node):
                    return "accumulated"
            except RuntimeError:  # Its answer for a leaf that is among the inputs of `autograd.grad`.
                return "returned"
            if weight is not None:
                return None
        upstream = [other for other, _ in node.next_functions if other is not None and other not in seen]
        seen.update(upstream)
        queue.extend(upstream)
    return None


def data_parallel_wrapper(module: nn.Module) -> str | None:
    """In a forward: the name of the wrapper that averages the gradients of `module` over ranks, if there is one."""
    if getattr(module, "_is_fsdp_managed_module", False):
        return "FSDP"
    ddp = DistributedDataParallel._get_active_ddp_module()
    own = {id(parameter) for parameter in module.parameters()} if ddp else set()
    return "DistributedDataParallel" if ddp and any(id(p) in own for p in ddp._module_parameters) else None


def children_named(modules: Iterable[nn.Module], name: str) -> list[Any]:
    """Each module's child `name`. Attribute access finds one only after a failed lookup, and is ten times as slow."""
    return [module._modules[name] for module in modules]


def parameters_named(pairs: Iterable[tuple[nn.Module, str]]) -> list[Tensor]:
    """Likewise for each module's parameter. A wrapper or a parametrization may have made it a plain attribute."""
    return [module._parameters[name] if name in module._parameters else getattr(module, name) for module, name in pairs]  # type: ignore[misc]


def runs(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Whether `module` has this `forward`, and no global hook is set. PyTorch's FLOP counter sets one."""
    own = type(module).forward is forward and "forward" not in module.__dict__
    return own and not nn.modules.module._has_any_global_hook()


def has_users_hooks(module: nn.Module) -> bool:
    """Hooks have no public list. Ours and those of Megatron's DDP do not count, since they only watch or wait."""
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if not (getattr(hook, "__module__", None) or "").startswith(_HARMLESS_HOOKS):
            return True
    return bool(module._backward_pre_hooks or module._backward_hooks)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


class FixedDtype(Tensor):
    """A buffer that keeps its dtype when its `.data` is replaced, which is how FSDP1 casts buffers.

    Operations on it give plain tensors.
    """

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        kept = value if value.dtype == self.dtype else self.detach().to(value.device)
        torch._C.TensorBase.data.__set__(self, kept)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.clone().as_subclass(FixedDtype))


def local_shard(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[slice, ...]]:
    """This rank's part of a DTensor, or all of a plain tensor, and where in the whole it lies. No public call says."""
    local, starts = tensor, (0,) * tensor.dim()
    if hasattr(tensor, "to_local"):
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

        local = tensor.to_local()
        starts = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]  # type: ignore[attr-defined]
    return local, tuple(slice(start, start + size) for start, size in zip(starts, local.shape, strict=True))


class ExpertSlice(Tensor):
    """In a state dict: one rank's experts `[E,...]`, which `torch.distributed.checkpoint` places in the whole stack.

    That library takes a plain tensor to be the same on all ranks, and saves only one rank's. The three methods with
    two underscores are its private `_Checkpointable` protocol. To everything else this is the rank's own tensor, and
    it pickles as a plain one.
    """

    first: int
    total: int
    _COPIES = frozenset({"clone", "contiguous", "cpu", "detach", "empty_like", "pin_memory", "to", "zeros_like"})

    @staticmethod
    def of(tensor: Tensor, first: int, total: int) -> "ExpertSlice":
        marked = tensor.as_subclass(ExpertSlice)
        marked.first, marked.total = first, total
        return marked

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        # An asynchronous save copies the state dict first. Its stager starts each copy with `new_empty([])`.
        name = getattr(func, "__name__", "")
        if args and isinstance(args[0], cls) and (name in cls._COPIES or (name == "new_empty" and not result.dim())):
            return cls.of(result, args[0].first, args[0].total)
        return result

    def size(self, dim: int | None = None) -> Any:
        """The library's load plan compares this with the size of the stored stack."""
        whole = sys._getframe(1).f_code.co_name == "create_default_local_load_plan"
        shape = torch.Size((self.total, *self.shape[1:])) if whole else self.shape
        return shape if dim is None else shape[dim]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.clone())

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        return [ChunkStorageMetadata(torch.Size((self.first, *[0] * (self.dim() - 1))), self.shape)]

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        (chunk,), whole = self.__create_chunk_list__(), torch.Size((self.total, *self.shape[1:]))
        data = planner.TensorWriteData(chunk, metadata.TensorProperties.create_from_tensor(self), whole)
        index = metadata.MetadataIndex(key, chunk.offsets)
        return [planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)]

    def __get_tensor_shard__(self, _: object) -> Tensor:
        return self.as_subclass(Tensor)


def version_of(tensor: Tensor) -> int | None:
    """It goes up with each change in place. PyTorch has no public name for it, and inference tensors have none."""
    return None if tensor.is_inference() else tensor._version
