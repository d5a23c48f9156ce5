import copy
import pickle

import pytest
import torch

from moe_plugin import ConfigError, MoE, MoEConfig
from tests import oracle
from tests.compare import assert_close
from tests.core.reference import (
    ACTIVATIONS,
    RECOMPUTE,
    SHAPE,
    check_layer,
    dirty_memory,
    make_layer,
    randn,
    select,
    wide_weights,
)

X = randn(23, 12)
PADDING = torch.arange(23) % 4 == 1
RULES = ("olmo", "routed_unit_sum", "equal_branch_mass", "width_proportional")
TIGHT = {"factor": 0.5, "max_tokens": 23}
BF16 = 2**-6  # four roundings of 2^-8


@pytest.mark.parametrize(
    "options",
    [
        *({"score": score, "normalize": normalize} for score in oracle.SCORES for normalize in (True, False)),
        *({"merge": rule} for rule in RULES),
        {"merge": {"routed": 2.5, "shared": 0.3}},
        *({"activation": activation} for activation in ACTIVATIONS),
        {"shared_gate": True},
        {"shared_width": 0},
        {"top_k": 8},
        {"top_k": 1, "normalize": False},
        {"score": "sigmoid", "num_experts": 15, "top_k": 4, "num_groups": 5, "group_top_k": 2},
        {"score": "sigmoid", "num_experts": 16, "top_k": 2, "num_groups": 4, "group_top_k": 2, "group_score_k": 3},
        {"hidden_size": 13, "expert_width": 1, "num_experts": 3},
        {"num_experts": 512, "top_k": 16, "expert_width": 3},
        *({"dispatcher": name} for name in ("local", "alltoall", "allgather", "rowwise")),
    ],
    ids=str,
)
def test_output_and_gradients_equal_the_oracle(options):
    layer = make_layer(**{"shared_width": 7} | options)
    layer.router.balancer.bias += 0.1 * randn(layer.config.num_experts)
    check_layer(layer, randn(23, layer.config.hidden_size))


@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
@pytest.mark.parametrize("order", ["tail", "fair"])
@pytest.mark.parametrize("policy", ["rank", "expert"])
def test_drops_with_nan_in_padding_and_in_fresh_memory(policy, order, activation):
    capacity = TIGHT | {"policy": policy, "order": order}
    layer = make_layer(shared_width=7, shared_gate=True, activation=activation, capacity=capacity)
    with dirty_memory():
        expected = check_layer(layer, X.masked_fill(PADDING[:, None], torch.nan), PADDING)
    assert expected.lost[0].any()


@pytest.mark.parametrize("kind", RECOMPUTE)
def test_recompute(kind):
    check_layer(make_layer(shared_width=7, capacity=TIGHT | {"policy": "rank"}), X, PADDING, run=RECOMPUTE[kind])


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is on only without a GPU")
def test_triton_experts_in_the_interpreter():
    with dirty_memory():
        check_layer(make_layer(num_experts=4, experts="triton", capacity=TIGHT | {"policy": "rank"}), X, PADDING)


@pytest.mark.parametrize("policy", ["rank", "expert"])
def test_a_huge_factor_is_dropless(policy):
    layer = make_layer(capacity={"policy": policy, "factor": 1e200, "max_tokens": 23})
    assert torch.equal(layer(X), make_layer()(X))


def test_padding_takes_no_capacity():
    layer = make_layer(shared_width=7, capacity=TIGHT | {"policy": "expert"})
    y = layer(X, padding_mask=PADDING)
    assert_close(y[~PADDING], layer(X[~PADDING]))
    assert not y[PADDING].any()


@pytest.mark.parametrize("activation", ["swiglu", "relu"])
@pytest.mark.parametrize("tokens", [0, 5])
def test_without_valid_tokens_every_gradient_is_a_zero_tensor(tokens, activation):
    capacity = TIGHT | {"policy": "rank", "order": "fair"}
    layer = make_layer(shared_width=7, activation=activation, capacity=capacity)
    with dirty_memory():
        layer(X[:tokens], padding_mask=torch.ones(tokens, dtype=torch.bool)).sum().backward()
    assert all(torch.equal(p.grad, torch.zeros_like(p)) for p in layer.parameters())


def test_idle_experts_get_zero_gradients_as_loads_shrink():
    layer = make_layer()
    layer.router.balancer.bias[[0, 3, 7]] = -9
    with dirty_memory():
        for tokens in (23, 9, 1):
            check_layer(layer, X[:tokens])
            assert not layer.experts.w1.grad[[0, 3, 7]].any() and not layer.experts.w2.grad[[0, 3, 7]].any()


