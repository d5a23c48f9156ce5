"""A layer that is recomputed, frozen, left in eval mode, or run more or less often than once a microbatch."""

import copy
import gc
import itertools
import logging
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from torch.utils.checkpoint import checkpoint

from moe_plugin import Step, notices, record_routes, registry
from moe_plugin.balancing.calls import Call
from moe_plugin.balancing.step import summarize
from moe_plugin.diagnostics import Monitor
from tests import oracle
from tests.compare import assert_close
from tests.core.reference import BIAS, RECOMPUTE, make_layer, randn
from tests.core.window import Window

each_scope = pytest.mark.parametrize("scope", oracle.SCOPES)
REENTRANT, NON_REENTRANT = RECOMPUTE["reentrant"], RECOMPUTE["non-reentrant"]
CHECKPOINTS = {kind: RECOMPUTE[kind] for kind in RECOMPUTE if kind != "none"} | {
    f"{outer} around {inner}": lambda f, x, a=RECOMPUTE[outer], b=RECOMPUTE[inner]: a(lambda x: b(f, x).sin(), x)
    for outer, inner in itertools.product(["reentrant", "non-reentrant"], repeat=2)
}


@pytest.fixture
def told(caplog, monkeypatch):
    notices.log_once.cache_clear()
    monkeypatch.setattr(notices.logger, "propagate", True)
    caplog.set_level(logging.WARNING, "moe_plugin")
    return caplog


def tied(**options):
    """A layer whose logits are its input, and three inputs full of ties."""
    layer = make_layer(hidden_size=8, **options)
    layer.router.weight.data = torch.eye(8)
    return layer, [randn(n, 8, seed=n).round().add(5).requires_grad_() for n in (31, 32, 33)]


def one_ulp_off_in_backward(layer):
    def block(x):
        step = (torch.nextafter(x.detach(), x.detach() + 1) - x.detach()) * (randn(*x.shape) > 0)
        return layer(x + step * float(torch._C._current_graph_task_id() != -1))

    return block


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("score", ["softmax", "my_sigmoid"])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_recompute_keeps_its_routes_among_other_forwards_and_an_evaluation(kind, score):
    def outcome(run):
        capacity = {"policy": "expert", "factor": 0.8, "max_tokens": 33, "order": "fair"}
        layer, xs = tied(score=score, capacity=capacity, balance={"coeff": 0.1})
        step, block, outputs = Step(layer), one_ulp_off_in_backward(layer), []
        step.begin(3)
        for x in xs:
            outputs.append(run(block, x))
            with torch.no_grad():
                run(block, xs[0].flip(0))
        for index in (1, 2, 0):
            outputs[index].square().sum().backward()
        report = step.end()[""]
        return report.requested, report.kept, *(p.grad for p in layer.parameters()), *(x.grad for x in xs)

    plain = (lambda f, x: f(x).sin()) if "around" in kind else RECOMPUTE["none"]
    for ours, expected in zip(outcome(CHECKPOINTS[kind]), outcome(plain), strict=True):
        assert_close(ours, expected, 1e-4)


@pytest.mark.parametrize("run", [REENTRANT, NON_REENTRANT])
def test_two_calls_in_one_checkpoint_keep_their_own_routes(run):
    def gradient(run):
        layer, (x, *_) = tied()
        block = one_ulp_off_in_backward(layer)
        run(lambda x: block(x) + block(x.flip(0)).square(), x).sum().backward()
        return layer.experts.w1.grad

    assert_close(gradient(run), gradient(RECOMPUTE["none"]), 1e-4)


@pytest.mark.parametrize("run", [REENTRANT, NON_REENTRANT])
def test_a_compiled_layer_keeps_its_routes_in_a_recompute(run):
    def gradient(run, wrap):
        layer, (x, *_) = tied()
        run(one_ulp_off_in_backward(wrap(layer)), x).square().sum().backward()
        return layer.experts.w1.grad

    with torch.compiler.set_stance("default"):
        ours = gradient(run, lambda layer: torch.compile(layer, backend="aot_eager", fullgraph=True))
    assert_close(ours, gradient(RECOMPUTE["none"], lambda layer: layer), 1e-4)


