"""Row-wise arithmetic that the router's forward and backward share. It stays finite at any finite logit."""

import triton
import triton.language as tl


@triton.jit
def log_affinities(logits: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """Up to a constant of each row, under softmax."""
    if SCORE == "sigmoid":
        logits = tl.where(logits < 0, logits, 0.0) - tl.log(1.0 + tl.exp(-tl.abs(logits)))
    elif SCORE == "sqrtsoftplus":
        logits = 0.5 * (tl.where(logits < 0, logits, 0.0) + tl.log(_scaled_softplus(logits)))
    return logits


@triton.jit
def affinities(logits: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """For the scores that take each logit by itself."""
    if SCORE == "sigmoid":
        result = tl.sigmoid(logits)
    else:
        result = tl.exp(0.5 * tl.where(logits < 0, logits, 0.0)) * tl.sqrt(_scaled_softplus(logits))
    return result


@triton.jit
def log_slopes(logits: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """The derivative of the logarithm of `affinities`."""
    if SCORE == "sigmoid":
        result = tl.sigmoid(-logits)
    else:
        result = 0.5 / ((1.0 + tl.exp(-tl.abs(logits))) * _scaled_softplus(logits))
    return result


@triton.jit
def _scaled_softplus(x: tl.tensor) -> tl.tensor:
    """ln(1 + eˣ), divided by eˣ where x is negative. It is at least ln 2, so it never underflows."""
    # 1 + t would round a small t away. ln(1 + t) is 2·atanh(w) with w = t/(2 + t) ≤ 1/3, where seven terms fill fp32.
    t = tl.exp(-tl.abs(x))
    inverse = 1.0 / (2.0 + t)
    s = (t * inverse) * (t * inverse)
    log_over_t = inverse * (2 + s * (2 / 3 + s * (2 / 5 + s * (2 / 7 + s * (2 / 9 + s * (2 / 11 + s * (2 / 13)))))))
    return tl.where(x < 0, log_over_t, x + t * log_over_t)


@triton.jit
def softmax_over(block: tl.tensor, members: tl.tensor) -> tl.tuple:
    """Each row's softmax over its `members`, zero elsewhere, and its log-sum-exp as a column."""
    block = tl.where(members, block, -float("inf"))
    top = tl.max(block, axis=1, keep_dims=True)
    powers = tl.exp(block - top)
    total = tl.sum(powers, axis=1, keep_dims=True)
    return powers / total, top + tl.log(total)
