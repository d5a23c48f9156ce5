import pytest
import torch
from torch import nn

from moe_plugin import ConfigError, Step
from moe_plugin.balancing.step import summarize
from tests import oracle
from tests.compare import assert_close
from tests.core.reference import expected_layer, make_layer, randn, select, wide_weights
from tests.core.window import Window

EXACT = {"scope": "exact_global", "coeff": 0.5}


def test_a_hand_written_loop_gives_the_gradient_of_task_plus_balance():
    layer, xs = make_layer(shared_width=7, balance=EXACT), randn(3, 9, 12)
    step = Step(layer)
    step.begin(microbatches=3)
    with step.prepass():
        for x in xs:
            layer(x)
    for x in xs:
        (layer(x).square().mean() / 3).backward()
    weights, x = wide_weights(layer), xs.double().flatten(0, 1)
    routes = select(layer.config, weights, x)
    task = expected_layer(layer.config, weights, [x], [torch.ones(27, dtype=torch.bool)]).outputs[0].square().mean()
    (task + 0.5 * oracle.balance_loss(routes.scores, routes.experts)).backward()
    for name, parameter in layer.named_parameters():
        assert_close(parameter.grad, weights[name].grad, name=name)


def test_training_can_follow_a_step_in_inference_mode():
    layer, x = make_layer(balance=EXACT), randn(9, 12)
    step = Step(layer)
    with torch.inference_mode():
        step.begin()
        layer(x)
        step.end()
    step.begin()
    layer(x).sum().backward()
    assert step.end()[""].requested.sum() == 18


def test_the_prepass_sees_the_dropout_of_the_real_pass():
    layer, xs, inputs = make_layer(balance=EXACT), randn(3, 9, 12), []
    model = nn.Sequential(nn.Dropout(0.5), layer)
    step = Step(model)
    torch.manual_seed(0)
    step.begin(3)
    with step.prepass():
        for x in xs:
            model(x)
    layer.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0].double()))
    for x in xs:
        (0 * model(x).sum()).backward()
    weights = wide_weights(layer)
    routes = select(layer.config, weights, torch.cat(inputs))
    (0.5 * oracle.balance_loss(routes.scores, routes.experts)).backward()
    assert_close(layer.router.weight.grad, weights["router.weight"].grad)


def test_a_prepass_inside_autocast_leaves_every_weight_its_gradient():
    model, x = nn.Sequential(nn.Linear(12, 12), make_layer(shared_width=7, balance=EXACT)), randn(9, 12)
    step = Step(model)
    step.begin(2)
    with torch.autocast("cpu", torch.bfloat16):
        with step.prepass():
            model(x)
        y = model(x)
    y.sum().backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []


def test_exact_global_needs_its_prepass_only_with_several_microbatches():
    layer = make_layer(balance=EXACT)
    step = Step(layer)
    step.begin(1)
    assert not step.needs_prepass
    step.begin(2)
    assert step.needs_prepass
    with pytest.raises(ConfigError, match="needs a routing prepass"):
        for _ in range(2):
            layer(randn(9, 12)).sum().backward()


@pytest.mark.parametrize("options", [{"balance": EXACT}, {"bias": {"rate": 0.1}}, {"z_loss_coeff": 0.1}])
def test_balancing_that_nothing_drives_is_refused(options):
    with pytest.raises(ConfigError, match="nothing drives it"):
        make_layer(**options)(randn(9, 12)).sum().backward()


def test_a_missing_end_is_refused():
    layer = make_layer()
    step = Step(layer)
    Window().drive(step, layer)
    with pytest.raises(ConfigError, match="before the last step ended"):
        step.begin()
    with pytest.raises(ConfigError, match="microbatches=0"):
        step.begin(0)


