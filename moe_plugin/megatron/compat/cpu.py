"""Lets Megatron-Core, which assumes CUDA throughout, train on a CPU over gloo.

Nothing here takes effect until `run_on_cpu` is called.
"""

import contextlib
import functools
import importlib
import logging
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader

from moe_plugin.megatron.compat.engine import ignore_engine
from moe_plugin.megatron.compat.versions import has_trainer

# Modules that Megatron imports late, after `run_on_cpu` would have looked for them.
_LATE_MODULES = (
    "dist_checkpointing.strategies.async_utils",
    "dist_checkpointing.strategies.filesystem_async",
    "dist_checkpointing.strategies.fully_parallel",
    "dist_checkpointing.strategies.state_dict_saver",
    "dist_checkpointing.strategies.torch",
    "distributed.finalize_model_grads",
    "models.common.fine_grained_callables",
    "models.common.model_chunk_schedule_plan",
    "models.gpt.fine_grained_callables",
    "models.gpt.gpt_layer_specs",
    "optimizer",
    "pipeline_parallel.schedules",
    "transformer.moe.moe_layer",
)
_FACTORIES = ("arange", "as_tensor", "empty", "empty_like", "full", "ones", "rand", "randn", "tensor", "zeros")


def run_on_cpu() -> None:
    """Make Megatron's modules, and only them, take the CPU for their CUDA device. It lasts for the whole process.

    It also turns `torch.compile` off, as Megatron's use of it needs a C++ compiler and most of a minute.
    """
    torch.compiler.set_stance("force_eager")
    for name in _LATE_MODULES:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(f"megatron.core.{name}")
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = _TORCH
    random = vars(sys.modules["megatron.core.tensor_parallel.random"])
    random["_get_cuda_rng_state"] = lambda *_, **__: torch.get_rng_state()
    random["_set_cuda_rng_state"] = lambda state, *_, **__: torch.set_rng_state(state)
    # Its tracker warns whenever the CPU's generator is used, and here that is the only one.
    logging.getLogger(random["__name__"]).setLevel(logging.ERROR)
    ignore_engine()
    if "megatron.training" in sys.modules:
        _adapt_trainer()
    _redirect_tensor_methods()


