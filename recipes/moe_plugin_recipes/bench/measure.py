"""What a worker does: join its team, then check, time and count the cases that it is sent."""

import datetime
import functools
import gc
import importlib.metadata
import logging
import os
import platform
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_plugin.groups import gathered_objects, world_group
from moe_plugin_recipes.bench import check, meters, peers
from moe_plugin_recipes.bench.contender import Contender, Missing
from moe_plugin_recipes.bench.floor import floor
from moe_plugin_recipes.bench.plan import FLOOR, Case, Job, Settings, Shape
from moe_plugin_recipes.bench.problem import Problem, make_problem
from moe_plugin_recipes.bench.traffic import traffic
from moe_plugin_recipes.bench.workers import Outcome, Seat
from moe_plugin_recipes.convert.weights import DTYPES

_PEERS = {"grouped_mm": peers.grouped_mm, "liger": peers.liger, "sonicmoe": peers.sonicmoe}
_PEERS |= {f"transformers-{name}": functools.partial(peers.transformers, name) for name in ("eager", "grouped_mm")}
_PACKAGES = (
    "moe-plugin",
    "torch",
    "triton",
    "megatron-core",
    "transformer-engine",
    "liger-kernel",
    "sonic-moe",
    "transformers",
)
_VARIABLES = ("CUDA_DEVICE_MAX_CONNECTIONS", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")  # They change times.
# A rank that has started anew must outwait one that is still stuck in a collective.
_PATIENCE = datetime.timedelta(minutes=2)


def start(seat: Seat) -> None:
    warnings.simplefilter("ignore")  # Megatron warns of each optional package that is missing.
    logging.getLogger("megatron").setLevel(logging.ERROR)
    team, gpus = seat.team, torch.cuda.device_count() if torch.cuda.is_available() else 0
    if team.on_node == team.size:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if gpus:
        torch.cuda.set_device((int(os.environ["LOCAL_RANK"]) if team.by_torchrun else seat.rank) % gpus)
        if team.on_node > gpus:  # NCCL and symmetric memory refuse ranks that they know to share a GPU.
            os.environ.update(NCCL_HOSTID=f"rank{seat.rank}", TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1")
    else:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would announce each start and stop.
        # One rank is timed by its CPU time, in which idle threads' spinning would count.
        torch.set_num_threads(1 if team.size == 1 else max(1, torch.get_num_threads() // len(team.mine)))
    store, _, _ = next(dist.rendezvous(seat.meeting, seat.rank, team.size, timeout=3 * _PATIENCE))
    store = dist.PrefixStore(f"bench{seat.first_job}", store)
    backend = "nccl" if gpus else "gloo"
    dist.init_process_group(backend, timeout=_PATIENCE, world_size=team.size, rank=seat.rank, store=store)

    from megatron.core import parallel_state, tensor_parallel

    from moe_plugin.megatron import run_on_cpu

    if not gpus:
        run_on_cpu()
    parallel_state.initialize_model_parallel(
        expert_model_parallel_size=team.size,
        create_gloo_process_groups=False,
        distributed_timeout_minutes=_PATIENCE.seconds // 60,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    gc.freeze()  # Later collections need not walk the imported libraries.


def run(job: Job) -> Outcome:
    assert isinstance(job.case, Case)
    case, load, settings = job.case, job.case.workload, job.settings
    gc.collect()  # The last case's layer has reference cycles, and must not be freed in the middle of this one.
    if settings.device == "cuda":
        torch.cuda.empty_cache()
        _compile_anew(load.shape, load.tokens)
    problem = problem_for(load.shape, load.tokens, load.routing, settings)
    if case.contender == FLOOR:
        step, routes = floor(problem, load.main_grad)
        return {"variant": "batched products"} | _timed(step, routes, problem, settings)
    try:
        contender = _contender(case, problem, settings)
    except Missing as missing:
        return {"missing": str(missing)}
    if load.main_grad:
        contender.add_main_grads()
    step = functools.partial(contender.step, problem.x.clone().requires_grad_(), problem.upstream)
    if job.counting:
        return _counted(step, contender, problem)

    kept = _kept(step, contender) if case.capacity == "rank" else None
    expected = dropless_reference(problem) if kept is None else _reference(problem, kept)
    verdicts = _from_all(check.judge(check.observe(contender, problem, load.main_grad), expected, problem.x.dtype))
    if fault := next((verdict.fault for verdict in verdicts if verdict.fault), None):
        return {"failed": f"wrong: {fault}"}
    dropped = 0.0 if kept is None else sum(_from_all(float((kept < 0).float().mean()))) / len(verdicts)
    outcome = {"variant": contender.variant, "error": max(verdict.error for verdict in verdicts), "dropped": dropped}
    return outcome | _timed(step, round(problem.experts.numel() * (1 - dropped)), problem, settings)


def _contender(case: Case, problem: Problem, settings: Settings) -> Contender:
    if case.contender in _PEERS:
        return _PEERS[case.contender](problem, settings)
    from moe_plugin_recipes.bench.megatron_layers import megatron_layer

    return megatron_layer(case, problem, settings)


def _timed(step: Callable[[], object], routes: int, problem: Problem, settings: Settings) -> Outcome:
    times, counts = meters.timings(step, problem.x.device, settings.samples), problem.counts
    tflops = problem.shape.flops(len(problem.x), routes) / times["ms"] / 1e9
    return times | {"tflops": tflops, "imbalance": float(counts.max() / counts.float().mean())} | platform_of()


def _counted(step: Callable[[], object], contender: Contender, problem: Problem) -> Outcome:
    """The most of any rank, except for the bytes sent, which are the mean."""
    ranks, counts = dist.get_world_size(), dict[str, int]()
    if problem.x.is_cuda or ranks == 1:  # gloo frees tensors on threads that the CPU's profiler does not see.
        counts |= meters.memory(contender, problem)
    if problem.x.is_cuda:
        counts |= meters.launches(step)
    if ranks > 1:
        step()  # The first step also sets the dispatcher up.
        counts |= traffic(step)
    everyone = _from_all(counts)
    joined = {key: [theirs[key] for theirs in everyone] for key in counts if all(key in theirs for theirs in everyone)}
    return {key: sum(values) // ranks if key == "bytes_sent" else max(values) for key, values in joined.items()}


def _kept(step: Callable[[], object], contender: Contender) -> Tensor:
    seen: list[Tensor] = []
    with contender.module.transport.admission.register_forward_hook(lambda _, __, kept: seen.append(kept.experts)):
        step()
    return seen[0]


def _reference(problem: Problem, kept: Tensor | None) -> dict[str, Tensor]:
    expected = check.reference(problem, kept)
    if (ranks := dist.get_world_size()) > 1:
        for name in ("w1 gradient", "w2 gradient"):  # An expert learns from every rank's tokens.
            total = expected[name].contiguous()
            dist.all_reduce(total)
            expected[name] = total.chunk(ranks)[dist.get_rank()].clone()
    return expected


@functools.lru_cache(maxsize=1)
def dropless_reference(problem: Problem) -> dict[str, Tensor]:
    return _reference(problem, None)


@functools.lru_cache(maxsize=1)
def problem_for(shape: Shape, tokens: int, routing: str, settings: Settings) -> Problem:
    dropless_reference.cache_clear()
    loads = settings.recorded if routing == "recorded" and settings.recorded else routing
    return make_problem(shape, tokens, loads, DTYPES[settings.dtype], device_of(settings), dist.get_rank())


def device_of(settings: Settings) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if settings.device == "cuda" else torch.device("cpu")


@functools.lru_cache(maxsize=1)
def _compile_anew(shape: Shape, tokens: int) -> None:
    """On a change of size. Megatron's compiled functions would turn dynamic, and slower than in a real job."""
    torch.compiler.reset()


@functools.cache
def platform_of() -> Outcome:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        for found in importlib.metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    if dist.get_backend() == "gloo":
        device, gpus = f"CPU ({platform.machine()}, threads: {torch.get_num_threads()})", 0
    else:
        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        device, gpus = card.name, len(set(_from_all(str(card.uuid))))
        versions["cuda"] = str(torch.version.cuda)
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    return {"device": device, "ranks": dist.get_world_size(), "gpus": gpus, "versions": versions, "env": variables}


def _from_all(value: Any) -> list[Any]:
    return gathered_objects(value, world_group())
