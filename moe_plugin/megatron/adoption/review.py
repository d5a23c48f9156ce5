"""Warns of what nobody has checked our layer against: a newer Megatron-Core, or an MoE setting that is new to us."""

import dataclasses
import re

import megatron.core
from megatron.core.transformer import TransformerConfig

from moe_plugin.megatron.compat.versions import NEWEST_TESTED, is_newer_than_tested
from moe_plugin.notices import warn_once

# The MoE settings of 0.16 to 0.21. Each is translated, holds a part back, or is read only by stock code that stays.
_REVIEWED = """
expert_gtp_weight_remat_size expert_model_parallel_size expert_tensor_parallel_num_weight_shards
expert_tensor_parallel_size gtp_expert_remat_nccl_ub hash_moe_vocab_size inference_moe_disable_fused_quant_kernels
inference_moe_nvfp4_recipe inference_moe_router_backend inference_moe_token_dispatcher_type moe_apply_probs_on_input
moe_aux_loss_coeff moe_combine_bwd_dtype moe_deepep_num_sms moe_dispatch_fwd_dtype moe_enable_deepep
moe_enable_routing_replay moe_ep_invariant_combine moe_expert_capacity_factor moe_expert_rank_capacity_factor
moe_extended_tp moe_ffn_hidden_size moe_flex_dispatcher_backend moe_flex_dispatcher_num_sms moe_grad_scale_func
moe_grouped_gemm moe_hybridep_num_blocks_permute moe_hybridep_num_blocks_unpermute moe_hybridep_num_sms
moe_hybridep_num_sms_preprocessing moe_hybridep_pad_uneven_dispatch_inputs moe_hybridep_routing_map_mode
moe_input_jitter_eps moe_latent_size moe_layer_freq moe_layer_recompute moe_megakernel_backend
moe_megakernel_backend_config moe_mlp_glu_interleave_size moe_ncclep_static_shape moe_ncclep_zero_copy
moe_num_hash_layers moe_pad_expert_input_to_capacity moe_pad_experts_for_cuda_graph_inference moe_paged_stash
moe_paged_stash_buffer_size_factor_cpu moe_paged_stash_buffer_size_factor_cuda moe_paged_stash_page_size
moe_per_layer_logging moe_permute_fusion moe_permute_fusion_into_hybridep moe_router_aux_loss_fusion
moe_router_bias_update_rate moe_router_dtype moe_router_enable_expert_bias moe_router_force_biased
moe_router_force_load_balancing moe_router_fusion moe_router_group_topk moe_router_load_balancing_type
moe_router_num_groups moe_router_padding_for_fp8 moe_router_padding_for_quantization moe_router_pre_softmax
moe_router_qb_num_bins moe_router_quantile_balancing_ema moe_router_quantile_balancing_estimation_scope
moe_router_score_function moe_router_skip_muon moe_router_topk moe_router_topk_limited_devices
moe_router_topk_scaling_factor moe_shared_expert_gate moe_shared_expert_glu_interleave_size
moe_shared_expert_intermediate_size moe_shared_expert_overlap moe_shortcut_connection moe_shortcut_disable_mtp
moe_shortcut_parallel moe_shortcut_post_norm moe_single_grouped_bias moe_single_grouped_weight moe_token_dispatcher_type
moe_token_drop_policy moe_token_dropping moe_training_matches_inference moe_use_grouped_tensor
moe_use_legacy_grouped_gemm moe_use_norm_before_up_proj moe_virtual_expert_load_balance moe_z_loss_coeff num_moe_experts
overlap_dispatch_backward_with_experts_wgrad overlap_moe_expert_parallel_comm use_grouped_gemm_for_shared_expert
"""


def unreviewed_fields(config: TransformerConfig) -> list[dataclasses.Field[object]]:
    reviewed = set(_REVIEWED.split())
    fields = (field for field in dataclasses.fields(config) if re.search("moe|expert|router", field.name))
    return [field for field in fields if field.name not in reviewed]


def warn_of_unreviewed(config: TransformerConfig) -> None:
    if is_newer_than_tested():
        warn_once(
            f"Megatron-Core {megatron.core.__version__} is newer than {'.'.join(map(str, NEWEST_TESTED))}, the last "
            "that moe-plugin was tested with. Compare the first steps with a stock run, or upgrade moe-plugin."
        )
    for field in unreviewed_fields(config):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if (value := getattr(config, field.name)) != default:
            warn_once(
                f"moe-plugin does not know Megatron's {field.name}={value}, and our parts may ignore it. Compare the "
                "first steps with a stock run, or upgrade moe-plugin."
            )
