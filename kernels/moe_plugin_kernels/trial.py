"""One candidate of one product alone, on made-up operands: to time it, and to compare it with a wider dtype."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .activation import Activation
from .backend import Backend, operations
from .candidates import LIBRARY, Shape, against_triton
from .matrices import Matrices
from .products import Products

# One epsilon in 16 bits: a few roundings of a fifth of that each. In fp32, long sums dominate.
TOLERANCES = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2e-5, "float64": 1e-12}
SPARE_ROWS = 19


def uneven_routing(experts: int, tokens: int, top_k: int, seed: int = 0) -> Tensor:
    """[tokens,top_k] on the host: log-normal loads, an expert without rows if there are several, some unused slots."""
    generator = torch.Generator().manual_seed(seed)
    popularity = (0.5 * torch.randn(experts, generator=generator, device="cpu")).exp()
    if experts > 1:
        popularity[experts // 2] = 0
    ids = torch.multinomial(popularity, tokens * top_k, replacement=True, generator=generator)
    ids[::61] = -1
    return ids.view(tokens, top_k)


class Trial:
    """Operands of `shape` for the routing `experts` [S,J]. Whatever no used slot refers to holds NaN.

    `rows` is the backend that moves rows for library candidates; by default Triton, wherever it runs.
    """

    def __init__(self, shape: Shape, device: torch.device, experts: Tensor, rows: Backend | None = None) -> None:
        self.shape, self.device, self.dtype = shape, device, getattr(torch, shape.dtype)
        self.kind = Activation.parse(shape.activation)
        self.rows = operations(rows or ("torch" if against_triton(device, self.dtype) else "triton"))
        self.experts = experts.to(device)
        self.slots = operations("torch").sort_slots(self.experts, shape.experts, experts.numel() + SPARE_ROWS)
        tf32 = (
            shape.dtype == "float32" and device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        )
        self.tolerance = 2**-8 if tf32 else TOLERANCES[shape.dtype]
        self._used = int(self.slots.offsets[-1])
        self._generator = torch.Generator(device).manual_seed(0)
        self._product: str | None = None  # Only one product's operands are held at a time.
        self._operands: list[Any] = []
        self._expected: list[Tensor] = []

    @torch.no_grad()
    def run(self, product: str, candidate: str) -> list[Tensor]:
        """The product's results. Under `main_grad`, a weight gradient adds up from one run to the next."""
        slots = self.slots.tensors + ([] if candidate in LIBRARY else [self._schedule])
        return self._compute(product, Products(slots, candidate, self.rows), self._operands_of(product))

    @torch.no_grad()
    def error(self, product: str, candidate: str) -> float:
        """The largest relative error among the results, or infinity if one is not finite."""
        operands = self._operands_of(product)
        for buffer in operands[-1].pieces if self._accumulates(product) else ():
            buffer.fill_(1)
        if not self._expected:
            reference = Products(self.slots.tensors, "torch", operations("torch"))
            self._expected = self._compute(product, reference, [self._widened(operand) for operand in operands])
        errors = []
        for actual, expected in zip(self.run(product, candidate), self._expected, strict=True):
            if product in ("gate_up", "down_backward") and len(actual) == len(self.slots.order):
                actual, expected = actual[: self._used], expected[: self._used]
            errors.append((actual - expected).norm() / expected.norm().clamp(min=1e-30))
        worst = float(torch.stack(errors).max())
        return worst if math.isfinite(worst) else math.inf

    def _compute(self, product: str, products: Products, operands: list[Any]) -> list[Any]:
        transposed = self.shape.transposed
        if product == "gate_up":
            return list(products.gate_up(operands[0], operands[1], operands[2], self.kind, True, transposed))
        if product == "down_backward":
            return list(
                products.down_backward(operands[0], operands[1], operands[2], operands[3], self.kind, transposed)
            )
        if product in ("down", "x_grad"):
            return [products.project(operands[0], operands[1], (product == "down") != transposed)]
        if not self._accumulates(product):
            return [products.weight_grad(operands[0], operands[1], 0, self.shape.experts)]
        products.add_weight_grad(operands[0], operands[1], 0, operands[2])
        return list(operands[2].pieces)

    def _accumulates(self, product: str) -> bool:
        return self.shape.main_grad and product in ("w1_grad", "w2_grad")

    @functools.cached_property
    def _schedule(self) -> Tensor:
        return operations("triton").schedule_tiles(self.slots)

    def _operands_of(self, product: str) -> list[Any]:
        if product != self._product:
            self._product, self._operands, self._expected = None, [], []
            self._product, self._operands = product, self._make(product)
        return self._operands

    def _make(self, product: str) -> list[Any]:
        hidden, width, pre = self.shape.hidden, self.shape.width, self.kind.halves * self.shape.width
        wide, unused = torch.promote_types(self.dtype, torch.float32), self.experts < 0
        weights = (0.25 + self._normal(*unused.shape, dtype=wide).abs()).masked_fill_(unused, torch.nan)
        if product == "gate_up":
            x = self._normal(len(unused), hidden).masked_fill_(unused.all(1, keepdim=True), torch.nan)
            return [x, weights, self._matrices(pre, hidden, self.dtype)]
        if product == "down_backward":
            return [self._sorted(hidden), self._sorted(pre), weights, self._matrices(hidden, width, self.dtype)]
        if product == "down":
            return [self._sorted(width), self._matrices(hidden, width, self.dtype)]
        if product == "x_grad":
            return [self._sorted(pre), self._matrices(pre, hidden, self.dtype)]
        sizes = {"w1_grad": (pre, hidden), "w2_grad": (hidden, width)}[product]
        rows = map(self._sorted, sizes[::-1] if self.shape.transposed else sizes)
        return [*rows, *([self._matrices(*sizes, wide)] if self.shape.main_grad else [])]

    def _normal(self, *sizes: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(sizes, generator=self._generator, dtype=dtype or self.dtype, device=self.device)

    def _sorted(self, width: int) -> Tensor:
        rows = self._normal(len(self.slots.order), width)
        rows[self._used :] = torch.nan
        return rows

    def _matrices(self, height: int, width: int, dtype: torch.dtype) -> Matrices:
        sizes = (width, height) if self.shape.transposed else (height, width)
        stack = self._normal(self.shape.experts, *sizes, dtype=dtype).mul_(width**-0.5)
        return Matrices([stack] if self.shape.layout == "stack" else stack.unbind())

    def _widened(self, operand: Any) -> Any:
        wider = torch.float32 if self.dtype.itemsize == 2 else torch.float64
        if isinstance(operand, Matrices):
            return Matrices([piece.to(wider, copy=True) for piece in operand.pieces])
        return operand.to(wider)
