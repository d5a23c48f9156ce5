"""Tiny random Hugging Face models, each with every feature that its architecture can bring along."""

import json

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
    "num_experts_per_tok": 2,
    "max_position_embeddings": 64,
    "vocab_size": 384,
    "rms_norm_eps": 1e-3,  # Large enough to matter.
    "rope_theta": 300.0,
    "eos_token_id": 256,
}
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
}
TEXT = "Ça va 12345, naïve 你好!\n"


def tiny_model(name, **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **COMMON | FIELDS[name] | fields)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for key, weight in model.named_parameters():  # Norms of ones and biases of zeros would hide mistakes.
        torch.nn.init.normal_(weight, mean=1 if "norm" in key else 0, std=0.2)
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
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values()), report
    return model
