"""The fused router and its twin against the float64 oracle."""

import pytest
import torch

from moe_plugin_kernels import library
from moe_plugin_kernels.rule import Rule
from moe_plugin_kernels.triton_ops import launch
from tests import oracle
from tests.compare import assert_close
from tests.core.reference import randn
from tests.kernels.oracle import DEVICE

# The interpreter computes with NumPy, which warns of what a GPU does quietly.
pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value|All-NaN):RuntimeWarning")
each_score = pytest.mark.parametrize("score", oracle.SCORES)


def on_device(*tensors):
    return [None if tensor is None else tensor.to(DEVICE) for tensor in tensors]


def route(backend, rule, logits, bias=None, padding=None, forced=None):
    bias = torch.zeros(logits.shape[1]) if bias is None else bias
    return [result.cpu() for result in library.route(*on_device(logits, bias, padding, forced), *rule, backend)]


def backward(backend, rule, *tensors):
    return library.route_backward(*on_device(*tensors), rule.score, rule.normalize, rule.scale, backend).cpu()


def expect(rule, logits, bias):
    return oracle.select(logits, rule.top_k, rule.score, bias, rule.num_groups, rule.group_top_k, rule.group_score_k)


def check(backend, rule, tokens, size, by_token=False):
    padding, bias = randn(tokens, seed=1) > 1, 0.1 * randn(size, seed=2)
    logits = randn(tokens, size).masked_fill(padding[:, None], torch.nan)
    wide = logits[~padding].double().requires_grad_()
    want = expect(rule, wide, bias)
    want_weights = rule.scale * (want.probs if rule.normalize else want.affinities)
    want_z = wide.logsumexp(1).square().sum()

    experts, weights, counts, sums = route(backend, rule, logits, bias, padding)
    assert torch.equal(experts[~padding], want.experts) and (experts[padding] == -1).all()
    assert_close(weights[~padding], want_weights, name="weights")
    assert not weights[padding].any()
    assert counts.tolist() == [*oracle.counts(want.experts, size).tolist(), 0]
    assert_close(sums[:size], want.scores.sum(0), name="mass")
    assert_close(sums[size], want_z, name="z")
    assert sums[size + 1] == len(wide)

    # Each gradient alone, so that none hides behind a larger one.
    by_weights = randn(tokens, rule.top_k, seed=3).masked_fill(padding[:, None], torch.nan)
    by_scores, none = randn(tokens, size, seed=4) if by_token else randn(size, seed=4), torch.zeros_like(weights)
    for name, upstream, objective in (
        ("weights", (by_weights, None, None), want_weights * by_weights[~padding]),
        ("scores", (none, by_scores, None), want.scores * by_scores.expand(tokens, size)[~padding]),
        ("z", (none, None, torch.tensor(0.3)), 0.3 * want_z),
    ):
        gradient = backward(backend, rule, logits, experts, *upstream)
        assert_close(gradient[~padding], torch.autograd.grad(objective.sum(), wide, retain_graph=True)[0], name=name)
        assert not gradient[padding].any()


@each_score
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    ("size", "top_k", "groups"),
    [(2, 2, (1, 1, 1)), (48, 5, (1, 1, 1)), (15, 4, (5, 2, 3)), (256, 8, (8, 4, 2))],
    ids=["all-chosen", "ragged", "ragged-groups", "deepseek"],
)
def test_routes_sums_and_gradients_equal_the_oracle(backend, score, normalize, size, top_k, groups):
    check(backend, Rule(top_k, score, normalize, 2.5, *groups, True, True), 13, size, by_token=normalize)


def test_programs_that_take_several_blocks(monkeypatch):
    monkeypatch.setattr(launch, "ROUTING_PROGRAMS", 3)
    check("triton", Rule(2, mass=True, z=True), 59, 200)


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "size", "top_k"), [(300, 2048, 2), (3, 4096, 64)], ids=["programs", "limits"])
def test_the_widest_routers(tokens, size, top_k):
    check("triton", Rule(top_k, "sigmoid", mass=True, z=True), tokens, size)


@each_score
@pytest.mark.parametrize("groups", [(1, 1, 1), (6, 2, 2)])
def test_ties_go_to_the_lower_index(backend, score, groups):
    logits, rule = randn(16, 30).round(), Rule(4, score, True, 1.0, *groups)  # with zeros of both signs
    assert torch.equal(route(backend, rule, logits)[0], expect(rule, logits, None).experts)


def test_the_last_bit_decides(backend):
    logits = torch.tensor([[1.0, 1 + 2**-23, -1 - 2**-23, -1.0]])
    assert route(backend, Rule(3, "topk_softmax"), logits)[0].tolist() == [[1, 0, 3]]


@each_score
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("size", [200.0, 3e38])
def test_saturated_scores_keep_the_order_of_their_logits(backend, score, normalize, size):
    logits = size * torch.tensor([[-1, -0.8, -0.9, -0.7], [0.7, 1, 0.8, 0.9], [-1, -0.9, 1, -0.8]])
    rule = Rule(2, score, normalize, mass=True)
    experts, weights, counts, sums = route(backend, rule, logits)
    assert experts.tolist() == [[3, 1], [1, 3], [2, 3]] and counts[-1] == 0
    assert weights.isfinite().all() and sums[:4].sum() == pytest.approx(3)
    assert backward(backend, rule, logits, experts, randn(3, 2), randn(4), None).isfinite().all()


