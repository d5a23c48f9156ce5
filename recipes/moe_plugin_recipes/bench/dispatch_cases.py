"""The worker of `bench --dispatch-targets`. Every layer has our router and experts, so only the dispatch differs."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from moe_plugin import Capacity
from moe_plugin.dispatch.placement import nodes_of
from moe_plugin.groups import gathered_objects, world_group
from moe_plugin_recipes.bench import check, measure, meters
from moe_plugin_recipes.bench.contender import Contender
from moe_plugin_recipes.bench.dispatch_targets import Request
from moe_plugin_recipes.bench.plan import OURS, STOCK, Case, Settings, Workload
from moe_plugin_recipes.bench.traffic import traffic
from moe_plugin_recipes.bench.workers import Outcome

start = measure.start
Figure = tuple[float, float, float]  # the quartiles of a ratio


@dataclass(frozen=True)
class _Layer:
    contender: Contender
    step: Callable[[], object]
    x: torch.Tensor


def run(request: Request) -> Outcome:
    figures = {"lending": _lending, "bytes": _bytes, "hosts": _hosts}[request.part.name](request)
    return figures | measure.platform_of()


def _lending(request: Request) -> dict[str, Figure]:
    def lend(factor: float) -> Capacity:
        return Capacity("rank", factor, request.tokens, overflow="lend")

    layers = {
        "uniform": _layer(request, "uniform"),
        "off": _layer(request, "uniform", capacity=Capacity("rank", 1.1, request.tokens)),
        "on": _layer(request, "uniform", capacity=lend(1.1)),
        "skewed": _layer(request, "skewed"),
        "lending": _layer(request, "skewed", capacity=lend(1)),
        "stock": _layer(request, "skewed", STOCK),
    }
    ratio = _timed_in_turn(layers, request.samples)
    return {
        "dropless_skew": ratio("skewed", "uniform"),
        "lending_skew": ratio("lending", "uniform"),
        "stock": ratio("stock", "lending"),
        "idle": ratio("on", "off"),
        "fullest": _exact(_fullest_when_collapsed(layers["lending"], request.shape.top_k)),
    }


def _bytes(request: Request) -> dict[str, Figure]:
    ours, stock = (_bytes_sent(_layer(request, "router", name), None) for name in (OURS, STOCK))
    return {"bytes": _exact(ours / stock)}


def _hosts(request: Request) -> dict[str, Figure]:
    nodes = nodes_of(world_group())
    if len(set(nodes)) != 2:
        raise RuntimeError(f"the ranks have {len(set(nodes))} host names, and two are needed")
    remote = [rank for rank, node in enumerate(nodes) if node != nodes[dist.get_rank()]]
    layers = {name: _layer(request, "router", name) for name in (OURS, STOCK)}
    stock = _timed_in_turn(layers, request.samples)(STOCK, OURS)
    return {"stock": stock, "bytes": _exact(_bytes_sent(layers[OURS], remote) / _bytes_sent(layers[STOCK], remote))}


def _layer(request: Request, routing: str, name: str = OURS, capacity: Capacity | None = None) -> _Layer:
    """Checked against the dropless reference, which also shows that it drops nothing."""
    from moe_plugin_recipes.bench.megatron_layers import megatron_layer  # Only after `start` has silenced Megatron.

    gpu = torch.cuda.is_available()
    settings = Settings("cuda" if gpu else "cpu", request.dtype or ("bf16" if gpu else "fp32"))
    problem = measure.problem_for(request.shape, request.tokens, routing, settings)
    case = Case(Workload(request.shape, request.tokens, routing), name, "alltoall")
    contender = megatron_layer(case, problem, settings, capacity)
    found = check.observe(contender, problem, main_grad=False)
    verdict = check.judge(found, measure.dropless_reference(problem), problem.x.dtype)
    for fault in filter(None, gathered_objects(verdict.fault, world_group())):
        raise RuntimeError(f"{name} is wrong under {routing} routing: {fault}")
    x = problem.x.clone().requires_grad_()
    return _Layer(contender, functools.partial(contender.step, x, problem.upstream), x)


def _timed_in_turn(layers: dict[str, _Layer], samples: int) -> Callable[[str, str], Figure]:
    """Returns a function from two names to their ratio. Ratios are taken within a round, so slow drifts cancel."""
    first, *_ = layers.values()
    device = first.x.device
    times: dict[str, list[float]] = {name: [] for name in layers}
    steps = meters.steps_in_a_sample(meters.largest(meters.seconds(first.step, device), device), device)
    for turn in range(samples):
        for name in list(layers)[:: -1 if turn % 2 else 1]:
            times[name].append(meters.largest(meters.seconds(layers[name].step, device, steps), device))

    def ratio(above: str, below: str) -> Figure:
        ratios = [a / b for a, b in zip(times[above], times[below], strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive") if samples > 1 else 3 * ratios
        return low, middle, high

    return ratio


@torch.no_grad()
def _fullest_when_collapsed(layer: _Layer, top_k: int) -> float:
    module, rows = layer.contender.module, []
    module.router.balancer.bias[:top_k] = 100  # Every token then selects the same experts.
    with module.experts.register_forward_pre_hook(lambda _, given: rows.append(int(given[1].slots.offsets[-1]))):
        layer.contender.forward(layer.x)
    return meters.largest(rows[0], layer.x.device) / module.transport.admission.rows


def _bytes_sent(layer: _Layer, to: list[int] | None) -> int:
    return sum(gathered_objects(traffic(layer.step, to)["bytes_sent"], world_group()))


def _exact(value: float) -> Figure:
    return value, value, value