def test_a_layer_compiled_without_aot_autograd_is_balanced():
    layer, window = make_layer(balance={"coeff": 0.3}), Window()
    with torch.compiler.set_stance("default"):
        model = torch.compile(lambda *a, **k: layer(*a, **k) + 0 * layer(*a, **k), backend="eager")
        window.drive(Step(layer), model)
    assert_close(layer.router.weight.grad, 2 * window.expected(layer, {"local": 0.3})[0])


@pytest.mark.parametrize("run", [REENTRANT, NON_REENTRANT])
def test_the_routes_that_wait_for_a_recompute_go_with_their_graph(run):
    layer = make_layer()
    calls = []
    layer.router.register_forward_hook(lambda _, __, routes: calls.append(weakref.ref(Call.of(routes.ticket))))
    y = run(layer, randn(9, 12).requires_grad_())
    (first,) = calls
    assert first() is not None
    del y
    gc.collect()
    assert first() is None


def test_a_forward_in_backward_that_repeats_nothing_is_reported(told):
    layer, x = make_layer(), randn(9, 12).requires_grad_()
    y = x.sin()
    y.register_hook(lambda grad: layer(grad).detach())
    y.sum().backward()
    assert "cannot tell which forward" in told.text


@each_scope
@pytest.mark.parametrize("kind", ["none", "reentrant", "non-reentrant"])
def test_two_backwards_through_a_retained_graph_count_once(scope, kind):
    capacity = {"policy": "rank", "factor": 0.25, "max_tokens": 24}
    layer, window = make_layer(balance={"scope": scope, "coeff": 0.3}, capacity=capacity), Window()
    step = Step(layer)
    step.begin()
    y = RECOMPUTE[kind](lambda x: window.forward(layer, 0, x=x), window.x[0, 0].clone().requires_grad_())
    for _ in range(2):
        (0 * y.sum()).backward(retain_graph=True)
    report, (gradient, _, requested) = step.end()[""], window.expected(layer, {scope: 0.3})
    assert_close(layer.router.weight.grad, gradient)
    assert torch.equal(report.requested, requested) and report.kept.sum() == 12


@each_scope
@pytest.mark.parametrize("target", ["input", "experts", "router"])
def test_autograd_grad_does_not_use_up_the_balance_gradient(scope, target):
    layer, window = make_layer(balance={"scope": scope, "coeff": 0.3}), Window()
    step, x = Step(layer), window.x[0, 0].clone().requires_grad_()
    step.begin()
    loss = 0 * window.forward(layer, 0, x=x).sum()
    tensor = {"input": x, "experts": layer.experts.w1, "router": layer.router.weight}[target]
    (returned,) = torch.autograd.grad(loss, tensor, retain_graph=True)
    loss.backward()
    gradient, _, requested = window.expected(layer, {scope: 0.3})
    assert_close(returned, gradient if target == "router" else torch.zeros_like(tensor))
    assert_close(layer.router.weight.grad, gradient)
    assert torch.equal(step.end()[""].requested, requested)


def test_a_backward_into_named_inputs_is_balanced_if_the_router_is_among_them():
    layer, window = make_layer(balance={"coeff": 0.3}), Window()
    step, x = Step(layer), window.x[0, 0].clone().requires_grad_()
    step.begin()
    loss = 0 * window.forward(layer, 0, x=x).sum()
    loss.backward(inputs=[x], retain_graph=True)
    assert not x.grad.any() and not step.calls
    loss.backward(inputs=list(layer.parameters()))
    assert_close(layer.router.weight.grad, window.expected(layer, {"local": 0.3})[0])


@each_scope
@pytest.mark.parametrize("calls", [2, 4])
def test_the_log_shows_what_the_gradient_got_from_further_calls(scope, calls, told):
    layer, window = make_layer(balance={"scope": scope, "coeff": 0.3}), Window()
    step = Step(layer)
    for _ in range(2):
        layer.zero_grad()
        step.begin()
        (0 * sum(window.forward(layer, 0).sum() for _ in range(calls))).backward()
        log = summarize(step.end().values())
    gradient, losses, _ = window.expected(layer, {scope: 0.3})
    assert_close(layer.router.weight.grad, calls * gradient)
    assert_close(log["balance_loss"], losses[scope])
    assert_close(log["balance_loss_weighted"], calls * 0.3 * losses[scope])
    assert told.text.count("called more often than once") == 1


