"""A run's checkpoint, a job's, or an import → a Hugging Face folder."""

import dataclasses
import logging
import math
import re
import shutil
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin import ConfigError
from moe_plugin_recipes.attention import LatentAttention
from moe_plugin_recipes.convert.architectures import OWN_CLASS, Architecture, architecture_for
from moe_plugin_recipes.convert.files import new_folder, read_json, write_json
from moe_plugin_recipes.convert.shards import stored_name, write_shards
from moe_plugin_recipes.convert.tokenizer import write_tokenizer
from moe_plugin_recipes.convert.weights import DTYPES, EMBEDDING, SELECTION_BIAS, Weight, blocks, has_bias, main_dtype
from moe_plugin_recipes.export.config_json import OWN_MODULE, config_of
from moe_plugin_recipes.export.sources import Source, open_source
from moe_plugin_recipes.recipe import Recipe

_log = logging.getLogger(__name__)


def export_model(
    source: Path,
    target: Path,
    *,
    architecture: str | None = None,
    dtype: str | None = None,
    recipe: str | None = None,
    tokenizer: str | None = None,
) -> None:
    opened = open_source(source, recipe)
    weights, trained = opened.weights, opened.recipe
    chosen = architecture_for(trained, architecture, has_bias(weights))
    # Without `model.vocab_size`, the padding's rows took part in the softmax, so they stay.
    vocab_size = trained.model.vocab_size or weights.shapes[EMBEDDING][0]
    exported = chosen.completed(trained)
    exported = dataclasses.replace(exported, model=dataclasses.replace(exported.model, vocab_size=vocab_size))
    converter = _Converter(opened, chosen, DTYPES[dtype] if dtype else None)
    config = config_of(exported, chosen, str(converter.main_dtype).removeprefix("torch."))
    biased = chosen is OWN_CLASS or chosen.router == "sigmoid"
    with new_folder(target, last="config.json") as draft:
        if tokenizer := tokenizer or opened.tokenizer:
            config |= write_tokenizer(tokenizer, draft, vocab_size, original=opened.tokenizer)
        pairs = zip(blocks(trained, vocab_size, biased), blocks(exported, vocab_size, biased), strict=True)
        write_shards(draft, (converter.tensors(*pair) for pair in pairs), trained.model.layers + 2)
        if chosen is OWN_CLASS:
            shutil.copyfile(Path(__file__).with_name(f"{OWN_MODULE}.py"), draft / f"{OWN_MODULE}.py")
        write_json(draft / "config.json", config)
    _log.info("Exported %s as a %s to %s", weights.folder, chosen.model_class, target)
    if chosen is OWN_CLASS:
        _log.warning(
            "The model's class is in %s.py, so from_pretrained needs trust_remote_code=True, for the tokenizer too.",
            OWN_MODULE,
        )
    if chosen.name == "qwen2" and tokenizer and not _has_qwens_tokenizer(target):
        _log.warning(
            "AutoTokenizer would use Qwen's rules for this architecture; load PreTrainedTokenizerFast instead."
        )
    if converter.folded:
        _log.warning(
            "Constant scales were folded into the down projections, which keeps outputs but not training. In 16 bits, "
            "a scale that is not a power of two rounds them; --dtype fp32 avoids that."
        )
    if trained.moe.capacity.policy != "dropless":
        _log.warning(
            "The export drops no routes, unlike the run's moe.capacity.policy=%s.", trained.moe.capacity.policy
        )
    if not tokenizer:
        _log.warning("The model names no tokenizer, so the export has none; --tokenizer adds one.")


def _has_qwens_tokenizer(folder: Path) -> bool:
    return read_json(folder / "tokenizer_config.json")["tokenizer_class"].startswith("Qwen2Tokenizer")


class _Converter:
    """Our weights → the architecture's tensors. Without a `dtype`, each keeps its own."""

    def __init__(self, source: Source, architecture: Architecture, dtype: torch.dtype | None) -> None:
        self.weights, self.recipe, self.architecture, self.dtype = source.weights, source.recipe, architecture, dtype
        self.main_dtype = dtype or main_dtype(source.weights)
        self.folded = False

    def tensors(self, trained: list[Weight], exported: list[Weight]) -> dict[str, Tensor]:
        """One block's. Whatever the `exported` block has beyond the `trained` one is filled with zeros."""
        found: dict[str, Tensor] = {}
        for weight in trained:
            if weight.name in self.weights.shapes:
                found |= weight.split(self._read(weight))
        tensors = {}
        for weight in exported:
            for name, rows in weight.parts.items():
                shape = (rows, *weight.columns)
                if (tensor := found.pop(name, None)) is None:
                    tensor = torch.zeros(shape, dtype=torch.float32 if _is_bias(weight) else self.main_dtype)
                elif tensor.shape != shape:
                    tensor = F.pad(tensor, (0, shape[1] - tensor.shape[1], 0, rows - len(tensor)))
                tensors[stored_name(name, self.architecture)] = tensor
        return tensors

    def _read(self, weight: Weight) -> Tensor:
        values = self.weights.read(weight.name)[: weight.shape[0]]
        # A bias moves in steps that 16 bits cannot hold.
        dtype = values.dtype if self.dtype is None or _is_bias(weight) else self.dtype
        scale, rows = _folded_scale(weight.name, self.recipe, self.architecture)
        if scale != 1:
            self.folded, values = True, values.to(torch.float32, copy=True)
            values[:rows] *= scale
        values = values.to(dtype)
        if not all(bound.isfinite() for bound in values.aminmax()):
            raise ConfigError(f"{weight.name} is not finite in {dtype}; try --dtype fp32, or an earlier checkpoint.")
        return values


def _is_bias(weight: Weight) -> bool:
    return re.search(SELECTION_BIAS, weight.name) is not None


def _folded_scale(name: str, trained: Recipe, architecture: Architecture) -> tuple[float, int | None]:
    """A constant that the architecture has no setting for, and how many rows of the weight `name` it multiplies."""
    moe, latent = trained.moe, trained.model.latent_attention
    if latent and name.endswith("_down_proj.weight"):
        # transformers fixes the ε of the latents' norms. RMSNorm(c·x) under c²·ε equals RMSNorm(x) under ε.
        return math.sqrt(LatentAttention.norm_eps / latent.norm_eps), latent.kv_lora_rank if "kv_" in name else None
    if architecture.router == "softmax" and re.search(r"\.experts\.\d+\.linear_fc2", name):
        return moe.scales.routed, None
    if architecture is not OWN_CLASS and ".shared_experts.linear_fc2" in name:
        zero_gate = architecture.gated_shared_expert and not moe.shared_gate  # Its sigmoid is one half.
        return moe.scales.shared * (2 if zero_gate else 1), None
    return 1, None
