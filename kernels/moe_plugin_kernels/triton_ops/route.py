"""The router from its logits on, in one pass over them. A second, small kernel adds up the programs' sums in order."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..rule import Rule
from . import launch
from .launch import Launcher, cdiv, next_power_of_2, token_block
from .scores import affinities, log_affinities, softmax_over

# Below the key of every float.
_OUT = tl.constexpr(-(2**31))


def route(
    logits: Tensor, bias: Tensor, padding: Tensor | None, forced: Tensor | None, rule: Rule
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As its twin, on fp32 logits."""
    tokens, size = logits.shape
    experts, weights = logits.new_empty(tokens, rule.top_k, dtype=torch.int64), logits.new_empty(tokens, rule.top_k)
    counts, sums = logits.new_empty(size + 1, dtype=torch.int64), logits.new_empty(size + 2, dtype=torch.float64)
    if tokens == 0:
        return experts, weights, counts.zero_(), sums.zero_()

    selecting, adding = _launchers(size, rule)
    blocks = cdiv(tokens, selecting.constants["BT"])
    programs = min(blocks, launch.ROUTING_PROGRAMS)
    partials = sums.new_empty(programs, 2 * size + 3)
    selecting((programs,), logits, bias, padding, forced, experts, weights, partials, tokens, blocks, float(rule.scale))
    adding((cdiv(2 * size + 3, 8),), partials, counts, sums, programs)
    return experts, weights, counts, sums


