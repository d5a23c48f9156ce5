"""Each preset equals that implementation's own MoE block, in its output and in every gradient."""

import importlib

import pytest
import torch

from moe_plugin import Bias, ConfigError, MoE, Scales, preset
from tests.compare import assert_close

H, WIDTH, N, SHARED, LATENT, VOCABULARY = 16, 12, 32, 24, 10, 50
COMMON = {"hidden_size": H, "num_attention_heads": 2, "num_key_value_heads": 2, "experts_implementation": "eager"}
# Preset → the prefix of its classes, its block, and the fields of its config that differ from the class's defaults.
TRANSFORMERS = {
    "mixtral": ("Mixtral", "SparseMoeBlock", {"num_local_experts": N, "intermediate_size": WIDTH}),
    "qwen2_moe": (
        "Qwen2Moe",
        "SparseMoeBlock",
        {"num_experts": N, "moe_intermediate_size": WIDTH, "shared_expert_intermediate_size": SHARED},
    ),
    # The published Qwen3 models turn this on.
    "qwen3_moe": (
        "Qwen3Moe",
        "SparseMoeBlock",
        {"num_experts": N, "moe_intermediate_size": WIDTH, "norm_topk_prob": True},
    ),
    "olmoe": ("Olmoe", "SparseMoeBlock", {"num_experts": N, "intermediate_size": WIDTH}),
    "deepseek_v3": (
        "DeepseekV3",
        "MoE",
        {"n_routed_experts": N, "moe_intermediate_size": WIDTH, "n_shared_experts": 2},
    ),
    "deepseek_v4": ("DeepseekV4", "SparseMoeBlock", {"n_routed_experts": N, "moe_intermediate_size": WIDTH}),
    "glm": ("GlmMoeDsa", "MoE", {"n_routed_experts": N, "moe_intermediate_size": WIDTH, "n_shared_experts": 2}),
    "gpt_oss": ("GptOss", "MLP", {"num_local_experts": N, "intermediate_size": WIDTH}),
    # The scale is that of the published Nemotron-3 Nano.
    "nemotron_3": (
        "NemotronH",
        "MoE",
        {"n_routed_experts": N, "moe_intermediate_size": WIDTH, "moe_shared_expert_intermediate_size": SHARED}
        | {"moe_latent_size": LATENT, "routed_scaling_factor": 2.5},
    ),
}
MODULES = {"glm": "glm_moe_dsa", "nemotron_3": "nemotron_h"}
RENAMED = {
    "router.bias": "router.bias",
    "shared_expert_gate.weight": "shared.gate",
    "fc1_latent_proj.weight": "latent_down.weight",
    "fc2_latent_proj.weight": "latent_up.weight",
}


def transformers_block(name, top_k, hashed=False):
    prefix, block, fields = TRANSFORMERS[name]
    module = importlib.import_module("transformers.models.{0}.modeling_{0}".format(MODULES.get(name, name)))
    config = getattr(module, f"{prefix}Config")(**COMMON, **fields, num_experts_per_tok=top_k)
    config.vocab_size = VOCABULARY
    # DeepSeek-V4's first three layers route by a table.
    return getattr(module, prefix + block)(config, *([0 if hashed else 3] if name == "deepseek_v4" else []))


def olmo_block(top_k):
    """The plain PyTorch form of its block that Olmo-core ships. The one that it trains needs CUDA."""
    module = pytest.importorskip("olmo_core.nn.moe.v2.hf.modeling_olmo3moe")
    shape = {"n_routed_experts": N, "moe_intermediate_size": WIDTH, "shared_expert_intermediate_size": SHARED}
    return module.Olmo3MoeSparseMLP(module.Olmo3MoeConfig(**COMMON, **shape, num_experts_per_tok=top_k))


