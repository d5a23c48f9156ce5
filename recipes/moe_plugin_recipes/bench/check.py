"""Compares a contender with a plain loop over experts in a wider dtype, which shares no code with any of them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin_recipes.bench.contender import Contender
from moe_plugin_recipes.bench.plan import ACTIVATIONS, BALANCE_COEFF, Shape
from moe_plugin_recipes.bench.problem import Problem

TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 5e-3, torch.float32: 2e-5}
TF32_TOLERANCE = 5e-3  # On a GPU, fp32 products may round their operands to 11 bits.
# One bad token or expert among thousands hardly moves a whole tensor's error, so each has a limit too.
SLICE_ALLOWANCE = 3
BALANCE = "balance loss's router gradient"


@dataclass(frozen=True)
class Verdict:
    error: float  # the largest relative error of a whole tensor
    fault: str | None


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """NVIDIA's containers let fp32 products round their operands to 11 bits, by default."""
    matmul = torch.backends.cuda.matmul
    allowed, matmul.allow_tf32 = matmul.fp32_precision == "tf32", False
    try:
        yield
    finally:
        matmul.allow_tf32 = allowed


@without_tf32()
def reference(problem: Problem, kept: Tensor | None = None) -> dict[str, Tensor]:
    """The output and every gradient. `kept [T,K]` holds the experts that a capacity policy left, and otherwise -1."""
    shape, wide = problem.shape, torch.float64 if problem.x.dtype == torch.float32 else torch.float32
    leaves = {name: t.to(wide).requires_grad_() for name, t in {"input": problem.x, **problem.weights}.items()}
    x = leaves["input"]
    logits = x @ leaves["router"].T
    top, experts = logits.topk(shape.top_k)
    if not torch.equal(experts.sort().values, problem.experts.sort().values):
        raise RuntimeError("the input does not lead to the planned routes")
    weights = shape.top_k * top.softmax(1)
    if kept is not None:  # Matched by expert, since rounding may reorder a token's routes.
        weights = weights * (experts[:, :, None] == kept[:, None]).any(2)
    y = _mlp(shape, x, leaves["shared1"], leaves["shared2"]) if shape.shared_width else torch.zeros_like(x)
    for expert, (w1, w2) in enumerate(zip(leaves["w1"].unbind(), leaves["w2"].unbind(), strict=True)):
        token, slot = (experts == expert).nonzero(as_tuple=True)
        y = y.index_add(0, token, weights[token, slot, None] * _mlp(shape, x[token], w1, w2))
    load = problem.counts.to(wide) * shape.num_experts / experts.numel()
    loss = BALANCE_COEFF * (logits.softmax(1).mean(0) * load).sum()
    expected = {"output": y.detach()}
    # Near balance this gradient is a small difference of large terms, which no 16-bit layer owes us.
    # In fp16 it underflows, as no loss scale is applied.
    if load.max() >= 2 and problem.x.dtype != torch.float16:
        expected[BALANCE] = torch.autograd.grad(loss, leaves["router"], retain_graph=True)[0]
    gradients = torch.autograd.grad((y * problem.upstream).sum() + loss, list(leaves.values()))
    return expected | {f"{name} gradient": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def observe(contender: Contender, problem: Problem, main_grad: bool) -> dict[str, Tensor]:
    """The contender's own values, by the names that `reference` uses."""
    x = problem.x.clone().requires_grad_()

    def gradients(upstream: Tensor, *names: str) -> tuple[Tensor, list[Tensor]]:
        parameters = [contender.parameters[name] for name in names]
        if not main_grad:
            y = contender.step(x, upstream)
            return y, [torch.cat([_grad(part) for part in parts]) for parts in parameters]
        buffers = [[vars(part)["main_grad"].zero_() for part in parts] for parts in parameters]
        contender.step(x, upstream)
        y = contender.step(x, upstream)  # The second must add to the first, and not replace it.
        return y, [torch.cat(parts).div_(2) for parts in buffers]

    # The task's gradient would drown that of the balance loss, and so hide a layer that skips it.
    _, (balance,) = gradients(torch.zeros_like(problem.upstream), "router")
    y, found = gradients(problem.upstream, *contender.parameters)
    by_name = {f"{name} gradient": gradient for name, gradient in zip(contender.parameters, found, strict=True)}
    return {"output": y, "input gradient": _grad(x), BALANCE: balance} | by_name


def judge(found: dict[str, Tensor], expected: dict[str, Tensor], dtype: torch.dtype) -> Verdict:
    limit, errors, faults = TOLERANCES[dtype], [], []
    if found["output"].is_cuda:
        limit = max(limit, TF32_TOLERANCE)
    for name, right in expected.items():
        misses = (found[name].reshape(right.shape) - right).flatten(1).norm(dim=1)
        sizes = right.flatten(1).norm(dim=1).clamp(min=1e-15)
        whole = float(misses.norm() / sizes.norm())
        worst = float((misses / sizes.clamp(min=sizes.square().mean().sqrt())).max())
        errors.append(whole)
        if not whole <= limit:  # NaN fails too.
            faults.append(f"{name} is off by {whole:.1e} (limit {limit:.0e})")
        elif not worst <= SLICE_ALLOWANCE * limit:
            faults.append(f"part of {name} is off by {worst:.1e} (limit {SLICE_ALLOWANCE * limit:.0e})")
    return Verdict(max(errors), ", ".join(faults) or None)


def _mlp(shape: Shape, x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    function, pre = getattr(F, ACTIVATIONS[shape.activation]), x @ w1.T
    if shape.gated:
        gate, up = pre.chunk(2, 1)
        return (function(gate) * up) @ w2.T
    return (function(pre).square() if shape.activation == "squared_relu" else function(pre)) @ w2.T


def _grad(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
