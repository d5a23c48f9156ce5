"""Time, memory, kernel launches and host waits of one step. A figure that cannot be measured is left out."""

import contextlib
import itertools
import math
import re
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from moe_plugin_recipes.bench.contender import Contender, backward
from moe_plugin_recipes.bench.problem import Problem

_SAMPLE_SECONDS = {"cuda": 0.1, "cpu": 0.03}
_WARM_SAMPLES = 5  # Long enough for a GPU's clock to settle under load.
_WAIT = re.compile(r"(cuda|cu)(Stream|Event|Device|Ctx)Synchronize|(cudaMemcpy|cuMemcpyDtoH)(_|$)")
_MARK = "moe-plugin bench"


def largest(value: float, device: torch.device) -> float:
    """Over all ranks."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return value
    tensor = torch.tensor([value], dtype=torch.float64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def seconds(step: Callable[[], object], device: torch.device, steps: int = 1) -> float:
    """Wall time, so that launches and waits count. One CPU rank waits for nothing but the machine's other work."""
    alone = device.type == "cpu" and (not dist.is_initialized() or dist.get_world_size() == 1)
    clock = time.process_time if alone else time.perf_counter
    _synchronize(device)
    start = clock()
    for _ in range(steps):
        step()
    _synchronize(device)
    return max(clock() - start, 1e-6)


def steps_in_a_sample(seconds_of_one: float, device: torch.device) -> int:
    return math.ceil(_SAMPLE_SECONDS[device.type] / seconds_of_one)


def timings(step: Callable[[], object], device: torch.device, samples: int) -> dict[str, float]:
    """A sample is the mean of several steps on the slowest rank."""

    def sample(steps: int) -> float:
        return largest(seconds(step, device, steps), device) / steps  # This also lines the ranks up for the next.

    sample(1)  # It may compile.
    steps = steps_in_a_sample(sample(1), device)
    sample(steps * (_WARM_SAMPLES if steps > 1 else 1))
    return spread("ms", [1000 * sample(steps) for _ in range(samples)])


def spread(name: str, samples: list[float]) -> dict[str, Any]:
    return {name: statistics.median(samples), f"{name}_min": min(samples), f"{name}_max": max(samples)}


@contextlib.contextmanager
def peak(device: torch.device) -> Iterator[dict[str, int]]:
    """Once the block has ended, what this yields holds the most bytes of tensors that it had allocated at a time."""
    figures: dict[str, int] = {}
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield figures
        figures["peak_bytes"] = torch.cuda.max_memory_allocated() - before
        return
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        yield figures
    figures["peak_bytes"] = max(itertools.accumulate(size for _, size in _allocations(_events(trace))))


def memory(contender: Contender, problem: Problem) -> dict[str, int]:
    """Bytes above the weights, the input and any `main_grad`: at the end of forward, and at the step's highest."""
    x = problem.x.clone().requires_grad_()
    if x.is_cuda:
        contender.step(x, problem.upstream)
        contender.clear(x)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        outputs = contender.forward(x)
        held = torch.cuda.memory_allocated() - before
        backward(outputs, problem.upstream)
        return {"held_bytes": held, "peak_bytes": torch.cuda.max_memory_allocated() - before}
    # The profiler sees a release only if it saw the allocation, so the first step is traced too.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        contender.step(x, problem.upstream)
        contender.clear(x)
        with record_function(_MARK):
            outputs = contender.forward(x)
        backward(outputs, problem.upstream)
    events = _events(trace)
    forward = next(event for event in events if event.name() == _MARK)
    changes = [(when, size) for when, size in _allocations(events) if when >= forward.start_ns()]
    return {
        "held_bytes": sum(size for when, size in changes if when <= forward.end_ns()),
        "peak_bytes": max(itertools.accumulate(size for _, size in changes)),
    }


def launches(step: Callable[[], object]) -> dict[str, int]:
    """From a trace of a warm step on a GPU. PyTorch's sync-debug mode would miss waits for events."""
    step()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace:
        with record_function(_MARK):
            step()
        torch.cuda.synchronize()
    events = trace.events() or []
    host = [event for event in events if event.device_type == DeviceType.CPU]
    kernels = sum(event.device_type == DeviceType.CUDA and not event.is_user_annotation for event in events)
    if not kernels:
        return {}  # Tracing the GPU is not permitted here, and no waits would show either.
    span = next(event.time_range for event in host if event.name == _MARK)
    waits = sum(bool(_WAIT.match(event.name)) and span.start <= event.time_range.start <= span.end for event in host)
    return {"kernel_launches": kernels, "host_waits": waits}


def _events(trace: Any) -> list[Any]:
    return trace.profiler.kineto_results.events()


def _allocations(events: list[Any]) -> list[tuple[int, int]]:
    """Times and sizes; a release is negative."""
    return sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
