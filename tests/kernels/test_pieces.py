"""Expert weights that come as separate matrices and stacks, wherever each lies."""

import pytest
import torch
import torch.nn.functional as F

from moe_plugin_kernels import Kernels, routed_experts, sort_slots
from moe_plugin_kernels.matrices import Matrices
from tests.compare import assert_close
from tests.kernels.oracle import DEVICE, TOLERANCE, assert_solves, make_problem, solve

SIZES = (5, 0, 40, 9)


def placed(stack, starts):
    """Each matrix at its own place in one buffer of NaN. A start counts in matrices, and may have a fraction."""
    size = stack[0].numel()
    buffer = torch.full((int(max(starts) + 2) * size,), torch.nan, dtype=stack.dtype, device=DEVICE)
    pairs = zip(stack.detach(), starts, strict=True)
    return [buffer[round(start * size) :][:size].view_as(matrix).copy_(matrix) for matrix, start in pairs]


LAYOUTS = {
    "apart": lambda w: [matrix.detach().clone() for matrix in w],
    "reversed-as-in-megatron": lambda w: placed(w, (6, 4, 2, 0)),
    "evenly-spaced": lambda w: placed(w, (0, 1.5, 3, 4.5)),
    "misaligned": lambda w: placed(w, (0, 1.01, 4.02, 2.5)),
    "stacks-and-a-matrix": lambda w: [w[:1].detach().clone(), w[1].detach().clone(), w[2:].detach().clone()],
}


def run(problem, w1, w2, kernels, **options):
    return routed_experts(
        problem.x, problem.weights, w1, w2, sort_slots(problem.experts, 4), kernels=kernels, **options
    )


def joined(pieces):
    return torch.cat([piece.reshape(-1, *piece.shape[-2:]) for piece in pieces])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_piece_gets_its_gradient(path, layout):
    problem = make_problem(SIZES, 2, 24, 16, torch.float16)
    w1, w2 = ([piece.requires_grad_() for piece in LAYOUTS[layout](w)] for w in (problem.w1, problem.w2))
    out = run(problem, w1, w2, path)
    grad_x, grad_weights, *grads = torch.autograd.grad(out, [problem.x, problem.weights, *w1, *w2], problem.upstream)
    assert_solves(problem, out, [grad_x, grad_weights, joined(grads[: len(w1)]), joined(grads[len(w1) :])])


def test_each_matrix_has_a_main_grad_of_its_own(path):
    problem = make_problem(SIZES, 2, 24, 16, torch.bfloat16)
    w1, w2 = ([piece.requires_grad_() for piece in LAYOUTS["apart"](w)] for w in (problem.w1, problem.w2))
    for pieces, layout in ((w1, "reversed-as-in-megatron"), (w2, "misaligned")):
        for piece, buffer in zip(pieces, LAYOUTS[layout](torch.ones_like(joined(pieces)).float()), strict=True):
            piece.main_grad = buffer
    run(problem, w1, w2, path, main_grad=True).backward(problem.upstream)
    for pieces, wants in zip((w1, w2), solve(problem)[3:], strict=True):
        for piece, want in zip(pieces, wants, strict=True):
            assert_close(piece.main_grad - 1, want, TOLERANCE[torch.bfloat16])
            assert piece.grad.is_sparse and piece.grad_added_to_main_grad


def test_frozen_plain_and_accumulating_pieces_mix(path):
    problem = make_problem((5, 7, 40, 9), 2, 24, 16, torch.float16)
    w1, w2 = (LAYOUTS["stacks-and-a-matrix"](w) for w in (problem.w1, problem.w2))
    for _, plain, accumulating in (w1, w2):
        plain.requires_grad_()
        accumulating.requires_grad_().main_grad = torch.zeros_like(accumulating, dtype=torch.float32)
    run(problem, w1, w2, path, main_grad=[True, False, True]).backward(problem.upstream)
    for (frozen, plain, accumulating), want in zip((w1, w2), solve(problem)[3:], strict=True):
        assert frozen.grad is None
        assert_close(plain.grad, want[1], TOLERANCE[torch.float16])
        assert_close(accumulating.main_grad, want[2:], TOLERANCE[torch.float16])


def test_evenly_spaced_matrices_reach_grouped_mm_without_a_copy():
    pieces = LAYOUTS["evenly-spaced"](torch.randn(4, 8, 16))
    stack = Matrices(pieces).stack()
    assert stack.data_ptr() == pieces[0].data_ptr() and torch.equal(stack, joined(pieces))


def test_megatrons_reversed_matrices_reach_grouped_mm_without_a_copy(monkeypatch):
    problem, read, product = make_problem(SIZES, 2, 24, 16, torch.float16), [], F.grouped_mm
    monkeypatch.setattr(F, "grouped_mm", lambda a, b, offs: read.append(b.data_ptr()) or product(a, b, offs=offs))
    w1, w2 = (LAYOUTS["reversed-as-in-megatron"](w) for w in (problem.w1, problem.w2))
    b1 = torch.randn(4, 32, generator=torch.Generator().manual_seed(0)).to(problem.x)
    out = run(problem, w1, w2, Kernels.all("grouped_mm", "torch"), b1=b1)
    assert read == [w1[-1].data_ptr(), w2[-1].data_ptr()]
    assert_close(out, run(problem, problem.w1, problem.w2, Kernels.all("torch", "torch"), b1=b1), 2**-10)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda w1, w2: (w1[1:], w2), "same pieces"),
        (lambda w1, w2: (w1[1:], w2[1:]), "slots.offsets has shape"),
        (lambda w1, w2: (w1, [*w2[:3], w2[3][1:]]), "w2 has shape"),
        (lambda w1, w2: ([*w1[:3], w1[3].half()], w2), "share a floating dtype"),
        (lambda w1, w2: ([*w1[:3], w1[3].to("meta")], w2), "w1 is on meta"),
    ],
)
def test_a_piece_that_does_not_fit_is_refused(spoil, message):
    problem = make_problem(SIZES, 2, 24, 16, torch.float32)
    with pytest.raises((TypeError, ValueError), match=message):
        run(problem, *spoil(list(problem.w1), list(problem.w2)), Kernels.all("triton", "triton"))