def as_ours(theirs):
    """A block's weights, or their gradients, under our names. Every one is used."""

    def mlp(prefix):
        names = [name for part in ("gate", "up") if (name := f"{prefix}.{part}_proj.weight") in theirs]
        return torch.cat([theirs.pop(name) for name in names]), theirs.pop(f"{prefix}.down_proj.weight")

    ours = {new: theirs.pop(old) for old, new in RENAMED.items() if old in theirs}
    if "experts.down_proj_bias" in theirs:  # gpt-oss stores its matrices transposed, with gate and up in turn.
        w1, b1 = (theirs.pop(f"experts.gate_up_proj{suffix}") for suffix in ("", "_bias"))
        w1, b1 = (torch.cat([both[..., ::2], both[..., 1::2]], -1) for both in (w1, b1))
        w1, w2 = w1.mT, theirs.pop("experts.down_proj").mT
        ours |= {"experts.b1": b1, "experts.b2": theirs.pop("experts.down_proj_bias")}
    elif "experts.down_proj" in theirs:
        first = "experts.up_proj" if "experts.up_proj" in theirs else "experts.gate_up_proj"
        w1, w2 = theirs.pop(first), theirs.pop("experts.down_proj")
    else:
        w1, w2 = map(torch.stack, zip(*(mlp(f"experts.{expert}") for expert in range(N)), strict=True))
    router = theirs.pop(next(name for name in ("gate.weight", "router.weight", "router.gate.weight") if name in theirs))
    ours |= {"router.weight": router, "experts.w1": w1, "experts.w2": w2}
    if theirs:
        ours["shared.w1"], ours["shared.w2"] = mlp(next(iter(theirs)).partition(".")[0])
    assert not theirs
    return ours


# At 4 and 12, Megatron's rule would rank DeepSeek's groups by their best 1 and 3 scores, and not by 2.
@pytest.mark.parametrize("top_k", [4, 8, 12])
@pytest.mark.parametrize("name", [*TRANSFORMERS, "olmo_core", "deepseek_v4 hash"])
def test_output_and_gradients(name, top_k):
    torch.manual_seed(top_k)
    name, _, hashed = name.partition(" ")
    block = olmo_block(top_k) if name == "olmo_core" else transformers_block(name, top_k, hashed)
    for weight in block.parameters():
        torch.nn.init.normal_(weight, std=0.3)
        weight.grad = torch.zeros_like(weight)
    weights = as_ours({key: weight.detach() for key, weight in block.named_parameters()})
    shape = {
        "shared_width": weights["shared.w2"].shape[1] if "shared.w2" in weights else 0,
        "latent_size": LATENT if "latent_up.weight" in weights else None,
        "hash_vocab_size": VOCABULARY if hashed else None,
    }
    layer = MoE(preset(name, hidden_size=H, expert_width=WIDTH, num_experts=N, top_k=top_k, **shape))
    assert dict(layer.named_parameters()).keys() == weights.keys()
    layer.load_state_dict(weights, strict=False)
    ids = {"input_ids": torch.randint(VOCABULARY, (3, 20))} if hashed else {}
    if hashed:
        layer.router.tid2eid.copy_(block.gate.tid2eid.copy_(torch.rand(VOCABULARY, N).topk(top_k).indices))
    elif layer.config.bias.in_use:  # Some biased scores are negative.
        layer.router.balancer.bias.copy_(block.gate.e_score_correction_bias.normal_(std=0.3))
    x, upstream = torch.randn(2, 3, 20, H)
    if layer.config.activation_clamp:
        x = 4 * x  # so that the clamp is reached
    results = []
    for module in (layer.eval(), block):
        inputs = x.clone().requires_grad_()
        output = module(inputs, **ids)
        output = output[0] if isinstance(output, tuple) else output
        output.backward(upstream)
        results.append({"output": output, "input's gradient": inputs.grad})
    actual = results[0] | {key: weight.grad for key, weight in layer.named_parameters()}
    expected = results[1] | as_ours({key: weight.grad for key, weight in block.named_parameters()})
    for key in expected:
        assert_close(actual[key], expected[key], name=key)


def test_options_win_over_the_preset():
    shape = {"hidden_size": 8, "expert_width": 8, "num_experts": 8, "top_k": 2}
    config = preset("DeepSeek-V3", **shape, num_groups=2, group_top_k=1, bias={"frozen": True}, merge={"shared": 0.5})
    assert (config.score, config.num_groups, config.group_score_k) == ("sigmoid", 2, 2)
    assert (config.bias, config.scales) == (Bias(rate=1e-3, frozen=True), Scales(2.5, 0.5))
    assert preset("mixtral", **shape, merge="olmo").scales == Scales(2, 1)
    with pytest.raises(ConfigError, match="Did you mean mixtral"):
        preset("mistral", **shape)
    with pytest.raises(ConfigError, match="Did you mean top_k"):
        preset("mixtral", **shape, topk=2)
