"""Host waits and peak memory with the Triton experts. On a CPU, Triton's interpreter runs the same launch code."""

import gc
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function
from triton.runtime.interpreter import GridExecutor

from integration.core.parity import DISPATCHERS, LEND, case, device, shard
from integration.ranks import run_ranks
from moe_plugin import Step
from moe_plugin.balancing.step import summarize
from moe_plugin.dispatch.peer_memory import PeerMemory
from moe_plugin.dispatch.placement import nodes_of
from tests import oracle
from tests.core.reference import BIAS, make_layer, randn
from tests.core.test_fused_sums import adds_in_a_step

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is on only without a GPU")
each_backend = pytest.mark.parametrize(
    "backend", [pytest.param("gloo", marks=interpreted), pytest.param("nccl", marks=pytest.mark.gpu)]
)
CUDA_WAITS = {"cudaStreamSynchronize", "cudaEventSynchronize", "cudaDeviceSynchronize", "cudaMemcpy"}


def dtype():
    return torch.float32 if device().type == "cpu" else torch.bfloat16


def host_waits(function):
    on_gpu = device().type == "cuda"
    if on_gpu:
        function()  # Compiles the kernels.
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with profile(activities=activities) as trace, record_function("step"):
        function()
    events = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CPU]
    (span,) = (event.time_range for event in events if event.name == "step")
    names = [event.name for event in events if span.start <= event.time_range.start <= span.end]
    if on_gpu:
        return sum(name in CUDA_WAITS for name in names)
    return names.count("aten::item") + names.count("aten::nonzero") - names.count("aten::_assert_async")


def waits_in_a_step(dispatcher, experts="triton", lend=False):
    first, *extra = ({"scope": scope, "coeff": 0.1} for scope in oracle.SCOPES)
    capacity = {"policy": "rank", "factor": 0.7, "max_tokens": 8, "order": "fair"}
    if lend:
        capacity = LEND | {"max_tokens": 8}
    options = {"balance": first | {"extra": extra}, "z_loss_coeff": 0.1, "bias": {"rate": 0.1}, "capacity": capacity}
    whole = make_layer(num_experts=4, shared_width=8, dispatcher=dispatcher, experts=experts, **options).to(dtype())
    whole.get_buffer(BIAS)[:2] = 9 * lend
    layer = whole.to(device()) if dispatcher == "local" else shard(whole)
    x = randn(8, 12).to(device(), dtype()).requires_grad_()
    step, places = Step(layer), torch.arange(8, device=device())
    step.begin()  # The first one compares the ranks' options.
    if lend:
        layer.eval()(x)  # Ranks wait for each other once, to share their spare slots.
        layer.train()

    def train():
        step.begin()
        layer(x, padding_mask=places > 6, document_ids=places // 3).sum().backward()
        summarize(step.end(skipped=places[0] > 0).values())

    # A CPU reads what a GPU asserts on the device: that the policy kept its word, and the other ranks' token counts.
    checks = 0 if device().type == "cuda" else 1 if dispatcher == "local" or lend else 2
    return host_waits(train) - checks


def check_waits():
    PeerMemory.of(dist.group.WORLD, device(), 2**16)  # Ranks wait for each other once, to share it.
    nodes_of(dist.group.WORLD)  # And once to learn where they run.
    for dispatcher in ("local", "allgather", "rowwise"):
        with case(dispatcher):
            assert waits_in_a_step(dispatcher) == 0
    assert waits_in_a_step("rowwise", lend=True) == 0
    assert waits_in_a_step("alltoall") == (device().type == "cuda")
    assert waits_in_a_step("rowwise", experts="torch") > 0, "the trace must be able to show a wait"


@each_backend
def test_only_alltoall_waits_for_the_host_and_only_once(backend):
    run_ranks(2, check_waits, backend=backend)


def peak_bytes(function):
    """Above what was held before."""
    if device().type == "cuda":
        function()  # cuBLAS keeps a workspace.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        function()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    launch = GridExecutor.__call__

    def launch_and_release(*arguments, **options):
        """The interpreter leaves its arguments in reference cycles, which a GPU's launch does not."""
        launch(*arguments, **options)
        gc.collect()

    gc.collect()
    gc.freeze()  # Keeps those collections quick.
    with (
        mock.patch.object(GridExecutor, "__call__", launch_and_release),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace,
    ):
        function()
    events = (event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]")
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def check_memory(dispatcher):
    """The bounds are those of docs/dispatch.md, in its letters, with F for its I."""
    T, H, F = (64, 64, 16) if device().type == "cpu" else (4096, 1024, 512)
    P, K, E, b = dist.get_world_size(), 2, 2, dtype().itemsize
    shape = {"hidden_size": H, "expert_width": F, "num_experts": P * E, "top_k": K}
    capacity = {"policy": "rank", "factor": 1.25, "max_tokens": T}
    whole = make_layer(**shape, dispatcher=dispatcher, experts="triton", capacity=capacity).to(dtype())
    whole.get_buffer(BIAS)[:K] = 9
    layer, x = shard(whole), randn(T, H).to(device(), dtype()).requires_grad_()
    peak = peak_bytes(lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], x.detach()))

    R = oracle.rank_budget(1.25, T, K)
    S, packed = P * T if dispatcher == "allgather" else min(P * T, R), T * min(K, P) * (dispatcher == "alltoall")
    bound = b * (H * (3 * S + R + 3 * T + packed) + 5 * R * F + 3 * E * F * H) + 64 * T * P * E + 64 * P * T * K
    assert peak <= bound, f"{dispatcher}: {peak} bytes against a bound of {bound}"
    assert dist.get_rank() or peak > bound / 2, f"{dispatcher}: {peak} bytes make a bound of {bound} idle"
    if dispatcher == "rowwise":
        scratch = PeerMemory.of(dist.group.WORLD, device(), 0).size
        assert scratch <= (b * H + 4 * K) * max(T, S) + 8 * T * K + 512


def check_memories():
    for dispatcher in DISPATCHERS:
        check_memory(dispatcher)


@each_backend
def test_peak_memory_under_collapsed_routing_stays_within_the_bound(backend):
    run_ranks(2, check_memories, backend=backend)


def adds_by_dispatcher():
    layers = {name: make_layer(dispatcher=name, experts="triton", shared_width=7) for name in DISPATCHERS}
    return {name: adds_in_a_step(shard(layer), randn(5, 12, seed=dist.get_rank())) for name, layer in layers.items()}


@interpreted
def test_only_a_reduce_scatter_leaves_the_shared_experts_add_to_pytorch():
    assert run_ranks(2, adds_by_dispatcher) == [{"alltoall": 0, "allgather": 1, "rowwise": 0}] * 2
