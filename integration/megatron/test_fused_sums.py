"""In Megatron's layer, the shared expert's output and the router's gradient of the input join the routed sums."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from integration.megatron.models import HIDDEN, megatron_config, moe_layer, seed, start
from integration.ranks import run_ranks
from moe_plugin.megatron import config_from_megatron
from tests.compare import relative_error
from tests.core.reference import randn
from tests.core.test_fused_sums import Adds


def step(layer, run=lambda layer, x: layer(x)[0]):
    x = randn(5, 1, HIDDEN, seed=dist.get_rank()).requires_grad_()
    with Adds(x) as adds:
        y = run(layer, x)
        (grad,) = torch.autograd.grad(y, x, x.detach())
    return adds.count, torch.stack([y.detach(), grad])


def on_other_tokens(layer, x):
    """A caller of the stages may dispatch other tokens than it has routed."""
    probs, routes = layer.route(x)
    shared = layer.shared_experts_compute(2 * x)
    output, _ = layer.routed_experts_compute(*layer.dispatch(*layer.preprocess(2 * x, probs, routes)))
    return layer.postprocess(layer.combine(output), shared)


def with_the_mean_shared_output(layer, x):
    with layer.shared_experts.register_forward_hook(lambda _, inputs, y: y.mean(0)):
        return layer(x)[0]


def beside_stock(expert_ranks):
    start(expert=expert_ranks)
    config = megatron_config(num_moe_experts=4)
    seed(0)
    stock = moe_layer(config)
    # Only Triton's sums show no add. The interpreter is slow, so the other cases run in torch.
    counted, ours = (
        moe_layer(config, config_from_megatron(config, experts=experts, dispatcher="alltoall"), router="ours")
        for experts in ("triton", "torch")
    )
    for layer in (counted, ours):
        layer.load_state_dict(stock.state_dict())
    (adds, found), (_, expected) = step(counted), step(stock)
    with ours.experts.register_forward_hook(lambda *_: None):  # The recompute stops before the layer's last stage.
        step(ours, lambda layer, x: checkpoint(layer, x, use_reentrant=False)[0])
    errors = [relative_error(found, expected), relative_error(step(ours)[1], expected)]
    for run in (on_other_tokens, with_the_mean_shared_output):
        errors.append(relative_error(step(ours, run)[1], step(stock, run)[1]))
    for layer in (ours, stock):
        layer.router.forward = torch.no_grad()(layer.router.forward)
        layer.experts.register_forward_hook(lambda _, inputs, result: (result[0] / 2, None))
    errors.append(relative_error(step(ours)[1], step(stock)[1]))
    return adds, torch.tensor(errors).max().item()


def both_layouts():
    return [beside_stock(expert_ranks) for expert_ranks in (1, 2)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is on only without a GPU")
def test_only_the_shared_experts_gradient_is_left_to_autograd():
    for layouts in run_ranks(2, both_layouts):
        assert all(adds == 1 and error < 1e-5 for adds, error in layouts), layouts
