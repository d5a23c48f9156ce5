"""No setting of Megatron's is ignored, and no harmless one refused."""

import dataclasses
import logging
from pathlib import Path

import megatron.core as megatron_core
import pytest
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig

from moe_plugin import ConfigError, MoEConfig
from moe_plugin.megatron import config_from_megatron
from moe_plugin.megatron.adoption.review import unreviewed_fields
from moe_plugin.megatron.adoption.support import resolve
from moe_plugin.megatron.compat import versions
from moe_plugin.notices import log_once

FIELDS = {field.name for field in dataclasses.fields(TransformerConfig)}
REFUSED = {
    "batch_invariant_mode": True,
    "moe_megakernel_backend": "mok",
    "moe_router_score_function": "tanh",
    "moe_shortcut_connection": True,
    "moe_virtual_expert_load_balance": True,
    "transformer_impl": "inference_optimized",
}
BOTH = {"moe_paged_stash": True}
NEED_STOCK = {
    "dispatcher": BOTH
    | {
        "moe_expert_capacity_factor": 1.0,
        "moe_expert_rank_capacity_factor": 1.0,
        "moe_token_dispatcher_type": "flex",
        "overlap_moe_expert_parallel_comm": True,
    },
    "experts": BOTH
    | {
        "activation_func": F.tanh,
        "fp4": "e2m1",
        "fp8": "hybrid",
        "moe_mlp_glu_interleave_size": 32,
        "moe_ncclep_zero_copy": True,
        "moe_single_grouped_weight": True,
        "quant_recipe": "a recipe",
        "use_kitchen": True,
    },
}
LAPSING = ("moe_permute_fusion", "moe_router_aux_loss_fusion", "moe_router_fusion", "moe_use_grouped_tensor")
LAPSING += ("moe_pad_experts_for_cuda_graph_inference", "moe_router_padding_for_quantization")


def megatron(**settings):
    """Most of these settings need a GPU library to pass Megatron's validation, so they are set after it."""
    shape = {"num_moe_experts": 4, "moe_ffn_hidden_size": 8, "moe_shared_expert_intermediate_size": 8}
    glu = {"activation_func": F.silu, "gated_linear_unit": True, "add_bias_linear": False}
    config = TransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=2, **shape, **glu)
    vars(config).update(settings)
    return config


def options(**changes):
    return MoEConfig(16, 8, 4, 2, 8, **changes)


@pytest.fixture
def log(caplog):
    log_once.cache_clear()
    caplog.set_level(logging.INFO, "moe_plugin")
    return caplog


def test_every_moe_setting_of_this_version_has_been_reviewed():
    assert unreviewed_fields(megatron()) == []


@pytest.mark.parametrize(("value", "warnings"), [(1, 0), (2, 1)])
def test_an_unreviewed_setting_is_warned_of_unless_it_has_its_default(value, warnings, log):
    newer = dataclasses.make_dataclass("Newer", [("moe_novelty", int, 1)], bases=(TransformerConfig,))
    config = megatron(moe_novelty=value)
    config.__class__ = newer
    resolve(options(), config)
    assert [line for line in log.messages if "moe_novelty=2" in line] == log.messages
    assert len(log.messages) == warnings


def test_a_newer_version_is_warned_of(log, monkeypatch):
    monkeypatch.setattr(versions, "_RELEASE", (0, 99))
    resolve(options(), megatron())
    assert len(log.messages) == 1 and "is newer than 0.21" in log.messages[0]


def test_sqrtsoftplus_is_translated():
    derived = config_from_megatron(megatron(moe_router_score_function="sqrtsoftplus"))
    assert (derived.score, derived.normalize) == ("sqrtsoftplus", True)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.1, "moe_router_topk_scaling_factor": 2.0},
        {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True},
        {"moe_grouped_gemm": True, "bias_activation_fusion": True, "deterministic_mode": True},
        {"fine_grained_activation_offloading": True, "offload_modules": ["core_attn"]},
        {"cuda_graph_impl": "local", "cuda_graph_scope": ["attn"], "cuda_graph_modules": ["attn"]},
        {"mlp_chunks_for_training": 2},
    ],
)
def test_harmless_settings_keep_our_parts_in_silence(settings, log):
    config = megatron(**settings)
    assert resolve(config_from_megatron(config), config) == config_from_megatron(config)
    assert not log.messages


