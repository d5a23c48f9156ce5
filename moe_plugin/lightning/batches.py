"""The batches of collators and of Megatron's datasets, brought into the one form that `GPTModule` trains on."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin.errors import ConfigError
from moe_plugin.notices import warn_once

Batch = dict[str, Tensor]


def standard_form(given: Mapping[str, Any], vocab_size: int | None) -> Batch:
    """`tokens`, next-token `labels`, `position_ids` and an fp32 `loss_mask`, all `[batch, sequence]`.

    If the batch marks padding, there is also a boolean `padding_mask`. Other entries are kept.
    """
    batch = _checked(given)
    if (padding := _padding(batch)) is not None:
        batch["padding_mask"] = padding
        if "attention_mask" in batch and batch["attention_mask"].ndim == 2:
            batch = _padding_last(batch)
    if "tokens" not in batch:
        batch = _shifted(batch)
    tokens, labels = batch["tokens"].long(), batch["labels"].long()
    weights = batch.get("loss_mask", torch.ones_like(tokens)).float()
    if not (weights.isfinite() & (weights >= 0)).all():
        raise ConfigError("loss_mask has a negative or non-finite value; give 0 to skip a label, or its weight.")
    weights = weights * (labels >= 0)
    if padding is not None:
        padding = batch["padding_mask"]
        trailing = padding.flip(1).cummin(1).values.flip(1)
        if not torch.equal(trailing, padding):
            warn_once("Attention sees padding that comes before real tokens. To hide it, mark it in attention_mask.")
        # A padding id need not be in the vocabulary, and multi-token prediction embeds the first one.
        tokens, weights = tokens.masked_fill(trailing, 0), weights.masked_fill(padding, 0)
    unknown = labels < 0 if vocab_size is None else (labels < 0) | (labels >= vocab_size)
    if (unknown & (weights > 0)).any():  # Megatron's cross-entropy would take its logit for the largest one.
        raise ConfigError(f"labels has an id beyond vocab_size={vocab_size}; raise that, or give -100 to skip it.")
    if weights.any() and ((labels == tokens) | (weights == 0)).all():
        warn_once("Every label equals its own token. Shift the labels by one, or name the tokens input_ids.")
    positions = batch.get("position_ids", torch.arange(tokens.shape[1], device=tokens.device)).expand_as(tokens)
    labels = labels.masked_fill(unknown, 0)
    return batch | {"tokens": tokens, "labels": labels, "loss_mask": weights, "position_ids": positions}


def is_per_token(value: Any, tokens: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == tokens.shape


def hidden_pairs(mask: Tensor) -> Tensor | None:
    """An attention mask `[batch, 1, query, key]` as Megatron takes it, True where hidden. None if it is just causal.

    Conventions differ on which value hides: True, 0 or minus infinity. It is the one that hides the future.
    """
    future = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).triu(1)
    hidden = mask == mask[..., :1, -1:]
    if (future & ~hidden).any() or hidden.all():
        raise ConfigError("attention_mask lets a token see later ones; for such a model, override token_losses.")
    return None if (hidden == future).all() else hidden


def _checked(given: Mapping[str, Any]) -> Batch:
    batch = {name: value for name, value in given.items() if value is not None} if isinstance(given, Mapping) else {}
    if not ({"tokens", "labels"} <= batch.keys() or ("input_ids" in batch and "tokens" not in batch)):
        raise ConfigError("A batch must be a dict with tokens and labels, or with input_ids, each [batch, sequence].")
    name = "tokens" if "tokens" in batch else "input_ids"
    tokens = batch[name]
    if not isinstance(tokens, Tensor) or tokens.ndim != 2 or tokens.is_floating_point():
        raise ConfigError(f"{name} must be a tensor of integers, [batch, sequence].")
    rows, length = tokens.shape
    shapes: dict[str, list[tuple[int, ...]]] = {
        "labels": [],
        "loss_mask": [],
        "padding_mask": [],
        "position_ids": [(1, length)],
        "attention_mask": [(rows, 1, length, length), (1, 1, length, length)],
    }
    for key in sorted(shapes.keys() & batch.keys()):
        found = tuple(batch[key].shape) if isinstance(batch[key], Tensor) else type(batch[key]).__name__
        if found not in (allowed := [(rows, length), *shapes[key]]):
            raise ConfigError(f"{key} is {found}; give a tensor of shape {' or '.join(map(str, allowed))}.")
        batch[key] = batch[key].expand(rows, *batch[key].shape[1:])
    return batch


def _padding(batch: Batch) -> Tensor | None:
    """True at padding. A `[batch, sequence]` attention mask is 1 at real tokens, and a padding mask at the others."""
    found = []
    for name, at_padding in (("padding_mask", 1), ("attention_mask", 0)):
        if name in batch and (mask := batch[name]).ndim == 2:
            if not ((mask == 0) | (mask == 1)).all():
                raise ConfigError(f"{name} must be {at_padding} at padding and {1 - at_padding} elsewhere.")
            found.append(mask == at_padding)
    if len(found) == 2 and not torch.equal(*found):
        raise ConfigError("padding_mask must be 1 exactly where attention_mask is 0; correct it, or give only one.")
    return found[0] if found else None


def _padding_last(batch: Batch) -> Batch:
    """Moves each row's padding to its end, where any causal attention kernel hides it from the real tokens."""
    padding = batch["padding_mask"]
    rows, order = torch.arange(len(padding), device=padding.device)[:, None], padding.byte().argsort(dim=1, stable=True)
    return {name: value[rows, order] if is_per_token(value, padding) else value for name, value in batch.items()}


def _shifted(batch: Batch) -> Batch:
    """In transformers' convention a label lies at its own token, and the model shifts it."""
    tokens = batch["input_ids"]
    labels = batch.get("labels", tokens).long()
    if "padding_mask" in batch:
        labels = labels.masked_fill(batch["padding_mask"], -100)
    if ((labels != tokens) & (labels >= 0)).any():
        raise ConfigError("labels must equal input_ids, or be -100; if they are shifted, name the input_ids tokens.")
    shifted = {"tokens": tokens, "labels": F.pad(labels[:, 1:], (0, 1), value=-100)}
    if "loss_mask" in batch:
        shifted["loss_mask"] = F.pad(batch["loss_mask"][:, 1:], (0, 1))
    return batch | shifted
