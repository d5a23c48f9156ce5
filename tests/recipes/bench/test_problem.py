import pytest
import torch

from moe_plugin_recipes.bench.plan import SHAPES, Shape
from moe_plugin_recipes.bench.problem import MARGIN, make_problem
from moe_plugin_recipes.bench.recorded import read_recorded
from tests.recipes.bench.runs import recorded_run

CPU = torch.device("cpu")
MANY = Shape("many", 256, 8, 0, 256, 8)


@pytest.mark.parametrize("routing", ["router", "uniform", "skewed"])
def test_a_bf16_router_selects_the_planned_routes_with_room_to_spare(routing):
    problem = make_problem(MANY, 1024, routing, torch.bfloat16, CPU)
    top, experts = (problem.x.float() @ problem.weights["router"].float().T).bfloat16().topk(9)
    assert torch.equal(experts[:, :8].sort().values, problem.experts.sort().values)
    assert (top[:, 7] - top[:, 8]).min() > MARGIN / 2


@pytest.mark.parametrize(("shape", "tokens"), [(MANY, 1024), (Shape("hottest gets all", 16, 8, 8, 6, 2), 33)])
@pytest.mark.parametrize(("routing", "imbalance"), [("uniform", 1), ("skewed", 3)])
def test_loads_are_as_labelled(shape, tokens, routing, imbalance):
    problem = make_problem(shape, tokens, routing, torch.float32, CPU)
    assert problem.counts.max() == imbalance * tokens * shape.top_k // shape.num_experts
    assert problem.experts.sort().values.diff().all()


@pytest.mark.parametrize(
    ("experts", "top_k", "loads"),
    [
        (8, 2, [64, 0, 16, 32, 16, 0, 0, 0]),
        (16, 2, [32, 32, 16, 16, 8, 8, 8, 8, *[0] * 8]),
        (4, 2, [64, 64, 0, 0]),  # Three quarters of the routes cannot go to one expert.
        (8, 6, [64, 32, 64, 64, 64, 32, 32, 32]),
    ],
)
def test_recorded_routing_replays_a_late_dispatch(experts, top_k, loads, tmp_path):
    recorded = read_recorded(str(recorded_run(tmp_path)))
    problem = make_problem(Shape("", 16, 8, 0, experts, top_k), 64, recorded, torch.float32, CPU)
    assert problem.counts.tolist() == loads and problem.experts.sort().values.diff().all()
    assert torch.equal((problem.x @ problem.weights["router"].T).topk(top_k)[1].sort()[0], problem.experts.sort()[0])


def test_forced_routes_do_not_repeat_from_token_to_token():
    assert len(make_problem(MANY, 1024, "uniform", torch.float32, CPU).experts.unique(dim=0)) > 1000


def test_ranks_share_weights_and_not_tokens():
    first, second = (make_problem(SHAPES["olmo-mini"], 8, "router", torch.float32, CPU, rank) for rank in (0, 1))
    assert all(torch.equal(weight, second.weights[name]) for name, weight in first.weights.items())
    assert not torch.equal(first.x, second.x)


@pytest.mark.parametrize(("name", "tflop", "mib"), [("olmo", 8.70, 800), ("fine", 5.57, 640), ("finest", 2.78, 352)])
def test_work_of_the_gpu_shapes(name, tflop, mib):
    assert 2 * SHAPES[name].least_held(16384) == mib * 2**20
    assert SHAPES[name].flops(16384, 16384 * SHAPES[name].top_k) / 1e12 == pytest.approx(tflop, abs=0.005)
