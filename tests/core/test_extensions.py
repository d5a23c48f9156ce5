"""A third party's score function, balance loss and bias controller, and a third party's router."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from moe_plugin import BiasController, ConfigError, MoEConfig, Step, registry
from moe_plugin.balancing.host import Host
from moe_plugin.diagnostics import Monitor
from moe_plugin.routing.attach import AttachedBalancer, balanced
from moe_plugin.routing.scores import Scores
from tests import oracle
from tests.compare import assert_close
from tests.core.reference import BIAS, RECOMPUTE, make_layer, randn, wide_weights
from tests.core.window import Window


@registry.balance_losses.register("squared_scores")
def squared_scores(load, scores):
    """Not linear in the scores, so it is only right if they are pooled over the whole balance batch."""
    return (load * scores.square()).sum(-1)


@registry.balance_losses.register("my_switch")
def my_switch(load, scores):
    return (load * scores).sum(-1)


@registry.bias_controllers.register("smoothed")
class Smoothed(BiasController):
    """Follows a running mean of the experts' summed scores."""

    def __init__(self, num_experts, top_k):
        super().__init__(num_experts, top_k)
        self.statistic_shape = (num_experts,)
        self.register_buffer("mean", torch.zeros(num_experts))

    def statistic(self, scores, bias, experts):
        return scores.where(experts[:, :1] >= 0, 0).sum(0)

    def forward(self, bias, requested, rate, statistic):
        self.mean.lerp_(statistic.float(), 0.5)
        return bias - rate * self.mean


def compiled(layer):
    return torch.compiler.set_stance("default")(torch.compile(layer, backend="aot_eager", fullgraph=True))


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("scope", oracle.SCOPES)
def test_a_registered_score_equals_the_built_in_one_that_it_copies(scope, normalize):
    def outcome(score):
        options = {"balance": {"scope": scope, "coeff": 0.3}, "z_loss_coeff": 0.1, "bias": {"rate": 0.1}}
        layer = make_layer(score=score, normalize=normalize, num_groups=4, group_top_k=2, **options)
        layer.get_buffer(BIAS).add_(0.2 * randn(8))
        window, step = Window(microbatches=2), Step(layer)
        window.drive(
            step, layer, run=lambda function, x: (y := function(x)).square().sum().backward(retain_graph=True) or y
        )
        report = step.end()[""]
        return report.requested, *report.losses.values(), layer.get_buffer(BIAS), *(p.grad for p in layer.parameters())

    for ours, built_in in zip(outcome("my_sigmoid"), outcome("sigmoid"), strict=True):
        assert_close(ours, built_in)


@pytest.mark.parametrize("scope", oracle.SCOPES)
def test_a_registered_loss_serves_every_scope(scope):
    layer, window = make_layer(balance={"scope": scope, "coeff": 0.3, "loss": "my_switch"}), Window(microbatches=4)
    window.drive(step := Step(layer), layer)
    gradient, losses, _ = window.expected(layer, {scope: 0.3})
    assert_close(layer.router.weight.grad, gradient)
    assert_close(step.end()[""].losses[scope] * (1 if scope == "exact_global" else 3 / 4), losses[scope])


@pytest.mark.parametrize(("score", "wrap"), [("softmax", lambda layer: layer), ("my_sigmoid", compiled)])
def test_a_loss_that_is_not_linear_sees_the_whole_steps_mean_scores(score, wrap):
    layer = make_layer(score=score, balance={"scope": "exact_global", "coeff": 0.3, "loss": "squared_scores"})
    window = Window(microbatches=3)
    window.drive(step := Step(layer), wrap(layer))
    weight, x = wide_weights(layer)["router.weight"], window.x[~window.padding].double()
    routes = oracle.select(x @ weight.T, 2, score.removeprefix("my_"))
    loss = (oracle.counts(routes.experts, 8) * 8 / (2 * len(x)) * routes.scores.mean(0) ** 2).sum()
    assert_close(layer.router.weight.grad, torch.autograd.grad(0.3 * loss, weight)[0])
    assert_close(step.end()[""].losses["exact_global"], loss)


@pytest.mark.parametrize(
    ("group", "options", "part", "message"),
    [
        ("score_functions", {"score": "bad"}, lambda logits: logits.sum(1), "one affinity for each logit"),
        ("score_functions", {"score": "bad"}, torch.tanh, "negative affinity"),
        ("balance_losses", {"balance": {"coeff": 1, "loss": "bad"}}, lambda load, _: load.sum(-1), "differentiable"),
    ],
)
def test_a_part_that_breaks_its_contract_is_named(group, options, part, message):
    getattr(registry, group).register("bad")(part)
    with pytest.raises(ConfigError, match=message):
        Window().drive(Step(layer := make_layer(**options)), layer)


def test_a_compiled_layer_finds_a_negative_affinity_without_reading_it_back():
    registry.score_functions.register("bad")(torch.tanh)
    with pytest.raises(RuntimeError, match="negative affinity"):
        compiled(make_layer(score="bad"))(randn(5, 12))


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_input_that_is_not_finite_is_not_blamed_on_the_score_function(value):
    registry.score_functions.register("fragile")(lambda logits: logits.sigmoid().where(logits.isfinite(), logits))
    step, x = Step(layer := make_layer(score="fragile")), randn(5, 12)
    x[1, 0] = value
    step.begin()
    layer(x).sum().backward()
    assert step.end()[""].non_finite == 1