def test_uniform_routing_with_the_shared_expert_is_the_concatenated_dense_mlp():
    """Eq. 81."""
    layer = make_layer(num_experts=3, top_k=3, shared_width=7)
    layer.router.weight.data.zero_()
    weights, x, wide_x = wide_weights(layer), X.clone().requires_grad_(), X.double().requires_grad_()
    gates, ups = zip(*(w.chunk(2) for w in (*weights["experts.w1"], weights["shared.w1"])), strict=True)
    dense = oracle.mlp(wide_x, torch.cat(gates + ups), torch.cat([*weights["experts.w2"], weights["shared.w2"]], 1))
    y = layer(x)
    for output in (y, dense):
        (output * randn(23, 12, seed=1)).sum().backward()
    assert_close(y, dense)
    assert_close(x.grad, wide_x.grad)
    for name in ("experts.w1", "experts.w2", "shared.w1", "shared.w2"):
        assert_close(layer.get_parameter(name).grad, weights[name].grad, name=name)


@pytest.mark.parametrize("rule", RULES)
def test_top_1_is_refused_or_trains_the_router(rule):
    with pytest.raises(ConfigError, match="normalize=false"):
        make_layer(top_k=1, merge=rule)
    layer = make_layer(top_k=1, merge=rule, normalize=False)
    layer(X).square().sum().backward()
    assert layer.router.weight.grad.norm() > 0.1 * layer.experts.w2.grad.norm()


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, BF16), (torch.half, BF16 / 8), (torch.double, 1e-12)]
)
def test_a_cast_layer(dtype, tolerance):
    layer = make_layer(shared_width=7, shared_gate=True).to(dtype)
    check_layer(layer, X.to(dtype), PADDING, tolerance)
    assert layer(X.to(dtype)).dtype == dtype


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(dtype):
    def run(function, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = function(x)
        assert y.dtype == torch.bfloat16
        return y

    check_layer(make_layer(shared_width=7, shared_gate=True), X.to(dtype), PADDING, BF16, run)


def test_the_router_stays_in_fp32_when_backward_too_runs_under_autocast():
    layer, upstream = make_layer(), randn(23, 2, seed=1)
    with torch.autocast("cpu", torch.bfloat16):
        layer.router(X).weights.backward(upstream)
    weights = wide_weights(layer)
    (2 * select(layer.config, weights, X.double()).probs).backward(upstream.double())
    assert_close(layer.router.weight.grad, weights["router.weight"].grad)


def test_leading_axes_and_strides_do_not_matter():
    layer, x = make_layer(shared_width=7), randn(12, 5, 3, 2).permute(3, 2, 1, 0)
    assert_close(layer(x), layer(x.reshape(30, 12)).view(2, 3, 5, 12))


def test_a_used_layer_can_be_copied_and_pickled():
    layer = make_layer(shared_width=7, capacity=TIGHT | {"policy": "rank"})
    y = layer(X)
    assert torch.equal(copy.deepcopy(layer)(X), y) and torch.equal(pickle.loads(pickle.dumps(layer))(X), y)


def test_a_layer_built_on_the_meta_device_initialises_as_any_other():
    config = MoEConfig(**SHAPE, shared_width=7, shared_gate=True)
    with torch.device("meta"):
        late = MoE(config)
    with dirty_memory():
        late.to_empty(device="cpu")
    torch.manual_seed(0)
    late.reset_parameters()
    torch.manual_seed(0)
    assert torch.equal(late(X), MoE(config)(X))
    assert not torch.equal(late.experts.w1[0], late.experts.w1[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X[:, :11]}, "x has shape"),
        ({"x": X.bfloat16()}, "cast one"),
        ({"padding_mask": PADDING[1:]}, "padding_mask has shape"),
        ({"padding_mask": PADDING.long()}, "True at padding"),
        ({"document_ids": torch.zeros(1, 23)}, "document_ids has shape"),
        ({"x": randn(24, 12)}, "at least 24"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        make_layer(capacity={"max_tokens": 23})(**{"x": X} | arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dispatcher": "megatron"}, "only in a Megatron model"),
        ({"experts": "transformer_engine"}, "only in a Megatron model"),
        ({"capacity": {"policy": "rank"}}, "set capacity.max_tokens"),
    ],
)
def test_options_that_the_layer_cannot_honour_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        make_layer(**options)
