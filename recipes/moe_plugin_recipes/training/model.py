"""A recipe → Megatron's config, and the `GPTModule` that builds a `GPTModel` with our MoE layer on it."""

import dataclasses
import functools
import importlib.util
from typing import Any

from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp

from moe_plugin import ConfigError, MoEConfig
from moe_plugin.lightning import GPTModule
from moe_plugin.megatron import install
from moe_plugin.megatron.adoption.translate import megatron_activation
from moe_plugin.megatron.compat.latent_attention import allow_local_latent_attention
from moe_plugin_recipes.convert.weights import DTYPES
from moe_plugin_recipes.recipe import Recipe
from moe_plugin_recipes.training.attention import add_yarn_settings, adjust_attention, latent_settings, rotary_arguments
from moe_plugin_recipes.training.blocks import (
    CausalAttention,
    KeyNorm,
    QueryNorm,
    RMSNorm,
    add_post_norms,
    hide_spare_logits,
)
from moe_plugin_recipes.training.initialize import initialize

_RECOMPUTE: dict[str, dict[str, Any]] = {
    "none": {},
    "moe": {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
    "selective": {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "moe"]},
    "full": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
}


def gpt_module(recipe: Recipe, vocab_size: int, on_gpu: bool) -> GPTModule:
    train, engine = recipe.train, _uses_transformer_engine(recipe, on_gpu)
    vocab_size = recipe.padded_vocabulary(vocab_size)
    config = megatron_config(recipe, on_gpu, engine)
    optimizer = OptimizerConfig(
        lr=train.lr,
        min_lr=train.lr * train.final_lr_fraction,
        adam_beta1=train.betas[0],
        adam_beta2=train.betas[1],
        weight_decay=train.weight_decay,
        clip_grad=train.clip_grad,
        initial_loss_scale=2**16,
        use_distributed_optimizer=recipe.parallel.distributed_optimizer,
    )
    build = functools.partial(_gpt_model, recipe, config, vocab_size, engine)
    warmup = round(train.warmup_fraction * train.steps)
    return GPTModule(
        config,
        build,
        optimizer,
        warmup_steps=warmup,
        decay_steps=train.steps,
        decay_style=train.decay,
        wsd_decay_steps=train.wsd_decay_steps,
    )


def megatron_config(recipe: Recipe, on_gpu: bool, engine: bool) -> TransformerConfig:
    model, moe, parallel, precision = recipe.model, recipe.moe, recipe.parallel, recipe.train.precision
    config = (MLATransformerConfig if model.latent_attention else TransformerConfig)(
        num_layers=model.layers,
        hidden_size=model.hidden_size,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.latent_attention.v_head_dim if model.latent_attention else model.head_size,
        window_size=(model.sliding_window - 1, 0) if model.sliding_window else None,
        ffn_hidden_size=recipe.dense_width,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        qk_layernorm=bool(model.latent_attention.q_lora_rank if model.latent_attention else model.qk_norm),
        add_qkv_bias=model.qkv_bias,
        add_bias_linear=False,
        **megatron_activation(moe),
        bias_activation_fusion=on_gpu and moe.activation_text == "swiglu",
        hidden_dropout=model.dropout,
        attention_dropout=model.dropout,
        num_moe_experts=moe.num_experts,
        moe_router_topk=moe.top_k,
        # Megatron refuses top-1 without this. Either way, the scores are the recipe's.
        moe_router_pre_softmax=moe.top_k == 1,
        moe_ffn_hidden_size=moe.expert_width,
        moe_latent_size=moe.latent_size,
        moe_shared_expert_intermediate_size=moe.shared_width or None,
        moe_shared_expert_gate=moe.shared_gate,
        moe_layer_freq=[0] * model.dense_layers + [1] * (model.layers - model.dense_layers)
        if model.dense_layers
        else 1,
        moe_token_dispatcher_type="alltoall",
        moe_grouped_gemm=engine,
        transformer_impl="transformer_engine" if engine else "local",
        tensor_model_parallel_size=parallel.tensor,
        sequence_parallel=parallel.tensor > 1,
        pipeline_model_parallel_size=parallel.pipeline,
        virtual_pipeline_model_parallel_size=parallel.virtual_pipeline if parallel.virtual_pipeline > 1 else None,
        context_parallel_size=parallel.context,
        expert_model_parallel_size=parallel.expert,
        expert_tensor_parallel_size=parallel.expert_tensor,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        params_dtype=DTYPES[precision],
        pipeline_dtype=DTYPES[precision],
        use_cpu_initialization=not on_gpu,
        **_RECOMPUTE[model.recompute],
        **latent_settings(model),
    )
    add_yarn_settings(config, model)
    return config