def test_registering_a_name_again_replaces_the_part():
    for constant in (1.0, 2.0):
        registry.bias_controllers.register("again")(lambda bias, requested, rate, by=constant: bias + by)
        layer = make_layer(bias={"controller": "again", "rate": 1})
        Window().drive(step := Step(layer), layer)
        step.end()
        assert layer.get_buffer(BIAS).tolist() == [constant] * 8


def train(layer, seeds, skipped=False):
    step = Step(layer)
    for seed in seeds:
        Window(microbatches=2, seed=seed).drive(step, layer)
        step.end(skipped)
    return layer


SMOOTHED = {"controller": "smoothed", "rate": 0.01}


@pytest.mark.parametrize("score", ["sigmoid", "my_sigmoid"])
def test_a_controller_gets_its_statistic_over_the_whole_step(score):
    layer, window = train(make_layer(score=score, bias=SMOOTHED), [0]), Window(microbatches=2)
    sums = (window.x[~window.padding].double() @ layer.router.weight.double().T).sigmoid().sum(0)
    assert_close(layer.get_buffer(BIAS), -0.01 * sums / 2)


@pytest.mark.parametrize("chosen", ["before loading", "after loading"])
def test_a_controllers_state_resumes(chosen):
    state = train(make_layer(bias=SMOOTHED), range(2)).state_dict()
    resumed = make_layer(bias=SMOOTHED if chosen == "before loading" else {})
    resumed.load_state_dict(state)
    Step(resumed).configure(bias=SMOOTHED)
    assert torch.equal(
        train(resumed, [2]).get_buffer(BIAS), train(make_layer(bias=SMOOTHED), range(3)).get_buffer(BIAS)
    )


def test_a_controller_can_be_turned_on_at_a_resume():
    layer = make_layer(bias=SMOOTHED)
    layer.load_state_dict(make_layer().state_dict())
    assert train(layer, [0]).get_buffer(BIAS).any()


def test_a_skipped_step_and_a_cast_leave_a_controllers_state():
    layer = train(make_layer(bias=SMOOTHED), [0])
    before = layer.router.balancer.controller.mean.clone()
    assert torch.equal(train(layer, [1], skipped=True).bfloat16().router.balancer.controller.mean, before)


def test_configure_changes_the_one_set_of_options():
    layer = make_layer()
    Step(layer).configure(balance={"scope": "instance", "coeff": 0.25}, bias={"rate": 0.125})
    assert (layer.config.balance.coeff, layer.config.bias.rate) == (0.25, 0.125)
    assert "scope='instance', coeff=0.25" in repr(layer) and "rate=0.125" in repr(layer)


class ForeignRouter(nn.Module):
    """Has its own weight, bias and selection, and gives only affinities."""

    def __init__(self, options):
        super().__init__()
        self.weight = nn.Parameter(randn(8, 12) / 3)
        self.register_buffer("correction", 0.1 * randn(8, seed=3))
        self.balancer = AttachedBalancer(options, self, Host(), bias="correction")

    def forward(self, x):
        ticket, affinities = self.balancer.begin(x), F.linear(x, self.weight).sigmoid()
        experts = (affinities + self.correction).topk(2).indices
        weights, scores = affinities.gather(1, experts), Scores(None, affinities=affinities)
        return balanced(self.balancer, ticket, weights, experts, scores, None, training=self.training)


@pytest.mark.parametrize("kind", [*RECOMPUTE, "compiled"])
def test_any_router_can_be_balanced(kind):
    router = ForeignRouter(MoEConfig(12, 1, 8, 2, balance={"scope": "exact_global", "coeff": 0.3}, bias={"rate": 0.1}))
    step, xs, bias = Step(router), randn(2, 9, 12), router.correction.clone()
    model, run = (compiled(router), RECOMPUTE["none"]) if kind == "compiled" else (router, RECOMPUTE[kind])
    step.begin(2)
    with step.prepass():
        for x in xs:
            model(x)
    for x in xs:
        run(model, x.clone().requires_grad_()).sum().backward()
    step.end()
    weight = router.weight.detach().double().requires_grad_()
    routes = oracle.select(xs.flatten(0, 1).double() @ weight.T, 2, "sigmoid", bias)
    (routes.affinities.sum() + 0.3 * oracle.balance_loss(routes.scores, routes.experts)).backward()
    assert_close(router.weight.grad, weight.grad)
    assert_close(router.correction, oracle.bias_update(bias, oracle.counts(routes.experts, 8), 0.1))
    assert list(router.state_dict()) == ["weight", "correction"]


def test_the_monitor_reads_a_registered_score(tmp_path):
    def interval(score):
        layer, monitor = make_layer(score=score), Monitor(tmp_path / score, every=1)
        monitor.attach(layer)
        train(layer, [0])
        return monitor.end_step(1)

    ours, built_in = interval("my_sigmoid"), interval("sigmoid")
    for name in ("requested", "soft_mass", "centred_product", "margin", "requested_by_place"):
        assert_close(ours[name], built_in[name], name=name)
