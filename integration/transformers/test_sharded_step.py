"""One step of a model under `shard` on four ranks, against one process."""

import functools

import pytest
import torch
import torch.distributed as dist

from integration.ranks import run_ranks
from integration.transformers.models import BALANCE, ON_EXPERTS, microbatches, one_step, stack
from moe_plugin import shard
from moe_plugin.transformers import attach
from tests.transformers.families import relative_error, tiny_model

LENDING = {"policy": "rank", "factor": 1.0, "max_tokens": 12, "overflow": "lend"}


def recomputed(family, changes=(), **options):
    model = attach(tiny_model(family, **dict(changes)), balance=BALANCE, **options)
    model.gradient_checkpointing_enable()
    return model


def with_fp32_routers():
    """As `from_pretrained` loads this family in bf16."""
    model = recomputed("deepseek_v3").bfloat16()
    for layer in model.model.layers:
        layer.mlp.gate.float()
    return model


def with_fp32_norms():
    model = recomputed("ergo").bfloat16()
    model.model.layers[1].mlp.experts.post_expert_norm.float()
    return model


def with_hash_layer():
    """In float64: the gradient of `hc_scale` is one number whose terms nearly cancel, which fp32 misses by 1e-5."""
    return recomputed("deepseek_v4").double()


def with_lora(family="qwen3_moe", options=(), dtype=torch.float32, **targets):
    import peft

    model = recomputed(family, **dict(options)).to(dtype)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False, **targets)
    )


# name → the model, the expert ranks, and whether it runs under bf16 autocast
CASES = {
    "our layer": (stack, 2, False),
    "our layer on one replica": (stack, 4, False),
    "our layer without expert parallelism": (stack, 1, False),
    "our latent layer": (functools.partial(stack, latent_size=8, latent_norm=True, linear_bias=True), 2, False),
    "our layer in bf16": (stack, 2, True),
    "qwen3_moe": (functools.partial(recomputed, "qwen3_moe", dispatcher="allgather"), 2, False),
    "gpt_oss": (functools.partial(recomputed, "gpt_oss"), 2, False),
    "gpt_oss in bf16": (functools.partial(recomputed, "gpt_oss", {"num_hidden_layers": 1}), 2, True),
    "gpt_oss, on its own experts": (functools.partial(recomputed, "gpt_oss", experts="transformers"), 2, False),
    "ergo, with a norm in each expert": (functools.partial(recomputed, "ergo"), 2, False),
    "ergo, with that norm in fp32": (with_fp32_norms, 2, True),
    "gpt_oss, lending": (functools.partial(recomputed, "gpt_oss", capacity=LENDING), 4, False),
    "gpt_oss, lending rowwise": (
        functools.partial(recomputed, "gpt_oss", capacity=LENDING, dispatcher="rowwise"),
        2,
        False,
    ),
    "nemotron_h, with latent experts": (functools.partial(recomputed, "nemotron_h", {"moe_latent_size": 8}), 2, False),
    "deepseek_v4, with a hash layer": (with_hash_layer, 2, False),
    "ernie4_5_moe, whose bias is a parameter": (
        functools.partial(recomputed, "ernie4_5_moe", bias={"rate": 0.01}),
        4,
        False,
    ),
    "our layer, lending": (functools.partial(stack, capacity=LENDING), 2, False),
    "qwen3_moe, lending": (functools.partial(recomputed, "qwen3_moe", capacity=LENDING), 2, False),
    "LoRA": (functools.partial(with_lora, modules_to_save=["gate"]), 2, False),
    "LoRA on the experts": (functools.partial(with_lora, **ON_EXPERTS), 2, False),
    "LoRA in fp32 beside more weights in bf16": (
        functools.partial(
            with_lora, dtype=torch.bfloat16, modules_to_save=["k_proj", "v_proj", "o_proj"], **ON_EXPERTS
        ),
        2,
        True,
    ),
    "LoRA on the experts without expert parallelism": (functools.partial(with_lora, **ON_EXPERTS), 1, False),
    "LoRA on gpt_oss's experts, lending": (
        functools.partial(with_lora, "gpt_oss", {"capacity": LENDING}, **ON_EXPERTS),
        4,
        False,
    ),
    "bf16 weights with fp32 routers": (with_fp32_routers, 2, True),
}
QUICK = ("our layer", "our latent layer", "our layer in bf16", "bf16 weights with fp32 routers")


def sharded_steps(cases):
    data = microbatches(dist.get_rank(), 4)
    return {name: one_step(shard(CASES[name][0](), CASES[name][1]), data, CASES[name][2]) for name in cases}


@pytest.fixture(scope="module")
def quick():
    return run_ranks(4, sharded_steps, QUICK)


@pytest.fixture(scope="module")
def further():
    return run_ranks(4, sharded_steps, [case for case in CASES if case not in QUICK])


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES]
)
def test_gradients_norm_and_step_equal_one_process(request, case):
    four = request.getfixturevalue("quick" if case in QUICK else "further")
    build, _, bf16 = CASES[case]
    (found, norm, state), tolerance = four[-1][case], 3e-2 if bf16 else 1e-5
    expected, expected_norm, expected_state = one_step(build(), microbatches(), bf16)
    assert found.keys() == expected.keys() and state.keys() == expected_state.keys()
    assert expected_norm > 0.1 and relative_error(norm, expected_norm) < tolerance
    for name in expected:
        assert relative_error(found[name], expected[name]) < tolerance, name
    for key in expected_state:
        assert relative_error(state[key], expected_state[key]) < tolerance, key