def test_an_ordinary_step_gets_no_notice(told):
    layer = make_layer(balance={"coeff": 0.3}, bias={"rate": 0.1})
    Window(microbatches=3).drive(step := Step(layer), layer, run=NON_REENTRANT)
    assert step.end()[""].calls == 1 and not told.text


@each_scope
def test_a_layer_that_did_not_run_is_in_no_average(scope, tmp_path):
    layers = nn.ModuleList(make_layer(balance={"scope": scope, "coeff": 0.3}) for _ in range(2))
    window, step, monitor = Window(microbatches=2), Step(layers), Monitor(tmp_path, every=1)
    monitor.attach(layers)
    window.drive(step, layers[0])
    loss = window.expected(layers[0], {scope: 0.3})[1][scope]
    assert_close(summarize(step.end().values())["balance_loss"], loss)
    losses = torch.tensor(monitor.end_step(1)["losses"])
    assert losses[1].isnan().all()
    assert_close(losses[0].nansum(), loss)


class LoRA(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Parameter(randn(1, 12)), nn.Parameter(torch.zeros(8, 1))

    def forward(self, weight):
        return weight + self.up @ self.down


FREEZES = {
    "the layer": lambda layer: layer.requires_grad_(False),
    "the router": lambda layer: layer.router.requires_grad_(False),
    "under a LoRA adapter": lambda layer: register_parametrization(
        layer.requires_grad_(False).router, "weight", LoRA()
    ),
}


@pytest.mark.parametrize("kind", ["none", "reentrant"])
@pytest.mark.parametrize("freeze", FREEZES)
def test_a_frozen_router_keeps_its_bias_and_says_so(freeze, kind, told):
    layer = make_layer(bias={"rate": 0.1})
    FREEZES[freeze](layer)
    Window().drive(step := Step(layer), layer, run=RECOMPUTE[kind])
    assert step.end()[""].requested.any() and not layer.get_buffer(BIAS).any()
    assert "with_frozen_router" in told.text


def test_adapters_before_a_frozen_router_still_get_its_balance_gradient():
    adapter, layer, x = nn.Linear(12, 12), make_layer(balance={"coeff": 0.3}).requires_grad_(False), randn(9, 12)
    Step(layer).begin()
    (ours,) = torch.autograd.grad(0 * layer(adapter(x)).sum(), adapter.weight)
    routes = oracle.select(adapter(x).double() @ layer.router.weight.double().T, 2)
    assert_close(ours, torch.autograd.grad(0.3 * oracle.balance_loss(routes.scores, routes.experts), adapter.weight)[0])


@pytest.mark.parametrize("use", ["no_grad", "grad", "eval on the student's output", "monitored"])
def test_a_frozen_reference_model_is_not_counted(use, tmp_path):
    student = make_layer(balance={"coeff": 0.3}, bias={"rate": 0.1})
    reference = copy.deepcopy(student).requires_grad_(False).train("eval" not in use)
    reference.router.balancer.controller = lambda bias, requested, rate: bias + requested / requested.sum()
    both, x = nn.ModuleList([student, reference]), randn(9, 12)
    if use == "monitored":
        Monitor(tmp_path).attach(both)
    step = Step(both)
    step.begin()
    y = student(x)
    with torch.set_grad_enabled(use != "no_grad"):
        target = reference(y if "eval" in use else x)
    (y - target).square().sum().backward()
    routes = oracle.select(x.double() @ student.router.weight.double().T, 2)
    assert_close(summarize(step.end().values())["balance_loss"], oracle.balance_loss(routes.scores, routes.experts))
    assert student.get_buffer(BIAS).any() and not reference.get_buffer(BIAS).any()


@each_scope
def test_a_layer_that_is_trained_in_eval_mode_is_balanced(scope):
    layer, window = (
        make_layer(balance={"scope": scope, "coeff": 0.3}, bias={"rate": 0.1}).eval(),
        Window(microbatches=2),
    )
    gradient, _, requested = window.expected(layer, {scope: 0.3})
    window.drive(step := Step(layer), layer)
    step.end()
    assert_close(layer.router.weight.grad, gradient)
    assert_close(layer.get_buffer(BIAS), oracle.bias_update(torch.zeros(8), requested, 0.1))


def test_a_backward_in_eval_mode_outside_a_step_is_told_that_it_is_not_balanced(told):
    layer = make_layer(balance={"coeff": 0.3}).eval()
    (0 * layer(randn(9, 12)).sum()).backward()
    assert not layer.router.weight.grad.any() and "model.train()" in told.text


def gradient_penalty(function, x):
    (gradient,) = torch.autograd.grad(function(x.requires_grad_()), x, create_graph=True)
    gradient.square().sum().backward()


@pytest.mark.parametrize("score", ["softmax", "my_sigmoid"])
@pytest.mark.parametrize(
    "derivative",
    [
        lambda f, x: torch.autograd.functional.vhp(f, x, x),
        lambda f, x: torch.autograd.functional.jvp(f, x, x),
        gradient_penalty,
    ],
    ids=["vhp", "jvp", "penalty"],
)
def test_a_second_derivative_is_an_error(derivative, score):
    layer = make_layer(score=score)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        derivative(lambda x: layer.router(x).weights.square().sum(), randn(9, 12))


def test_a_first_derivative_with_create_graph_still_works():
    layer, x = make_layer(shared_width=7), randn(9, 12)
    plain, kept = (torch.autograd.grad(layer(x).sum(), list(layer.parameters()), create_graph=c) for c in (False, True))
    for ours, expected in zip(kept, plain, strict=True):
        assert_close(ours, expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_of_a_monitored_layer_in_mid_step_is_a_layer_of_its_own(duplicate, tmp_path):
    layer, window, monitor = (
        make_layer(balance={"coeff": 0.3}, bias={"rate": 0.1}),
        Window(),
        Monitor(tmp_path, every=1),
    )
    monitor.attach(layer)
    gradient, _, requested = window.expected(layer, {"local": 0.3})
    window.drive(step := Step(layer), layer)
    twin = duplicate(layer)
    twin.zero_grad()
    window.drive(own := Step(twin), twin)
    assert torch.equal(own.end()[""].requested, requested) and torch.equal(step.end()[""].requested, requested)
    assert_close(twin.router.weight.grad, gradient)
    assert monitor.end_step(1)["requested"][0].tolist() == requested.tolist()


def test_a_checkpoint_that_calls_its_layer_differently_is_refused():
    layer, lengths = make_layer(), iter([9, 5])
    y = checkpoint(lambda x: layer(x[: next(lengths)]).sum(), randn(9, 12).requires_grad_(), use_reentrant=True)
    with pytest.raises(ValueError, match="same way both times"):
        y.backward()


@pytest.mark.parametrize("use", [Step, lambda model: record_routes(model).__enter__()])
def test_a_model_without_a_router_is_refused(use):
    with pytest.raises(ValueError, match="no moe_plugin MoE layer"):
        use(nn.Linear(1, 1))


def test_a_subclass_may_store_the_config_that_it_was_given():
    layer = make_layer()
    layer.config = copy.copy(layer.config)
    with pytest.raises(ValueError, match="cannot be replaced"):
        layer.config = make_layer(top_k=3).config


def test_a_monitored_layer_compiles_as_one_graph(tmp_path):
    layer, monitor = make_layer(balance={"coeff": 0.3}), Monitor(tmp_path, every=1)
    monitor.attach(layer)
    step = Step(layer)
    step.begin()
    with torch.compiler.set_stance("default"):
        run = torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False), backend="aot_eager", fullgraph=True)
        run(randn(9, 12)).sum().backward()
    requested = step.end()[""].requested
    assert requested.sum() == 18 and monitor.end_step(1)["requested"][0].tolist() == requested.tolist()


def test_a_layer_whose_registered_controller_is_a_lambda_can_be_pickled(monkeypatch):
    monkeypatch.setattr(registry.bias_controllers, "_parts", {})
    registry.bias_controllers.register("constant")(lambda bias, requested, rate: bias + rate)
    layer = pickle.loads(pickle.dumps(make_layer(bias={"rate": 0.5, "controller": "constant"})))
    Window().drive(step := Step(layer), layer)
    step.end()
    assert layer.get_buffer(BIAS).tolist() == [0.5] * 8


@pytest.mark.parametrize(("score", "warned"), [("softmax", True), ("sigmoid", False)])
def test_the_quantile_rule_warns_of_scores_finer_than_its_bins(score, warned, told):
    make_layer(num_experts=128, score=score, bias={"controller": "quantile"})
    assert ("coarse" in told.text) == warned
