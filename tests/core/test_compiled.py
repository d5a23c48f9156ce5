"""The layer as one `torch.compile` graph, which nothing that changes during training compiles again."""

import contextlib
import copy
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moe_plugin import ConfigError, Step, record_routes, replay_routes
from moe_plugin.diagnostics import Monitor
from tests import oracle
from tests.compare import assert_close
from tests.core.reference import BIAS, expected_layer, make_layer, randn, wide_weights
from tests.core.window import Window

each_compiler = pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
EVERYTHING = {
    "shared_width": 7,
    "score": "sigmoid",
    "num_groups": 4,
    "group_top_k": 2,
    "balance": {
        "scope": "online_global",
        "coeff": [[0, 0.1], [4, 0.5]],
        "extra": [{"scope": "instance", "coeff": 0.2}],
    },
    "z_loss_coeff": [[0, 0.04], [4, 0]],
    "bias": {"rate": [[0, 0.05], [4, 0.01]]},
    "capacity": {"policy": "expert", "factor": 0.5, "max_tokens": 48},
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch.compiler.set_stance("default"):  # Megatron on a CPU turns compiling off for the process.
        yield


def compiled(function, compiler="aot_eager", dynamic=True):
    return torch.compile(function, backend=compiler, fullgraph=True, dynamic=dynamic)


def compiling_only_if(allowed):
    return contextlib.nullcontext() if allowed else torch.compiler.set_stance("fail_on_recompile")


@each_compiler
def test_one_graph_serves_every_step_token_count_and_layer(compiler):
    layers = [make_layer(**EVERYTHING)]
    layers.append(copy.deepcopy(layers[0]))
    for number, (layer, length) in enumerate([(layers[0], 13), (layers[0], 9), (layers[1], 5), (layers[0], 11)]):
        step, weights = Step(layer), wide_weights(layer)
        x = randn(2, 3, length, 12, seed=number)  # two microbatches of three sequences
        padding, documents = x[..., 0] > 1, (x[..., 1] > 0.8).cumsum(-1)
        inputs = [[part.clone() for part in parts] for parts in zip(x, padding, documents, strict=True)]
        layer.zero_grad()
        step.begin(2, loss_scale=8.0**number, number=number)
        with compiling_only_if(number == 0):
            run = compiled(layer, compiler)
            # Both forwards come first, as in a pipeline.
            outputs = [run(a.requires_grad_(), padding_mask=b, document_ids=c) for a, b, c in inputs]
            for y in outputs:
                (y.square().sum() * 8.0**number / 2).backward()
        report = step.end()[""]

        wide = x.double().requires_grad_()
        wants = [
            expected_layer(layer.config, weights, [part.flatten(0, 1)], [~mask.flatten()])
            for part, mask in zip(wide, padding, strict=True)
        ]
        logits = wide.flatten(0, 2) @ weights["router.weight"].T
        routes = oracle.select(logits, 2, "sigmoid", weights[BIAS], 4, 2)
        microbatch, sequence, _ = torch.meshgrid(*map(torch.arange, padding.shape), indexing="ij")
        fields = 0 * sequence, 0 * sequence, microbatch, sequence * length + documents, ~padding
        places = oracle.Places(*(field.flatten() for field in fields))
        losses = {
            scope: oracle.balance_objective(scope, routes.scores, routes.experts, places)
            for scope in ("online_global", "instance")
        } | {"z": oracle.z_objective(logits, places)}
        coefficients = {"online_global": 0.1 + 0.1 * number, "instance": 0.2, "z": 0.04 - 0.01 * number}
        task = sum(want.outputs[0].square().sum() for want in wants) / 2
        (8.0**number * (task + sum(coefficients[term] * loss for term, loss in losses.items()))).backward()

        assert_close(torch.stack([a.grad for a, _, _ in inputs]), wide.grad)
        for name, parameter in layer.named_parameters():
            assert_close(parameter.grad, weights[name].grad, name=name)
        for term, loss in losses.items():
            assert_close(report.losses[term], loss, name=term)
        requested, kept = sum(want.requested[0] for want in wants), sum(want.kept[0] for want in wants)
        assert torch.equal(report.requested, requested) and torch.equal(report.kept, kept)
        assert number or kept.sum() < requested.sum()
        assert_close(layer.get_buffer(BIAS), oracle.bias_update(weights[BIAS], requested, 0.05 - 0.01 * number))


def test_the_prepass_is_one_more_graph():
    layer = make_layer(balance={"scope": "exact_global", "coeff": 0.5})
    step, run = Step(layer), compiled(layer, dynamic=False)
    for number, microbatches in enumerate([2, 3, 1]):
        window = Window(microbatches=microbatches, seed=number)
        layer.zero_grad()
        with compiling_only_if(number == 0):
            window.drive(step, run)
        step.end()
        assert_close(layer.router.weight.grad, window.expected(layer, {"exact_global": 0.5})[0])
    with pytest.raises(ConfigError, match="nothing drives it"):
        window.forward(run, 0, x=window.x[0, 0].clone().requires_grad_()).sum().backward()


@each_compiler
def test_a_frozen_router_steers_the_bias_if_asked_to(compiler):
    layer = make_layer(bias={"rate": 0.05, "with_frozen_router": True})
    layer.router.requires_grad_(False)
    step = Step(layer)
    step.begin()
    compiled(layer, compiler, dynamic=False)(randn(23, 12)).sum().backward()
    assert step.end()[""].requested.sum() == 46 and layer.router.balancer.bias.any()


@each_compiler
@pytest.mark.parametrize("experts", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
def test_main_grad_takes_every_microbatch_and_megatrons_hook_is_content(compiler, experts):
    if experts == "triton" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is on only without a GPU")
    layer, fired = make_layer(experts=experts), []
    layer.experts.forward = functools.partial(layer.experts.forward, main_grad=True)

    def hook(weight, *_):
        """What Megatron's DDP requires under overlapped reduction."""
        assert weight.grad is not None and weight.grad_added_to_main_grad and not weight.grad.to_dense().any()
        weight.grad, weight.grad_added_to_main_grad = None, False
        fired.append(weight)

    accumulators = []
    for weight in layer.experts.parameters():
        weight.main_grad = torch.zeros_like(weight)
        accumulators.append(weight.expand_as(weight).grad_fn.next_functions[0][0])
        accumulators[-1].register_hook(functools.partial(hook, weight))
    run, weights, xs = compiled(layer, compiler), wide_weights(layer), [randn(n, 12, seed=n) for n in (9, 14, 5)]
    outputs = [run(xs[0])]
    with compiling_only_if(False):
        for y in [*outputs, run(xs[1])]:
            y.square().sum().backward()
        run(xs[2]).square().sum().backward()
    want = expected_layer(layer.config, weights, [torch.cat(xs).double()], [torch.ones(28, dtype=torch.bool)])
    want.outputs[0].square().sum().backward()
    assert len(fired) == 6
    for name, weight in layer.named_parameters():
        assert_close(getattr(weight, "main_grad", weight.grad), weights[name].grad, name=name)


@each_compiler
def test_two_equal_calls_in_one_graph_both_count(compiler):
    layer, x = make_layer(balance={"coeff": 0.1}, capacity=EVERYTHING["capacity"] | {"factor": 0.2}), randn(18, 12)
    layer.experts.forward = functools.partial(layer.experts.forward, main_grad=True)
    for weight in layer.experts.parameters():
        weight.main_grad = torch.zeros_like(weight)
    step, weights = Step(layer), wide_weights(layer)
    step.begin()
    compiled(lambda x: layer(x) + layer(x), compiler, dynamic=False)(x).sum().backward()
    report = step.end()[""]
    want = expected_layer(layer.config, weights, [x.double()], [torch.ones(18, dtype=torch.bool)])
    (2 * want.outputs[0]).sum().backward()
    assert want.kept.sum() < want.requested.sum()
    assert torch.equal(report.requested, 2 * want.requested[0]) and torch.equal(report.kept, 2 * want.kept[0])
    for name, weight in layer.experts.named_parameters("experts"):
        assert_close(weight.main_grad, weights[name].grad, name=name)


@pytest.mark.slow
@each_compiler
@pytest.mark.parametrize("watcher", ["monitor", "replay"])
def test_what_breaks_the_graph_is_still_right(compiler, watcher, tmp_path):
    def history(compile_it):
        layer, x = make_layer(**EVERYTHING), randn(2, 3, 9, 12)
        run, step, around = torch.compile(layer, backend=compiler) if compile_it else layer, Step(layer), None
        monitor = Monitor(tmp_path / str(compile_it), every=1)
        if watcher == "monitor":
            monitor.attach(layer)
            monitor.open()
        else:
            with record_routes(layer) as routes, torch.no_grad():
                run(x[1]), run(x[0])
            around = replay_routes(layer, routes)
        step.begin(2)
        with around or contextlib.nullcontext():
            for batch in x:
                run(batch).sum().backward()
        report = step.end()[""]
        results = [layer.router.weight.grad, report.requested, report.kept]
        if watcher == "monitor":
            watched = monitor.end_step(1)
            results += [torch.tensor(watched[name]) for name in ("margin", "sum_p2", "imbalance", "drop_rate")]
        return results

    for ours, eager in zip(history(True), history(False), strict=True):
        assert_close(ours, eager)


@pytest.mark.slow
@each_compiler
@pytest.mark.parametrize("variant", ["recompute", "autocast", "inference", "fair", "gelu"])
def test_variants_equal_eager(compiler, variant):
    options = {
        "fair": {"capacity": EVERYTHING["capacity"] | {"order": "fair"}},
        "gelu": {"activation": "gelu"},
        "recompute": {"merge": "width_proportional"},
    }

    def history(compile_it):
        layer = make_layer(**EVERYTHING | options.get(variant, {})).train(variant != "inference")
        run = functools.partial(checkpoint, layer, use_reentrant=False) if variant == "recompute" else layer
        run, step = compiled(run, compiler) if compile_it else run, Step(layer)
        step.begin()
        with torch.autocast("cpu", enabled=variant == "autocast"), torch.inference_mode(variant == "inference"):
            y = run(randn(3, 9, 12))
        gradients = torch.autograd.grad(y.sum(), list(layer.parameters())) if y.requires_grad else ()
        report = step.end()[""]
        return y, *gradients, report.requested, report.kept, layer.get_buffer(BIAS)

    for ours, eager in zip(history(True), history(False), strict=True):
        assert_close(ours, eager, 2**-6 if variant == "autocast" else 1e-5)
