"""Whole layers around other projects' routed experts. What a project lacks is plain PyTorch, compiled on a GPU."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin_recipes.bench.contender import Contender, Outputs
from moe_plugin_recipes.bench.plan import BALANCE_COEFF, Settings
from moe_plugin_recipes.bench.problem import Problem

Weights = dict[str, Tensor]


def grouped_mm(problem: Problem, settings: Settings) -> Contender:
    weights, top_k = _leaves(problem), problem.shape.top_k
    layer = _compiled(_grouped_layer, problem)
    variant = "uncompiled" if layer is _grouped_layer else "compiled"
    return _contender(variant, lambda x: layer(x, weights, top_k), weights)


def liger(problem: Problem, settings: Settings) -> Contender:
    fused = importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
    if not settings.full_tuning:
        for kernel in vars(importlib.import_module("liger_kernel.ops.fused_moe_kernels")).values():
            if type(kernel).__name__ == "Autotuner":
                _narrow(kernel, _is_large_liger_tile)
    weights, top_k = _leaves(problem), problem.shape.top_k
    route, merge = _compiled(_route, problem), _compiled(_merge, problem)

    def forward(x: Tensor) -> Outputs:
        gates, experts, _, loss = route(x, weights["router"], top_k)
        routed = fused.apply(x, weights["w1"], weights["w2"], experts.int(), gates.to(x.dtype))
        return merge(x, weights, routed, 1), loss

    return _contender(_tuning(settings), forward, weights)


def sonicmoe(problem: Problem, settings: Settings) -> Contender:
    fused = importlib.import_module("sonicmoe").moe_TC_softmax_topk_layer
    if not settings.full_tuning:
        gemms = importlib.import_module("quack.gemm_interface")
        if torch.cuda.get_device_capability()[0] == 9:
            for gemm in (gemms.gemm_tuned, gemms.gemm_gated_tuned, gemms.gemm_dgated_tuned):
                _narrow(gemm, _is_large_hopper_tile)
        gather = importlib.import_module("sonicmoe.functional.reduction_over_k_gather").token_gather_sum_kernel
        _narrow(gather, lambda c: c.num_warps == 4 and c.kwargs["BLOCK_H"] in (512, 2048) and c.kwargs["BLOCK_K"] <= 4)
    weights, top_k = _leaves(problem), problem.shape.top_k
    balance, merge = _compiled(_balance, problem), _compiled(_merge, problem)

    def forward(x: Tensor) -> Outputs:
        w1, w2 = weights["w1"].permute(1, 2, 0), weights["w2"].permute(1, 2, 0)
        stream = torch.cuda.current_stream().cuda_stream
        # Without `concat_layout` it would take gate and up rows to be interleaved.
        routed, logits, counts = fused(x, weights["router"], w1, None, w2, None, top_k, stream, concat_layout=True)
        return merge(x, weights, routed, top_k), balance(logits, counts, top_k)  # Its own gates sum to one.

    return _contender(_tuning(settings), forward, weights)


def transformers(implementation: str, problem: Problem, settings: Settings) -> Contender:
    """The experts module of Qwen3-MoE, which most families share, uncompiled as transformers runs it."""
    modeling = importlib.import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
    shape, weights = problem.shape, _leaves(problem)
    sizes = {"hidden_size": shape.hidden_size, "moe_intermediate_size": shape.expert_width}
    config = modeling.Qwen3MoeConfig(**sizes, num_experts=shape.num_experts, experts_implementation=implementation)
    with torch.device("meta"):
        module = modeling.Qwen3MoeExperts(config)
    module.gate_up_proj, module.down_proj = weights["w1"], weights["w2"]

    def forward(x: Tensor) -> Outputs:
        gates, experts, _, loss = _route(x, weights["router"], shape.top_k)
        return _merge(x, weights, module(x, experts, gates.to(x.dtype)), 1), loss

    return _contender("uncompiled", forward, weights)


def _grouped_layer(x: Tensor, weights: Weights, top_k: int) -> Outputs:
    gates, experts, counts, loss = _route(x, weights["router"], top_k)
    order = experts.flatten().argsort(stable=True)
    position = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    ends = counts.cumsum(0, dtype=torch.int32)
    rows = _Take.apply(x, order // top_k, position.view(-1, top_k))
    hidden = _swiglu(torch._grouped_mm(rows, weights["w1"].transpose(1, 2), ends))
    hidden = (hidden * gates.flatten()[order].unsqueeze(1)).to(x.dtype)
    rows = torch._grouped_mm(hidden, weights["w2"].transpose(1, 2), ends)
    routed = _Take.apply(rows, position, order.view(-1, 1)).view(len(x), top_k, -1).sum(1)
    return _merge(x, weights, routed, 1), loss


class _Take(torch.autograd.Function):
    """`x[index]`, with a gather for its backward. Autograd's scatter would make this peer needlessly slow."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, copies: Tensor) -> Tensor:
        ctx.save_for_backward(copies)
        return x[index]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient[ctx.saved_tensors[0]].sum(1), None, None


