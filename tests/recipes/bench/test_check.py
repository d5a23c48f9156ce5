"""The check passes a right layer and fails each kind of wrong one, at bf16's tolerance too."""

import dataclasses

import pytest
import torch

from moe_plugin_recipes.bench import check, peers
from moe_plugin_recipes.bench.plan import Settings, Shape
from moe_plugin_recipes.bench.problem import make_problem

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def layer_and_problem(dtype, tokens=64):
    problem = make_problem(Shape("small", 32, 16, 16, 8, 2), tokens, "skewed", dtype, torch.device("cpu"))
    return peers.grouped_mm(problem, Settings("cpu", "")), problem


def fault(layer, problem, main_grad=False):
    return check.judge(check.observe(layer, problem, main_grad), check.reference(problem), problem.x.dtype).fault


@each_dtype
@pytest.mark.parametrize("main_grad", [False, True])
def test_a_right_layer_passes(dtype, main_grad):
    layer, problem = layer_and_problem(dtype)
    if main_grad:
        layer.add_main_grads()
    assert fault(layer, problem, main_grad) is None


@each_dtype
@pytest.mark.parametrize("name", ["router", "w1", "w2", "shared1", "shared2"])
@pytest.mark.parametrize("factor", [1.03, torch.nan])
def test_a_wrong_gradient_fails(dtype, name, factor):
    layer, problem = layer_and_problem(dtype)
    layer.parameters[name][0].register_hook(lambda gradient: gradient * factor)
    assert f"{name} gradient" in fault(layer, problem)


@each_dtype
def test_skipping_the_balance_loss_fails(dtype):
    layer, problem = layer_and_problem(dtype)
    assert check.BALANCE in fault(dataclasses.replace(layer, forward=lambda x: (layer.forward(x)[0], None)), problem)


def test_one_lost_route_among_thousands_fails():
    layer, problem = layer_and_problem(torch.bfloat16, tokens=4096)
    kept = problem.experts.clone()
    kept[7, 0] = -1
    verdict = check.judge(check.observe(layer, problem, False), check.reference(problem, kept), torch.bfloat16)
    assert "part of output" in verdict.fault


def test_overwriting_main_grad_fails():
    layer, problem = layer_and_problem(torch.float32)
    layer.add_main_grads()
    (w2,) = layer.parameters["w2"]

    def forget(_):
        w2.main_grad.zero_()

    w2.register_hook(forget)
    assert "w2 gradient" in fault(layer, problem, main_grad=True)
