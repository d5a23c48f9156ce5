import pytest
import torch

from moe_plugin import ConfigError, Step, record_routes, replay_routes
from tests import oracle
from tests.compare import assert_close
from tests.core.reference import RECOMPUTE, make_layer, randn, select, wide_weights
from tests.core.window import Window

XS = randn(3, 9, 12)
RECOMPUTING = [kind for kind in RECOMPUTE if kind != "none"]


def recorded(layer, mode=torch.no_grad):
    """Routes that the layer's router has since come to disagree with."""
    with mode(), record_routes(layer) as routes:
        for x in XS:
            layer(x)
    layer.router.weight.data = randn(8, 12, seed=5) / 3
    return routes


@pytest.mark.parametrize("kind", RECOMPUTE)
def test_each_forward_is_recorded_once(kind):
    layer, window = make_layer(balance={"scope": "exact_global", "coeff": 1}), Window(microbatches=2)
    window.padding[:] = False
    with record_routes(layer) as routes:
        window.drive(Step(layer), layer, run=RECOMPUTE[kind])
    expected = select(layer.config, wide_weights(layer), window.x.double().flatten(0, -2))
    assert torch.equal(torch.cat(routes[""]), expected.experts)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", RECOMPUTE)
def test_replayed_routes_are_forced_counted_and_differentiable(kind, mode):
    layer = make_layer(balance={"scope": "exact_global", "coeff": 0.5})
    routes, step = recorded(layer, mode), Step(layer)
    step.begin(3)
    with replay_routes(layer, routes):
        with step.prepass():
            for x in XS:
                layer(x)
        for y in [RECOMPUTE[kind](layer, x.clone().requires_grad_()) for x in XS]:
            y.square().sum().backward()
    weights, x, experts = wide_weights(layer), XS.double().flatten(0, 1), torch.cat(routes[""])
    logits = x @ weights["router.weight"].T
    y = oracle.routed(
        x, experts, 2 * logits.gather(1, experts).softmax(1), weights["experts.w1"], weights["experts.w2"]
    )
    (y.square().sum() + 0.5 * oracle.balance_loss(logits.softmax(1), experts)).backward()
    for name, parameter in layer.named_parameters():
        assert_close(parameter.grad, weights[name].grad, name=name)
    assert torch.equal(step.end()[""].requested, oracle.counts(experts, 8))
    assert not torch.equal(layer.router(x.float()).experts, experts)


@pytest.mark.parametrize("kind", RECOMPUTING)
def test_a_recompute_in_reverse_order_finds_its_own_routes(kind):
    def gradient(run):
        layer = make_layer()
        with replay_routes(layer, recorded(layer)):
            sum(run(layer, x.clone().requires_grad_()).sum() for x in XS).backward()
        return layer.router.weight.grad

    assert_close(gradient(RECOMPUTE[kind]), gradient(RECOMPUTE["none"]))


def test_equal_inputs_take_their_different_routes_in_turn():
    def gradient(run):
        layer = make_layer()
        with replay_routes(layer, recorded(layer)):
            for y in [run(layer, XS[0]) for _ in XS]:
                y.sum().backward()
        return layer.router.weight.grad

    assert_close(gradient(RECOMPUTE["non-reentrant"]), gradient(RECOMPUTE["none"]))


@pytest.mark.parametrize("kind", RECOMPUTING)
def test_a_recompute_after_the_block_still_takes_the_replayed_routes(kind):
    def gradient(run):
        layer = make_layer()
        with replay_routes(layer, recorded(layer)):
            y = run(layer, XS[0].clone().requires_grad_())
        y.sum().backward()
        return layer.router.weight.grad

    assert_close(gradient(RECOMPUTE[kind]), gradient(RECOMPUTE["none"]))


@pytest.mark.parametrize(("fill", "dtype"), [(-1, torch.int32), (0, torch.int32), (255, torch.uint8)])
def test_rows_of_padding_may_hold_anything(fill, dtype):
    layer, padding = make_layer(), torch.arange(9) > 5
    experts = recorded(layer)[""][0]
    with replay_routes(layer, {"": [experts.masked_fill(padding[:, None], fill).to(dtype)]}):
        y = layer(XS[0], padding_mask=padding)
    weights, x = wide_weights(layer), XS[0].double()
    probs = (x @ weights["router.weight"].T).gather(1, experts).softmax(1) * ~padding[:, None]
    assert_close(y, oracle.routed(x, experts, 2 * probs, weights["experts.w1"], weights["experts.w2"]))


def test_an_impossible_row_that_is_not_padding_is_refused():
    layer, routes = make_layer(), {"": [torch.arange(2).repeat(9, 1).masked_fill(torch.arange(9)[:, None] > 4, -1)]}
    with pytest.raises(ConfigError, match="mark them in padding_mask"), replay_routes(layer, routes):
        layer(XS[0], padding_mask=torch.arange(9) > 5)


def test_a_replay_leaves_the_recompute_of_an_earlier_forward_alone():
    layer = make_layer()
    routes = recorded(layer)
    y = RECOMPUTE["non-reentrant"](layer, XS[1])
    with torch.no_grad(), replay_routes(layer, routes):
        layer(XS[0])
    y.sum().backward()
    assert_close(layer.router.weight.grad, torch.autograd.grad(layer(XS[1]).sum(), layer.router.weight)[0])


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        ({}, "nothing for layer"),
        ({"": []}, "record them all"),
        ({"": [torch.arange(2).expand(8, 2)]}, "same tokens"),
        ({"": [torch.full((9, 2), 8)]}, "between 0 and 7"),
        ({"": [torch.full((9, 2), -1)]}, "between 0 and 7"),
        ({"": [torch.full((9, 2), 3)]}, "distinct"),
    ],
)
def test_routes_that_do_not_fit_are_refused(routes, message):
    layer = make_layer()
    with pytest.raises(ConfigError, match=message), replay_routes(layer, routes):
        layer(XS[0])
    assert torch.equal(layer(XS[0]), make_layer()(XS[0]))


def test_blocks_do_not_nest():
    layer = make_layer()
    with record_routes(layer), pytest.raises(ConfigError, match="already"), record_routes(layer):
        pass
