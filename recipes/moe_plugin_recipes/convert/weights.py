"""A model's weights under our names, and the Hugging Face tensors that each one is made of.

Our names are Megatron's checkpoint keys with the layer's and the expert's number in them, so no layout changes them.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from moe_plugin import ConfigError
from moe_plugin_recipes.recipe import Recipe

Shape = tuple[int, ...]
EMBEDDING = "embedding.word_embeddings.weight"
SELECTION_BIAS = r"\.router\.expert_bias$"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Tensors(Protocol):
    """Tensors on disk, read one at a time."""

    folder: Path
    shapes: dict[str, Shape]

    def read(self, name: str) -> Tensor: ...


@dataclass(frozen=True)
class Weight:
    name: str
    parts: dict[str, int]  # Hugging Face's name → rows
    columns: Shape = ()
    groups: int = 1  # Megatron keeps each key head's queries, key and value together.

    @property
    def shape(self) -> Shape:
        return (sum(self.parts.values()), *self.columns)

    def join(self, parts: Iterable[Tensor]) -> Tensor:
        return torch.cat([part.unflatten(0, (self.groups, -1)) for part in parts], 1).flatten(0, 1)

    def split(self, whole: Tensor) -> dict[str, Tensor]:
        parts = whole.unflatten(0, (self.groups, -1)).split([rows // self.groups for rows in self.parts.values()], 1)
        # Copies, since safetensors refuses tensors that share memory.
        return {name: part.flatten(0, 1).clone() for name, part in zip(self.parts, parts, strict=True)}


def blocks(recipe: Recipe, vocab_size: int, biased: bool = False) -> Iterator[list[Weight]]:
    """The embedding, each layer and the head: the `model.layers + 2` units that a conversion holds in memory.

    With `biased`, each router has a selection bias.
    """
    model, width = recipe.model, recipe.model.hidden_size
    attention = _latent_attention if model.latent_attention else _attention
    yield [Weight(EMBEDDING, {"model.embed_tokens.weight": vocab_size}, (width,))]
    for layer in range(model.layers):
        ours, theirs = f"decoder.layers.{layer}.", f"model.layers.{layer}."
        yield [
            replace(weight, name=ours + weight.name, parts={theirs + n: rows for n, rows in weight.parts.items()})
            for weight in (*_norms(recipe), *attention(recipe), *_feed_forward(recipe, layer, biased))
        ]
    head = [] if model.tie_embeddings else [Weight("output_layer.weight", {"lm_head.weight": vocab_size}, (width,))]
    yield [Weight("decoder.final_layernorm.weight", {"model.norm.weight": width}), *head]


def _norms(recipe: Recipe) -> Iterator[Weight]:
    model = recipe.model
    if model.post_norm:
        names = {f"{name}.weight": name for name in ("post_attention_layernorm", "post_feedforward_layernorm")}
    else:
        first = "input_layernorm.weight" if model.latent_attention else "self_attention.linear_qkv.layer_norm_weight"
        names = {first: "input_layernorm", "pre_mlp_layernorm.weight": "post_attention_layernorm"}
    for ours, theirs in names.items():
        yield Weight(ours, {f"{theirs}.weight": model.hidden_size})


def _latent_attention(recipe: Recipe) -> Iterator[Weight]:
    model, latent, width = recipe.model, recipe.model.latent_attention, recipe.model.hidden_size
    assert latent is not None

    def weight(ours: str, theirs: str, rows: int, *columns: int) -> Weight:
        return Weight(f"self_attention.{ours}.weight", {f"self_attn.{theirs}.weight": rows}, columns)

    if rank := latent.q_lora_rank:
        yield weight("linear_q_down_proj", "q_a_proj", rank, width)
        yield weight("q_layernorm", "q_a_layernorm", rank)
        yield weight("linear_q_up_proj", "q_b_proj", model.query_width, rank)
    else:
        yield weight("linear_q_proj", "q_proj", model.query_width, width)
    yield weight("linear_kv_down_proj", "kv_a_proj_with_mqa", latent.kv_down_width, width)
    yield weight("kv_layernorm", "kv_a_layernorm", latent.kv_lora_rank)
    keys_and_values = model.heads * (latent.qk_nope_head_dim + latent.v_head_dim)
    yield weight("linear_kv_up_proj", "kv_b_proj", keys_and_values, latent.kv_lora_rank)
    yield weight("linear_proj", "o_proj", width, model.heads * latent.v_head_dim)


def _attention(recipe: Recipe) -> Iterator[Weight]:
    model, width = recipe.model, recipe.model.hidden_size
    rows = {"q": model.query_width, "k": model.key_width, "v": model.key_width}
    for kind, columns in (("weight", (width,)), ("bias", ()))[: 1 + model.qkv_bias]:
        parts = {f"self_attn.{letter}_proj.{kind}": count for letter, count in rows.items()}
        yield Weight(f"self_attention.linear_qkv.{kind}", parts, columns, model.kv_heads or model.heads)
    for letter in "qk" if model.qk_norm else "":
        count = rows[letter] if model.qk_norm == "across_heads" else model.head_size
        yield Weight(f"self_attention.{letter}_layernorm.weight", {f"self_attn.{letter}_norm.weight": count})
    yield Weight("self_attention.linear_proj.weight", {"self_attn.o_proj.weight": width}, (model.query_width,))


def _feed_forward(recipe: Recipe, layer: int, biased: bool) -> Iterator[Weight]:
    moe, width = recipe.moe, recipe.model.hidden_size

    def linear(ours: str, theirs: list[str], rows: int, columns: int, bias: bool) -> Iterator[Weight]:
        yield Weight(f"{ours}.weight", {f"{name}.weight": rows for name in theirs}, (columns,))
        if bias:
            yield Weight(f"{ours}.bias", {f"{name}.bias": rows for name in theirs})

    def mlp(ours: str, theirs: str, inner: int, outer: int = width, bias: bool = False) -> Iterator[Weight]:
        gate_up = [f"{theirs}.{kind}_proj" for kind in (("gate", "up") if moe.gated else ("up",))]
        yield from linear(f"{ours}.linear_fc1", gate_up, inner, outer, bias)
        yield from linear(f"{ours}.linear_fc2", [f"{theirs}.down_proj"], outer, inner, bias)

    if layer < recipe.model.dense_layers:
        yield from mlp("mlp", "mlp", recipe.dense_width)
        return
    yield from linear("mlp.router", ["mlp.gate"], moe.num_experts, width, moe.linear_bias)
    if biased:
        yield Weight("mlp.router.expert_bias", {"mlp.gate.e_score_correction_bias": moe.num_experts})
    for expert in range(moe.num_experts):
        yield from mlp(
            f"mlp.experts.{expert}", f"mlp.experts.{expert}", moe.expert_width, moe.row_width, moe.linear_bias
        )
    if moe.latent_size:
        yield from linear("mlp.fc1_latent_proj", ["mlp.fc1_latent_proj"], moe.latent_size, width, moe.linear_bias)
        yield from linear("mlp.fc2_latent_proj", ["mlp.fc2_latent_proj"], width, moe.latent_size, moe.linear_bias)
    if moe.latent_norm:
        yield Weight("mlp.fc2_norm.weight", {"mlp.fc2_norm.weight": moe.row_width})
    if moe.shared_width:
        yield from mlp("mlp.shared_experts", "mlp.shared_expert", moe.shared_width)
    if moe.shared_gate:
        yield Weight("mlp.shared_experts.gate_weight", {"mlp.shared_expert_gate.weight": 1}, (width,))


def locate(key: str, offset: Sequence[int]) -> tuple[str, Shape]:
    """Our name for the weight that a shard of a Megatron checkpoint belongs to, and the shard's offset within it.

    A checkpoint stacks the experts, and the layers if they are all alike, along leading axes.
    """
    rest = iter(offset)
    key = re.sub(r"^decoder\.layers\.(?!\d)", lambda match: f"{match[0]}{next(rest)}.", key)
    key = re.sub(r"\.experts\.experts\.", lambda _: f".experts.{next(rest)}.", key)
    # Megatron's specs name a norm after itself or after the linear layer that it is fused with.
    key = re.sub(r"linear_(q|kv)_up_proj\.layer_norm_", r"\1_layernorm.", key)
    return key.replace("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"), tuple(rest)


def main_dtype(weights: Tensors) -> torch.dtype:
    """That of the layers' matrices. A model may keep its embedding, norms and routers in a wider one."""
    return weights.read("decoder.layers.0.self_attention.linear_proj.weight").dtype


def has_bias(weights: Tensors) -> bool:
    """Whether a selection bias is not zero. The tensors decide, since a callback can add one to any layer."""
    return any(weights.read(name).any() for name in weights.shapes if re.search(SELECTION_BIAS, name))


def require_shapes(stored: Tensors, expected: Iterable[tuple[str, Shape]], by: str, optional: str = "$^") -> None:
    """`stored` has exactly the tensors that the file `by` describes, apart from names that match `optional`."""
    left, folder = dict(stored.shapes), repr(str(stored.folder))
    for name, shape in expected:
        if (found := left.pop(name, None)) is None:
            raise ConfigError(f"{folder} lacks {name}, which {by} calls for; check that the copy is whole.")
        if found != shape:
            raise ConfigError(f"{name} is {found} in {folder} and {shape} by {by}; they belong to different models.")
    if extra := sorted(name for name in left if not re.search(optional, name)):
        raise ConfigError(f"{folder} has {extra[0]}, for which {by} has no place; a conversion would lose it.")
