"""Our layer in a Transformer Engine spec, and that library's grouped experts behind our parts, against stock."""

import pytest
import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

from integration.megatron.models import LENGTH, VOCABULARY, case, gradients_by_stock_name, megatron_config, seed, start
from integration.megatron.training import distributed, make_batch, run_schedule
from integration.ranks import run_ranks
from moe_plugin.megatron import install
from tests.compare import assert_close

# FP8 products need sides that are multiples of 16. One layer, so that rounding cannot flip a later layer's routes.
MODEL = {
    "num_layers": 1,
    "hidden_size": 128,
    "moe_ffn_hidden_size": 64,
    "moe_shared_expert_intermediate_size": 64,
    "init_method_std": 0.08,
    "bf16": True,
    "params_dtype": torch.bfloat16,
    "pipeline_dtype": torch.bfloat16,
    "moe_router_dtype": "fp32",
    "moe_aux_loss_coeff": 0.1,
    "moe_grouped_gemm": True,
}
FP8 = {"fp8": "hybrid", "fp8_recipe": "tensorwise"}
# Both sides round alike but for the order of sums. In FP8, what then rounds the other way is off by up to 1/4.
BF16_LIMIT, FP8_LIMIT = 4 * torch.finfo(torch.bfloat16).eps, 0.1


def step(config, state=None, **parts):
    seed(1)
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=True)
    spec = install(spec, config, **parts) if parts else spec
    model = GPTModel(config, spec, VOCABULARY, LENGTH, position_embedding_type="rope").cuda()
    if state is not None:
        model.load_state_dict(state)
    (losses, *_) = run_schedule(distributed([model]), make_batch(2))
    # Stock's grouped experts are linear_fc1.weight0, and so on.
    gradients = {}
    for name, gradient in gradients_by_stock_name(model).items():
        if ".local_experts." in name:
            head, _, tail = name.partition("local_experts.")
            index, linear, _ = tail.split(".")
            name = f"{head}{linear}.weight{index}"
        gradients[name] = gradient
    return model, gradients | {"losses": losses}


def against_stock(precision, limit, experts, expected_class):
    start(expert=dist.get_world_size())
    stock, expected = step(megatron_config(**MODEL | precision))
    for dispatcher in ("megatron", "auto", "alltoall", "allgather"):
        with case(dispatcher):
            ours, actual = step(
                megatron_config(**MODEL | precision), stock.state_dict(), dispatcher=dispatcher, experts=experts
            )
            layer = ours.decoder.layers[0].mlp
            assert (type(layer.router).__name__, type(layer.experts).__name__) == ("PluginRouter", expected_class)
            assert actual.keys() == expected.keys()
            for name in expected:
                assert_close(actual[name], expected[name], limit, name)


@pytest.mark.gpu
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(
    ("precision", "limit", "experts", "expected_class"),
    [
        ({}, BF16_LIMIT, "triton", "PluginGroupedMLP"),
        ({}, BF16_LIMIT, "auto", "TEGroupedMLP"),
        ({}, BF16_LIMIT, "transformer_engine", "TEGroupedMLP"),
        (FP8, FP8_LIMIT, "auto", "TEGroupedMLP"),
        (FP8, FP8_LIMIT, "transformer_engine", "TEGroupedMLP"),
    ],
    ids=["bf16-ours", "bf16-auto", "bf16-grouped", "fp8-auto", "fp8-grouped"],
)
def test_a_step_equals_stocks(world, precision, limit, experts, expected_class):
    pytest.importorskip("transformer_engine.pytorch")
    if precision and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    run_ranks(world, against_stock, precision, limit, experts, expected_class, backend="nccl")