def _route(x: Tensor, router: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    logits = F.linear(x, router).float()
    top, experts = logits.topk(top_k)
    flat = experts.flatten()
    ones = torch.ones_like(flat, dtype=torch.int32)
    counts = ones.new_zeros(len(router)).scatter_add(0, flat, ones)
    return top_k * top.softmax(1), experts, counts, _balance(logits, counts, top_k)


def _balance(logits: Tensor, counts: Tensor, top_k: int) -> Tensor:
    tokens, experts = logits.shape
    return (logits.float().softmax(1).mean(0) * counts).sum() * (BALANCE_COEFF * experts / (tokens * top_k))


def _merge(x: Tensor, weights: Weights, routed: Tensor, scale: int) -> Tensor:
    routed = routed if scale == 1 else routed * scale
    if "shared1" not in weights:
        return routed
    return routed + F.linear(_swiglu(F.linear(x, weights["shared1"])), weights["shared2"])


def _swiglu(hidden: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, 1)
    return F.silu(gate) * up


def _compiled(function: Callable[..., Any], problem: Problem) -> Callable[..., Any]:
    if not problem.x.is_cuda or problem.x.dtype != torch.bfloat16:  # grouped_mm compiles in bf16 only.
        return function
    return torch.compile(function, fullgraph=True, dynamic=False)  # A whole graph cannot fall back to eager unseen.


def _leaves(problem: Problem) -> Weights:
    return {name: torch.nn.Parameter(weight.clone()) for name, weight in problem.weights.items()}


def _contender(variant: str, forward: Callable[[Tensor], Outputs], weights: Weights) -> Contender:
    return Contender(variant, forward, {name: [weight] for name, weight in weights.items()})


def _tuning(settings: Settings) -> str:
    return "full tuning" if settings.full_tuning else "narrowed tuning"


def _narrow(tuner: Any, keep: Callable[[Any], bool]) -> None:
    tuner.configs = [config for config in tuner.configs if keep(config)] or tuner.configs


def _is_large_liger_tile(config: Any) -> bool:
    tile = config.kwargs
    if "BLOCK_H" in tile:  # the sum over a token's routes
        return tile["BLOCK_H"] == 512 and tile["BLOCK_K"] == 4
    if "BLOCK_M" in tile:  # the weight gradients
        return (tile["BLOCK_M"], tile["BLOCK_N"], tile["BLOCK_K"]) == (128, 128, 32)
    return (tile["BLOCK_N"], tile["BLOCK_K"]) == (128, 64) and config.num_stages in (3, 4)


def _is_large_hopper_tile(config: Any) -> bool:
    gemm = config.kwargs["config"]
    plain = not (gemm.pingpong or gemm.swap_ab)
    return plain and (gemm.device_capacity, gemm.tile_m, gemm.tile_n, gemm.cluster_m) == (9, 128, 256, 2)
