"""The router's backward: the task's gradient and the losses', in one pass that rebuilds the scores."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ..rule import Rule
from .launch import Launcher, cdiv, next_power_of_2, token_block
from .scores import affinities, log_affinities, log_slopes, softmax_over


def route_backward(
    logits: Tensor, experts: Tensor, by_weights: Tensor, by_scores: Tensor | None, by_z: Tensor | None, rule: Rule
) -> Tensor:
    """As its twin, on fp32 logits."""
    tokens, size = logits.shape
    out = logits.new_empty(tokens, size)
    if tokens:
        by_token = by_scores is not None and by_scores.dim() == 2
        launcher = _launcher(size, experts.shape[1], rule.score, rule.normalize, by_token)
        grid = (cdiv(tokens, launcher.constants["BT"]),)
        launcher(grid, logits, experts, by_weights, by_scores, by_z, out, tokens, float(rule.scale))
    return out


@functools.cache
def _launcher(experts: int, top_k: int, score: str, normalize: bool, by_token: bool) -> Launcher:
    lanes, rule = next_power_of_2(experts), {"K": top_k, "SCORE": score, "NORMALIZE": normalize}
    return Launcher(_route_backward, N=experts, BY_TOKEN=by_token, BN=lanes, **rule, **token_block(lanes))


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["experts", "by_weights", "by_z"])
def _route_backward(
    logits: tl.tensor,  # [T,N]
    experts: tl.tensor,  # [T,K]
    by_weights: tl.tensor,  # [T,K]
    by_scores: tl.tensor,  # [T,N] if BY_TOKEN, else [N] or None
    by_z: tl.tensor,  # [] or None
    out: tl.tensor,  # [T,N]
    tokens: tl.tensor,
    scale: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    SCORE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BY_TOKEN: tl.constexpr,
    BN: tl.constexpr,
    BT: tl.constexpr,
) -> None:
    SOFTMAX: tl.constexpr = SCORE == "softmax" or SCORE == "topk_softmax"
    row = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    column = tl.arange(0, BN)[None, :]
    real, valid = column < N, tl.load(experts + row * K, row < tokens, -1) >= 0
    x = tl.load(logits + row * N + column, valid & real, 0.0)
    logs = log_affinities(x, SCORE)

    upstream, taken = tl.zeros((BT, BN), tl.float32), tl.zeros((BT, BN), tl.int1)
    for k in range(K):
        hit = column == tl.load(experts + row * K + k, valid, 0).to(tl.int32)
        upstream = tl.where(hit, tl.load(by_weights + row * K + k, valid, 0.0) * scale, upstream)
        taken |= hit
    if NORMALIZE:
        gradient = _softmax_backward(logs, taken, upstream)
    elif not SOFTMAX:
        gradient = upstream * affinities(x, SCORE)
    else:
        gradient = _softmax_backward(logs, real, upstream)
    if by_scores is not None:
        if BY_TOKEN:
            pull = tl.load(by_scores + row * N + column, valid & real, 0.0)
        else:
            pull = tl.load(by_scores + column, real, 0.0)
        gradient += _softmax_backward(logs, real, pull)
    if not SOFTMAX:
        gradient *= log_slopes(x, SCORE)
    if by_z is not None:
        probabilities, log_total = softmax_over(x, real)
        gradient += probabilities * (2.0 * tl.load(by_z) * log_total)
    tl.store(out + row * N + column, tl.where(valid, gradient, 0.0), (row < tokens) & real)


@triton.jit
def _softmax_backward(logs: tl.tensor, members: tl.tensor, upstream: tl.tensor) -> tl.tensor:
    probabilities = softmax_over(logs, members)[0]
    return probabilities * (upstream - tl.sum(probabilities * upstream, axis=1, keep_dims=True))
