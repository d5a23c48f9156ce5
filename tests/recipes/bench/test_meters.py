import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from moe_plugin_recipes.bench import meters
from moe_plugin_recipes.bench.contender import Contender
from moe_plugin_recipes.bench.floor import floor
from moe_plugin_recipes.bench.plan import Shape
from moe_plugin_recipes.bench.problem import make_problem

SHAPE = Shape("small", 32, 16, 8, 8, 2)


def small_problem():
    return make_problem(SHAPE, 64, "uniform", torch.float32, torch.device("cpu"))


def test_the_floor_does_the_work_that_tflops_count():
    step, routes = floor(small_problem(), main_grad=False)
    with FlopCounterMode(display=False) as counter:
        step()
    assert counter.get_total_flops() == SHAPE.flops(64, routes) == SHAPE.flops(64, 128)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_held_memory_is_what_backward_needs_and_the_output():
    problem = small_problem()
    layer = Contender("", lambda x: (x.exp().neg().neg(), None), {})  # Only exp saves a tensor.
    figures = meters.memory(layer, problem)
    assert figures["held_bytes"] == 2 * problem.x.nbytes < figures["peak_bytes"]