class _Proxy:
    """`original` with some attributes replaced."""

    def __init__(self, original: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class _Idle:
    """Stands for a stream or an event: on a CPU, everything has already happened."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __getattr__(self, name: str) -> Callable[..., "_Idle"]:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Idle


class _DeviceType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.device)

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
        return torch.device("cpu") if args and _is_cuda(args[0]) else torch.device(*args, **kwargs)


def _is_cuda(device: Any) -> bool:
    return isinstance(device, int) or str(device).startswith("cuda")


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def create(*args: Any, **kwargs: Any) -> Tensor:
        kwargs.pop("pin_memory", None)
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return create


def _all_to_all_single(
    output: Tensor, input: Tensor, output_split_sizes: Any = None, input_split_sizes: Any = None, **kwargs: Any
) -> Any:
    received, sent = (
        s.tolist() if isinstance(s, Tensor | np.ndarray) else s for s in (output_split_sizes, input_split_sizes)
    )
    return dist.all_to_all_single(output, input, received, sent, **kwargs)


def _all_gather(parts: list[Tensor], mine: Tensor, group: Any = None, async_op: bool = False) -> Any:
    """Unlike NCCL, gloo wants parts of one size, here and in `_reduce_scatter`."""
    if all(part.shape == mine.shape for part in parts):
        return dist.all_gather(parts, mine, group, async_op)
    parts[dist.get_rank(group)].copy_(mine)
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)
    return _Idle()


def _reduce_scatter(mine: Tensor, parts: list[Tensor], group: Any = None) -> None:
    total = torch.cat(parts)
    dist.all_reduce(total, group=group)
    mine.copy_(total.split([len(part) for part in parts])[dist.get_rank(group)])


_CUDA = _Proxy(
    torch.cuda,
    current_device=lambda: "cpu",
    current_stream=_Idle,
    default_stream=_Idle,
    Event=_Idle,
    Stream=_Idle,
    stream=lambda _: contextlib.nullcontext(),
    synchronize=lambda *_: None,
    is_current_stream_capturing=lambda: False,
    get_rng_state=lambda *_: torch.get_rng_state(),
    set_rng_state=lambda state, *_: torch.set_rng_state(state),
    manual_seed=torch.default_generator.manual_seed,
    get_device_capability=lambda *_: (10, 0),
    get_device_properties=lambda *_: types.SimpleNamespace(major=10),  # It needs no CUDA_DEVICE_MAX_CONNECTIONS.
)
_TORCH = _Proxy(
    torch,
    cuda=_CUDA,
    device=_DeviceType("device", (), {}),
    distributed=_Proxy(
        dist, all_to_all_single=_all_to_all_single, all_gather=_all_gather, reduce_scatter=_reduce_scatter
    ),
    **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES},
)


@functools.cache
def _redirect_tensor_methods() -> None:
    """A tensor's methods cannot be rebound module by module, so these ask whether Megatron or its script calls."""
    tensor_type = Tensor.type

    def type_name(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = tensor_type(self, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    replacements = {"type": type_name, "cuda": lambda self, *_, **__: self, "record_stream": lambda self, _: None}
    for name, replacement in replacements.items():
        setattr(Tensor, name, _for_megatron(getattr(Tensor, name), replacement))
    torch.nn.Module.cuda = _for_megatron(torch.nn.Module.cuda, replacements["cuda"])  # type: ignore[method-assign]


def _for_megatron(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals
        from_megatron = caller.get("torch") is _TORCH or (caller.get("__name__") == "__main__" and "pretrain" in caller)
        return (replacement if from_megatron else original)(self, *args, **kwargs)

    return method


@functools.cache
def _adapt_trainer() -> None:
    # It insists on a device, and without one builds no process groups.
    one_device = _Proxy(_CUDA, is_available=lambda: True, device_count=lambda: 1, set_device=lambda _: None)
    vars(sys.modules["megatron.training.initialize"])["torch"] = _Proxy(_TORCH, cuda=one_device)
    # Before 0.21, `set_jit_fusion_options` is what warms the fused kernels up, and 0.16 also compiles some with nvcc.
    trainer = vars(sys.modules["megatron.training.training"])
    trainer["warmup_training_kernels" if has_trainer() else "set_jit_fusion_options"] = lambda *_, **__: None
    if kernels := sys.modules.get("megatron.legacy.fused_kernels"):
        vars(kernels)["load"] = lambda *_: None

    # Without a generator, as in 0.16 to 0.19, a loader draws a seed from the CPU's after a checkpoint has restored it.
    # Here dropout uses that one too, and a resumed job would get other masks.
    build_loader = trainer["build_pretraining_data_loader"]

    def build_seeded_loader(*args: Any, **kwargs: Any) -> Any:
        loader = build_loader(*args, **kwargs)
        if isinstance(loader, DataLoader) and loader.generator is None:
            loader.generator = torch.Generator().manual_seed(torch.initial_seed())
        return loader

    trainer["build_pretraining_data_loader"] = build_seeded_loader

    # Its distributed optimizer cannot resume PyTorch's Adam, the only one on a CPU. It asks for a step count before
    # there is one, and then has all parameters count in one tensor.
    sharded = sys.modules["megatron.core.optimizer"].DistributedOptimizer
    save, load = sharded.state_dict, sharded.load_state_dict

    def state_dict(self: Any) -> Any:
        if not self.optimizer.state and self.init_state_fn is not None:
            self.init_state_fn(self.optimizer, self.config)
            for state in self.optimizer.state.values():
                state["step"] = torch.tensor(0.0)
        return save(self)

    def load_state_dict(self: Any, stored: Any) -> None:
        load(self, stored)
        for state in self.optimizer.state.values():
            state["step"] = state["step"].clone()

    sharded.state_dict, sharded.load_state_dict = state_dict, load_state_dict
