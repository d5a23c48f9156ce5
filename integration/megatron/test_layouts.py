"""Every layout, dispatcher and capacity policy through Megatron's own DDP, schedule, finalize and optimizer."""

import pytest

from integration.megatron.models import case, start
from integration.megatron.parity import RECOMPUTE, Trial, balanced, capacity, plugin_config, recompute_for
from integration.megatron.training import make_batch
from integration.ranks import run_ranks
from tests.oracle import SCOPES

# World size, Megatron's layout, and changes to the model.
LAYOUTS = {
    "expert and data": (4, {"expert": 2}, {}),
    "four expert ranks": (4, {"expert": 4}, {}),
    "interleaved": (4, {"expert": 2, "pipeline": 2, "chunks": 2}, {"num_layers": 4, "moe_layer_freq": [1, 1, 0, 1]}),
    "dense stage": (4, {"expert": 2, "pipeline": 2}, {"moe_layer_freq": [0, 1]}),
    "tensor and expert-tensor": (4, {"expert": 2, "tensor": 2}, {}),
    "tensor alone": (4, {"expert": 2, "tensor": 2, "expert_tensor": 1}, {}),
    "expert-tensor alone": (4, {"expert": 2, "expert_tensor": 2}, {}),
    "tensor without expert ranks": (2, {"tensor": 2, "expert_tensor": 1}, {}),
    "expert-tensor without expert ranks": (2, {"expert_tensor": 2}, {}),
    "context": (4, {"expert": 2, "context": 2}, {}),
}
DISPATCHERS = ("alltoall", "allgather", "rowwise", "megatron")
POLICIES = ("rank", "expert", "dropless")


def every_dispatcher(name):
    """The other options rotate, so that the layouts between them pair each with every dispatcher."""
    _, layout, model = LAYOUTS[name]
    start(**layout)
    for index, dispatcher in enumerate(DISPATCHERS):
        turn = list(LAYOUTS).index(name) + index
        policy = "dropless" if dispatcher == "megatron" else POLICIES[turn % 3]
        overlap, padded = turn % 2 == 0, turn % 4 < 2
        recompute = recompute_for(turn, padded)
        with case(f"{dispatcher}, {policy}, recompute {recompute}, overlap {overlap}, padded {padded}"):
            options = plugin_config(
                dispatcher=dispatcher,
                capacity=capacity(policy, padded),
                merge="width_proportional",
                balance=balanced(SCOPES[turn % 6]),
                bias={"rate": 0.01},
            )
            trial = Trial(options, overlap=overlap, **model | RECOMPUTE[recompute])
            expected = trial.check_step(make_batch(2, padded))
            if turn % 4 == 0:  # With overlap, DDP only learns in its first step when a bucket is complete.
                expected = trial.check_step(make_batch(2, padded, seed=1))
            trial.check_optimizer(expected)


QUICK = ("expert and data", "interleaved", "tensor and expert-tensor", "context")


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in LAYOUTS])
def test_a_step_equals_the_oracle(name):
    run_ranks(LAYOUTS[name][0], every_dispatcher, name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dense stage", "expert and data", "tensor and expert-tensor"])
def test_a_step_equals_the_oracle_on_a_gpu(name):
    run_ranks(LAYOUTS[name][0], every_dispatcher, name, backend="nccl")


def stock_experts():
    start(expert=2, tensor=2)
    for dispatcher, policy in zip(DISPATCHERS, POLICIES, strict=False):
        with case(f"{dispatcher}, {policy}"):
            limit = capacity(policy, padded=True)
            trial = Trial(plugin_config(dispatcher=dispatcher, experts="megatron", capacity=limit))
            trial.check_optimizer(trial.check_step(make_batch(2, padded=True)))


def test_stock_experts_under_our_dispatchers_equal_the_oracle():
    run_ranks(4, stock_experts)