@pytest.mark.parametrize("name", [name for name in REFUSED if name in FIELDS])
def test_what_our_router_cannot_do_is_refused_by_name(name):
    with pytest.raises(ConfigError, match=name):
        resolve(options(z_loss_coeff=0.1), megatron(**{name: REFUSED[name]}))


@pytest.mark.parametrize(("part", "name"), [(p, n) for p, names in NEED_STOCK.items() for n in names if n in FIELDS])
def test_auto_gives_way_once_and_a_choice_is_refused(part, name, log):
    config, other = megatron(**{name: NEED_STOCK[part][name]}), "experts" if part == "dispatcher" else "dispatcher"
    for _ in range(2):
        resolved = resolve(options(), config)
    assert (getattr(resolved, part), getattr(resolved, other)) == ("megatron", "megatron" if name in BOTH else "auto")
    assert sum(line.startswith(f"{part}=auto takes megatron") and name in line for line in log.messages) == 1
    with pytest.raises(ConfigError, match=f"{name}.*set {part}=megatron"):
        resolve(options(**{part: "alltoall" if part == "dispatcher" else "torch"}), config)


@pytest.mark.parametrize(
    "settings",
    [
        {"activation_func": F.gelu, "use_te_activation_func": True},
        {"glu_linear_offset": 1.0, "bias_activation_fusion": True},  # Stock's fused SwiGLU ignores the offset.
    ],
)
def test_pairs_of_settings_that_need_stock_experts(settings):
    config = megatron(**settings)
    assert resolve(config_from_megatron(config), config).experts == "megatron"


@pytest.mark.parametrize("named", [{}, {"activation_clamp": 7.0}])
def test_a_clamped_activation_keeps_our_experts(named):
    resolved = resolve(options(**named), megatron(activation_func_clamp_value=7.0))
    assert (resolved.experts, resolved.activation_clamp) == ("auto", 7.0)


@pytest.mark.parametrize("name", [name for name in LAPSING if name in FIELDS])
def test_tuning_of_a_replaced_part_is_logged(name, log):
    resolve(options(), megatron(**{name: True}))
    assert any(name in line and "no effect" in line for line in log.messages)


@pytest.mark.skipif("moe_ep_invariant_combine" not in FIELDS, reason="needs Megatron 0.21")
@pytest.mark.parametrize(
    ("name", "needed"),
    [("moe_ep_invariant_combine", "batch_invariant_mode"), ("moe_training_matches_inference", "transformer_impl")],
)
def test_some_settings_come_only_with_one_that_holds_our_parts_back(name, needed):
    assert needed in REFUSED
    with pytest.raises(ValueError, match=f"{name} requires {needed}"):
        dataclasses.replace(megatron(), **{name: True})


def test_megatron_only_declares_use_inference_optimized_layers():
    sources = Path(megatron_core.__file__).parent.rglob("*.py")
    assert sum(path.read_bytes().count(b"use_inference_optimized_layers") for path in sources) == 1


def test_superseded_mathematics_is_logged(log):
    resolve(options(), megatron(moe_aux_loss_coeff=0.1, moe_z_loss_coeff=0.1))
    assert log.messages == ["The MoEConfig takes the place of Megatron's moe_aux_loss_coeff, moe_z_loss_coeff."]


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({}, {"moe_router_topk": 3}, "top_k=2 differs from Megatron's moe_router_topk=3"),
        ({}, {"moe_shared_expert_gate": True}, "moe_shared_expert_gate"),
        ({}, {"activation_func": F.gelu}, "geglu"),
        ({"activation_clamp": 10.0}, {"activation_func_clamp_value": 7.0}, "differs from the 7.0"),
        ({"capacity": {"policy": "rank"}}, {"moe_expert_capacity_factor": 1.0}, "set capacity.policy=dropless"),
        ({"merge": "equal_branch_mass", "dispatcher": "megatron"}, {"moe_shared_expert_overlap": True}, "unscaled"),
    ],
)
def test_contradictions_are_refused(ours, theirs, message):
    with pytest.raises(ConfigError, match=message):
        resolve(options(**ours), megatron(**theirs))


def test_a_config_that_cannot_be_translated_is_refused():
    with pytest.raises(ConfigError, match="num_moe_experts is not set"):
        config_from_megatron(megatron(num_moe_experts=None))
    with pytest.raises(ConfigError, match="initialize_model_parallel first"):
        config_from_megatron(megatron(moe_router_load_balancing_type="global_aux_loss", moe_aux_loss_coeff=0.1))
