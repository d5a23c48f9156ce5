"""No setting of Megatron's is ignored, and no harmless one refused."""

import dataclasses
import logging

import pytest
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig

from moe_plugin import ConfigError, MoEConfig
from moe_plugin.megatron import config_from_megatron
from moe_plugin.megatron.adoption.support import resolve
from moe_plugin.notices import log_once

FIELDS = {field.name for field in dataclasses.fields(TransformerConfig)}
REFUSED = {
    "batch_invariant_mode": True,
    "cuda_graph_impl": "local",
    "init_model_with_meta_device": True,
    "mlp_chunks_for_training": 2,
    "moe_enable_routing_replay": True,
    "moe_megakernel_backend": "mok",
    "moe_num_hash_layers": 1,
    "moe_router_force_biased": 0.5,
    "moe_router_load_balancing_type": "sinkhorn",
    "moe_router_score_function": "sqrtsoftplus",
    "moe_shortcut_connection": True,
    "moe_training_matches_inference": True,
    "moe_virtual_expert_load_balance": True,
    "transformer_impl": "inference_optimized",
}
BOTH = {"moe_latent_size": 8, "moe_paged_stash": True, "overlap_moe_expert_parallel_comm": True}
NEED_STOCK = {
    "dispatcher": BOTH
    | {
        "moe_ep_invariant_combine": True,
        "moe_expert_capacity_factor": 1.0,
        "moe_expert_rank_capacity_factor": 1.0,
        "moe_pad_experts_for_cuda_graph_inference": True,
        "moe_router_padding_for_quantization": True,
        "moe_token_dispatcher_type": "flex",
    },
    "experts": BOTH
    | {
        "activation_func": F.tanh,
        "add_bias_linear": True,
        "delay_wgrad_compute": True,
        "fp8": "hybrid",
        "moe_apply_probs_on_input": True,
        "moe_mlp_glu_interleave_size": 32,
        "moe_ncclep_zero_copy": True,
        "moe_single_grouped_weight": True,
        "use_kitchen": True,
    },
}
LAPSING = ("moe_permute_fusion", "moe_router_aux_loss_fusion", "moe_router_fusion", "moe_use_grouped_tensor")
# Translated, or read by our router or by the stock code that stays.
HONOURED = """aux_loss_coeff ffn_hidden_size grad_scale_func grouped_gemm input_jitter_eps layer_freq layer_recompute
per_layer_logging router_bias_update_rate router_dtype router_enable_expert_bias router_force_load_balancing
router_group_topk router_num_groups router_pre_softmax router_skip_muon router_topk router_topk_limited_devices
router_topk_scaling_factor shared_expert_gate shared_expert_glu_interleave_size shared_expert_intermediate_size
shared_expert_overlap use_legacy_grouped_gemm z_loss_coeff"""
# Read by nothing, or only together with a setting above that is refused or that keeps the stock part.
DEPENDENT = """combine_bwd_dtype deepep_num_sms dispatch_fwd_dtype enable_deepep extended_tp flex_dispatcher_backend
flex_dispatcher_num_sms hybridep_num_blocks_permute hybridep_num_blocks_unpermute hybridep_num_sms
hybridep_num_sms_preprocessing hybridep_pad_uneven_dispatch_inputs hybridep_routing_map_mode megakernel_backend_config
pad_expert_input_to_capacity paged_stash_buffer_size_factor_cpu paged_stash_buffer_size_factor_cuda
paged_stash_page_size permute_fusion_into_hybridep router_padding_for_fp8 router_qb_num_bins
router_quantile_balancing_ema router_quantile_balancing_estimation_scope shortcut_disable_mtp shortcut_parallel
shortcut_post_norm ncclep_static_shape single_grouped_bias token_drop_policy token_dropping use_norm_before_up_proj"""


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
    reviewed = {*REFUSED, *NEED_STOCK["dispatcher"], *NEED_STOCK["experts"], *LAPSING}
    reviewed |= {f"moe_{name}" for name in f"{HONOURED} {DEPENDENT}".split()}
    assert {name for name in FIELDS if name.startswith("moe_")} <= reviewed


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
        {"fine_grained_activation_offloading": True, "offload_modules": ["expert_fc1"]},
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
        ({"capacity": {"policy": "rank"}}, {"moe_expert_capacity_factor": 1.0}, "capacity.policy=dropless"),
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
