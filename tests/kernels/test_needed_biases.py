"""The quantile rule's histogram and its twin, against the definition in float64."""

import math

import pytest
import torch

from moe_plugin_kernels import library, twins
from moe_plugin_kernels.rule import Rule
from tests import oracle
from tests.core.reference import randn
from tests.kernels.oracle import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value|All-NaN):RuntimeWarning")
each_score = pytest.mark.parametrize("score", oracle.SCORES)
BINS = 1000


def count(backend, logits, bias, experts, score):
    return library.count_needed_biases(*(t.to(DEVICE) for t in (logits, bias, experts)), score, BINS, backend).cpu()


def places(logits, bias, experts, score):
    """[T,N]: where each needed bias lies, in bins from the histogram's lower edge."""
    wide, bias = logits.double(), bias.tolist()
    scores = {"softmax": wide.softmax(1), "sigmoid": wide.sigmoid(), "sqrtsoftplus": wide.exp().log1p().sqrt()}
    low, high, rows = min(bias) - 1, max(bias) + 1, []
    for row, chosen in zip(scores.get(score, wide).tolist(), experts.tolist(), strict=True):
        values = [s + b for s, b in zip(row, bias, strict=True)]
        worst = min(values[i] for i in chosen)
        threshold = max((v for i, v in enumerate(values) if i not in chosen and v <= worst), default=worst)
        # An expert that a group limit barred is as far from being selected as it lies above the threshold.
        needed = [
            bias[i] + values[i] - threshold if i not in chosen and values[i] > worst else threshold - s
            for i, s in enumerate(row)
        ]
        rows.append([(value - low) / (high - low) * BINS for value in needed])
    return rows


def running_counts(rows, shift):
    counts = [[0] * BINS for _ in rows[0]]
    for row in rows:
        for expert, place in enumerate(row):
            counts[expert][min(max(math.floor(place + shift), 0), BINS - 1)] += 1
    return torch.tensor(counts).cumsum(1)


def check(backend, score, logits, bias, top_k, groups=()):
    padding = torch.arange(len(logits)) % 5 == 1
    experts = oracle.select(logits, top_k, score, bias, *groups).experts.masked_fill(padding[:, None], -1)
    counts = count(backend, logits.masked_fill(padding[:, None], torch.nan), bias, experts, score)
    rows = places(logits[~padding], bias, experts[~padding], score)
    # Only a value within fp32's rounding of an edge, a thousandth of a bin, may fall on either side.
    assert (running_counts(rows, 1e-3) <= counts.cumsum(1)).all()
    assert (counts.cumsum(1) <= running_counts(rows, -1e-3)).all()
    return counts


@each_score
@pytest.mark.parametrize(
    ("size", "top_k", "groups"),
    [(2, 2, ()), (48, 5, ()), (15, 4, (5, 2, 3)), (256, 8, (8, 4, 2))],
    ids=["all-chosen", "ragged", "ragged-groups", "deepseek"],
)
def test_the_histogram_equals_the_definition(backend, score, size, top_k, groups):
    # All biases have one sign, so that the zeros of spare lanes would widen the range.
    check(backend, score, randn(37, size), 0.7 + 0.1 * randn(size, seed=1), top_k, groups)


@pytest.mark.parametrize("score", ["topk_softmax", "sqrtsoftplus"])
def test_what_lies_beyond_the_range_counts_in_the_end_bins(backend, score):
    counts = check(backend, score, 9 * randn(37, 12), 0.1 * randn(12, seed=1), 3)
    assert counts[:, 0].sum() > 10 and counts[:, -1].sum() > 10


def test_equal_tokens_all_count_and_a_tie_needs_no_bias(backend):
    logits, experts = torch.tensor([[0.5, 0.5, 0.25]]).expand(300, 3), torch.zeros(300, 1, dtype=torch.int64)
    counts = count(backend, logits, torch.zeros(3), experts, "topk_softmax")
    assert counts.nonzero().tolist() == [[0, 500], [1, 500], [2, 625]] and (counts.amax(1) == 300).all()


@each_score
def test_the_counts_are_the_same_however_the_tokens_are_cut(backend, score):
    logits, bias = randn(70, 40), 0.1 * randn(40, seed=1)
    experts = oracle.select(logits, 4, score, bias).experts
    parts = [count(backend, logits[rows], bias, experts[rows], score) for rows in torch.arange(70).split([0, 3, 67])]
    assert torch.equal(sum(parts), count(backend, logits, bias, experts, score))


@each_score
@pytest.mark.parametrize("bias", [0.0, torch.nan, torch.inf])
def test_values_that_are_not_finite_stay_in_their_experts_bins(backend, score, bias):
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 0, 1])
    logits = values[torch.randint(7, (40, 5), generator=torch.Generator().manual_seed(0))]
    counts = count(backend, logits, torch.tensor([bias, 0, 0, 0, 0]), torch.tensor([[3, 1]]).expand(40, 2), score)
    assert counts.sum(1).tolist() == [40] * 5


@each_score
@pytest.mark.parametrize(("size", "top_k"), [(1, 1), (8, 2), (384, 6)])
def test_the_kernel_passes_its_first_use_check(score, size, top_k):
    assert twins.check_histogram(size, Rule(top_k, score), BINS, DEVICE) is None
