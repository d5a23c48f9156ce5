"""A data replica's batch → what Megatron's schedule consumes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from moe_plugin.errors import ConfigError
from moe_plugin.groups import failing_together
from moe_plugin.lightning.batches import Batch, is_per_token, standard_form


class Microbatch(NamedTuple):
    entries: Batch  # cut to this context rank's tokens
    mean_weight: Tensor | None  # of a context rank's labels together; None if Megatron divides once, by the step's


def split(
    given: Any, size: int, config: TransformerConfig, vocab: int | None, device: torch.device
) -> list[Microbatch]:
    """Collective. Microbatches of `size` sequences. A batch that one rank refuses stops all of them."""
    contexts, refusal = parallel_state.get_context_parallel_world_size(), None
    sums = torch.zeros(3, dtype=torch.float64, device=device)
    try:
        batch = standard_form(given, vocab)
        _check_size(batch["tokens"], size, contexts)
        sums[1], sums[2] = batch["loss_mask"].count_nonzero(), batch["loss_mask"].double().sum()
    except ConfigError as error:
        sums[0], refusal = 1, error
    dist.all_reduce(sums)
    refusals, labels, weight = sums.tolist()
    if refusals:
        with failing_together(ConfigError):
            if refusal:
                raise refusal
    if config.calculate_per_token_loss and weight:
        # Megatron divides by a whole number of tokens, so the weights must add up to that.
        batch["loss_mask"] = batch["loss_mask"] * (labels / weight)
    tokens, parts = batch["tokens"], []
    for start in range(0, len(tokens), size):
        entries = {name: _part(value, tokens, slice(start, start + size)) for name, value in batch.items()}
        share = batch["loss_mask"][start : start + size].sum() / contexts
        parts.append(Microbatch(entries, None if config.calculate_per_token_loss else share))
    return parts


def _check_size(tokens: Tensor, size: int, contexts: int) -> None:
    if len(tokens) % size or not len(tokens):
        raise ConfigError(
            f"A batch of {len(tokens)} sequences is not a multiple of micro_batch_size={size}; change one of them, or "
            "give the loader drop_last=True."
        )
    if contexts > 1 and tokens.shape[1] % (2 * contexts):
        raise ConfigError(
            f"A sequence of {tokens.shape[1]} tokens does not divide over {contexts} context ranks; pad it to a "
            f"multiple of {2 * contexts}."
        )


def _part(value: Any, tokens: Tensor, rows: slice) -> Any:
    if is_per_token(value, tokens):
        return _own_context(value[rows]).contiguous()
    sized = isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.ndim > 0)
    return value[rows] if sized and len(value) == len(tokens) else value


def _own_context(tensor: Tensor) -> Tensor:
    """Each context rank takes one early and one late chunk, which evens out the work of causal attention."""
    ranks, rank = parallel_state.get_context_parallel_world_size(), parallel_state.get_context_parallel_rank()
    if ranks == 1:
        return tensor
    chunks = tensor.unflatten(1, (2 * ranks, -1))
    return torch.cat([chunks[:, rank], chunks[:, -1 - rank]], 1)


def forward_step(
    token_losses: Callable[[nn.Module, Batch], Tensor], microbatches: Iterator[Microbatch], chunk: nn.Module
) -> tuple[Tensor, Callable[..., Any]]:
    microbatch = next(microbatches)
    return token_losses(chunk, microbatch.entries), functools.partial(_loss, microbatch)


def _loss(microbatch: Microbatch, losses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A loss and the token count that Megatron divides it by; then the sum, weight and count for the log."""
    mask, weight = microbatch.entries["loss_mask"], microbatch.mean_weight
    total, tokens = (losses.float() * mask).sum(), mask.count_nonzero().int()
    logged = torch.stack([total.detach().double(), mask.double().sum(), tokens.double()])
    # Megatron would divide by this rank's count. Weights, and masks uneven over context ranks, need the true divisor.
    factor = 1 if weight is None else (tokens / weight).where(weight > 0, 0)
    return total * factor, tokens, logged
