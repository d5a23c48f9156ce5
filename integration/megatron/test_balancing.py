"""Each scope's gradient in Megatron's own loop, which nothing has told about the plugin."""

import dataclasses

import pytest
import torch

from integration.megatron.models import case, start
from integration.megatron.parity import RECOMPUTE, Trial, balanced, plugin_config, recompute_for
from integration.megatron.training import make_batch
from integration.ranks import run_ranks
from moe_plugin import ConfigError
from moe_plugin.megatron.compat.versions import BLOCK_RECOMPUTE_KEEPS_PADDING
from tests.oracle import SCOPES, SCORES

LAYOUTS = {
    "one rank": (1, {}),
    "data": (4, {}),
    "tensor and data": (4, {"tensor": 2, "expert": 2, "expert_tensor": 1}),
    "context and data": (4, {"context": 2, "expert": 4}),
    "tensor and context": (4, {"tensor": 2, "context": 2}),
    "pipeline and data": (4, {"pipeline": 2}),
}
# Microbatches, per-token loss, padding, masked prompts and the loss scale.
STEPS = [(1, False, True, False, 1.0), (2, True, True, True, 64.0), (4, False, True, True, 64.0)]
STEPS += [(4, True, False, False, 1.0), (2, False, False, False, 1.0)]


def all_scopes(name):
    """All six at once, with unequal coefficients, so that a fault in any of them moves the gradient."""
    start(**LAYOUTS[name][1])
    for index in range(3):  # Any three steps in a row have both kinds of loss, and padding.
        turn = 3 * list(LAYOUTS).index(name) + index
        microbatches, per_token, padded, prompts, scale = step = STEPS[turn % 5]
        recompute, score = recompute_for(turn + turn // 5, padded), SCORES[index]
        with case(f"{step}, recompute {recompute}, {score}"):
            options = plugin_config(score=score, balance=balanced(*SCOPES), z_loss_coeff=0.05, bias={"rate": 0.01})
            settings = RECOMPUTE[recompute] | {"calculate_per_token_loss": per_token}
            Trial(options, False, loss_scale=scale, **settings).check_step(make_batch(microbatches, padded, prompts))


QUICK = ("tensor and data", "context and data", "pipeline and data")


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in LAYOUTS])
def test_all_scopes_equal_the_oracle(name):
    run_ranks(LAYOUTS[name][0], all_scopes, name)


@pytest.mark.gpu
def test_all_scopes_equal_the_oracle_on_a_gpu():
    run_ranks(1, all_scopes, "one rank", backend="nccl")


def padding_by_block():
    start()
    trial = Trial(plugin_config(), **RECOMPUTE["block"])
    with pytest.raises(ConfigError, match="set recompute_method=uniform"):
        trial.check_step(make_batch(1, padded=True))


@pytest.mark.skipif(BLOCK_RECOMPUTE_KEEPS_PADDING, reason="this Megatron-Core gives every layer the mask")
def test_a_mask_that_would_reach_only_some_layers_is_refused():
    run_ranks(1, padding_by_block)


def each_scope():
    start(tensor=2)
    for index, scope in enumerate(SCOPES):
        with case(scope):
            trial = Trial(plugin_config(balance=balanced(scope)), False, calculate_per_token_loss=index % 2 == 0)
            trial.check_step(make_batch(2, padded=True))
            # Nothing of a step carries into the next, and a mask without padding changes nothing.
            batch = make_batch(2, seed=1)
            trial.check_step(dataclasses.replace(batch, padding=torch.zeros_like(batch.tokens, dtype=torch.bool)))


def test_each_scope_alone_equals_the_oracle_step_after_step():
    run_ranks(4, each_scope)
