"""The balancing callbacks under Lightning's own DDP."""

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

from integration.ranks import run_ranks
from integration.recipes.runs import as_torchrun
from moe_plugin import ConfigError, MoE
from moe_plugin.lightning import ExpertBiasUpdate, LoadBalancing, WindowLoader
from tests import oracle
from tests.compare import assert_close
from tests.lightning.toy import COEFF, RATE, Toy, batches, expected, loader, trainer

DATA = batches(10).unflatten(0, (2, 5))


def fit(module, scope, data):
    callbacks = LoadBalancing(scope, COEFF), ExpertBiasUpdate(RATE)
    trainer(*callbacks, accumulate_grad_batches=2, devices=2, strategy="ddp").fit(module, data)
    return module.outcome


def every_scope():
    as_torchrun()
    outcomes = {scope: fit(Toy(), scope, WindowLoader(list(DATA[dist.get_rank()]))) for scope in oracle.SCOPES}
    with pytest.raises(ConfigError, match="DistributedSampler"):
        fit(Toy(), "exact_global", WindowLoader(DataLoader(DATA[0, :, 0])))
    sharded = Toy()
    sharded.moe = MoE(sharded.moe.config, expert_group=dist.group.WORLD)
    with pytest.raises(ConfigError, match="ExpertParallelStrategy"):
        fit(sharded, "local", loader(DATA[0]))
    return outcomes


def test_every_scope_equals_the_oracle_and_wrong_set_ups_are_refused():
    for outcomes in run_ranks(2, every_scope):
        for scope, outcome in outcomes.items():
            for actual, wanted in zip(outcome, expected(scope, DATA, 2), strict=False):
                assert_close(actual, wanted, name=scope)
