"""A dense Hugging Face model → an import of a Mixture-of-Experts model that starts with the same outputs.

Each MLP's width is cut into K slices and a shared rest. The slices are copied N/K times, and the K experts of a copy
get the same router row. So every token selects one whole copy at weights of 1/K, and the K·p merge, which multiplies
them by K, makes the layer the dense MLP.
"""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from moe_plugin import ConfigError
from moe_plugin.config import MAX_TOP_K
from moe_plugin_recipes.convert.importing import open_model, recipe_of, write_import
from moe_plugin_recipes.convert.shards import Shards
from moe_plugin_recipes.recipe import Recipe

BALANCE_COEFF = 0.01


def upcycle_model(
    source: Path, target: Path, *, experts: int, top_k: int, shared_width: int, seed: int, tokenizer: str | None
) -> None:
    architecture, sections, shards = open_model(source)
    if architecture.router:
        raise ConfigError(f"{str(source)!r} is a {architecture.name} model, which has experts; use convert import.")
    width = sections["model"].pop("dense_width")
    _require_whole_slices(width, experts, top_k, shared_width)
    del sections["model"]["dense_layers"]
    sections["moe"] = {
        "num_experts": experts,
        "top_k": top_k,
        "expert_width": (width - shared_width) // top_k,
        "shared_width": shared_width,
        "activation": sections["moe"]["activation"],
        "score": "softmax",
        "merge": "olmo",
        "balance": {"scope": "local", "coeff": BALANCE_COEFF},
    }
    read = _reader(shards, recipe_of(sections, source), seed)
    summary = f"Upcycled a {architecture.model_class} to {experts} experts of width {sections['moe']['expert_width']}"
    write_import(source, target, sections, read, tokenizer, summary)


def _require_whole_slices(width: int, experts: int, top_k: int, shared_width: int) -> None:
    if top_k == 1:
        raise ConfigError(
            "--top-k 1 keeps the dense outputs only at a fixed weight of 1, which gives the router no gradient; use "
            f"--experts {2 * experts} --top-k 2, which has the same expert parameters and work for each token."
        )
    if not 2 <= top_k <= MAX_TOP_K:
        raise ConfigError(f"--top-k {top_k} must be between 2 and {MAX_TOP_K}.")
    if not 0 <= shared_width <= width - top_k:
        raise ConfigError(f"--shared-width {shared_width} must be between 0 and {width - top_k}, of the MLP's {width}.")
    if (routed := width - shared_width) % top_k:
        fitting = [k for k in range(2, MAX_TOP_K + 1) if routed % k == 0]
        choices = _nearest("--top-k", top_k, fitting)
        choices += _nearest("--shared-width", shared_width, range(width % top_k, width, top_k))
        raise ConfigError(f"--top-k {top_k} does not divide the routed width of {routed}; use {' or '.join(choices)}.")
    if experts < top_k or experts % top_k:
        choices = _nearest("--experts", experts, (max(experts // top_k + step, 1) * top_k for step in (0, 1)))
        raise ConfigError(f"--experts {experts} must be a multiple of --top-k {top_k}; use {' or '.join(choices)}.")


def _nearest(flag: str, given: int, fitting: Iterable[int]) -> list[str]:
    """The choices just below and just above `given`."""
    ordered = sorted(fitting)
    neighbours = [value for value in ordered if value < given][-1:] + [value for value in ordered if value > given][:1]
    return [f"{flag} {value}" for value in neighbours]


def _reader(dense: Shards, recipe: Recipe, seed: int) -> Callable[[str], Tensor]:
    """Gives the upcycled model's tensors by their Hugging Face names."""
    moe, generator = recipe.moe, torch.Generator().manual_seed(seed % 2**63)

    def read(name: str) -> Tensor:
        if name.endswith(".mlp.gate.weight"):
            rows = torch.randn(moe.num_experts // moe.top_k, moe.hidden_size, generator=generator)
            dtype = dense.read(name.replace(".gate.", ".up_proj.")).dtype
            return (rows * recipe.model.init_std).repeat_interleave(moe.top_k, 0).to(dtype)
        if not (part := re.fullmatch(r"(.+\.mlp)\.(?:experts\.(\d+)|shared_expert)\.(\w+)\.weight", name)):
            return dense.read(name)
        mlp, expert, projection = part.groups()
        start = (int(expert) % moe.top_k if expert else moe.top_k) * moe.expert_width
        length = moe.expert_width if expert else moe.shared_width
        return dense.read(f"{mlp}.{projection}.weight").narrow(int(projection == "down_proj"), start, length)

    return read
