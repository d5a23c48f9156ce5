"""Lending through Megatron's own DDP, schedules and optimizer, against the dropless reference."""

from dataclasses import replace

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from integration.megatron.models import LENGTH, case, gpt, megatron_config, start
from integration.megatron.parity import RECOMPUTE, Trial, balanced, plugin_config
from integration.megatron.test_layouts import LAYOUTS
from integration.megatron.training import make_batch, run_schedule
from integration.ranks import run_ranks
from tests.core.reference import watch_admission


def lending():
    tokens = 2 * LENGTH // parallel_state.get_tensor_and_context_parallel_world_size()
    return {"policy": "rank", "factor": 1, "overflow": "lend", "max_tokens": tokens}


def watch(chunks):
    layers = [layer.mlp for chunk in chunks for layer in chunk.decoder.layers if layer.is_moe_layer]
    return [watch_admission(layer.transport) for layer in layers]


def assert_lent(watched):
    assert all(any(kept.loans.borrowed.any() for kept in seen) for seen in watched), "lending is untested"


def both_dispatchers(name):
    _, layout, model = LAYOUTS[name]
    start(**layout)
    for dispatcher, recompute in (("alltoall", "none"), ("rowwise", "moe")):
        with case(dispatcher):
            options = plugin_config(
                dispatcher=dispatcher, capacity=lending(), balance=balanced("local"), bias={"rate": 0.01}
            )
            trial = Trial(options, overlap=True, **model | RECOMPUTE[recompute])
            watched = watch(trial.chunks)
            trial.check_step(make_batch(2))  # With overlap, DDP only learns in its first step when a bucket is whole.
            trial.check_optimizer(trial.check_step(make_batch(2, seed=1)))
            assert_lent(watched)


def steps_with_overlapped_gather(**changes):
    """Each step's weights arrive during its forward. A borrower that got them too early would have the last step's."""
    losses = []
    for capacity in ({}, lending()):
        config = megatron_config(**changes)
        torch.manual_seed(0)
        options = replace(
            plugin_config(capacity=capacity), shared_width=config.moe_shared_expert_intermediate_size or 0
        )
        (chunk,) = gpt(config, options, True)
        shared = {"use_distributed_optimizer": True, "overlap_param_gather": True}
        ddp = DistributedDataParallelConfig(overlap_grad_reduce=True, bucket_size=100, **shared)
        model, watched = [DistributedDataParallel(config, ddp, chunk)], watch([chunk])
        config.finalize_model_grads_func, config.no_sync_func = finalize_model_grads, model[0].no_sync
        settings = OptimizerConfig(optimizer="adam", lr=0.05, adam_eps=1e-3, **shared)
        optimizer, seen = get_megatron_optimizer(settings, model, use_gloo_process_groups=False), []
        for step in range(3):
            optimizer.zero_grad()
            seen += run_schedule(model, make_batch(1, seed=step))
            optimizer.step()
        losses.append(torch.stack(seen))
    assert_lent(watched)
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)


def expert_and_data():
    both_dispatchers("expert and data")
    steps_with_overlapped_gather()


def test_with_overlapped_reduction_and_parameter_gather():
    run_ranks(4, expert_and_data)


def with_biases():
    start(expert=2)
    steps_with_overlapped_gather(add_bias_linear=True, moe_shared_expert_intermediate_size=None)


@pytest.mark.slow
def test_experts_with_biases():
    run_ranks(2, with_biases)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["four expert ranks", "interleaved", "tensor and expert-tensor", "context"])
def test_further_layouts(name):
    run_ranks(4, both_dispatchers, name)


@pytest.mark.gpu
def test_on_a_gpu():
    run_ranks(4, expert_and_data, backend="nccl")