@functools.cache
def _launchers(size: int, rule: Rule) -> tuple[Launcher, Launcher]:
    groups = rule.num_groups if rule.group_top_k < rule.num_groups else 1
    lanes: dict[str, Any] = {"BG": next_power_of_2(groups), "BS": next_power_of_2(size // groups)}
    # Left to itself, ptxas spills at 384 experts to stay at 96 registers. Narrow routers can need more than 128.
    registers = launch.register_limit(128 if size > 256 else None)
    selecting = Launcher(
        _route,
        N=size,
        K=rule.top_k,
        SCORE=rule.score,
        NORMALIZE=rule.normalize,
        GROUPS=groups,
        GROUP_TOP_K=rule.group_top_k,
        GROUP_SCORE_K=rule.group_score_k,
        MASS=rule.mass,
        Z=rule.z,
        BK=next_power_of_2(rule.top_k),
        **lanes,
        **token_block(lanes["BG"] * lanes["BS"]),
        **registers,
    )
    return selecting, Launcher(_add_partials, N=size, BP=256, BC=8)


@triton.jit(do_not_specialize=["tokens", "blocks"], do_not_specialize_on_alignment=["bias", "padding", "forced"])
def _route(
    logits: tl.tensor,  # [T,N]
    bias: tl.tensor,  # [N]
    padding: tl.tensor,  # [T], or None
    forced: tl.tensor,  # [T,K], or None
    experts: tl.tensor,  # [T,K]
    weights: tl.tensor,  # [T,K]
    partials: tl.tensor,  # [programs,2N+3] fp64: each program's share of the counts, then of the sums
    tokens: tl.tensor,
    blocks: tl.tensor,
    scale: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    SCORE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_TOP_K: tl.constexpr,
    GROUP_SCORE_K: tl.constexpr,
    MASS: tl.constexpr,
    Z: tl.constexpr,
    BK: tl.constexpr,
    BG: tl.constexpr,
    BS: tl.constexpr,
    BT: tl.constexpr,
) -> None:
    SOFTMAX: tl.constexpr = SCORE == "softmax" or SCORE == "topk_softmax"
    # Each group has BS lanes, of which the first SIZE are its experts.
    SIZE: tl.constexpr = N // GROUPS
    lane, slot = tl.arange(0, BG * BS)[None, :], tl.arange(0, BK)[None, :]
    column = lane if GROUPS == 1 or SIZE == BS else lane // BS * SIZE + lane % BS
    real = (lane // BS < GROUPS) & (lane % BS < SIZE)
    offset = tl.load(bias + column, real, 0.0)

    requested, mass = tl.zeros((1, BG * BS), tl.int32), tl.zeros((1, BG * BS), tl.float32)
    seen, non_finite, z = tl.zeros((BT, 1), tl.int32), tl.zeros((BT, 1), tl.int32), tl.zeros((BT, 1), tl.float32)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        row = tl.cast(block, tl.int64) * BT + tl.arange(0, BT)[:, None]
        valid = row < tokens
        if padding is not None:
            valid = tl.load(padding + row, valid, 1) == 0
        x = tl.load(logits + row * N + column, valid & real, 0.0)
        scores, log_total = softmax_over(log_affinities(x, SCORE), real)
        seen += valid.to(tl.int32)
        non_finite += tl.max(tl.where(tl.abs(x) < float("inf"), 0, 1), axis=1, keep_dims=True)
        if MASS:
            mass += tl.sum(tl.where(valid, scores, 0.0), axis=0, keep_dims=True)
        if Z:
            if not SOFTMAX:
                log_total = softmax_over(x, real)[1]
            z += tl.where(valid, log_total * log_total, 0.0)

        values = x if SCORE == "topk_softmax" else scores if SOFTMAX else affinities(x, SCORE)
        keys = tl.where(real, _key(values + offset), _OUT)
        if GROUPS > 1:
            keys = _bar_groups(keys, GROUPS, GROUP_TOP_K, GROUP_SCORE_K, BG, BS)
        # Saturated scores round to one value; their logits keep the true order.
        second = _key(x)
        chosen, taken = tl.zeros((BT, BK), tl.int32), tl.zeros((BT, BG * BS), tl.int1)
        for k in range(K):
            if forced is not None:
                best = tl.load(forced + row * K + k, valid, 0).to(tl.int32)
            else:
                tied = keys == tl.max(keys, axis=1, keep_dims=True)
                if SCORE != "topk_softmax":
                    tied &= second == tl.max(tl.where(tied, second, _OUT), axis=1, keep_dims=True)
                best = tl.min(tl.where(tied, column, N), axis=1, keep_dims=True)
            chosen = tl.where(slot == k, best, chosen)
            taken |= column == best
            keys = tl.where(column == best, _OUT, keys)
        requested += tl.sum((taken & valid).to(tl.int32), axis=0, keep_dims=True)

        selected = tl.load(logits + row * N + chosen, valid & (slot < K), 0.0)
        if NORMALIZE:
            shares = softmax_over(log_affinities(selected, SCORE), slot < K)[0]
        elif not SOFTMAX:
            shares = affinities(selected, SCORE)
        else:
            top = tl.max(tl.where(real, x, -float("inf")), axis=1, keep_dims=True)
            shares = tl.exp(selected - top) * tl.max(scores, axis=1, keep_dims=True)
        inside = (row < tokens) & (slot < K)
        tl.store(experts + row * K + slot, tl.where(valid, chosen, -1).to(tl.int64), inside)
        tl.store(weights + row * K + slot, tl.where(valid, shares * scale, 0.0), inside)

    mine = partials + tl.program_id(0).to(tl.int64) * (2 * N + 3)
    tl.store(mine + column, requested.to(tl.float64), real)
    tl.store(mine + N, tl.sum(non_finite).to(tl.float64))
    tl.store(mine + N + 1 + column, mass.to(tl.float64), real)
    tl.store(mine + 2 * N + 1, tl.sum(z).to(tl.float64))
    tl.store(mine + 2 * N + 2, tl.sum(seen).to(tl.float64))


@triton.jit
def _key(values: tl.tensor) -> tl.tensor:
    """int32 in the order of the floats, with the two zeros equal and every NaN on top. No bit is lost."""
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    return tl.where(values == values, _flip(bits), 2**31 - 1)


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Reverses the order of the negative numbers, and is its own inverse."""
    return bits ^ ((bits >> 31) & (2**31 - 1))


@triton.jit
def _take_best(keys: tl.tensor, places: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """The largest key along AXIS, and `keys` without the first of them."""
    best = tl.max(keys, axis=AXIS, keep_dims=True)
    first = tl.min(tl.where(keys == best, places, 2**31 - 1), axis=AXIS, keep_dims=True)
    return best, tl.where(places == first, _OUT, keys)


@triton.jit
def _bar_groups(
    keys: tl.tensor,
    GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORE_K: tl.constexpr,
    BG: tl.constexpr,
    BS: tl.constexpr,
) -> tl.tensor:
    """`keys [BT,BG·BS]` with only each token's best TOP_K groups left in."""
    grouped, group = keys.reshape(keys.shape[0], BG, BS), tl.arange(0, BG)[None, :, None]
    rest, merit = grouped, tl.zeros((keys.shape[0], BG, 1), tl.float32)
    for _ in range(SCORE_K):
        best, rest = _take_best(rest, tl.arange(0, BS)[None, None, :], 2)
        merit += _flip(best).to(tl.float32, bitcast=True)
    passed_over = tl.where(group < GROUPS, _key(merit), _OUT)
    for _ in range(TOP_K):
        passed_over = _take_best(passed_over, group, 1)[1]
    return tl.where(passed_over == _OUT, grouped, _OUT).reshape(keys.shape[0], BG * BS)


@triton.jit(do_not_specialize=["programs"])
def _add_partials(
    partials: tl.tensor,
    counts: tl.tensor,
    sums: tl.tensor,
    programs: tl.tensor,
    N: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = 2 * N + 3
    j = tl.program_id(0) * BC + tl.arange(0, BC)
    block = tl.zeros((BP, BC), tl.float64)
    for first in range(0, programs, BP):
        i = first + tl.arange(0, BP)[:, None]
        block += tl.load(partials + i.to(tl.int64) * WIDTH + j[None, :], (i < programs) & (j[None, :] < WIDTH), 0.0)
    total = tl.sum(block, axis=0)
    tl.store(counts + j, tl.where(j <= N, total, 0.0).to(tl.int64), j <= N)
    tl.store(sums + j - (N + 1), total, (j > N) & (j < WIDTH))
