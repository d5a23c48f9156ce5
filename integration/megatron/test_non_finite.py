"""In Megatron's own loop, non-finite router input is named before the optimizer could step."""

import pytest
import torch
import torch.distributed as dist

from integration.megatron.models import start
from integration.megatron.parity import Trial, plugin_config
from integration.megatron.training import make_batch, run_schedule
from integration.ranks import run_ranks
from moe_plugin import ConfigError
from moe_plugin.megatron.monitor.monitor import MegatronMonitor


def poison_one_rank(folder):
    start(expert=2)
    for monitored in (False, True):
        trial = Trial(plugin_config(bias={"rate": 0.02}))
        if monitored:
            MegatronMonitor(folder).attach(trial.chunks)
        run_schedule(trial.model, make_batch(2))
        router = trial.routers[1]
        bias = router.balancer.bias.clone()
        assert not torch.equal(bias, trial.biases[1])
        if dist.get_rank() == 1:
            router.register_forward_pre_hook(lambda _, arguments: (arguments[0] * torch.nan, *arguments[1:]))
        with pytest.raises(FloatingPointError, match=r"Step 2 is not finite\. The router of layers\.1 "):
            run_schedule(trial.model, make_batch(2))
        assert torch.equal(router.balancer.bias, bias)

    trial = Trial(plugin_config(score=("softmax", "sigmoid")[dist.get_rank()]))
    with pytest.raises(ConfigError, match="score='sigmoid' on rank 1 differs"):
        run_schedule(trial.model, make_batch(1))


def test_every_rank_names_the_layer_or_the_option(tmp_path):
    run_ranks(2, poison_one_rank, tmp_path)