def layer_options(recipe: Recipe) -> MoEConfig:
    capacity = recipe.moe.capacity
    capacity = dataclasses.replace(capacity, max_tokens=capacity.max_tokens or recipe.tokens_per_rank)
    return dataclasses.replace(recipe.moe, capacity=capacity)


def _uses_transformer_engine(recipe: Recipe, on_gpu: bool) -> bool:
    usable = on_gpu and importlib.util.find_spec("transformer_engine") is not None
    for key, value, needs, fix in (
        ("model.backend", recipe.model.backend, recipe.model.backend == "transformer_engine", "auto"),
        ("moe.experts", recipe.moe.experts, recipe.moe.experts == "transformer_engine", "auto"),
        ("parallel.context", recipe.parallel.context, recipe.parallel.context > 1, "1"),
    ):
        if needs and not usable:
            raise ConfigError(f"{key}={value} needs a GPU and Transformer Engine; install that, or set {key}={fix}.")
    if recipe.parallel.context > 1 and recipe.model.backend == "torch":
        raise ConfigError("model.backend=torch has no attention for parallel.context; set model.backend=auto.")
    if recipe.model.post_norm:  # Transformer Engine's spec fuses a norm into each block's first linear layer.
        if recipe.model.backend == "transformer_engine" or recipe.parallel.context > 1:
            raise ConfigError("model.post_norm needs model.backend=torch or auto, and parallel.context=1; set those.")
        return False
    return usable and recipe.model.backend != "torch"


def _gpt_model(
    recipe: Recipe, config: TransformerConfig, vocab_size: int, engine: bool, vp_stage: int | None, **ends: bool
) -> GPTModel:
    if config.multi_latent_attention:
        allow_local_latent_attention()
    spec = get_gpt_decoder_block_spec(config, engine, normalization="RMSNorm", vp_stage=vp_stage)
    if not engine:
        spec.layer_norm = RMSNorm
        for layer in spec.layer_specs:
            blocks, attention = layer.submodules, layer.submodules.self_attention.submodules
            blocks.input_layernorm = blocks.pre_mlp_layernorm = IdentityOp if recipe.model.post_norm else RMSNorm
            attention.core_attention = CausalAttention
            if config.qk_layernorm and config.multi_latent_attention:
                attention.q_layernorm = attention.kv_layernorm = RMSNorm
            elif config.qk_layernorm:
                attention.q_layernorm = attention.k_layernorm = RMSNorm
    if recipe.model.qk_norm == "across_heads":
        for layer in spec.layer_specs:
            attention = layer.submodules.self_attention.submodules
            attention.q_layernorm, attention.k_layernorm = QueryNorm, KeyNorm
    model = GPTModel(
        config,
        install(spec, layer_options(recipe)),
        vocab_size=vocab_size,
        max_sequence_length=recipe.model.sequence_length,
        share_embeddings_and_output_weights=recipe.model.tie_embeddings,
        vp_stage=vp_stage,
        **rotary_arguments(recipe.model),
        **ends,
    )
    adjust_attention(model, recipe.model, engine)
    if recipe.model.post_norm:
        for layer in model.decoder.layers:
            add_post_norms(layer)
    if model.post_process and (size := recipe.model.vocab_size) and size < vocab_size:
        hide_spare_logits(model.output_layer, size)
    # Megatron's own initialisation has to run first: it also marks which weights are sharded, for the gradient norm.
    initialize(model, recipe.train.seed, recipe.model.init_std)
    return model
