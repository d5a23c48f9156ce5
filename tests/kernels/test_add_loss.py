import pytest
import torch

from moe_plugin_kernels.backend import operations
from tests.kernels.oracle import DEVICE


@pytest.mark.parametrize("size", [1, 6, 384])
@pytest.mark.parametrize(
    ("routes_each", "earlier", "most"), [(4, False, 50), (0.5, True, 2**33), (None, False, 50), (4, False, 1)]
)
def test_a_loss_is_added_and_differentiated_as_autograd_would(backend, size, routes_each, earlier, most):
    torch.manual_seed(0)
    requested, before = torch.randint(most, (2, size), device=DEVICE)
    numbers = torch.rand(size + 3, dtype=torch.float64, device=DEVICE)
    tokens, factor = numbers[-2:]
    weight = 1 if routes_each is None else routes_each / max(int(requested.sum()), 1)
    counts = (requested + before * earlier).double()
    for sums, load in ((numbers[:size], (counts / counts.mean()).nan_to_num()), (numbers[size], 1)):
        total, leaf = torch.zeros_like(numbers[:2]), sums.clone().requires_grad_()
        loss = (load * leaf).sum() * weight
        (factor * loss).backward()
        for _ in range(2):
            gradient = operations(backend).add_loss(
                total, sums, tokens, requested, before if earlier else None, factor, routes_each, torch.float32
            )
        torch.testing.assert_close(gradient, leaf.grad.float(), rtol=1e-6, atol=0)
        torch.testing.assert_close(total, 2 * torch.stack([loss.detach(), tokens * weight]), rtol=1e-6, atol=0)
