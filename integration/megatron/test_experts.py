"""Our kernels run on Megatron's own parameters, against Megatron's own computation on the same ones."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from integration.lightning.small import Cases
from integration.megatron.models import EXPERTS, HIDDEN, WIDTH, megatron_config, moe_layer, seed, start
from moe_plugin import ConfigError
from moe_plugin.megatron import config_from_megatron
from moe_plugin_kernels.matrices import Matrices
from tests.compare import assert_close

two = Cases(2)


def layers(edit=lambda config: None, experts="torch", **layout):
    """Stock's layer and ours, each from the same seed."""
    start(**layout)
    built = []
    for ours in (False, True):
        seed(0)
        config = megatron_config(moe_shared_expert_intermediate_size=None, moe_router_load_balancing_type="none")
        edit(config)
        options = config_from_megatron(config, dispatcher="megatron", experts=experts) if ours else None
        built.append(moe_layer(config, options))
    return built


def wrapped(layer, **options):
    ddp = DistributedDataParallel(layer.config, DistributedDataParallelConfig(**options), layer)
    ddp.zero_grad_buffer()
    return ddp


def backward(module, number=0):
    generator = torch.Generator().manual_seed(10 * number + dist.get_rank())
    x, grad = torch.randn(2, 6, 1, HIDDEN, generator=generator)
    module(x.requires_grad_())[0].backward(grad)


def main_grads(layer):
    return torch.cat([parameter.main_grad.flatten() for parameter in layer.parameters() if parameter.requires_grad])


@two
def names_initial_values_and_attributes_are_stocks():
    for layout in ({"expert": 2}, {"tensor": 2}):
        stock, ours = layers(**layout)
        assert isinstance(ours.experts, type(stock.experts)) and type(ours.experts) is not type(stock.experts)
        assert list(ours.state_dict()) == list(stock.state_dict())
        for mine, theirs in zip(ours.experts.parameters(), stock.experts.parameters(), strict=True):
            assert torch.equal(mine, theirs) and vars(mine) == vars(theirs)


class Sizes(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.largest = max(self.largest, result.numel())
        return result


@two
def gradients_reach_main_grad_without_a_stack_of_the_weights():
    stock, ours = layers()
    backward(wrapped(stock))
    ddp = wrapped(ours)
    backward(ddp, 1)  # The first use of a kernel checks it, on tensors of its own.
    ddp.zero_grad_buffer()
    with Sizes() as sizes:
        backward(ddp)
    assert sizes.largest < EXPERTS * HIDDEN * WIDTH
    assert all(parameter.grad_added_to_main_grad for parameter in ours.experts.parameters())
    assert_close(main_grads(ours), main_grads(stock))


def without_stacking():
    return mock.patch.object(Matrices, "stack", lambda matrices: matrices.view().detach())  # A copy has no view.


@two
def grouped_mm_reads_the_weights_in_place_with_either_optimizer():
    for distributed in (False, True):
        stock, ours = layers(experts="grouped_mm")
        backward(wrapped(stock, use_distributed_optimizer=distributed))
        ddp = wrapped(ours, use_distributed_optimizer=distributed)
        with torch.inference_mode():
            ddp(torch.ones(6, 1, HIDDEN))
        with without_stacking():
            backward(ddp)
        assert_close(main_grads(ours), main_grads(stock))
        for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
            assert torch.equal(mine, theirs) and not mine.is_inference()


@two
def grouped_mm_says_when_it_has_to_copy_the_weights():
    ours = layers(experts="grouped_mm")[1]
    ours.experts.local_experts[1].linear_fc1.weight.requires_grad_(False)  # It then stays outside DDP's buffer.
    with mock.patch("moe_plugin.megatron.modules.experts.warn_once") as warn:
        backward(wrapped(ours, use_distributed_optimizer=True))
    assert "grouped_mm copies them" in warn.call_args.args[0]


@two
def one_matrix_can_be_frozen():
    stock, ours = layers()
    for layer in (stock, ours):
        layer.experts.local_experts[3].linear_fc1.weight.requires_grad_(False)
        backward(wrapped(layer))
    assert_close(main_grads(ours), main_grads(stock))


@two
def delayed_weight_gradients_wait_for_backward_dw_and_are_then_reduced():
    def delay(config):
        config.delay_wgrad_compute = True  # Megatron's own check asks for Transformer Engine.

    stock, ours = layers()[0], layers(delay)[1]
    plain = wrapped(stock, overlap_grad_reduce=True)
    delayed = wrapped(ours, overlap_grad_reduce=True, delay_wgrad_compute=True)
    for _ in range(2):  # DDP starts a reduction from the gradients' hooks only once it has counted them in a step.
        plain.zero_grad_buffer(), delayed.zero_grad_buffer()
        with plain.no_sync(), delayed.no_sync():
            backward(plain), backward(delayed)
            assert not main_grads(ours.experts).any()
            ours.backward_dw()
        backward(plain, 1), backward(delayed, 1)
        ours.backward_dw()
        plain.finish_grad_sync(), delayed.finish_grad_sync()
        assert_close(main_grads(ours), main_grads(stock))


@two
def gradients_under_fully_shard_are_stocks():
    stock, ours = layers()
    for layer in (stock, ours):
        backward(fully_shard(layer))
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(mine.grad.full_tensor(), theirs.grad.full_tensor())


@two
def a_plain_state_dict_of_stacked_or_grouped_experts_loads():
    w1, w2 = torch.randn(EXPERTS, 2 * WIDTH, HIDDEN), torch.randn(EXPERTS, HIDDEN, WIDTH)
    grouped = {f"experts.linear_fc{n}.weight{i}": w[i] for n, w in ((1, w1), (2, w2)) for i in range(EXPERTS)}
    for state in ({"experts.w1": w1, "experts.w2": w2}, grouped | {"experts.linear_fc1._extra_state": None}):
        ours = layers()[1]
        ours.load_state_dict({"router.weight": ours.router.weight} | state)
        for index, expert in enumerate(ours.experts.local_experts):
            assert torch.equal(expert.linear_fc1.weight, w1[index]) and torch.equal(expert.linear_fc2.weight, w2[index])


@two
def an_adapter_that_would_be_skipped_is_refused():
    ours = layers()[1]
    expert = ours.experts.local_experts[0]
    expert.linear_fc1 = torch.nn.Sequential(expert.linear_fc1)
    with pytest.raises(ConfigError, match=r"would skip the Sequential .* experts=megatron"):
        backward(ours)


test_on_two_ranks = two.test()
