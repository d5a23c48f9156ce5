"""The expert modules: their own initialisation, their activations' options, and a third party's module."""

import pytest
import torch
import torch.nn.functional as F

import tests.core.third_party_experts  # noqa: F401
from moe_plugin import ConfigError, MoE, MoEConfig, registry
from tests.compare import assert_close

X = torch.randn(11, 16, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def dense_weights(layer, x):
    """[T,N] under the default K·p weights."""
    top = (x @ layer.router.weight.T).softmax(1).topk(2)
    return torch.zeros(len(x), 4, dtype=x.dtype).scatter(1, top.indices, 2 * top.values / top.values.sum(1, True))


def assert_computes(layer, expert):
    """`expert(x, e)` is one expert's output."""
    x = X.clone().requires_grad_()
    weights, leaves = dense_weights(layer, x), [x, *layer.parameters()]
    actual, expected = layer(x), sum(weights[:, e, None] * expert(x, e) for e in range(4))
    for pair in zip(*([y, *torch.autograd.grad(y, leaves, X)] for y in (actual, expected)), strict=True):
        assert_close(*pair, 1e-12)


def test_a_registered_module_computes_the_experts():
    layer = MoE(MoEConfig(16, 8, 4, 2, experts="Linear")).double()
    assert_computes(layer, lambda x, e: x @ layer.experts.weight[e].T)
    assert 0.08 < layer.experts.weight.std() < 0.12


def test_a_registered_module_must_hold_its_weights_by_expert():
    registry.experts.register("unsharded")(lambda config, count, width: torch.nn.Linear(16, 16))
    with pytest.raises(ConfigError, match=r"has weight of shape .* 4 experts as its first axis"):
        MoE(MoEConfig(16, 8, 4, 2, experts="unsharded"))


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({"activation_clamp": 0.05}, lambda g, u: F.silu(g.clamp(max=0.05)) * u.clamp(-0.05, 0.05)),
        ({"activation": "quick_geglu", "activation_offset": 1}, lambda g, u: g * (1.702 * g).sigmoid() * (u + 1)),
        (
            {"activation": "situ_glu", "activation_cap": 0.1, "activation_up_cap": 0.2},
            lambda g, u: 0.1 * (g / 0.1).tanh() * g.sigmoid() * 0.2 * (u / 0.2).tanh(),
        ),
    ],
)
def test_an_activations_options_reach_the_experts(options, formula):
    layer = MoE(MoEConfig(16, 8, 4, 2, **options)).double()
    w1, w2 = layer.experts.w1, layer.experts.w2
    assert_computes(layer, lambda x, e: formula(*(x @ w1[e].T).chunk(2, 1)) @ w2[e].T)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "gelu", "activation_clamp": 7}, "activation_clamp=7.0 has no meaning for activation=gelu"),
        ({"activation_cap": 4}, "activation_cap=4.0 has no meaning for activation=swiglu"),
        ({"activation_clamp": 0}, "must be above 0"),
        ({"activation": "situ_glu"}, "needs activation_cap"),
        ({"experts": "grouped"}, "Did you mean grouped_mm"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        MoEConfig(16, 8, 4, 2, **options)


@pytest.mark.parametrize("part", ["experts", "shared"])
def test_each_module_initialises_itself_after_to_empty(part):
    with torch.device("meta"):
        module = getattr(MoE(MoEConfig(64, 32, 4, 2, 32, shared_gate=True)), part)
    for weight in module.to_empty(device="cpu").parameters():
        weight.detach().fill_(torch.nan)
    module.reset_parameters()
    assert all(0.01 < weight.std() < 0.03 for weight in module.parameters())
