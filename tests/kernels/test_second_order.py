"""Second derivatives through the experts, the shared expert and the row operations are right, or an error."""

import pytest
import torch
from torch.autograd import gradgradcheck

from moe_plugin_kernels import Kernels, gather_rows, routed_experts, shared_expert, sort_slots, sum_rows
from tests.compare import assert_close
from tests.kernels.oracle import DEVICE, swiglu

EXPERTS = torch.tensor([[0, 2], [2, -1], [0, 2]], device=DEVICE)


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype).requires_grad_() for shape in shapes]


def experts(x, router, w1, w2, kernels, **options):
    """The route weights depend on x, as a router's do."""
    return routed_experts(x, (x @ router).sigmoid(), w1, w2, sort_slots(EXPERTS, 3), kernels=kernels, **options)


def plain_experts(x, router, w1, w2):
    weights = (x @ router).sigmoid()
    rows = [
        sum(weights[s, j] * swiglu(x[s, None] @ w1[e].T) @ w2[e].T for j, e in enumerate(chosen) if e >= 0)
        for s, chosen in enumerate(EXPERTS.tolist())
    ]
    return torch.cat(rows)


def penalty_gradients(function, operands):
    (grad_x,) = torch.autograd.grad(function(*operands).square().sum(), operands[0], create_graph=True)
    return grad_x, *torch.autograd.grad(grad_x.square().sum(), operands)


@pytest.mark.parametrize("candidate", ["torch", "grouped_mm", "triton"])
def test_a_gradient_penalty_through_the_routed_experts(candidate):
    operands = leaves((3, 4), (4, 2), (3, 8, 4), (3, 4, 4), dtype=torch.float32)
    actual = penalty_gradients(lambda *t: experts(*t, Kernels.all(candidate, "torch")), operands)
    expected = penalty_gradients(plain_experts, [t.detach().double().requires_grad_() for t in operands])
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, 1e-5)


def test_the_shared_expert():
    assert gradgradcheck(
        lambda *t: shared_expert(*t, activation="geglu", backend="torch"), leaves((5, 3), (4, 3), (3, 2))
    )


def test_the_row_operations():
    slots = sort_slots(EXPERTS, 3, 5)
    assert gradgradcheck(
        lambda x: sum_rows(gather_rows(x, slots, backend="torch").sin(), slots, backend="torch"), leaves((3, 2))
    )


def test_under_main_grad_the_first_derivative_works_and_the_second_is_an_error():
    operands = leaves((3, 4), (4, 2), (3, 8, 4), (3, 4, 4))
    for weight in operands[2:]:
        weight.main_grad = torch.zeros_like(weight)
    y = experts(*operands, Kernels.all("torch", "torch"), main_grad=True)
    (grad_x,) = torch.autograd.grad(y.sum(), operands[0], create_graph=True)
    assert_close(grad_x, torch.autograd.grad(plain_experts(*operands).sum(), operands[0])[0])
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(grad_x.sum(), operands[0])
