"""Which configs import, and which recipes export."""

import dataclasses
import importlib
import json
import math
import re

import pytest
import torch
import transformers

from moe_plugin import ConfigError, MoE, MoEConfig, Step
from moe_plugin_recipes.convert.architectures import architecture_for
from moe_plugin_recipes.convert.config_json import read_config, read_fp8_block
from moe_plugin_recipes.convert.rotary import scaling_fields
from moe_plugin_recipes.loading import build_recipe, load_recipe
from moe_plugin_recipes.plan.job import Job
from moe_plugin_recipes.plan.sizes import parameters
from tests.compare import assert_close

# Full-size layers, in the spelling of transformers 4.
SHAPE = {"num_hidden_layers": 2, "hidden_size": 2048, "num_attention_heads": 16, "vocab_size": 151936}
SHAPE |= {"num_key_value_heads": 4, "num_experts_per_tok": 4, "rope_theta": 1e6, "rope_scaling": None}
QWEN = {"moe_intermediate_size": 768, "num_experts": 60, "sliding_window": 32768, "use_sliding_window": False}
CONFIGS = {
    "mixtral": {
        "intermediate_size": 14336,
        "num_local_experts": 8,
        "sliding_window": None,
        "router_aux_loss_coef": 0.02,
    },
    "qwen3_moe": QWEN | {"head_dim": 256, "mlp_only_layers": [0], "intermediate_size": 6144, "attention_bias": False},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 5632, "decoder_sparse_step": 1},
    "olmoe": {"intermediate_size": 1024, "num_experts": 64, "clip_qkv": None},
}
SIGMOID = {"n_routed_experts": 64, "moe_intermediate_size": 512, "intermediate_size": 4096, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 96}
SIGMOID_CONFIGS = {
    "glm4_moe": SIGMOID | {"attention_bias": True},
    "deepseek_v3": SIGMOID | LATENT | {"num_key_value_heads": 16, "q_lora_rank": 1536},
}


def read(folder, name, encoding="utf-8", newline="\n", **fields):
    text = json.dumps({"model_type": name} | SHAPE | (CONFIGS | SIGMOID_CONFIGS).get(name, {}) | fields, indent=2)
    (folder / "config.json").write_text(text, encoding=encoding, newline=newline)
    read_fp8_block(folder / "config.json")
    return build_recipe({"run_dir": "run"} | read_config(folder / "config.json")[1])


@pytest.mark.parametrize("name", CONFIGS | SIGMOID_CONFIGS)
def test_the_recipe_describes_the_model_that_transformers_builds(name, tmp_path):
    recipe = read(tmp_path, name)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert parameters(Job(recipe, recipe.padded_vocabulary(100), ()))["total"] == model.num_parameters()
    assert (recipe.model.norm_eps, recipe.model.rope_base) == (config.rms_norm_eps, 1e6)
    assert (recipe.model.sliding_window, recipe.moe.normalize) == (None, getattr(config, "norm_topk_prob", True))
    assert architecture_for(recipe, None).name == name
    assert read(tmp_path, name, encoding="utf-8-sig", newline="\r\n") == recipe
    default = transformers.AutoConfig.for_model(name).rope_parameters["rope_theta"]
    assert read(tmp_path, name, rope_theta=None).model.rope_base == default


