"""Row-wise arithmetic that the router's forward and backward share. It stays finite at any finite logit."""

import triton
import triton.language as tl


@triton.jit
def log_affinities(logits: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """Up to a constant of each row, under softmax."""
    if SCORE == "sigmoid":
        logits = tl.where(logits < 0, logits, 0.0) - tl.log(1.0 + tl.exp(-tl.abs(logits)))
    return logits


@triton.jit
def softmax_over(block: tl.tensor, members: tl.tensor) -> tl.tuple:
    """Each row's softmax over its `members`, zero elsewhere, and its log-sum-exp as a column."""
    block = tl.where(members, block, -float("inf"))
    top = tl.max(block, axis=1, keep_dims=True)
    powers = tl.exp(block - top)
    total = tl.sum(powers, axis=1, keep_dims=True)
    return powers / total, top + tl.log(total)
