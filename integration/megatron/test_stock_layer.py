"""With `config_from_megatron` and the same weights, our layer is the stock one."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer import TransformerConfig

from integration.megatron.models import (
    EXPERTS,
    HIDDEN,
    case,
    device,
    gradients_by_stock_name,
    megatron_config,
    moe_layer,
    seed,
    start,
)
from integration.ranks import run_ranks
from moe_plugin.megatron import config_from_megatron
from moe_plugin.megatron.compat.patches import allow_bias_in_place
from tests.compare import assert_close

SIGMOID = {"moe_router_score_function": "sigmoid"}
GROUPS = {"moe_router_num_groups": 4, "moe_router_group_topk": 2, "moe_router_topk": 4}
CAPACITY = {"moe_expert_capacity_factor": 0.75}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16, "moe_router_dtype": "fp32"}
TANH_BOUNDS = [
    {"activation_func_tanh_clamp_scale": 1.5, "activation_func_tanh_clamp_scale_linear": 2.0},
    {"activation_func_tanh_clamp_scale": 1.5, "activation_func": squared_relu, "gated_linear_unit": False},
]
NEWER = [
    {"moe_latent_size": 8, "moe_use_norm_before_up_proj": True},
    {"moe_router_score_function": "sqrtsoftplus"},
    {"moe_router_force_biased": 0.5, "moe_aux_loss_coeff": 3.0},
]
SINKHORN = {"moe_router_load_balancing_type": "sinkhorn"}
SETTINGS = [
    {"moe_shared_expert_intermediate_size": None},
    {"moe_router_pre_softmax": True, "moe_router_topk_scaling_factor": 2.5, "moe_aux_loss_coeff": 3.0},
    {"moe_router_pre_softmax": True, "moe_router_topk": 1},
    {"moe_router_pre_softmax": True} | GROUPS,
    SIGMOID | {"moe_router_topk": 1},
    SIGMOID | {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 3.0},
    SIGMOID | GROUPS | {"moe_router_enable_expert_bias": True, "moe_router_topk_scaling_factor": 2.5},
    GROUPS,
    {"moe_z_loss_coeff": 0.5, "moe_shared_expert_gate": True},
    {"moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss"], "moe_aux_loss_coeff": [2.0, 3.0]},
    {"moe_router_dtype": "fp64", "moe_aux_loss_coeff": 3.0},
    {"moe_input_jitter_eps": 0.1},
    {"moe_router_force_load_balancing": True},
    {"moe_token_dispatcher_type": "allgather"},
    {"activation_func": F.gelu},
    {"activation_func": F.relu},
    {"activation_func": quick_gelu, "glu_linear_offset": 1.0, "activation_func_clamp_value": 0.5},
    {"activation_func_clamp_value": 0.5},
    *(TANH_BOUNDS if hasattr(TransformerConfig, "activation_func_tanh_clamp_scale") else ()),
    *({"activation_func": f, "gated_linear_unit": False} for f in (F.silu, F.gelu, F.relu, squared_relu)),
    {"add_bias_linear": True, "moe_shared_expert_intermediate_size": None},
    {"moe_apply_probs_on_input": True, "moe_router_topk": 1} | SIGMOID,
    SINKHORN | {"moe_router_topk": 1, "moe_z_loss_coeff": 0.5},
    SINKHORN | SIGMOID | GROUPS | {"moe_router_topk_scaling_factor": 2.5},  # It ignores all three.
    {"moe_latent_size": 8, "moe_aux_loss_coeff": 3.0},
    {"moe_latent_size": 8, "add_bias_linear": True, "moe_shared_expert_intermediate_size": None},
    *(NEWER if hasattr(TransformerConfig, "moe_use_norm_before_up_proj") else ()),
    CAPACITY | {"moe_aux_loss_coeff": 3.0},
    CAPACITY | {"moe_token_drop_policy": "position", "moe_pad_expert_input_to_capacity": True},
]


def results(layer, x, padding=None):
    seed(7 + dist.get_rank())
    x = x.clone().requires_grad_()
    y = layer(x, padding_mask=padding)[0]
    y = y if padding is None else y.masked_fill(padding.T[..., None], 0)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(3)).to(y))
    return {"output": y, "input": x.grad} | gradients_by_stock_name(layer)


def compare(settings, tolerance=1e-5, padding=None, **parts):
    with case(f"{settings}, {parts}"):
        config = megatron_config(**settings)
        seed(dist.get_rank())
        stock, ours = moe_layer(config), moe_layer(config, config_from_megatron(config, **parts))
        if config.add_bias_linear and hasattr(stock.experts, "local_experts"):
            allow_bias_in_place(stock.experts)
        assert type(ours.router).__name__ == "PluginRouter"
        assert (type(ours.experts).__name__ == "PluginSequentialMLP") == (parts.get("experts") != "megatron")
        with torch.no_grad():
            for name, tensor in stock.state_dict().items():
                if name.endswith("bias"):
                    tensor.normal_(std=0.2)
        ours.load_state_dict(stock.state_dict())
        x = torch.randn(12, 3, HIDDEN).to(device(), config.params_dtype)
        expected, actual = results(stock, x, padding), results(ours, x, padding)
        assert actual.keys() == expected.keys()
        for name in expected:
            assert actual[name].dtype == expected[name].dtype, name
            assert_close(actual[name], expected[name], tolerance, name)


def every_setting():
    start(expert=dist.get_world_size())
    for settings in SETTINGS:
        compare(settings)
        compare(settings, dispatcher="megatron", experts="megatron")


@pytest.mark.parametrize("world", [1, 2])
def test_each_setting_gives_stocks_output_and_gradients(world):
    run_ranks(world, every_setting)


def every_mix_of_parts(layout):
    start(**layout)
    padding = torch.arange(12, device=device()) >= torch.tensor([[12], [5], [9]], device=device())
    for dispatcher, experts in itertools.product(("auto", "megatron"), repeat=2):
        parts = {"dispatcher": dispatcher, "experts": experts}
        compare({"moe_aux_loss_coeff": 3.0, "moe_z_loss_coeff": 0.5}, padding=padding, **parts)
        compare({"moe_shared_expert_overlap": True, "moe_shared_expert_gate": True}, **parts)
        compare({"moe_token_dispatcher_type": "allgather"}, **parts)
        compare(BF16, 4 * torch.finfo(torch.bfloat16).eps, **parts)


@pytest.mark.parametrize(("world", "layout"), [(1, {}), (4, {"expert": 2, "tensor": 2})])
def test_our_parts_and_megatrons_mix_freely(world, layout):
    run_ranks(world, every_mix_of_parts, layout)


@pytest.mark.gpu
def test_our_layer_equals_stock_on_a_gpu():
    run_ranks(1, every_setting, backend="nccl")
    run_ranks(1, every_mix_of_parts, {}, backend="nccl")


def padding_under_megatrons_capacity():
    start()
    for policy in ("probs", "position"):
        # Room for each of the four real tokens at every expert, unless padding takes some.
        config = megatron_config(moe_expert_capacity_factor=4 * EXPERTS / (2 * 40), moe_token_drop_policy=policy)
        plain = megatron_config()
        limited, free = (moe_layer(c, config_from_megatron(c)) for c in (config, plain))
        free.load_state_dict(limited.state_dict())
        x, padding = torch.randn(40, 1, HIDDEN), torch.arange(40)[None] % 10 != 5
        assert_close(results(limited, x, padding)["output"], results(free, x, padding)["output"], name=policy)


def test_padding_takes_none_of_megatrons_capacity():
    run_ranks(1, padding_under_megatrons_capacity)
