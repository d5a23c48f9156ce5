"""One forward and backward of the layer, against a dense float64 computation that shares no code with it."""

import contextlib
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin import MoE, MoEConfig
from moe_plugin.groups import Group, gathered_objects, group_rank, group_size
from moe_plugin_recipes.bench.check import TOLERANCES, without_tf32

HIDDEN, WIDTH, LOCAL_EXPERTS, TOP_K, TOKENS = 128, 64, 4, 2, 67


def check_layer(
    device: torch.device, dtype: torch.dtype, dispatcher: str, experts: str, group: Group
) -> dict[str, Any]:
    """Collective. Every rank gets the worst rank's result."""
    limit = TOLERANCES[dtype]
    kernels = "" if experts == "auto" else f"{experts} experts, "
    name = f"{device.type if group else device}, {str(dtype).removeprefix('torch.')}, {kernels}{dispatcher}"
    try:
        # TF32's rounding could flip a near-tie in the router, and the layer would then look wrong.
        with without_tf32(), torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            errors = _errors(device, dtype, dispatcher, experts, group)
    except Exception as error:
        if group is not None:
            raise  # The other ranks are inside a collective, and only this rank's exit frees them.
        fault = f"{type(error).__name__}: {error}"
        return {"name": name, "ok": False, "error": None, "worst": None, "limit": limit, "fault": fault}
    largest, worst = max(gathered_objects(max((value, key) for key, value in errors.items()), group))
    finite = math.isfinite(largest)
    found = {
        "error": largest if finite else None,
        "worst": worst,
        "fault": None if finite else f"{worst} is not finite",
    }
    return {"name": name, "ok": largest <= limit, "limit": limit} | found


def _errors(device: torch.device, dtype: torch.dtype, dispatcher: str, kernels: str, group: Group) -> dict[str, float]:
    ranks, rank, generator = group_size(group), group_rank(group), torch.Generator().manual_seed(0)
    experts = LOCAL_EXPERTS * ranks

    def drawn(*shape: int, scale: float = HIDDEN**-0.5) -> Tensor:
        return (torch.randn(shape, generator=generator) * scale).to(dtype).double().requires_grad_()

    # Every rank draws the whole problem, and runs its own tokens and experts.
    x, upstream = drawn(ranks, TOKENS, HIDDEN, scale=1), drawn(ranks, TOKENS, HIDDEN, scale=1).detach()
    router, w1, w2 = drawn(experts, HIDDEN), drawn(experts, 2 * WIDTH, HIDDEN), drawn(experts, HIDDEN, WIDTH)
    mine = slice(rank * LOCAL_EXPERTS, (rank + 1) * LOCAL_EXPERTS)
    config = MoEConfig(HIDDEN, WIDTH, experts, TOP_K, merge="routed_unit_sum", dispatcher=dispatcher, experts=kernels)
    layer = MoE(config, expert_group=group).to(device, dtype)
    with torch.no_grad():
        layer.router.weight.copy_(router)
        layer.experts.w1.copy_(w1[mine])
        layer.experts.w2.copy_(w2[mine])
    own = x[rank].detach().to(device, dtype).requires_grad_()
    y = layer(own)
    y.backward(upstream[rank].to(y))

    expected = _dense(x[rank], router, w1, w2, slice(None))
    grad_x, grad_router = torch.autograd.grad(expected, (x, router), upstream[rank])
    grad_w1, grad_w2 = torch.autograd.grad(
        _dense(x.flatten(0, 1), router, w1, w2, mine), (w1, w2), upstream.flatten(0, 1)
    )
    pairs: dict[str, tuple[Any, Tensor]] = {
        "the output": (y, expected),
        "the input's gradient": (own.grad, grad_x[rank]),
        "the router's gradient": (layer.router.weight.grad, grad_router),
        "w1's gradient": (layer.experts.w1.grad, grad_w1[mine]),
        "w2's gradient": (layer.experts.w2.grad, grad_w2[mine]),
    }
    return {
        key: ((found.cpu() - true).norm() / true.norm()).nan_to_num(math.inf, math.inf).item()
        for key, (found, true) in pairs.items()
    }


def _dense(x: Tensor, router: Tensor, w1: Tensor, w2: Tensor, experts: slice) -> Tensor:
    """The share of `experts` in the output, with every one of them run on every token."""
    logits = x @ router.T
    weights = logits.masked_fill(logits < logits.topk(TOP_K).values[:, -1:], -math.inf).softmax(1)
    gate, up = torch.einsum("th,eih->tei", x, w1[experts]).chunk(2, -1)
    return torch.einsum("tei,ehi->th", F.silu(gate) * up * weights[:, experts, None], w2[experts])
