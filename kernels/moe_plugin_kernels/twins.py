"""Compares kernels with their twins on a few tokens, at the model's own widths, so that the same code is compiled.

Each function returns what went wrong, or None. A kernel that does not compile is such a finding too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .activation import Activation
from .backend import Backend, operations
from .candidates import Shape
from .lending import SAME_NODE
from .matrices import Matrices
from .rule import Rule
from .trial import TOLERANCES, Trial, uneven_routing

ROWS = 300  # more than two tiles, so that an expert has both a whole one and a partial one


def check_product(
    product: str, candidate: str, shape: Shape, per_row: int, rows: Backend, device: torch.device
) -> str | None:
    """`per_row` is J. No product's code depends on the number of experts, so three stand for all."""
    small = shape._replace(experts=3)
    trial = Trial(small, device, uneven_routing(small.experts, -(-ROWS // per_row), per_row), rows)
    return _finding(f"{candidate} for {product}", lambda: trial.error(product, candidate), trial.tolerance)


def check_rows(hidden: int, experts: int, rule: Rule, dtype: torch.dtype, device: torch.device) -> str | None:
    """The Triton kernels that route, sort, move and activate rows."""
    generator, tokens = torch.Generator().manual_seed(0), 67

    def normal(*sizes: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(sizes, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)

    # Scores that lie well apart, so that rounding cannot change the selection.
    logits = normal(tokens, experts).argsort(1).float() * (4 / experts)
    padding, bias = normal(tokens) > 1, torch.zeros_like(logits[0])
    ids = uneven_routing(experts, tokens, rule.top_k).to(device)
    slots = operations("torch").sort_slots(ids, experts, ids.numel())
    used, chosen = int(slots.offsets[-1]), operations("torch").route(logits, bias, padding, None, rule)[0]
    x, rows, pre = (normal(count, width, dtype=dtype) for count, width in ((tokens, hidden), (used, hidden), (9, 64)))
    upstream, per_expert, kind = normal(tokens, rule.top_k), normal(experts), Activation()
    memory = rows.view(torch.uint8).flatten()
    peers = (memory,), torch.tensor([memory.data_ptr()], device=device), torch.zeros_like(slots.position)

    def sort(ops: Any) -> list[Tensor]:
        result = ops.sort_slots(ids, experts, ids.numel())
        return [result.order[:used], result.position, result.offsets, ops.count_slots(ids, experts)]

    def losses(ops: Any) -> list[Tensor]:
        counts, sums = operations("torch").route(logits, bias, padding, None, rule)[2:]
        totals, batch = sums.new_ones(2, 2), (sums[-1], counts[:-1], None, sums[0], rule.top_k, torch.float32)
        return [ops.add_loss(totals[0], sums[:-2], *batch), ops.add_loss(totals[1], sums[-2], *batch), *totals]

    calls: dict[str, Callable[[Any], Any]] = {
        "route": lambda ops: ops.route(logits, bias, padding, None, rule),
        "route_backward": lambda ops: [ops.route_backward(logits, chosen, upstream, per_expert, per_expert[0], rule)],
        "add_loss": losses,
        "sort_slots": sort,
        "gather_rows": lambda ops: [ops.gather_rows(x, slots)[:used]],
        "sum_rows": lambda ops: [ops.sum_rows(rows, slots, addend) for addend in (None, x)],
        "pull_rows": lambda ops: [
            ops.pull_rows(*peers, slots.position, start=0, width=hidden, dtype=dtype, addend=addend)
            for addend in (None, x)
        ],
        "activate": lambda ops: [
            ops.activate(pre, kind),
            ops.activate_backward(pre[:, :32].contiguous(), pre, kind, pre.new_empty(9, 32))[0],
        ],
    }
    return _first_finding(calls)


def check_histogram(experts: int, rule: Rule, bins: int, device: torch.device) -> str | None:
    """The Triton kernel that counts for the quantile rule."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(68, experts, generator=generator, dtype=torch.float32, device="cpu").to(device)
    logits, bias, padding = noise[:67], 0.1 * noise[67], torch.arange(67, device=device) % 7 == 3
    chosen = operations("torch").route(logits, bias, padding, None, rule)[0]

    def bins_moved() -> float:
        """By a count, on average. Rounding takes a few across an edge, but it loses none."""
        actual, expected = (
            operations(backend).count_needed_biases(logits, bias, chosen, rule.score, bins)
            for backend in ("triton", "torch")
        )
        ahead = (actual - expected).cumsum(1).abs()
        return float((ahead.sum() + bins * ahead[:, -1].sum()) / expected.sum())

    return _finding("Triton's count_needed_biases", bins_moved, 0.02)


def check_lending(ranks: int, experts: int, dtype: torch.dtype, device: torch.device) -> str | None:
    """The Triton kernels that plan loans and move matrices, with this device's memory in the place of each peer's."""
    generator = torch.Generator().manual_seed(0)
    demand = (torch.randint(16, (ranks, experts), generator=generator, device="cpu") ** 3).to(device)
    nodes, budget = torch.arange(ranks, device=device) // 2, -(-int(demand.sum()) // ranks)
    own, theirs = torch.randn(2, 3, 3, 72, 64, generator=generator, dtype=torch.float32, device="cpu").to(device)
    wanted = torch.ones(3, 3, dtype=torch.bool, device=device).tril(-1)

    def moved(operation: Callable[..., None], mine: torch.dtype, peers: torch.dtype) -> list[Tensor]:
        matrices, stacks = own[0].to(mine, copy=True), theirs.to(peers, copy=True)
        buffers = stacks.view(torch.uint8).flatten(1).unbind()
        addresses = torch.tensor([buffer.data_ptr() for buffer in buffers], device=device)
        operation(Matrices(matrices.unbind()), buffers, addresses, wanted, 0, peers)
        return [matrices, stacks]

    def cleared(ops: Any) -> list[Tensor]:
        ops.clear_matrices(stack := theirs[0].clone(), wanted[1])
        return [stack]

    calls: dict[str, Callable[[Any], Any]] = {
        "plan_loans": lambda ops: ops.plan_loans(demand, nodes, budget, SAME_NODE),
        "push_matrices": lambda ops: moved(ops.push_matrices, dtype, dtype),
        "add_peer_matrices": lambda ops: moved(ops.add_peer_matrices, torch.float32, torch.float32),
        "clear_matrices": cleared,
    }
    return _first_finding(calls)


def _first_finding(calls: dict[str, Callable[[Any], Any]]) -> str | None:
    for name, call in calls.items():
        if finding := _finding(f"Triton's {name}", lambda call=call: _excess(call), 1.0):  # type: ignore[misc]
            return finding
    return None


def _excess(call: Callable[[Any], Any]) -> float:
    """The largest relative error among the results, as a multiple of its dtype's tolerance. Integers must be equal."""
    ratios = []
    for actual, expected in zip(call(operations("triton")), call(operations("torch")), strict=True):
        difference = (actual.double() - expected.double()).norm()
        if expected.is_floating_point():  # The router's float64 results are sums of fp32 terms.
            tolerance = max(TOLERANCES[str(expected.dtype).removeprefix("torch.")], TOLERANCES["float32"])
            ratios.append(difference / (tolerance * expected.double().norm()).clamp(min=1e-30))
        else:
            ratios.append(2 * difference)
    return float(torch.stack(ratios).max())


def _finding(name: str, error: Callable[[], float], tolerance: float) -> str | None:
    try:
        # A kernel's first launch goes through Triton's own call, and later ones go to it directly. Both must be right.
        if (measured := error()) <= tolerance:
            measured = error()
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton, its C compiler, ptxas and the driver each raise their own kinds.
        cause = str(failure).strip().splitlines()[-1:]
        return f"{name} failed with {type(failure).__name__}: {''.join(cause)}"
    if measured <= tolerance:
        return None
    return f"{name} differs from its twin by {measured / tolerance:.3g} times the tolerance"
