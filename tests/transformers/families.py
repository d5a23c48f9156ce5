"""A tiny random model of each causal MoE family in the installed transformers."""

import dataclasses
import inspect
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

EXPERTS, TOP_K, VOCABULARY = 8, 2, 96
# Each config takes those of these that it has.
SMALL = {
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": VOCABULARY,
    "unpadded_vocab_size": VOCABULARY,
    "hidden_size": 32,
    "hidden_size_per_layer_input": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
    **dict.fromkeys(["intermediate_size", "dense_intermediate_size", "intermediate_size_mlp"], 24),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 16),
    "moe_shared_expert_intermediate_size": 16,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], EXPERTS),
    **dict.fromkeys(["num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts"], TOP_K),
    "n_group": 2,
    "topk_group": 1,
    **dict.fromkeys(["first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"], 0),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "o_lora_rank", "index_head_dim"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "linear_num_heads", "index_n_heads"], 4),
    "full_attention_interval": 2,
    "enable_moe_block": True,
}
# What single families need beyond that.
OWN = {
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32},
    },
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_shared_experts": 1},
    "flint": {"mlp_only_layers": [0]},
    "granitemoehybrid": {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 4},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1, "mlp_only_layers": []},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"expert_ffn_hidden_size": 16, "zero_expert_num": 4},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8, "chunk_size": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def moe_families():
    """The causal models whose source defines a class of experts."""
    names = {}
    for family, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        module = model_type_to_module_name(family)
        source = Path(transformers.__file__).parent / "models" / module / f"modeling_{module}.py"
        text = source.read_text() if source.exists() else ""
        if re.search(r"^class \w*(Experts|MoE)\(", text, re.MULTILINE) and f"class {name}(" in text:
            names.setdefault(module, family)
    return sorted(names)


def tiny_config(family, **changes):
    model_class = tiny_class(family)
    kind = model_class.config_class
    fields = {field.name for field in dataclasses.fields(kind)} | set(inspect.signature(kind.__init__).parameters)
    fields |= set(kind.attribute_map)
    settings = {key: value for key, value in SMALL.items() if key in fields}
    return kind(**settings | OWN.get(family, {}) | changes)


def tiny_class(family):
    names = [n for key, n in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if model_type_to_module_name(key) == family]
    return getattr(transformers, next((name for name in names if name.endswith("ForCausalLM")), names[0]))


def tiny_model(family="qwen3_moe", seed=0, **changes):
    """In training mode, with selection biases that are not zero, and with routers that some families leave at zero."""
    config = tiny_config(family, **changes)
    with torch.device("meta"):  # A size that this file does not know must not fill the machine's memory.
        size = sum(weight.numel() for weight in tiny_class(family)(config).parameters())
    assert size < 2e7, f"{family} has {size} parameters"
    torch.manual_seed(seed)
    model = tiny_class(family)(config)
    model.set_experts_implementation("eager")
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith(("e_score_correction_bias", "expert_bias")):
                tensor.normal_(std=0.02)
            elif name.endswith("tid2eid"):
                tensor.copy_(torch.rand(len(tensor), EXPERTS).topk(TOP_K).indices)
            elif re.search(r"(gate|router)\.weight|experts\.\w+_bias", name):
                tensor.normal_(std=0.2)
    return model.train()


def batch(rows=2, length=12, seed=0):
    tokens = torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": tokens, "labels": tokens.clone()}


def routers_of(model):
    """Block name → its router, found without the product's help."""
    blocks = {name: module for name, module in model.named_modules() if hasattr(module, "experts")}
    blocks = {name: block for name, block in blocks.items() if not name.endswith("moe_plugin")}
    return {name: getattr(block, "router", None) or block.gate for name, block in blocks.items()}


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def gradients(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}
