"""`experts=auto` beside Transformer Engine's grouped experts, and what the dry run says of it."""

import pytest
import torch
import torch.nn.functional as F

from moe_plugin import backend
from moe_plugin.megatron import config_from_megatron
from moe_plugin.megatron.adoption.choice import adopt
from moe_plugin.megatron.adoption.experts import tuning_shape
from moe_plugin.megatron.adoption.support import resolve
from moe_plugin.megatron.adoption.verdict import describe
from moe_plugin_kernels import table
from moe_plugin_kernels.candidates import PRODUCTS
from tests.megatron.test_support import megatron

ENGINE = {"moe_grouped_gemm": True, "transformer_impl": "transformer_engine", "params_dtype": torch.bfloat16}


@pytest.fixture(autouse=True)
def an_h100(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    backend.measurement.cache_clear()
    yield
    backend.measurement.cache_clear()


def experts_line(config, *arguments, **options):
    (line,) = [
        line for line in describe(adopt(config, *arguments, **options), config).splitlines() if "  experts " in line
    ]
    return line.split(maxsplit=1)[1]


@pytest.mark.parametrize("activation", [F.silu, F.gelu])
def test_without_a_measurement_the_engines_experts_stay(activation):
    config = megatron(**ENGINE, activation_func=activation)
    assert adopt(config).options.experts == "megatron" and adopt(config).ours == ["router", "dispatcher"]
    assert resolve(config_from_megatron(config), config).experts == "megatron"
    assert experts_line(config).startswith("Transformer Engine's") and "moe-plugin tune" in experts_line(config)


@pytest.mark.parametrize(
    ("layer_ms", "says"),
    [
        ({"ours": 1.0, "transformer_engine": 1.1}, "ours (triton), since the tuner measured"),
        ({"ours": 1.1, "transformer_engine": 1.0}, "Transformer Engine's, since they measured faster"),
        ({"ours": 1.0, "megatron": 9.0}, "Transformer Engine's, since ours have not been timed beside them"),
    ],
)
def test_a_measurement_decides(layer_ms, says):
    config = megatron(**ENGINE)
    entry = table.Entry(dict.fromkeys(PRODUCTS, "triton"), layer_ms, 1)
    table.store(tuning_shape(config_from_megatron(config), config), torch.device("cuda", 0), entry)
    assert experts_line(config).startswith(says)


def test_a_job_without_them_takes_the_librarys_products():
    assert experts_line(megatron(**ENGINE | {"moe_grouped_gemm": False})).startswith("ours (grouped_mm), since")


def test_a_run_that_saved_with_our_experts_keeps_them():
    assert experts_line(megatron(**ENGINE), keep_ours=True).startswith("ours (grouped_mm)")


@pytest.mark.parametrize("changes", [{"experts": "triton"}, {"kernels": dict.fromkeys(PRODUCTS, "triton")}])
def test_named_kernels_replace_them(changes):
    assert experts_line(megatron(**ENGINE), changes) == "ours (triton)"
