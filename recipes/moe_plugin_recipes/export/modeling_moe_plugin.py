"""A Mixture-of-Experts decoder trained with moe-plugin, in a combination that no built-in architecture has.

It needs only PyTorch and transformers 5:

    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import MistralConfig, MistralForCausalLM, MistralModel
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeAttention, Glm4MoeRMSNorm, Glm4MoeRotaryEmbedding


class MoePluginConfig(MistralConfig):
    """Further fields of config.json become attributes. Most have the names that DeepSeek-V3 and GLM4-MoE use."""

    model_type = "moe_plugin"
    base_model_tp_plan: ClassVar[Any] = None  # Mistral's would split these modules wrongly.


class MLP(nn.Module):
    def __init__(self, config: Any, width: int, routed: bool = False) -> None:
        super().__init__()
        outer, bias = (routed and config.moe_latent_size) or config.hidden_size, routed and config.moe_bias
        self.gate_proj = nn.Linear(outer, width, bias) if config.gated_mlp else None
        self.up_proj = nn.Linear(outer, width, bias)
        self.down_proj = nn.Linear(width, outer, bias)
        self.config, self.act_fn = config, ACT2FN[config.hidden_act]

    def forward(self, x: Tensor) -> Tensor:
        config, up = self.config, self.up_proj(x)
        if self.gate_proj is None:
            return self.down_proj(self.act_fn(soft_cap(up, config.activation_cap)))
        gate = self.gate_proj(x)
        if limit := config.activation_clamp:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        # With a cap this is SiTU: a SiLU whose linear factor is bounded.
        gate = soft_cap(gate, config.activation_cap) * gate.sigmoid() if config.activation_cap else self.act_fn(gate)
        return self.down_proj(gate * (soft_cap(up, config.activation_up_cap) + config.activation_offset))


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return cap * (x / cap).tanh() if cap else x


class Router(nn.Module):
    e_score_correction_bias: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.randn(config.n_routed_experts, config.hidden_size) * config.initializer_range)
        self.bias = nn.Parameter(torch.zeros(config.n_routed_experts)) if config.moe_bias else None
        self.register_buffer("e_score_correction_bias", torch.zeros(config.n_routed_experts, dtype=torch.float32))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`[tokens, hidden]` → logits `[tokens, experts]`, and the chosen experts' weights and ids `[tokens, K]`."""
        config = self.config
        with torch.autocast(x.device.type, enabled=False):
            logits = x.float() @ self.weight.float().T + (0 if self.bias is None else self.bias)
        if config.scoring_func == "sigmoid":
            log_scores = nn.functional.logsigmoid(logits)
        elif config.scoring_func == "sqrtsoftplus":  # Far below zero, the softplus is eᶻ, and would underflow.
            log_scores = torch.where(logits < -40, logits, nn.functional.softplus(logits.clamp(min=-40)).log()) / 2
        else:
            log_scores = logits.log_softmax(1)
        # The bias decides which experts are chosen, and has no part in their weights.
        merit = (logits if config.scoring_func == "topk_softmax" else log_scores.exp()) + self.e_score_correction_bias
        if config.topk_group < config.n_group:
            groups = merit.unflatten(1, (config.n_group, -1))
            best = groups.topk(config.group_score_k).values.sum(2).topk(config.topk_group).indices
            closed = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, best, False)
            merit = groups.masked_fill(closed[..., None], -torch.inf).flatten(1)
        ids = merit.argsort(dim=1, descending=True, stable=True)[:, : config.num_experts_per_tok]
        chosen = log_scores.gather(1, ids)
        return (
            logits,
            (chosen.softmax(1) if config.norm_topk_prob else chosen.exp()) * config.routed_scaling_factor,
            ids,
        )


