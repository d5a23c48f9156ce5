"""Tiny random Hugging Face models, each with every feature that its architecture can bring along."""

import copy
import json
import tempfile
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from moe_plugin_recipes.cli import main

COMMON = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "vocab_size": 384,
    "rms_norm_eps": 1e-3,  # Large enough to matter.
    "rope_theta": 300.0,
    "eos_token_id": 256,
}
SIGMOID = {"n_routed_experts": 8, "moe_intermediate_size": 12, "intermediate_size": 40, "first_k_dense_replace": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LATENT = {"q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 5}
FIELDS = {
    "mixtral": {"num_local_experts": 4, "intermediate_size": 24, "sliding_window": 5, "vocab_size": 301},
    "qwen3_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 24,
        "norm_topk_prob": True,
        "head_dim": 12,
        "mlp_only_layers": [0],
        "intermediate_size": 40,
        "tie_word_embeddings": True,
    },
    "olmoe": {"num_experts": 4, "intermediate_size": 24},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 20},
    "flex_olmo": {"num_experts": 4, "intermediate_size": 24, "pad_token_id": None},
    "glm4_moe": SIGMOID
    | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True, "n_shared_experts": 2, "rope_scaling": YARN},
    "deepseek_v3": SIGMOID
    | LATENT
    | {"num_key_value_heads": 4, "n_group": 4, "topk_group": 2}
    | {"rope_scaling": YARN | {"mscale": 1.5, "mscale_all_dim": 0.7, "beta_fast": 2.0, "beta_slow": 0.25}},
}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0}
DENSE = {
    "llama": {"rope_scaling": LLAMA3, "tie_word_embeddings": True},
    "mistral": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "sliding_window": 5},
    "qwen2": {"rope_scaling": YARN | {"attention_factor": 1.3, "truncate": False}},
    "qwen3": {"head_dim": 12},
    "olmo2": {"pad_token_id": None},
}
MODULES = tempfile.TemporaryDirectory()  # for the copies that transformers makes of a model's own class
TEXT = "Ça va 12345, naïve 你好!\n"


def tiny_model(name, **fields):
    torch.manual_seed(0)
    own = DENSE[name] | {"intermediate_size": 48} if name in DENSE else FIELDS[name] | {"num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(COMMON | own | fields))
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for key, weight in model.named_parameters():  # Norms of ones and biases of zeros would hide mistakes.
        torch.nn.init.normal_(weight, mean=1 if "norm" in key else 0, std=0.2)
    for key, bias in model.named_buffers():
        if key.endswith("e_score_correction_bias"):
            bias.normal_(std=0.1)
    return model.eval()


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    vocabulary = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary | {"<end>": 256, "12": 257}, [("1", "2")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    return folder


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


def tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def load(folder):
    """With no weight missing, left over or of another shape."""
    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", MODULES.name):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True, experts_implementation="eager", trust_remote_code=True
        )
    assert not any(report.values()), report
    return model
