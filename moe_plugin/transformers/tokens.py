"""Padding and documents, which a transformers model is given but does not pass on to its MoE blocks."""

import inspect
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moe_plugin.balancing.scopes import Documents
from moe_plugin.notices import warn_once


@dataclass(frozen=True)
class Tokens:
    """The tokens of one forward of a model."""

    shape: tuple[int, ...]  # (sequences, length)
    padding: Tensor | None = None  # [T] bool
    positions: Tensor | None = None  # [sequences, length]

    def documents(self, device: torch.device) -> Documents:
        """A new document begins wherever a position does not follow the one before it."""
        count, length = self.shape
        sequence = torch.arange(count, device=device)[:, None].expand(-1, length)
        if self.positions is None:
            return Documents.of_sequences(sequence, count)
        positions = self.positions.to(device)
        return Documents.of_sequences(sequence, count, (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1))


class _Running(threading.local):
    def __init__(self) -> None:
        self.models: list[tuple[nn.Module, Tokens | None]] = []  # whose forwards are running, the outermost first


_running = _Running()


def current_tokens(count: int) -> Tokens:
    """What the running models were told of the `count` tokens that a router has been given."""
    known = [tokens for _, tokens in _running.models if tokens is not None]
    fitting = [tokens for tokens in known if tokens.shape[0] * tokens.shape[1] == count]
    if not fitting:
        if any(tokens.padding is not None for tokens in known):
            warn_once("A router is given other tokens than attention_mask describes, so it counts padding too.")
        return Tokens((1, count))
    padding = next((tokens.padding for tokens in fitting if tokens.padding is not None), None)
    positions = next((tokens.positions for tokens in fitting if tokens.positions is not None), None)
    return Tokens(fitting[0].shape, padding, positions)


@torch.compiler.disable
def enter_model(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A forward pre-hook."""
    names = list(inspect.signature(type(model).forward).parameters)[1:] if args else []
    _running.models.append((model, _tokens_of(dict(zip(names, args, strict=False)) | kwargs)))


@torch.compiler.disable
def leave_model(model: nn.Module, *_: object) -> None:
    """A forward hook that also runs after an error."""
    if _running.models and _running.models[-1][0] is model:
        _running.models.pop()


def _tokens_of(given: Mapping[str, Any]) -> Tokens | None:
    inputs = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    if inputs is None or inputs.dim() < 2:
        return None
    count, length = inputs.shape[:2]
    positions = given.get("position_ids")
    if positions is not None and positions.dim() == 3:  # Multimodal: four kinds begin with the position in the text.
        positions = positions[0] if len(positions) == 4 else None
    if positions is not None:
        positions = positions.expand(count, length) if positions.shape[-1] == length else None
    padding = _padding_of(given.get("attention_mask"), length)
    return Tokens((count, length), None if padding is None else padding.expand(count, length).flatten(), positions)


def _padding_of(mask: Any, length: int) -> Tensor | None:
    if isinstance(mask, Mapping):  # One for each kind of attention.
        mask = mask.get("full_attention")
    if not isinstance(mask, Tensor):
        return None
    if mask.dim() == 2 and mask.shape[1] >= length:
        return mask[:, mask.shape[1] - length :] == 0  # The earlier columns are those of the cache.
    if mask.dim() == 4 and mask.shape[2:] == (length, length):  # Padding does not attend to itself.
        diagonal = mask[:, 0].diagonal(dim1=1, dim2=2)
        return diagonal < 0 if mask.is_floating_point() else diagonal == 0
    return None
