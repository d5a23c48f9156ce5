"""`sqrtsoftplus` and the quantile rule's kernel, with transformers' DeepSeek-V4."""

import pytest
import torch

from moe_plugin import Step
from moe_plugin.transformers import attach
from tests.compare import assert_close
from tests.core.reference import BIAS, make_layer, randn
from tests.core.test_quantile import next_bias
from tests.kernels.oracle import DEVICE
from tests.transformers.families import batch, routers_of, tiny_model

deepseek = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")


@pytest.mark.parametrize("kernels", [{"triton": False}, {"experts": "triton"}], ids=["torch", "triton"])
def test_routes_weights_and_gradients_equal_theirs(kernels):
    config = deepseek.DeepseekV4Config(hidden_size=12, n_routed_experts=24, num_experts_per_tok=6)
    merge = {"routed": config.routed_scaling_factor, "shared": 1.0}
    layer = make_layer(num_experts=24, top_k=6, score="sqrtsoftplus", merge=merge, **kernels)
    state = {"weight": layer.router.weight, "e_score_correction_bias": layer.get_buffer(BIAS).copy_(0.3 * randn(24))}
    theirs = deepseek.DeepseekV4TopKRouter(config)
    theirs.load_state_dict(state)
    ours, theirs = layer.router.to(DEVICE), theirs.to(DEVICE)
    x, upstream = (4 * randn(50, 12)).to(DEVICE).requires_grad_(), randn(50, 24, seed=1).to(DEVICE)

    def outcome(router, weights, experts):
        by_expert = torch.zeros_like(upstream).scatter(1, experts, weights)  # Their experts come in any order.
        return by_expert, *torch.autograd.grad(by_expert, [x, router.weight], upstream)

    routes = ours(x)
    for pair in zip(outcome(ours, routes.weights, routes.experts), outcome(theirs, *theirs(x)[1:]), strict=True):
        assert_close(*pair, 1e-5)


@pytest.mark.slow
def test_the_quantile_kernel_balances_their_router():
    model = attach(tiny_model("deepseek_v4").to(DEVICE), bias={"controller": "quantile"}, experts="triton")
    router, seen = list(routers_of(model).values())[-1], []
    router.register_forward_hook(lambda _, __, output: seen.append(output[0]))
    bias = router.e_score_correction_bias.copy_(0.1 * randn(router.num_experts)).tolist()
    step = Step(model)
    step.begin()
    model(**{name: value.to(DEVICE) for name, value in batch().items()}).loss.backward()
    step.end()
    scores = seen[0].double().exp().log1p().sqrt()
    assert_close(router.e_score_correction_bias, next_bias(scores.tolist(), bias, router.top_k))


def test_their_hash_layers_are_ours_to_balancing_and_to_the_monitor():
    model = attach(tiny_model("deepseek_v4"), balance={"coeff": 0.1}, bias={"rate": 0.1}, z_loss_coeff=0.1)
    hashed, learned = Step(model).balancers.values()
    assert hashed.options.hash_vocab_size == len(hashed.attached_to.tid2eid) and not learned.options.hash_vocab_size
    assert (list(hashed.coefficients), hashed.options.bias.in_use) == (["z"], False)
    assert (len(learned.coefficients), learned.options.bias.in_use) == (2, True)
