"""Where the benchmark and the tuner lay our experts' matrices."""

import torch

from integration.megatron.models import device, start
from integration.ranks import run_ranks
from moe_plugin_kernels.matrices import Matrices
from moe_plugin_recipes.bench import plan
from moe_plugin_recipes.bench.megatron_layers import megatron_layer
from moe_plugin_recipes.bench.problem import make_problem

SHAPE = plan.Shape("small", 16, 8, 8, 4, 2)


def stacks_in_place(contender, stacked):
    problem = make_problem(SHAPE, 8, "router", torch.float32, device())
    case = plan.Case(plan.Workload(SHAPE, 8, "router", stacked=stacked), contender)
    parameters = megatron_layer(case, problem, plan.Settings("cpu", "fp32")).parameters
    assert all(torch.equal(torch.stack(parameters[name]), problem.weights[name]) for name in ("w1", "w2"))
    return [Matrices(parameters[name]).view() is not None for name in ("w1", "w2")]


def three_layers():
    start()
    return stacks_in_place(plan.OURS, True), stacks_in_place(plan.OURS, False), stacks_in_place(plan.STOCK, True)


def test_only_our_experts_are_stacked_and_only_if_the_workload_says_so():
    assert run_ranks(1, three_layers) == [([True, True], [False, False], [False, False])]
