"""Latent experts, linear biases and hash layers. `test_presets.py` compares them with transformers' blocks."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from moe_plugin import ConfigError, MoE, MoEConfig, Step, preset, record_routes
from moe_plugin.config import Balance, Bias
from tests.compare import assert_close

SHAPE = {"hidden_size": 12, "expert_width": 10, "num_experts": 8, "top_k": 3}
VOCABULARY = 20


def drawn(config):
    torch.manual_seed(0)
    layer = MoE(config)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return layer


def situ_mlp(x, w1, w2):
    gate, up = (x @ w1.T).chunk(2, -1)
    return (4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()) @ w2.T


def kimi_k3(w, bias, x):
    """One token at a time, from the definition."""
    outputs = []
    for token in x:
        scores = (w["router.weight"] @ token).sigmoid()
        chosen, narrow = (scores + bias).topk(SHAPE["top_k"]).indices, w["latent_down.weight"] @ token
        total = sum(scores[e] * situ_mlp(narrow, w["experts.w1"][e], w["experts.w2"][e]) for e in chosen)
        total = total / scores[chosen].sum()
        normed = total / (total.square().mean() + 1e-5).sqrt() * w["latent_norm.weight"]
        outputs.append(w["latent_up.weight"] @ normed + situ_mlp(token, w["shared.w1"], w["shared.w2"]))
    return torch.stack(outputs)


@pytest.mark.parametrize("experts", ["torch", "grouped_mm", "triton"])
def test_kimi_k3_equals_its_definition_in_float64(experts):
    sizes = {"hidden_size": 32, "expert_width": 16, "latent_size": 16, "shared_width": 16}
    layer = drawn(preset("kimi_k3", **SHAPE | sizes, experts=experts))
    bias = layer.router.balancer.bias.normal_(std=0.2).double()
    wide = {name: weight.detach().double().requires_grad_() for name, weight in layer.named_parameters()}
    x, upstream = torch.randn(2, 24, 32)
    wide_x, step = x.double().requires_grad_(), Step(layer)
    step.begin()
    (y := layer(x.requires_grad_())).backward(upstream)
    (expected := kimi_k3(wide, bias, wide_x)).backward(upstream.double())
    assert_close(y, expected)
    assert_close(x.grad, wide_x.grad)
    for name, weight in layer.named_parameters():
        assert_close(weight.grad, wide[name].grad, name=name)


def test_a_norm_cancels_the_routed_scale_and_keeps_the_shared_one():
    def output(merge):
        options = {"latent_size": 6, "latent_norm": True, "latent_norm_eps": 1e-12, "shared_width": 4}
        return drawn(MoEConfig(**SHAPE, **options, merge=merge))(x)

    x = torch.randn(9, 12)
    assert_close(output("olmo"), output("routed_unit_sum"))
    assert_close(output("equal_branch_mass"), output({"routed": 1, "shared": 0.5}))
    assert not torch.allclose(output("equal_branch_mass"), output("olmo"), atol=0.1)


def test_dispatch_moves_the_narrow_rows():
    layer, widths = drawn(MoEConfig(**SHAPE, latent_size=6)), []
    layer.experts.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].x.shape[1]))
    assert layer(torch.randn(9, 12)).shape == (9, 12) and widths == [6]


@pytest.mark.parametrize("autocast", [False, True])
def test_padding_gets_zeros_and_gives_no_gradient_despite_biases(autocast):
    layer = drawn(MoEConfig(**SHAPE, latent_size=6, latent_norm=True, linear_bias=True, shared_width=4))
    x, padding = torch.randn(9, 12), torch.arange(9) >= 6
    results = []
    for inputs, mask in ((x.masked_fill(padding[:, None], torch.nan), padding), (x[:6], None)):
        with torch.autocast("cpu", enabled=autocast):
            y = layer(inputs, padding_mask=mask)
        results.append([F.pad(y, (0, 0, 0, 9 - len(y))), *torch.autograd.grad(y.sum(), list(layer.parameters()))])
    for padded, plain in zip(*results, strict=True):
        assert_close(padded, plain, 2e-2 if autocast else 1e-5)


def test_a_layer_built_on_the_meta_device_is_initialised_whole():
    config = MoEConfig(**SHAPE, latent_size=6, latent_norm=True, linear_bias=True, hash_vocab_size=VOCABULARY)
    with torch.device("meta"):
        late = MoE(config)
    late, early = late.to_empty(device="cpu"), MoE(config)
    for tensor in late.state_dict().values():
        tensor.fill_(77)
    for layer in (early, late):
        torch.manual_seed(0)
        layer.reset_parameters()
    torch.testing.assert_close(late.state_dict(), early.state_dict())


@pytest.fixture
def hashed():
    balancing = {"balance": {"coeff": 1.0}, "bias": {"rate": 0.1}}
    layer = drawn(MoEConfig(**SHAPE, **balancing, hash_vocab_size=VOCABULARY))
    layer.router.tid2eid.copy_(torch.rand(VOCABULARY, 8).topk(3).indices)
    return layer


@pytest.mark.parametrize("mode", ["plain", "checkpointed", "compiled"])
def test_a_hash_layer_takes_the_tables_rows_and_is_counted_but_never_balanced(hashed, mode):
    x, ids = torch.randn(2, 7, 12, requires_grad=True), torch.randint(VOCABULARY, (2, 7))
    padding = torch.arange(7) >= torch.tensor([[7], [4]])
    run = {
        "plain": hashed,
        "checkpointed": lambda *args, **kwargs: checkpoint(hashed, *args, use_reentrant=False, **kwargs),
        "compiled": torch.compile(hashed, backend="aot_eager", fullgraph=True),
    }[mode]
    step = Step(hashed)
    step.configure(balance={"coeff": 2.0}, bias={"rate": 0.5})  # as a callback does for a whole model
    step.begin()
    run(x, padding_mask=padding, input_ids=ids.masked_fill(padding, -100)).sum().backward()
    (report,) = step.end().values()
    assert report.requested.equal(hashed.router.tid2eid[ids[~padding]].flatten().bincount(minlength=8))
    assert (hashed.config.balance, hashed.config.bias, report.losses) == (Balance(), Bias(), {})
    assert not hashed.router.balancer.bias.any() and hashed.router.weight.grad.any()


def test_the_table_is_saved_and_survives_a_cast(hashed):
    other = MoE(hashed.config).bfloat16()
    other.load_state_dict(hashed.state_dict())
    with record_routes(other) as routes, torch.inference_mode():
        other(torch.randn(VOCABULARY, 12).bfloat16(), input_ids=torch.arange(VOCABULARY, dtype=torch.int16))
    assert routes[""][0].equal(hashed.router.tid2eid.long())


@pytest.mark.parametrize("row", [[0, 0, 1], [1, 2, 8], [-1, 2, 3]])
def test_a_wrong_table_is_refused_whenever_it_arrives(hashed, row):
    x, ids = torch.randn(4, 12), torch.arange(4)
    hashed(x, input_ids=ids)
    hashed.router.tid2eid[11] = torch.tensor(row)
    with pytest.raises(ConfigError, match="gives token 11 the experts"):
        hashed(x, input_ids=ids)


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (None, ConfigError, "call it with input_ids"),
        (torch.zeros(4), ConfigError, "give integers"),
        (torch.arange(3), ConfigError, "one a token"),
        (torch.tensor([0, 1, 2, VOCABULARY]), IndexError, "out of range"),
        (torch.tensor([0, 1, 2, -1]), IndexError, "out of range"),
    ],
)
def test_wrong_token_ids_are_refused(hashed, ids, error, message):
    with pytest.raises(error, match=message):
        hashed(torch.randn(4, 12), input_ids=ids)


def test_a_norm_needs_latent_experts():
    with pytest.raises(ConfigError, match="latent_norm=True needs latent_size"):
        preset("kimi_k3", **SHAPE)


@pytest.mark.parametrize("name", ["gpt_oss", "kimi_k3", "deepseek_v4"])
def test_another_activation_does_not_inherit_a_presets_bounds(name):
    assert preset(name, **SHAPE, latent_size=6, activation="geglu").activation_text == "geglu"