@pytest.mark.parametrize("name", CONFIGS)
def test_the_balance_loss_pulls_as_hard_as_in_transformers(name, tmp_path):
    """Where all layers route alike, pooling them changes nothing. Only Mixtral's config states a coefficient."""
    recipe = read(tmp_path, name, num_hidden_layers=4)
    config, layers = transformers.AutoConfig.from_pretrained(tmp_path), 4 - recipe.model.dense_layers
    torch.manual_seed(0)
    layer, x = MoE(dataclasses.replace(recipe.moe, hidden_size=8, expert_width=8)), torch.randn(2, 20, 8)
    step = Step(layer)
    step.begin(microbatches=1)
    (layer(x).sum() * 0).backward()
    step.end()
    weight = layer.router.weight.detach().requires_grad_()
    logits = x.flatten(0, 1) @ weight.T
    theirs = importlib.import_module(f"transformers.models.{name}.modeling_{name}").load_balancing_loss_func
    loss = theirs((logits, *[logits.detach()] * (layers - 1)), recipe.moe.num_experts, config.num_experts_per_tok)
    (config.router_aux_loss_coef * loss).backward()
    assert_close(layer.router.weight.grad, weight.grad)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("gpt_oss", {"model_type": "gpt_oss"}),
        ("mixtral", {"architectures": ["MixtralForSequenceClassification"]}),
        ("mixtral", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}),
        ("mixtral", {"quantization_config": {"quant_method": "fp8"}}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v3", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("mixtral", {"hidden_act": "gelu_new"}),
        ("mixtral", {"hidden_size": "2048"}),
        ("mixtral", {"num_experts": 4}),
        ("mixtral", {"partial_rotary_factor": 0.5}),
        ("qwen3_moe", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}),
        ("qwen3_moe", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "mrope_section": [1]}}),
        ("qwen3_moe", {"attention_bias": True}),
        ("qwen3_moe", {"mlp_only_layers": [1], "num_hidden_layers": 4}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "num_hidden_layers": 4}),
        ("qwen3_moe", {"decoder_sparse_step": 0}),
        ("qwen2_moe", {"use_sliding_window": True}),
        ("qwen2_moe", {"layer_types": ["sliding_attention", "full_attention"]}),
        ("olmoe", {"clip_qkv": 8.0}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_an_unsupported_field_is_refused_by_name(name, fields, tmp_path):
    field, value = next(iter(fields.items()))
    with pytest.raises(ConfigError, match=re.escape(f"{field}={value!r}")):
        read(tmp_path, name, **fields)


def test_a_broken_config(tmp_path):
    with pytest.raises(ConfigError, match="not UTF-8"):
        read(tmp_path, "olmoe", encoding="utf-16")
    with pytest.raises(ConfigError, match="has no vocab_size"):
        read(tmp_path, "olmoe", vocab_size=None)
    with pytest.raises(ConfigError, match="between 1 and 1024"):
        read(tmp_path, "qwen3_moe", num_hidden_layers=10**12)
    (tmp_path / "config.json").write_text('{\n"a": 1\n"b": 2}')
    with pytest.raises(ConfigError, match=r"config\.json' is not valid JSON.*line 3"):
        read_config(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("overrides", "name", "cause"),
    [
        ("moe.score=sigmoid", "qwen2_moe", "moe.score=sigmoid; use --architecture glm4_moe"),
        ("moe.num_groups=2", "qwen2_moe", "moe.group_top_k=1; use --architecture moe_plugin"),
        ("moe.score=sigmoid moe.num_groups=2 moe.group_score_k=1", "glm4_moe", "moe.group_score_k=1"),
        ("moe.score=sigmoid moe.shared_gate=true", "glm4_moe", "moe.shared_gate=true"),
        ("moe.score=sigmoid", "deepseek_v3", "attention that is not latent"),
        ("moe.activation=squared_relu", "qwen2_moe", "moe.activation=squared_relu"),
        ("model.qk_norm=true", "qwen3_moe", "qwen3_moe cannot represent moe.shared_width=48"),
        ("model.sliding_window=8", "qwen2_moe", "model.sliding_window=8"),
        ("model.rope_fraction=0.5", "qwen2_moe", "model.rope_fraction=0.5"),
        ("moe.activation_clamp=7", "qwen2_moe", "moe.activation_clamp=7.0; use --architecture moe_plugin"),
        ("moe.score=sqrtsoftplus", "glm4_moe", "moe.score=sqrtsoftplus; use --architecture moe_plugin"),
        ("model.post_norm=true", "qwen2_moe", "model.post_norm=true"),
        ("moe.shared_width=0 model.qk_norm=across_heads model.head_dim=8", "olmoe", "model.head_dim"),
        ("moe.shared_width=0 moe.normalize=false", "mixtral", "moe.normalize=false; use --architecture qwen2_moe"),
        ("moe.shared_width=0 model.dense_layers=1", "mixtral", "model.dense_layers=1"),
        ("moe.shared_width=0 model.qkv_bias=true", "mixtral", "model.qkv_bias=true"),
        ("moe.shared_width=0", "olmoe", "model.qk_norm=false"),
        ("", "llama", "model.dense_layers=0"),
        ("model.dense_layers=4", "qwen2_moe", "model.dense_layers=4; use --architecture llama"),
    ],
)
def test_a_model_that_the_target_cannot_represent(overrides, name, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)):
        architecture_for(load_recipe("olmo-tiny", overrides.split()), name)


def test_every_option_of_the_layer_is_exported_or_acts_in_training_only():
    """A new option that changes the layer's output needs a place in `obstacles` and in modeling_moe_plugin.py."""
    exported = {"hidden_size", "expert_width", "num_experts", "top_k", "shared_width", "shared_gate", "activation"}
    exported |= {"score", "normalize", "num_groups", "group_top_k", "group_score_k", "merge"}
    exported |= {"activation_clamp", "activation_offset", "activation_cap", "activation_up_cap"}
    exported |= {"linear_bias", "latent_size", "latent_norm", "latent_norm_eps"}
    refused_by_recipes = {"hash_vocab_size"}
    training = {"z_loss_coeff", "balance", "bias", "capacity", "dispatcher", "experts", "kernels", "triton"}
    assert {field.name for field in dataclasses.fields(MoEConfig)} - training - refused_by_recipes == exported


@pytest.mark.parametrize(
    "given",
    [{}, {"mscale": 2.0}, {"mscale_all_dim": 0.5}, {"mscale": 2.0, "mscale_all_dim": 0.5}, {"attention_factor": 1.0}],
    ids=str,
)
def test_yarns_gains_in_each_way_that_a_config_states_them(given, tmp_path):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    def rotary_gain(fields):
        config = transformers.Qwen3MoeConfig(rope_parameters=fields | {"rope_theta": 1e4})
        return ROPE_INIT_FUNCTIONS["yarn"](config)[1]

    given = given | {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 4096}
    scaling = read(tmp_path, "deepseek_v3", rope_scaling=given).model.rope_scaling
    rotary, logits = (0.1 * mscale * math.log(8) + 1 for mscale in (scaling.mscale, scaling.mscale_all_dim))
    assert rotary / logits == pytest.approx(rotary_gain(given)) == rotary_gain(scaling_fields(scaling))
    assert scaling_fields(scaling).get("mscale_all_dim") == given.get("mscale_all_dim")
