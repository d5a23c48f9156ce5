"""How kernels are launched. Blocks depend on the GPU, the dtype and the widths, and never on the load."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

# Triton 3.10 changes this default, and 3.9 warns about every kernel that relies on it.
OPTIONS: dict[str, Any] = {"enable_fp_fusion": True}


@dataclass(frozen=True)
class Hardware:
    hopper: bool
    multiprocessors: int


# Triton's interpreter cannot run inline PTX.
INLINE_PTX = not triton.knobs.runtime.interpret
# The most programs that route, and that sort. They are the same on every GPU, and so is the order of the sums.
ROUTING_PROGRAMS = 1024
SORTING_PROGRAMS = 512

_launchers: dict[tuple[Any, ...], "Launcher"] = {}


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(hopper=False, multiprocessors=2)  # the interpreter
    properties = torch.cuda.get_device_properties(device)
    return Hardware(properties.major == 9 and torch.version.hip is None, properties.multi_processor_count)


def cdiv(size: int, step: int) -> int:
    """As `triton.cdiv`, which takes microseconds a call because it also serves inside kernels."""
    return -(-size // step)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def row_block(width: int) -> dict[str, Any]:
    """The block of kernels that only move rows. Narrow rows go many to a program."""
    columns = min(next_power_of_2(width), 512)
    return {"BR": min(2048 // columns, 256), "BC": columns}


def token_block(lanes: int, elements: int = 1024) -> dict[str, Any]:
    """The block of kernels that hold all `lanes` experts of each token in registers."""
    height = min(max(elements // lanes, 1), 128)
    return {"BT": height, "num_warps": min(max(height * lanes // 256, 4), 16)}


def register_limit(registers: int | None) -> dict[str, Any]:
    """Lets a thread use this many registers. Without a limit, ptxas may spill to fit more programs at a time."""
    return {"maxnreg": registers} if registers and not torch.version.hip else {}


class Launcher:
    """A kernel with its compile-time constants. Callers cache it, so that a step does not work those out again.

    Triton binds and classifies all arguments anew in each call. So only the first call of a kind goes that way, and
    later ones go straight to the compiled kernel that it returned.

    Args:
        layouts: by name, the arguments that the kernel takes as TMA descriptors. Calls give their base tensors, which
            must be aligned. Triton checks a layout whenever a descriptor is made, which costs as much as the launch.
    """

    def __init__(self, kernel: Any, layouts: dict[str, Any] | None = None, /, **constants: Any) -> None:
        self.kernel, self.constants = kernel, constants | OPTIONS
        names = kernel.arg_names
        self._values = [constants[name] for name in names if name in constants]
        self._layouts = [(names.index(name), vars(layout)) for name, layout in (layouts or {}).items() if layout]
        self._compiled: dict[tuple[Any, ...], CompiledKernel] = {}

    def row_grid(self, rows: int, width: int) -> tuple[int, int]:
        """For a kernel with a `row_block`."""
        return -(-rows // self.constants["BR"]), -(-width // self.constants["BC"])

    def __call__(self, grid: tuple[int, ...], *given: Any) -> None:
        """Run the kernel on the device of its first argument."""
        first = given[0]
        device = first.get_device()
        if first.is_cuda and device != torch.cuda.current_device():
            with torch.cuda.device(device):  # Triton launches on the current device, wherever its arguments are.
                self(grid, *given)
            return
        kinds = [device]  # All that Triton may specialise the kernel on.
        for value in given:
            if value is None:
                kinds.append(None)
            elif type(value) is int:
                kinds.append((value == 1, value % 16 == 0, value >> 31))
            elif type(value) is float:
                kinds.append(float)
            else:
                kinds.append((value.dtype, "unaligned") if value.data_ptr() % 16 else value.dtype)
        arguments = [*given]
        for place, layout in self._layouts:
            arguments[place] = descriptor = object.__new__(TensorDescriptor)
            descriptor.__dict__ = {**layout, "base": given[place]}
        compiled, hook = self._compiled.get(key := (*kinds,)), triton.knobs.runtime.launch_enter_hook
        if compiled is None or getattr(hook, "calls", hook):  # A direct launch would not call a profiler's hooks.
            self._through_triton(grid, arguments, key)
            return
        x, y, z = (*grid, 1, 1)[:3]
        stream, hooks = triton.runtime.driver.active.get_current_stream(device), (None, None, None)
        compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, *hooks, *arguments, *self._values)

    def _through_triton(self, grid: tuple[int, ...], arguments: list[Any], key: tuple[Any, ...]) -> None:
        if arguments[0].is_cpu and not triton.knobs.runtime.interpret:
            raise RuntimeError(
                "backend='triton' needs CUDA tensors, or TRITON_INTERPRET=1; use backend='torch' on a CPU"
            )
        compiled = self.kernel[grid](*arguments, **self.constants)
        # The interpreter compiles nothing, and on AMD's GPUs Triton also specialises on a tensor's size.
        if isinstance(compiled, CompiledKernel) and not torch.version.hip:
            self._compiled[key] = compiled


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Run `kernel` through a `Launcher` for these `constants`."""
    key = kernel.fn, *constants, *constants.values()
    (_launchers.get(key) or _launchers.setdefault(key, Launcher(kernel, **constants)))(grid, *arguments)