@each_score
@pytest.mark.parametrize("groups", [(1, 1, 1), (3, 2, 2)])
def test_non_finite_logits_are_counted_and_select_distinct_experts(backend, score, groups):
    values = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0, 1])
    mixed = values[torch.randint(6, (40, 9), generator=torch.Generator().manual_seed(0))]
    lone = torch.zeros(4, 9).index_put_((torch.arange(4), torch.arange(4)), values[:4])
    logits = torch.cat([values[:, None].expand(-1, 9), mixed, lone])
    padding = torch.arange(50) == 1
    experts, _, counts, _ = route(backend, Rule(5, score, True, 1.0, *groups), logits, padding=padding)
    assert all(len(set(row) & set(range(9))) == 5 for row in experts[~padding].tolist())
    assert counts[:-1].sum() == 49 * 5 and counts[-1] == (~logits[~padding].isfinite().all(1)).sum()


@each_score
def test_forced_experts_are_weighed_and_counted(backend, score):
    logits, forced, rule = randn(9, 6), randn(9, 6, seed=1).argsort(1)[:, :3], Rule(3, score)
    experts, weights, counts, _ = route(backend, rule, logits, forced=forced)
    assert torch.equal(experts, forced) and torch.equal(counts[:-1], oracle.counts(forced, 6))
    wide, upstream = logits.double().requires_grad_(), randn(9, 3, seed=2)
    scores = expect(rule, wide, None).scores.gather(1, forced)
    want = scores / scores.sum(1, keepdim=True)
    assert_close(weights, want)
    (gradient,) = torch.autograd.grad(want, wide, upstream.double())
    assert_close(backward(backend, rule, logits, experts, upstream, None, None), gradient)


def test_each_sqrtsoftplus_and_its_slope_keep_their_relative_accuracy(backend):
    """From where the root leaves fp32's range, through where the softplus does, to the largest logit."""
    logits = torch.cat([torch.arange(-170, 100, 0.25), torch.tensor([-1e-30, 1e-30, 1e4, 1e20, 3e38])])[:, None]
    rule, wide = Rule(1, "sqrtsoftplus", normalize=False), logits.double().requires_grad_()
    want = expect(rule, wide, None).affinities
    experts, weights, *_ = route(backend, rule, logits)
    slopes = backward(backend, rule, logits, experts, torch.ones_like(logits), None, None)
    torch.testing.assert_close(weights.double(), want, rtol=1e-5, atol=0)
    torch.testing.assert_close(slopes.double(), torch.autograd.grad(want.sum(), wide)[0], rtol=1e-5, atol=0)


@pytest.mark.parametrize("centre", [-1e6, -500, -104, -40, -17, 20, 1e6])
def test_normalised_sqrtsoftplus_is_accurate_far_from_zero(backend, centre):
    logits, upstream = centre + randn(9, 6) * max(1, centre / 10), randn(9, 3, seed=1)
    # Where even fp64 underflows, the softplus is eᶻ, and a common factor cancels.
    rule, wide = Rule(3, "sqrtsoftplus", mass=True), (logits.double() - min(centre + 500, 0)).requires_grad_()
    want = expect(rule, wide, None)
    experts, weights, _, sums = route(backend, rule, logits)
    assert torch.equal(experts, want.experts)
    assert_close(weights, want.probs)
    assert_close(sums[:6], want.scores.sum(0))
    (gradient,) = torch.autograd.grad(want.probs, wide, upstream.double())
    assert_close(backward(backend, rule, logits, experts, upstream, None, None), gradient)


def test_no_tokens(backend):
    logits, rule = torch.zeros(0, 6), Rule(2, mass=True, z=True)
    experts, weights, counts, sums = route(backend, rule, logits)
    assert experts.shape == weights.shape == (0, 2) and not counts.any() and not sums.any()
    assert backward(backend, rule, logits, experts, weights, randn(6), None).shape == (0, 6)


@pytest.mark.gpu
def test_a_full_microbatch_is_right_and_repeats_bitwise():
    rule, logits = Rule(8, "sigmoid", True, 2.5, 8, 4, 2, True, True), randn(16384, 256).mul(8).round().div(8)
    first = route("triton", rule, logits)
    for ours, twin in zip(first, route("torch", rule, logits), strict=True):
        assert_close(ours, twin) if ours.is_floating_point() else torch.testing.assert_close(ours, twin)
    assert all(all(map(torch.equal, route("triton", rule, logits), first)) for _ in range(20))


@pytest.mark.gpu
def test_tokens_behind_2_to_the_31_logits():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    rule, last = Rule(2), randn(5, 256)
    logits = torch.zeros(2**23 + 5, 256, device=DEVICE)
    logits[-5:] = last
    experts, weights, *_ = library.route(logits, torch.zeros(256, device=DEVICE), None, None, *rule, "triton")
    gradient = library.route_backward(logits, experts, weights, None, None, "softmax", True, 1.0, "triton")
    want, want_weights, *_ = route("torch", rule, last)
    assert torch.equal(experts[-5:].cpu(), want)
    assert_close(gradient[-5:].cpu(), backward("torch", rule, last, want, want_weights, None, None))
