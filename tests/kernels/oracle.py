"""Problems for the expert kernels, and their float64 answers. Nothing here comes from the package under test."""

from dataclasses import dataclass

import torch

from tests.compare import assert_close

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SPARSE = (0, 5, 0, 33, 0)
AWKWARD = (1, 7, 63, 64, 65, 255, 257)
# One epsilon in 16 bits: about five roundings of a fifth of that each, in quadrature. In fp32 long sums dominate.
TOLERANCE = {torch.float64: 1e-13, torch.float32: 3e-6, torch.float16: 2**-10, torch.bfloat16: 2**-7}


@dataclass
class Problem:
    experts: torch.Tensor  # [S,J]
    x: torch.Tensor
    weights: torch.Tensor
    w1: torch.Tensor
    w2: torch.Tensor
    upstream: torch.Tensor

    @property
    def operands(self):
        return self.x, self.weights, self.w1, self.w2


def scatter_experts(sizes, per_row, generator):
    """[S,J] with exactly these group sizes, unused slots anywhere, and three rows with no used slot."""
    ids = torch.repeat_interleave(torch.arange(len(sizes)), torch.tensor(sizes))
    count = (len(ids) + 5) // per_row + 1
    slots = torch.cat([ids, torch.full((count * per_row - len(ids),), -1)])
    rows = slots[torch.randperm(len(slots), generator=generator)].view(count, per_row)
    rows = torch.cat([rows, torch.full((3, per_row), -1)])
    return rows[torch.randperm(len(rows), generator=generator)]


def make_problem(sizes, per_row, hidden, width, dtype, *, seed=0, gated=True):
    """Everything that no used slot refers to holds NaN, the matrices of idle experts included."""
    generator = torch.Generator().manual_seed(seed)
    experts = scatter_experts(sizes, per_row, generator)

    def normal(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    x, upstream = normal(len(experts), hidden), normal(len(experts), hidden)
    weights = 0.25 + torch.rand(experts.shape, generator=generator, dtype=torch.float64)
    w1 = normal(len(sizes), (1 + gated) * width, hidden) / hidden**0.5
    w2 = normal(len(sizes), hidden, width) / width**0.5
    unrouted, idle = (experts < 0).all(dim=1), torch.tensor(sizes) == 0
    x[unrouted] = upstream[unrouted] = weights[experts < 0] = w1[idle] = w2[idle] = torch.nan

    x, w1, w2 = (t.to(DEVICE, dtype).requires_grad_() for t in (x, w1, w2))
    weights = weights.to(DEVICE, torch.promote_types(dtype, torch.float32)).requires_grad_()
    return Problem(experts.to(DEVICE), x, weights, w1, w2, upstream.to(DEVICE, dtype))


def swiglu(pre):
    gate, up = pre.chunk(2, dim=1)
    return gate / (1 + torch.exp(-gate)) * up


def solve(problem, activation=swiglu):
    """The output, and the gradients of x, weights, w1 and w2."""
    x, weights, w1, w2 = (t.detach().double() for t in problem.operands)
    out, grad_x, grad_weights, grad_w1, grad_w2 = (torch.zeros_like(t) for t in (x, x, weights, w1, w2))
    for expert in problem.experts[problem.experts >= 0].unique().tolist():
        row, slot = torch.where(problem.experts == expert)
        leaves = [t.clone().requires_grad_() for t in (x[row], weights[row, slot], w1[expert], w2[expert])]
        y = leaves[1][:, None] * (activation(leaves[0] @ leaves[2].T) @ leaves[3].T)
        grads = torch.autograd.grad(y, leaves, problem.upstream[row].double())
        out.index_add_(0, row, y.detach())
        grad_x.index_add_(0, row, grads[0])
        grad_weights[row, slot], grad_w1[expert], grad_w2[expert] = grads[1:]
    return out, grad_x, grad_weights, grad_w1, grad_w2


def assert_solves(problem, out, grads, activation=swiglu):
    """Compare expert by expert, so that a small group cannot hide behind a large one. Zeros must be exact."""
    tolerance = TOLERANCE[problem.x.dtype]
    want_out, want_x, want_weights, want_w1, want_w2 = solve(problem, activation)
    grad_x, grad_weights, grad_w1, grad_w2 = grads
    for actual, like in zip((out, *grads), (problem.x, *problem.operands), strict=True):
        assert actual.dtype == like.dtype

    unused = problem.experts < 0
    assert (out[unused.all(dim=1)] == 0).all() and (grad_x[unused.all(dim=1)] == 0).all()
    assert (grad_weights[unused] == 0).all()
    assert_close(grad_weights, want_weights, tolerance, "route weights")
    typical = want_weights[~unused].square().mean().sqrt()
    for expert in range(len(problem.w1)):
        slots = problem.experts == expert
        rows = slots.any(dim=1)
        assert_close(out[rows], want_out[rows], tolerance, f"output of expert {expert}")
        assert_close(grad_x[rows], want_x[rows], tolerance, f"x of expert {expert}")
        for half in zip(grad_w1[expert].chunk(2), want_w1[expert].chunk(2), strict=True):
            assert_close(*half, tolerance, f"w1 of expert {expert}")
        assert_close(grad_w2[expert], want_w2[expert], tolerance, f"w2 of expert {expert}")
        # A one-row group has a single inner product, which may cancel to nearly nothing; judge it by a typical one.
        if slots.any():
            scale = torch.maximum(want_weights[slots].norm(), typical)
            assert (grad_weights[slots] - want_weights[slots]).norm() <= tolerance * scale, f"weights of {expert}"
