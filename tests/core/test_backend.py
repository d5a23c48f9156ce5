"""Which kernels a layer takes, and what happens when one is wrong. A GPU is described; Triton is interpreted."""

import logging

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from moe_plugin import ConfigError, MoE, MoEConfig, Step, backend
from moe_plugin.notices import log_once
from moe_plugin_kernels import table, triton_ops
from moe_plugin_kernels.candidates import PRODUCTS, Shape
from tests.compare import assert_close

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is on only without a GPU")
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
SHAPE = Shape(16, 8, 4, dtype="float32")
TUNED = dict.fromkeys(PRODUCTS, "grouped_mm") | {"down": "triton"}
X = torch.randn(9, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def fresh_process(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caplog.set_level(logging.INFO, "moe_plugin")
    caches = backend.measurement, backend._checked_names, backend._row_backend, backend._histogram_backend, log_once
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def card(monkeypatch):
    def install(name, capability):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)

    install("H100", (9, 0))
    return install


@pytest.fixture
def checked(monkeypatch):
    monkeypatch.setattr(backend, "_checks_kernels", lambda device: True)


def config(**options):
    return MoEConfig(16, 8, 4, 2, 8, **options)


def results(run=lambda layer, x: layer(x), **options):
    torch.manual_seed(0)
    layer, x = MoE(config(**options)), X.clone().requires_grad_()
    y = run(layer, x)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], X)]


def assert_same(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, 1e-5)


@pytest.mark.parametrize(
    ("capability", "shape", "takes", "why"),
    [
        ((9, 0), {}, "grouped_mm", "moe-plugin tune"),
        ((10, 0), {"activation": "gelu"}, "grouped_mm", "moe-plugin tune"),
        ((8, 0), {}, "grouped_mm", "no fast grouped product"),
        ((9, 0), {"experts": 1024}, "torch", "no fast grouped product"),
        ((7, 0), {}, "torch", "older than Ampere"),
        ((9, 0), {"dtype": "float64"}, "torch", "float64"),
    ],
)
def test_without_a_measurement_auto_takes_the_library(card, capability, shape, takes, why):
    card("any", capability)
    choice, reason = backend.choose_kernels(config(), Shape(16, 8, 4)._replace(**shape), GPU)
    assert set(choice.values()) == {takes} and why in reason


def test_auto_takes_what_was_measured_on_this_card_only(card):
    table.store(SHAPE, GPU, table.Entry(TUNED, {}, 1))
    assert backend.choose_kernels(config(), SHAPE, GPU)[0] == TUNED
    card("A100", (8, 0))
    backend.measurement.cache_clear()
    assert backend.summary(backend.choose_kernels(config(), SHAPE, GPU)[0]) == "grouped_mm"


def test_a_named_kernel_comes_before_the_table(card):
    table.store(SHAPE, GPU, table.Entry(TUNED, {}, 1))
    assert backend.choose_kernels(config(kernels={"x_grad": "torch"}), SHAPE, GPU)[0] == TUNED | {"x_grad": "torch"}


def test_a_table_that_appears_during_a_run_changes_nothing(caplog):
    results()
    table.store(SHAPE, CPU, table.Entry(TUNED, {}, 1))
    assert backend.kernels_for(config(), SHAPE, 3, X).down == "torch"
    assert caplog.text.count("experts=auto takes torch: the model is not on a GPU.") == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is on only without a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_interpreters_bfloat16_comes_with_a_warning(caplog, dtype):
    backend.row_backend(config(experts="triton"), X.to(dtype))
    assert ("multiplies bfloat16 wrongly" in caplog.text) == (dtype == torch.bfloat16)


def test_one_option_turns_all_triton_off(card):
    table.store(SHAPE, GPU, table.Entry(TUNED, {}, 1))
    assert backend.summary(backend.choose_kernels(config(triton=False), SHAPE, GPU)[0]) == "grouped_mm"
    on_gpu = type("OnGpu", (), {"is_cuda": True, "device": GPU, "dtype": torch.bfloat16})
    assert backend.row_backend(config(triton=False), on_gpu) == "torch"
    on_gpu.dtype = torch.float32
    assert backend.histogram_backend(config(triton=False), on_gpu, on_gpu, "sigmoid", 1000) == "torch"


@pytest.mark.parametrize("options", [{"experts": "grouped_mm"}, {"kernels": TUNED}])
def test_a_layer_runs_on_a_named_choice(options, monkeypatch):
    expected, calls, product = results(), [], torch.nn.functional.grouped_mm
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", lambda *a, **k: calls.append(1) or product(*a, **k))
    assert_same(results(**options), expected)
    assert len(calls) == 6 - ("kernels" in options)