class MoE(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.gate = Router(config)
        self.experts = nn.ModuleList(
            MLP(config, config.moe_intermediate_size, routed=True) for _ in range(config.n_routed_experts)
        )
        latent, eps, bias = config.moe_latent_size, config.moe_latent_norm_eps, config.moe_bias
        self.fc1_latent_proj = nn.Linear(config.hidden_size, latent, bias) if latent else nn.Identity()
        self.fc2_norm = Glm4MoeRMSNorm(latent, eps) if eps else nn.Identity()
        self.fc2_latent_proj = nn.Linear(latent, config.hidden_size, bias) if latent else nn.Identity()
        width = config.shared_expert_intermediate_size
        self.shared_expert = MLP(config, width) if width else None
        self.shared_expert_gate = nn.Linear(config.hidden_size, 1, bias=False) if config.shared_expert_gate else None
        self.shared_scale = config.shared_scaling_factor

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.flatten(0, -2)
        _, weights, ids = self.gate(x)
        rows = self.fc1_latent_proj(x)
        out = torch.zeros_like(rows, dtype=torch.promote_types(x.dtype, weights.dtype))
        for expert in ids.unique().tolist():
            tokens, slots = torch.where(ids == expert)
            out.index_add_(0, tokens, self.experts[expert](rows[tokens]) * weights[tokens, slots, None])
        out = self.fc2_latent_proj(self.fc2_norm(out.to(rows.dtype)))
        if self.shared_expert is not None:
            gate = 1 if self.shared_expert_gate is None else self.shared_expert_gate(x).sigmoid()
            out = out + self.shared_scale * gate * self.shared_expert(x)
        return out.to(x.dtype).view_as(hidden_states)


class AcrossHeadsRMSNorm(Glm4MoeRMSNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return super().forward(hidden_states.flatten(-2)).view_as(hidden_states)


class DecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        self.config, eps = config, config.rms_norm_eps
        self.self_attn: Any = (DeepseekV3Attention if hasattr(config, "kv_lora_rank") else Glm4MoeAttention)(
            config, index
        )
        if config.qk_norm_across_heads:
            self.self_attn.q_norm = AcrossHeadsRMSNorm(config.num_attention_heads * config.head_dim, eps)
            self.self_attn.k_norm = AcrossHeadsRMSNorm(config.num_key_value_heads * config.head_dim, eps)
        self.mlp = MLP(config, config.intermediate_size) if index < config.first_k_dense_replace else MoE(config)
        self.post_attention_layernorm = Glm4MoeRMSNorm(config.hidden_size, eps)
        if config.post_norm:
            self.post_feedforward_layernorm = Glm4MoeRMSNorm(config.hidden_size, eps)
        else:
            self.input_layernorm = Glm4MoeRMSNorm(config.hidden_size, eps)

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        x = hidden_states
        kwargs["sliding_window"] = self.config.sliding_window  # FlashAttention takes this in place of a mask.
        if self.config.post_norm:
            x = x + self.post_attention_layernorm(self.self_attn(x, **kwargs)[0])
            return x + self.post_feedforward_layernorm(self.mlp(x))
        x = x + self.self_attn(self.input_layernorm(x), **kwargs)[0]
        return x + self.mlp(self.post_attention_layernorm(x))


class _Settings:
    """What transformers reads from both model classes."""

    config_class: Any = MoePluginConfig
    _no_split_modules: Any = ["DecoderLayer"]  # noqa: RUF012
    _keep_in_fp32_modules_strict: Any = ["e_score_correction_bias", "mlp.gate.weight"]  # noqa: RUF012
    _can_record_outputs: Any = {  # noqa: RUF012
        "hidden_states": DecoderLayer,
        "attentions": [Glm4MoeAttention, DeepseekV3Attention],
    }
    _can_compile_fullgraph = False  # The loop over experts depends on the data.


class MoePluginModel(_Settings, MistralModel):
    config: MoePluginConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList(DecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.rotary_emb: Any = Glm4MoeRotaryEmbedding(config)
        self.post_init()


class MoePluginForCausalLM(_Settings, MistralForCausalLM):
    config: MoePluginConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = MoePluginModel(config)
        self.post_init()
