import pytest
import torch

from moe_plugin import ConfigError, Step, balance_loss, route
from tests import oracle
from tests.compare import assert_close, relative_error
from tests.core.reference import RECOMPUTE, make_layer, randn
from tests.core.window import Window


def test_the_six_token_example():
    """Eq. 45."""
    scores = torch.tensor([[1.0, 0.0]] * 2 + [[0.4, 0.6]] * 4)
    assert_close(balance_loss(scores, scores.argmax(1, keepdim=True)), 14 / 15)


def test_equation_53_is_the_gradient():
    logits = randn(11, 5).requires_grad_()
    routes = route(logits, 1)
    balance_loss(routes.scores, routes.experts).backward()
    p, f = logits.double().softmax(1), oracle.counts(routes.experts, 5).double() / 11
    assert_close(logits.grad, 5 / 11 * p * (f - (p @ f)[:, None]))


def test_the_loss_reads_one_at_balance_and_zero_without_tokens():
    assert_close(balance_loss(randn(3, 6).softmax(1), torch.arange(6).view(3, 2)), 1.0)
    assert balance_loss(torch.zeros(0, 6), torch.zeros(0, 2).long()) == 0
    with pytest.raises(ConfigError, match="shapes"):
        balance_loss(torch.zeros(3, 6), torch.zeros(2, 2).long())


@pytest.mark.parametrize(("microbatches", "score"), [(1, "softmax"), (2, "topk_softmax"), (4, "sigmoid")])
@pytest.mark.parametrize("scope", oracle.SCOPES)
def test_each_scope_with_a_bias_and_groups(scope, microbatches, score):
    layer = make_layer(score=score, num_groups=4, group_top_k=2, top_k=4, balance={"scope": scope, "coeff": 0.3})
    layer.router.balancer.bias += 0.2 * randn(8)
    window, step = Window(microbatches=microbatches), Step(layer)
    window.drive(step, layer)
    gradient, losses, requested = window.expected(layer, {scope: 0.3})
    (report,) = step.end().values()
    assert_close(layer.router.weight.grad, gradient)
    assert torch.equal(report.requested, requested)
    # The log leaves out the fully padded one of four microbatches.
    filled = 3 / 4 if microbatches == 4 and scope != "exact_global" else 1
    assert_close(report.losses[scope] * filled, losses[scope])


def test_the_scopes_that_can_differ_on_one_rank_do():
    window, scopes = Window(microbatches=4), ("instance", "local", "online_global", "exact_global")
    gradients = [window.expected(make_layer(), {scope: 1})[0] for scope in scopes]
    assert all(relative_error(a, b) > 0.05 for i, a in enumerate(gradients) for b in gradients[:i])


@pytest.mark.parametrize("kind", RECOMPUTE)
def test_all_losses_at_once_count_once_under_recompute_and_a_loss_scale(kind):
    coefficients = dict(zip((*oracle.SCOPES, "z"), (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.07), strict=True))
    first, *extra = ({"scope": scope, "coeff": coefficients[scope]} for scope in oracle.SCOPES)
    capacity = {"policy": "rank", "factor": 0.25, "max_tokens": 24}
    layer = make_layer(balance=first | {"extra": extra}, z_loss_coeff=0.07, capacity=capacity)
    window, step = Window(microbatches=2), Step(layer)
    gradient, losses, requested = window.expected(layer, coefficients)
    for _ in range(2):  # The second step shows that nothing is left of the first.
        layer.zero_grad()
        window.drive(step, layer, run=RECOMPUTE[kind], loss_scale=torch.tensor(1024.0))
        (report,) = step.end().values()
        assert_close(layer.router.weight.grad / 1024, gradient)
        assert torch.equal(report.requested, requested) and report.kept.sum() == 2 * 12
        for term, loss in losses.items():
            assert_close(report.losses[term], loss, name=term)


@pytest.mark.parametrize("factor", [0.01, 0.5, 100])
def test_neither_capacity_nor_nan_in_padding_moves_the_losses(factor):
    capacity = {"policy": "expert", "factor": factor, "max_tokens": 24}
    layer = make_layer(balance={"scope": "instance", "coeff": 1}, z_loss_coeff=1, capacity=capacity)
    window, step = Window(microbatches=4), Step(layer)
    gradient, _, requested = window.expected(layer, {"instance": 1, "z": 1})
    window.x[window.padding] = torch.nan
    window.drive(step, layer)
    assert_close(layer.router.weight.grad, gradient)
    assert torch.equal(step.end()[""].requested, requested)


def router_gradient(x, **inputs):
    layer = make_layer(balance={"scope": "instance", "coeff": 1})
    Step(layer).begin()
    (0 * layer(x, **inputs).sum()).backward()
    return layer.router.weight.grad


def test_packed_documents_equal_a_padded_batch():
    x, lengths = randn(3, 7, 12), torch.tensor([3, 7, 1])
    padding = torch.arange(7) >= lengths[:, None]
    ids = torch.tensor([10**12, -4, 2]).repeat_interleave(lengths)
    assert_close(router_gradient(x[~padding], document_ids=ids), router_gradient(x, padding_mask=padding))


@pytest.mark.parametrize("shape", [(0,), (2, 0), (0, 3)])
def test_no_tokens_give_no_gradient(shape):
    assert not router_gradient(randn(*shape, 12)).any()
    assert not router_gradient(randn(*shape, 12), document_ids=torch.zeros(shape).long()).any()


def test_backwards_may_trail_their_forwards():
    layer = make_layer(balance={"scope": "online_global", "coeff": 1})
    window, step = Window(microbatches=4), Step(layer)
    step.begin(4)
    for y in [window.forward(layer, index) for index in range(4)]:
        (0 * y.sum()).backward()
    assert_close(layer.router.weight.grad, window.expected(layer, {"online_global": 1})[0])