@pytest.mark.parametrize(
    ("options", "dtype", "message"),
    [
        ({"kernels": {"down": "grouped"}}, torch.float32, "kernels.down='grouped' is unknown. Did you mean grouped_mm"),
        ({"kernels": {"down": "triton"}, "triton": False}, torch.float32, "contradicts triton=false"),
        ({"experts": "grouped_mm"}, torch.float64, "experts=grouped_mm cannot run, since the model is in float64"),
    ],
)
def test_a_choice_that_cannot_run_is_refused(options, dtype, message):
    with pytest.raises(ConfigError, match=message):
        MoE(config(**options)).to(dtype)(X.to(dtype))


def miscomputing(operation):
    return lambda *arguments: operation(*arguments) * 1.01


def uncompilable(operation):
    def fail(*arguments):
        raise RuntimeError("ptxas failed")

    return fail


@pytest.mark.parametrize(("spoil", "why"), [(miscomputing, "differs from its twin"), (uncompilable, "ptxas failed")])
def test_under_auto_a_bad_product_falls_back_with_a_warning(checked, monkeypatch, caplog, spoil, why):
    table.store(SHAPE, CPU, table.Entry(TUNED, {}, 1))
    monkeypatch.setattr(triton_ops, "project", spoil(triton_ops.project))
    assert_same(results(), results(experts="torch"))
    (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert warning.startswith("down takes torch") and why in warning


@pytest.mark.parametrize(
    ("options", "operation", "message"),
    [
        ({"experts": "triton"}, "project", "experts=triton cannot run, since triton for down differs"),
        ({"experts": "triton"}, "route_backward", "experts=triton cannot run, since Triton's route_backward differs"),
        ({"kernels": {"x_grad": "triton"}}, "project", "kernels.x_grad=triton cannot run"),
    ],
)
def test_a_bad_kernel_that_was_named_is_an_error(checked, monkeypatch, options, operation, message):
    monkeypatch.setattr(triton_ops, operation, miscomputing(getattr(triton_ops, operation)))
    with pytest.raises(ConfigError, match=message):
        results(**options)


def test_under_auto_a_bad_row_kernel_falls_back_with_a_warning(checked, monkeypatch, caplog):
    monkeypatch.setattr(backend, "against_triton", lambda device, dtype: None)
    monkeypatch.setattr(triton_ops, "sum_rows", miscomputing(triton_ops.sum_rows))
    assert backend._row_backend(False, CPU, torch.float32, 16, 4, 2, "softmax") == "torch"
    assert "sum_rows differs" in caplog.text


def test_the_router_is_checked_with_the_layers_own_score(checked, monkeypatch):
    sound = triton_ops.route_backward
    monkeypatch.setattr(
        triton_ops, "route_backward", lambda *given: sound(*given) * (1 + (given[-1].score == "sigmoid"))
    )
    assert backend.row_backend(config(experts="triton"), X) == "triton"
    with pytest.raises(ConfigError, match="route_backward differs"):
        backend.row_backend(config(experts="triton", score="sigmoid"), X)


@pytest.mark.parametrize("spoil", [lambda counts: counts.roll(1, 1), lambda counts: counts.clamp(max=1)])
def test_a_bad_histogram_falls_back_or_if_named_is_an_error(checked, monkeypatch, caplog, spoil):
    sound = triton_ops.count_needed_biases
    monkeypatch.setattr(backend, "against_triton", lambda device, dtype: None)
    monkeypatch.setattr(triton_ops, "count_needed_biases", lambda *arguments: spoil(sound(*arguments)))
    assert backend._histogram_backend(False, CPU, 4, 2, "sigmoid", 1000) == "torch"
    assert "The quantile rule takes torch" in caplog.text
    layer = MoE(config(experts="triton", bias={"controller": "quantile"}))
    Step(layer).begin()
    with pytest.raises(ConfigError, match="count_needed_biases differs"):
        layer.router(X).weights.sum().backward()


def test_the_check_leaves_the_generator_and_selective_checkpointing_alone(checked):
    def recomputed(layer, x):
        def policy(context, operator, *arguments, **options):
            saved = operator is torch.ops.aten._grouped_mm.default
            return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

        state = torch.get_rng_state()
        y = checkpoint(layer, x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(policy))
        assert torch.equal(torch.get_rng_state(), state)
        return y

    assert_same(results(recomputed, experts="grouped_mm"), results())
