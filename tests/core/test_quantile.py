"""Quantile balancing, against its definition and against Megatron's update."""

import math

import pytest
import torch

from moe_plugin import Bias, Step, registry
from moe_plugin.balancing.quantile import Quantile
from tests.compare import assert_close
from tests.core.reference import BIAS, make_layer, randn
from tests.core.tape import Tape

QUANTILE = {"controller": "quantile"}


def histograms(scores, bias, top_k):
    """From the definition, one token and expert at a time."""
    low, high = min(bias) - 1, max(bias) + 1
    counts = [[0] * 1000 for _ in bias]
    for row in scores:
        threshold = sorted((s + b for s, b in zip(row, bias, strict=True)), reverse=True)[top_k]
        for expert, score in enumerate(row):
            counts[expert][min(999, max(0, math.floor((threshold - score - low) / (high - low) * 1000)))] += 1
    return counts, low, high


def next_bias(scores, bias, top_k):
    counts, low, high = histograms(scores, bias, top_k)
    share, solved = len(scores) * top_k / len(bias), []
    for histogram in counts:
        place = next(j for j in range(1000) if sum(histogram[: j + 1]) >= math.ceil(share))
        solved.append(low + (high - low) / 1000 * (place + (share - sum(histogram[:place])) / histogram[place]))
    return torch.tensor(solved) - sum(solved) / len(solved)


def step_on(layer, xs, padding=None):
    step = Step(layer)
    step.begin(len(xs))
    for index, x in enumerate(xs):
        layer(x, padding_mask=None if padding is None else padding[index]).sum().backward()
    requested = step.end()[""].requested
    return requested.max() * len(requested) / requested.sum()


@pytest.mark.parametrize("score", ["sigmoid", "softmax", "sqrtsoftplus"])
def test_a_step_with_padding_and_a_loss_equals_the_definition(score):
    layer = make_layer(score=score, bias=QUANTILE, balance={"coeff": 0.1}).double()
    bias, xs = layer.get_buffer(BIAS).copy_(0.1 * randn(8)).tolist(), randn(3, 25, 12).double() + 0.5
    padding = xs[..., 0] > 1.5
    step_on(layer, xs, padding)
    logits = xs[~padding] @ layer.router.weight.T
    scores = {"sigmoid": logits.sigmoid(), "softmax": logits.softmax(1), "sqrtsoftplus": logits.exp().log1p().sqrt()}
    assert_close(layer.get_buffer(BIAS), next_bias(scores[score].tolist(), bias, 2))


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is on only without a GPU")
@pytest.mark.parametrize("score", ["sigmoid", "my_sigmoid"])
def test_one_kernel_counts_the_histogram_without_waiting(score, monkeypatch):
    monkeypatch.setattr("moe_plugin.routing.scores.require_on_device", torch._assert_async)  # What it does on a GPU.
    layer, x = make_layer(score=score, bias=QUANTILE, experts="triton"), randn(25, 12) + 0.5
    bias, step = layer.get_buffer(BIAS).copy_(0.1 * randn(8)).tolist(), Step(layer)
    step.begin()
    tape = Tape().record(lambda: layer.router(x).weights.sum().backward())
    step.end()
    assert [name for name, _ in tape.launches].count("_count_needed_biases") == 1
    scores = (x.double() @ layer.router.weight.double().T).sigmoid()
    assert_close(layer.get_buffer(BIAS), next_bias(scores.tolist(), bias, 2))


def test_a_subclass_keeps_its_own_statistic():
    @registry.bias_controllers.register("first_ten")
    class FirstTen(Quantile):
        def statistic(self, scores, bias, experts):
            return super().statistic(scores[:10], bias, experts[:10])

    layer, x = make_layer(score="sigmoid", bias={"controller": "first_ten", "rate": 1}).double(), randn(25, 12).double()
    step_on(layer, [x])
    assert_close(layer.get_buffer(BIAS), next_bias((x[:10] @ layer.router.weight.T).sigmoid().tolist(), [0.0] * 8, 2))


def test_the_update_equals_megatrons():
    utilities = pytest.importorskip("megatron.core.transformer.moe.moe_utils")
    if not hasattr(utilities, "get_updated_expert_bias_with_quantile"):
        pytest.skip("needs Megatron-Core 0.21")
    bias = 0.1 * randn(8)
    counts, *bounds = histograms((randn(301, 8) + randn(8, seed=1)).sigmoid().tolist(), bias.tolist(), 3)
    theirs, _ = utilities.get_updated_expert_bias_with_quantile(torch.tensor(counts), torch.tensor(bounds), bias, 3)
    assert_close(Quantile(8, 3)(bias, None, 0, torch.tensor(counts).double()), theirs)


def test_the_bias_is_the_same_however_the_step_is_cut():
    def bias(microbatches):
        layer = make_layer(score="sigmoid", bias=QUANTILE, num_groups=4, group_top_k=2).double()
        for _ in range(3):
            step_on(layer, randn(96, 12).double().add(1).chunk(microbatches))
        return layer.get_buffer(BIAS)

    assert bias(1).any() and torch.equal(bias(1), bias(4))


@pytest.mark.parametrize("groups", [{}, {"num_groups": 4, "group_top_k": 2}])
def test_skewed_scores_are_balanced_within_a_few_steps(groups):
    layer = make_layer(num_experts=16, top_k=4, score="sigmoid", bias=QUANTILE, **groups)
    imbalance = [step_on(layer, randn(1, 4096, 12) + 1.7) for _ in range(10)]
    assert imbalance[0] > 2.5 and max(imbalance[5:]) < 1.15, imbalance


def test_a_step_of_padding_alone_keeps_the_bias():
    layer = make_layer(bias=QUANTILE)
    layer.get_buffer(BIAS).copy_(randn(8))
    step_on(layer, randn(1, 5, 12), torch.ones(1, 5, dtype=torch.bool))
    assert torch.equal(layer.get_buffer(BIAS), randn(8))


def test_it_needs_no_rate_and_can_be_frozen():
    assert Bias(**QUANTILE).moves and Bias(**QUANTILE, frozen=True).in_use and not Bias(**QUANTILE, frozen=True).moves
