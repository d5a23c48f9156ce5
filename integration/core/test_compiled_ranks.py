"""Expert parallelism inside one `torch.compile` graph."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from integration.core.parity import CAPACITIES, DISPATCHERS, TOKENS, TOLERANCE, device, shard
from integration.ranks import run_ranks
from moe_plugin import Step
from tests.compare import assert_close
from tests.core.reference import BIAS, make_layer, randn


def history(layer, run):
    rank, step, states = dist.get_rank(), Step(layer), []
    for number, tokens in enumerate((TOKENS - 1 - 3 * rank, 5 + rank, 9)):
        x = randn(tokens, 12, seed=10 * number + rank).to(layer.router.weight).requires_grad_()
        step.begin()
        with torch.compiler.set_stance("fail_on_recompile") if number else contextlib.nullcontext():
            y = run(x)
        states += [y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])]
        report = step.end()[""]
        states += [report.requested, report.kept, layer.get_buffer(BIAS).clone()]
    return states


def compiled_equals_eager(dispatcher, compiler):
    dtype = torch.float32 if device().type == "cpu" else torch.bfloat16
    balancing = {"balance": {"scope": "synchronized", "coeff": [[0, 1], [3, 0]]}, "bias": {"rate": 0.05}}
    whole = make_layer(shared_width=7, dispatcher=dispatcher, capacity=CAPACITIES["rank/tail"], **balancing).to(dtype)
    eager, layer = shard(whole), shard(whole)
    run = torch.compile(layer, backend=compiler, fullgraph=True, dynamic=True)
    for ours, theirs in zip(history(layer, run), history(eager, eager), strict=True):
        assert_close(ours, theirs, TOLERANCE[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("dispatcher", DISPATCHERS)
def test_one_graph_gives_the_eager_steps(dispatcher, compiler, backend):
    run_ranks(2, compiled_equals_eager, dispatcher, compiler, backend=backend)


def under_ddp():
    balancing = {"balance": {"scope": "synchronized", "coeff": 1}, "bias": {"rate": 0.05}}
    results = []
    for compile_it in (False, True):
        layer = make_layer(shared_width=7, **balancing)
        model, step = DistributedDataParallel(layer), Step(layer)
        model = torch.compile(model, backend="aot_eager") if compile_it else model
        for number in range(2):
            step.begin()
            model(randn(9, 12, seed=10 * number + dist.get_rank())).square().sum().backward()
            step.end()
        results.append([*(parameter.grad for parameter in layer.parameters()), layer.get_buffer(BIAS)])
    for eager, ours in zip(*results, strict=True):
        assert_close(ours, eager)


@pytest.mark.slow
def test_a_compiled_model_under_pytorchs_ddp():
    run_ranks(2, under_ddp)
