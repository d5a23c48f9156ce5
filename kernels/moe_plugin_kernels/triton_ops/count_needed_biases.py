"""The quantile rule's histogram, in one pass over the logits. Its atomics add integers, so their order is no matter."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, launch, next_power_of_2, token_block
from .scores import affinities, softmax_over


def count_needed_biases(logits: Tensor, bias: Tensor, experts: Tensor, score: str, bins: int) -> Tensor:
    """As its twin, on fp32 logits and bias."""
    tokens, size = logits.shape
    counts = logits.new_zeros(size, bins, dtype=torch.int64)
    if tokens:
        lanes = next_power_of_2(size)
        block = token_block(lanes)
        launch(
            _count_needed_biases,
            (cdiv(tokens, block["BT"]),),
            logits,
            bias,
            experts,
            counts,
            tokens,
            N=size,
            K=experts.shape[1],
            SCORE=score,
            BINS=bins,
            BN=lanes,
            **block,
        )
    return counts


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["bias", "experts"])
def _count_needed_biases(
    logits: tl.tensor,  # [T,N]
    bias: tl.tensor,  # [N]
    experts: tl.tensor,  # [T,K]
    counts: tl.tensor,  # [N,BINS]
    tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    SCORE: tl.constexpr,
    BINS: tl.constexpr,
    BN: tl.constexpr,
    BT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    column = tl.arange(0, BN)[None, :]
    real, valid = column < N, tl.load(experts + row * K, row < tokens, -1) >= 0
    offset = tl.load(bias + column, real, 0.0)
    values = tl.load(logits + row * N + column, valid & real, 0.0)
    if SCORE == "softmax":
        values = softmax_over(values, real)[0]
    elif SCORE != "topk_softmax":
        values = affinities(values, SCORE)
    values += offset

    taken = tl.zeros((BT, BN), tl.int1)
    for k in range(K):
        taken |= column == tl.load(experts + row * K + k, valid, 0).to(tl.int32)
    last_in = tl.min(tl.where(taken, values, float("inf")), axis=1, keep_dims=True)
    first_out = tl.max(tl.where(real & ~taken & (values <= last_in), values, -float("inf")), axis=1, keep_dims=True)
    distance = tl.abs(values - tl.where(first_out > -float("inf"), first_out, last_in))
    needed = offset + tl.where(taken, -distance, distance)

    low, high = tl.min(tl.where(real, offset, float("inf"))), tl.max(tl.where(real, offset, -float("inf")))
    # With no bias, a token's first expert out lies exactly on the middle edge, which a rough division could miss.
    place = tl.div_rn(needed - (low - 1.0), high - low + 2.0) * BINS
    place = tl.minimum(tl.where(place > 0, place, 0.0), BINS - 1.0)  # NaN must not become an address.
    tl.atomic_add(counts + column * BINS + place.to(tl.int32), 1, valid & real, sem="relaxed")
