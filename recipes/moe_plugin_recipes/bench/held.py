"""Times work while some multiprocessors are taken, as they are when NCCL moves rows or gradients beside it."""

import functools
import time
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

_MOST_NANOSECONDS = tl.constexpr(5 * 10**9)  # The holder gives up after this, so it can never hang the GPU.
_SIDE, _DEPTH = tl.constexpr(128), tl.constexpr(256)  # Two such fp16 operands take 128 KiB.


@triton.jit
def hold(stop, places, never):  # type: ignore[no-untyped-def]
    """Each program spins until `stop` is set, and then writes its multiprocessor's number, or -1 if it gave up."""
    end = cuda.globaltimer() + _MOST_NANOSECONDS
    signal = tl.load(stop, volatile=True)
    while (signal == 0) & (cuda.globaltimer() < end):
        signal = tl.load(stop, volatile=True)
    tl.store(places + tl.program_id(0), tl.where(signal == 0, -1, cuda.smid()))
    if signal < 0:
        # This never runs. Its operands reserve the shared memory that keeps a product's large tiles away.
        side, depth = tl.arange(0, _SIDE), tl.arange(0, _DEPTH)
        a = tl.load(never + side[:, None] * _DEPTH + depth[None, :])
        b = tl.load(never + depth[:, None] * _SIDE + side[None, :])
        tl.store(never + side[:, None] * _SIDE + side[None, :], tl.dot(a, b).to(tl.float16))


def can_hold(device: torch.device) -> bool:
    """The holder needs the shared memory of a data-centre card, and has to run beside other kernels."""
    real = device.type == "cuda" and not triton.knobs.runtime.interpret and torch.version.hip is None
    return real and torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor > 2**17


def seconds_while_held(step: Callable[[], object], steps: int, multiprocessors: int) -> float | None:
    """The GPU's time for `steps` warm calls, or None if that many multiprocessors were not held throughout."""
    # CUDA loads a kernel at its first use, and that may wait for the holder. So the fill that stops it runs once now.
    stop = torch.empty(1, dtype=torch.int32, device="cuda").fill_(1).zero_()
    places = stop.new_zeros(multiprocessors)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    never = stop.new_empty(1, dtype=torch.float16)
    torch.cuda.synchronize()
    with torch.cuda.stream(_holders_stream()):
        hold[(multiprocessors,)](stop, places, never, num_warps=16, enable_fp_fusion=True)
    time.sleep(0.005)  # The holder must have its multiprocessors first.
    start.record()
    for _ in range(steps):
        step()
    end.record()
    stop.fill_(1)
    torch.cuda.synchronize()
    taken = set(places.tolist()) - {-1}
    return start.elapsed_time(end) / 1000 if len(taken) == multiprocessors else None


@functools.cache
def _holders_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