def test_validation_and_stray_forwards_leave_no_trace():
    def run(interrupted):
        capacity = {"policy": "rank", "factor": 0.5, "max_tokens": 24}
        layer = make_layer(balance={"scope": "online_global", "coeff": 1}, bias={"rate": 0.1}, capacity=capacity)
        step, other = Step(layer), randn(24, 12, seed=5)

        def forward(function, x):
            if interrupted:
                with torch.inference_mode():
                    layer(other)
                layer(other)
                torch.autograd.grad(layer.eval()(other).sum(), layer.router.weight)
                layer.train()
            return function(x)

        for _ in range(2):
            Window(microbatches=2).drive(step, layer, run=forward)
            report = step.end()[""]
        return report.requested, report.kept, *report.losses.values(), layer.router.balancer.bias

    assert all(map(torch.equal, run(True), run(False)))


def test_an_overflow_does_not_reach_the_next_step():
    layer = make_layer(balance={"scope": "online_global", "coeff": 1}, z_loss_coeff=1, bias={"rate": 0.1})
    step, window = Step(layer), Window(microbatches=2)
    window.drive(step, layer, run=lambda function, x: function(x * torch.inf))
    step.end(skipped=True)
    layer.zero_grad()
    gradient, losses, _ = window.expected(layer, {"online_global": 1, "z": 1})
    window.drive(step, layer)
    assert_close(step.end()[""].losses["z"], losses["z"])
    assert_close(layer.router.weight.grad, gradient)


def test_schedules_are_read_at_the_step_number():
    layer = make_layer(balance={"coeff": [[1, 0], [3, 0.4]]}, z_loss_coeff=[[0, 0.3], [3, 0]])
    step, window = Step(layer), Window()
    for number, coeff, z in [(None, 0, 0.3), (None, 0, 0.2), (None, 0.2, 0.1), (90, 0.4, 0), (1, 0, 0.2)]:
        layer.zero_grad()
        window.drive(step, layer, number=number)
        assert step.end()[""].coefficients == pytest.approx({"local": coeff, "z": z})
        assert_close(layer.router.weight.grad, window.expected(layer, {"local": coeff, "z": z})[0])


def test_the_summary_of_two_model_chunks():
    options = {"balance": {"coeff": 0.5, "extra": [{"scope": "instance", "coeff": 0.1}]}, "z_loss_coeff": 0.01}
    layers = [make_layer(**options, capacity={"policy": "rank", "factor": f, "max_tokens": 8}) for f in (0.5, 1)]
    layers[0].router.weight.data.zero_()  # Uniform scores, and every route goes to two experts.
    step, x = Step(layers), randn(8, 12)
    step.begin()
    sum(layer(x).sum() for layer in layers).backward()
    metrics = summarize(step.end().values())
    routes = select(layers[1].config, wide_weights(layers[1]), x.double())
    total = 1 + oracle.balance_loss(routes.scores, routes.experts).item()
    z = sum(oracle.z_loss(x @ layer.router.weight.T).item() for layer in layers)
    assert {name: value.item() for name, value in metrics.items()} == pytest.approx(
        {
            "imbalance": 4,
            "drop_rate": 1 / 4,
            "balance_loss": total / 2,
            "balance_loss_weighted": 0.5 * total,
            "balance_loss_instance": total / 2,
            "balance_loss_instance_weighted": 0.1 * total,
            "z_loss": z / 2,
            "z_loss_weighted": 0.01 * z,
        }
    )


def test_a_step_of_a_dense_model_reports_nothing():
    step = Step({})
    step.begin(2)
    assert summarize(step.end().values()) == {}


@pytest.mark.parametrize("mechanism", [{"balance": {"coeff": 1}}, {"bias": {"rate": 0.005}}])
def test_each_mechanism_evens_out_a_skewed_start(mechanism):
    layer, imbalance = make_layer(**mechanism), []
    step = Step(layer)
    for number in range(80):
        layer.zero_grad()
        step.begin()
        (0 * layer(randn(512, 12, seed=number) + 1.5).sum()).backward()
        layer.router.weight.data -= 0.1 * layer.router.weight.grad
        imbalance.append(summarize(step.end().values())["imbalance"])
    assert imbalance[0] > 2 and max(imbalance[-10:]) < 1.6
