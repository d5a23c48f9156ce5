"""A data replica's batch → what Megatron's schedule consumes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from moe_plugin.errors import ConfigError

Batch = dict[str, Tensor]


def split(batch: Batch, size: int) -> list[Batch]:
    """Microbatches of `size` sequences, cut to this context rank's tokens, with a loss mask and positions."""
    if not isinstance(batch, dict) or not {"tokens", "labels"} <= batch.keys():
        raise ConfigError("A batch must be a dict with tokens and labels, each [batch, sequence].")
    tokens = batch["tokens"]
    if len(tokens) % size:
        raise ConfigError(
            f"A batch of {len(tokens)} sequences is not a multiple of micro_batch_size={size}; change one of them, or "
            "give the loader drop_last=True."
        )
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    batch = {"position_ids": positions, "loss_mask": torch.ones_like(tokens)} | batch
    if "padding_mask" in batch:
        batch["loss_mask"] = batch["loss_mask"] * ~batch["padding_mask"]
    parts = {name: _own_context(tensor).split(size) for name, tensor in batch.items()}
    return [{name: part[index].contiguous() for name, part in parts.items()} for index in range(len(tokens) // size)]


def _own_context(tensor: Tensor) -> Tensor:
    """Each context rank takes one early and one late chunk, which evens out the work of causal attention."""
    ranks, rank = parallel_state.get_context_parallel_world_size(), parallel_state.get_context_parallel_rank()
    if ranks == 1:
        return tensor
    chunks = tensor.unflatten(1, (2 * ranks, -1))
    return torch.cat([chunks[:, rank], chunks[:, -1 - rank]], 1)


def forward_step(
    token_losses: Callable[[nn.Module, Batch], Tensor], microbatches: Iterator[Batch], chunk: nn.Module
) -> tuple[Tensor, Callable[..., Any]]:
    microbatch = next(microbatches)
    return token_losses(chunk, microbatch), functools.partial(_loss, microbatch["loss_mask"])


def _loss(mask: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sum and the token count, for Megatron to normalise, and both again for the log."""
    total, tokens = (losses.float() * mask).sum(), mask.sum().int()
    return total, tokens, torch.stack([total.detach().double(), tokens.double()])
