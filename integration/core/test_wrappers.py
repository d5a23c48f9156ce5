"""The layer under wrappers that shard or cast it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard

from integration.ranks import run_ranks
from moe_plugin import ConfigError, MoE, MoEConfig, Step
from tests import oracle
from tests.compare import assert_close
from tests.core.reference import BIAS, make_layer, randn
from tests.core.window import Window


def started_on_meta(reset):
    torch.manual_seed(0)
    with torch.device("meta"):
        layer = MoE(MoEConfig(32, 16, 8, 2, shared_width=16, shared_gate=True))
    fully_shard(layer, mesh=init_device_mesh("cpu", (2,))).to_empty(device="cpu")
    for tensor in layer.state_dict().values():
        (tensor.to_local() if hasattr(tensor, "to_local") else tensor).fill_(torch.nan)
    reset(layer)
    return {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in layer.state_dict().items()}


def each_module_resets_itself(layer):
    for module in layer.modules():
        if [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
            module.reset_parameters()


def bias_under_fsdp1(use_orig_params):
    layer, bf16 = make_layer(score="sigmoid", bias={"rate": 0.001}), torch.bfloat16
    layer.get_buffer(BIAS).fill_(0.7501)
    precision = MixedPrecision(param_dtype=bf16, reduce_dtype=bf16, buffer_dtype=bf16)
    options = {"device_id": torch.device("cpu"), "mixed_precision": precision, "use_orig_params": use_orig_params}
    model = FullyShardedDataParallel(nn.Sequential(layer), **options)
    step, expected = Step(model), torch.full((8,), 0.7501).double()
    for seed in range(3):
        step.begin()
        model(randn(9, 12, seed=seed + dist.get_rank())).float().sum().backward()
        (report,) = step.end().values()
        expected = oracle.bias_update(expected, report.requested, 0.001)
    return layer.get_buffer(BIAS).clone(), expected


def gradient_under_fsdp2():
    layer, window = make_layer(balance={"scope": "exact_global", "coeff": 0.3}), Window(replicas=2, microbatches=2)
    expected = window.expected(layer, {"exact_global": 0.3})[0]
    fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
    window.drive(Step(layer), layer, dist.get_rank())
    return layer.router.weight.grad.full_tensor(), expected


def refusal_of_spread_experts():
    layer = MoE(MoEConfig(12, 8, 8, 2), expert_group=dist.group.WORLD)
    with pytest.raises(ConfigError) as refusal:
        fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))(randn(9, 12))
    return str(refusal.value)


def every_case():
    return {
        "the layer resets all": started_on_meta(MoE.reset_parameters),
        "each module resets itself": started_on_meta(each_module_resets_itself),
        "flat": bias_under_fsdp1(False),
        "original": bias_under_fsdp1(True),
        "fsdp2": gradient_under_fsdp2(),
        "refusal": refusal_of_spread_experts(),
    }


@pytest.fixture(scope="module")
def results():
    return run_ranks(2, every_case)[0]


@pytest.mark.parametrize("how", ["the layer resets all", "each module resets itself"])
def test_a_sharded_layer_from_the_meta_device_initialises_every_weight(results, how):
    state = dict(results[how])
    assert not state.pop(BIAS).any()
    for name, weight in state.items():
        assert weight.std() == pytest.approx(0.02, rel=0.3), name
        assert len(weight.flatten(1).unique(dim=0)) == len(weight), f"{name} repeats its rows on both ranks"


@pytest.mark.parametrize("parameters", ["flat", "original"])
def test_the_bias_stays_fp32_under_fsdp1_in_bf16(results, parameters):
    bias, expected = results[parameters]
    assert bias.dtype == torch.float32
    assert_close(bias - 0.7501, expected - 0.7501, 1e-3)


def test_the_balance_gradient_under_fsdp2_equals_the_oracle(results):
    assert_close(*results["fsdp2"])


def test_fully_shard_around_experts_that_are_already_spread_is_refused(results):
    assert "FSDP would mix up the experts" in results["refusal"]
