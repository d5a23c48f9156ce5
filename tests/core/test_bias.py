import pytest
import torch

from moe_plugin import Step
from moe_plugin.balancing.bias import sign
from tests import oracle
from tests.compare import assert_close
from tests.core.reference import BIAS, make_layer, randn
from tests.core.window import Window


def train(layer, numbers, **end):
    step = Step(layer)
    for number in numbers:
        Window(microbatches=2, seed=number).drive(step, layer, number=number)
        report = step.end(**end)[""]
    return report


@pytest.mark.parametrize("score", oracle.SCORES)
def test_the_bias_follows_equation_37_on_requested_counts(score):
    layer = make_layer(score=score, bias={"rate": 0.05}, capacity={"policy": "rank", "factor": 0.2, "max_tokens": 24})
    held, expected = layer.state_dict()[BIAS], torch.zeros(8)
    for number in range(3):
        requested = Window(microbatches=2, seed=number).expected(layer, {"local": 1})[2]
        expected = oracle.bias_update(expected, requested, 0.05)
        train(layer, [number])
        assert_close(held, expected)  # A saver that holds the tensor sees it move.


def test_counts_beyond_fp32_update_oppositely_and_the_mean_not_at_all():
    assert sign(torch.zeros(2), torch.tensor([2**24, 2**24 + 1]), 1.0).tolist() == [1, -1]
    assert sign(torch.zeros(3), torch.tensor([1, 2, 3]), 1.0).tolist() == [1, 0, -1]


def test_counters_stay_exact_beyond_fp32_in_a_bf16_model():
    layer = make_layer(num_experts=2, top_k=1, normalize=False, bias={"rate": 1}).bfloat16()
    step = Step(layer)
    step.begin()
    layer.router.balancer.counters.requested.add_(2**24)
    layer(randn(1, 12).bfloat16()).sum().backward()
    assert sorted(step.end()[""].requested.tolist()) == [2**24, 2**24 + 1]
    assert sorted(layer.router.balancer.bias.tolist()) == [-1, 1]


def test_the_rate_is_not_rounded_to_the_default_dtype():
    bias = torch.zeros(2)
    torch.set_default_dtype(torch.bfloat16)  # as under Lightning's bf16-true
    try:
        moved = sign(bias, torch.tensor([0, 1]), 0.001)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(moved, torch.tensor([0.001, -0.001]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_casts_leave_the_bias_bit_exact(dtype):
    layer = make_layer()
    layer.router.balancer.bias += randn(8)
    bias = torch.nn.Sequential(layer).to(dtype)[0].router.balancer.bias
    assert bias.dtype == torch.float32 and torch.equal(bias, randn(8))


def test_the_bias_stays_fp32_when_a_bf16_checkpoint_is_assigned():
    layer = make_layer()
    layer.router.balancer.bias += 1
    layer.load_state_dict({name: value.bfloat16() for name, value in layer.state_dict().items()}, assign=True)
    assert layer.router.balancer.bias.dtype == torch.float32 and (layer.router.balancer.bias == 1).all()


@pytest.mark.parametrize("verdict", [bool, torch.tensor, lambda skipped: torch.tensor([float(skipped)])])
def test_a_skipped_step_leaves_the_bias_and_no_counts(verdict):
    layer, fresh = make_layer(bias={"rate": 0.05}), make_layer(bias={"rate": 0.05})
    train(layer, [0], skipped=verdict(True))
    assert not layer.router.balancer.bias.any()
    assert torch.equal(train(layer, [1], skipped=verdict(False)).requested, train(fresh, [1]).requested)
    assert torch.equal(layer.router.balancer.bias, fresh.router.balancer.bias)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_tokens_are_counted_and_hold_the_bias_for_that_step_and_layer(value):
    layers = torch.nn.ModuleList(make_layer(bias={"rate": 0.05}) for _ in range(2))
    step, x, padding = Step(layers), randn(23, 12), torch.arange(23) == 7
    x[7] = value
    spoiled = x.index_fill(0, torch.tensor([2, 3]), value)
    step.begin(2)
    for first in (spoiled, x):
        (layers[0](first, padding_mask=padding) + layers[1](x, padding_mask=padding)).sum().backward()
    assert [int(report.non_finite) for report in step.end().values()] == [2, 0]
    assert [bool(layer.router.balancer.bias.any()) for layer in layers] == [False, True]
    assert train(layers[0], [1]).non_finite == 0 and layers[0].router.balancer.bias.any()


def test_a_frozen_bias_never_moves():
    layer = make_layer(bias={"rate": 0.05, "frozen": True})
    layer.router.balancer.bias += randn(8)
    train(layer, [0])
    assert torch.equal(layer.router.balancer.bias, randn(8))


def test_a_frozen_router_on_constant_input_steers_the_bias_if_asked_to():
    layer = make_layer(bias={"rate": 0.05, "with_frozen_router": True})
    layer.router.requires_grad_(False)
    step = Step(layer)
    step.begin()
    layer(randn(23, 12)).sum().backward()
    assert step.end()[""].requested.sum() == 46 and layer.router.balancer.bias.any()


def test_a_resumed_run_equals_a_straight_one():
    straight, first, second = (make_layer(bias={"rate": [[0, 0.1], [6, 0]]}) for _ in range(3))
    train(straight, range(6))
    train(first, range(3))
    second.load_state_dict(first.state_dict())
    train(second, range(3, 6))
    assert torch.equal(second.router.balancer.bias, straight.router.balancer.bias)
