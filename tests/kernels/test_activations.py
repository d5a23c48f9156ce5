"""Every activation, in the library's products and in the Triton epilogues, against formulas of the test's own."""

import math

import pytest
import torch

from moe_plugin_kernels import Activation, Kernels, routed_experts, shared_expert, sort_slots
from moe_plugin_kernels.activation import FUNCTIONS
from tests.compare import assert_close
from tests.kernels.oracle import DEVICE, TOLERANCE, assert_solves, make_problem


def sigmoid(x):
    return 1 / (1 + torch.exp(-x))


def gelu(x):
    return x * (1 + torch.erf(x / math.sqrt(2))) / 2


def gated(formula):
    return lambda pre: formula(*pre.chunk(2, dim=1))


FORMULAS = {
    "swiglu": gated(lambda g, u: g * sigmoid(g) * u),
    "swiglu interleaved": lambda pre: pre[:, ::2] * sigmoid(pre[:, ::2]) * pre[:, 1::2],
    "geglu": gated(lambda g, u: gelu(g) * u),
    "reglu": gated(lambda g, u: g * (g > 0) * u),
    "silu": lambda x: x * sigmoid(x),
    "gelu": gelu,
    "relu": lambda x: x * (x > 0),
    "squared_relu": lambda x: x * x * (x > 0),
    "swiglu clamp=0.75": gated(lambda g, u: g.clamp(max=0.75) * sigmoid(g.clamp(max=0.75)) * u.clamp(-0.75, 0.75)),
    "quick_geglu clamp=1.0 offset=1.0": gated(
        lambda g, u: g.clamp(max=1) * sigmoid(1.702 * g.clamp(max=1)) * (u.clamp(-1, 1) + 1)
    ),
    "situ_glu gate_cap=2.0 up_cap=25.0": gated(lambda g, u: 2 * (g / 2).tanh() * sigmoid(g) * 25 * (u / 25).tanh()),
    "squared_relu gate_cap=1.5": lambda x: (1.5 * (x / 1.5).tanh()) ** 2 * (x > 0),
}
GPT_OSS = "quick_geglu clamp=1.0 offset=1.0"


def check(activation, kernels, dtype):
    problem = make_problem((21, 0, 30), 2, 24, 16, dtype, gated="glu" in activation)
    out = routed_experts(*problem.operands, sort_slots(problem.experts, 3), kernels=kernels, activation=activation)
    assert_solves(problem, out, torch.autograd.grad(out, problem.operands, problem.upstream), FORMULAS[activation])


def test_every_activation_has_a_formula_and_survives_as_text():
    assert {Activation.parse(text).name for text in FORMULAS} == set(FUNCTIONS)
    assert [str(Activation.parse(text)) for text in FORMULAS] == list(FORMULAS)


@pytest.mark.parametrize("activation", FORMULAS)
@pytest.mark.parametrize(
    ("candidate", "rows", "dtype"),
    [("torch", "torch", torch.float64), ("grouped_mm", "torch", torch.float32), ("triton", "triton", torch.float32)],
)
def test_routed_experts(activation, candidate, rows, dtype):
    check(activation, Kernels.all(candidate, rows), dtype)


@pytest.mark.parametrize("activation", ["gelu", "situ_glu gate_cap=2.0 up_cap=25.0"])
def test_16_bits(path, activation):
    check(activation, path, torch.bfloat16)


@pytest.mark.parametrize("activation", FORMULAS)
def test_the_shared_expert(backend, activation):
    generator = torch.Generator().manual_seed(0)
    shapes = (30, 12), (20 * (1 + ("glu" in activation)), 12), (12, 20), (30, 12)
    *operands, upstream = (torch.randn(shape, generator=generator).to(DEVICE).requires_grad_() for shape in shapes)
    out = shared_expert(*operands, activation=activation, backend=backend)
    wide = [t.detach().double().requires_grad_() for t in operands]
    want = FORMULAS[activation](wide[0] @ wide[1].T) @ wide[2].T
    wants = want, *torch.autograd.grad(want, wide, upstream.double())
    for actual, expected in zip((out, *torch.autograd.grad(out, operands, upstream)), wants, strict=True):
        assert_close(actual, expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("activation", FORMULAS)
def test_no_activation_hides_a_nan(backend, activation):
    w1, w2 = torch.full((2, 1), torch.nan, device=DEVICE), torch.ones(1, 2 - ("glu" in activation), device=DEVICE)
    assert shared_expert(w2[:, :1], w1, w2, activation=activation, backend=backend).isnan().all()


@pytest.mark.parametrize(
    ("activation", "transposed", "second_order"),
    [
        (GPT_OSS, False, False),
        (GPT_OSS, True, False),
        (f"{GPT_OSS} interleaved", False, False),
        (f"{GPT_OSS} interleaved", True, False),
        (f"{GPT_OSS} interleaved", True, True),
        ("gelu", True, False),
    ],
)
def test_biases_and_an_addend_in_each_layout(path, activation, transposed, second_order):
    check_with_biases(path, activation, transposed, second_order, torch.float16, 24, 16)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["swiglu", "swiglu interleaved"])
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 75), (torch.bfloat16, 264)])
def test_transposed_matrices_of_several_tiles(path, activation, dtype, width):
    check_with_biases(path, activation, True, False, dtype, 136, width)


def test_transposed_matrices_whose_gates_and_ups_are_aligned_only_together(path):
    check_with_biases(path, "swiglu", True, False, torch.float16, 24, 12)


def check_with_biases(path, activation, transposed, second_order, dtype, hidden, width):
    """The rows of x that have no used slot hold NaN, and so does their upstream gradient."""
    problem = make_problem((21, 0, 30), 2, hidden, width, dtype, gated="glu" in activation)
    generator, routed = torch.Generator().manual_seed(1), (problem.experts >= 0).any(1)
    shapes = problem.w1.shape[:2], (3, hidden), problem.x.shape
    b1, b2, addend = (torch.randn(s, generator=generator).to(DEVICE, dtype).requires_grad_() for s in shapes)
    leaves, slots = [*problem.operands, b1, b2], sort_slots(problem.experts, 3)
    rows = torch.arange(b1.shape[1], device=DEVICE)
    rows = rows.view(2, -1).T.flatten() if "interleaved" in activation else rows
    stored = [w.mT.contiguous() if transposed else w for w in (problem.w1[:, rows], problem.w2)]
    options = {"activation": activation, "b1": b1[:, rows], "b2": b2, "addend": addend, "transposed": transposed}
    out = routed_experts(*leaves[:2], *stored, slots, kernels=path, **options)
    *grads, grad_addend = torch.autograd.grad(out, [*leaves, addend], problem.upstream, create_graph=second_order)

    wide = x, weights, w1, w2, b1, b2 = [t.detach().double().nan_to_num().requires_grad_() for t in leaves]
    want = addend.detach().double()
    for e in range(3):
        y = FORMULAS[activation.removesuffix(" interleaved")](x @ w1[e].T + b1[e]) @ w2[e].T + b2[e]
        want = want + (weights * (problem.experts == e)).sum(1, keepdim=True) * y
    wants = torch.autograd.grad(want, wide, problem.upstream.double().nan_to_num())
    for actual, expected in zip((out, *grads), (want, *wants), strict=True):
        assert_close(actual, expected, TOLERANCE[dtype])
    assert torch.equal(grad_addend[routed], problem.upstream[routed])
