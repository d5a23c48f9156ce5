import logging

import pytest
import torch.distributed as dist

from moe_plugin import Step
from moe_plugin.dispatch import DispatchSetup
from moe_plugin.dispatch.choice import choose_dispatcher
from moe_plugin.notices import log_once
from tests.core.reference import make_layer, randn


@pytest.mark.parametrize(
    ("ranks", "max_tokens", "budget", "on_gpu", "peer_access", "name", "reason"),
    [
        (1, 100, None, True, False, "local", "one rank"),
        (2, 100, 500, False, False, "alltoall", "CPU"),
        (2, None, None, True, True, "alltoall", "max_tokens"),
        (2, 100, None, True, True, "rowwise", "address"),
        (8, 100, None, True, True, "alltoall", "8 times"),
        (8, 100, 800, True, True, "rowwise", "address"),
        (8, 100, 801, True, True, "alltoall", "reserve"),
        (2, 100, 500, True, False, "allgather", "1.06 times"),
        (4, 100, 500, True, False, "alltoall", "1.44 times"),
    ],
)
def test_auto(ranks, max_tokens, budget, on_gpu, peer_access, name, reason):
    setup = DispatchSetup(dist.ProcessGroup(0, ranks), 64, 4, max_tokens, budget, "torch")
    chosen, why = choose_dispatcher(setup, on_gpu, peer_access)
    assert chosen == name and reason in why


@pytest.mark.parametrize(
    ("nodes", "name", "ratio"), [((0, 1, 2, 3), "allgather", "1.1"), ((0, 0, 1, 1), "alltoall", "2")]
)
def test_auto_counts_the_bytes_between_nodes(nodes, name, ratio):
    setup = DispatchSetup(dist.ProcessGroup(0, 4), 128, 8, 100, 1000, "torch", nodes)
    chosen, why = choose_dispatcher(setup, on_gpu=True, peer_access=False)
    assert chosen == name and f" {ratio}" in why and "between nodes" in why


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({}, "dispatcher=auto takes local"),
        ({}, "experts=auto takes torch"),
        ({"dispatcher": "rowwise"}, "runs as local"),
        ({"capacity": {"factor": 2}}, "no effect"),
        ({"capacity": {"policy": "rank", "max_tokens": 9}}, "never drops"),
        ({"balance": {"scope": "exact_global", "coeff": 1}}, "equals the local one"),
    ],
)
def test_a_choice_or_an_idle_setting_is_logged_once(options, line, caplog):
    log_once.cache_clear()
    with caplog.at_level(logging.INFO, "moe_plugin"):
        for layer in (make_layer(**options), make_layer(**options)):
            Step(layer).begin()
            layer(randn(9, 12))
    assert caplog.text.count(line) == 1


def test_a_layer_that_may_yet_be_sharded_is_not_told_that_it_never_lends(caplog):
    log_once.cache_clear()
    make_layer(capacity={"policy": "rank", "overflow": "lend", "max_tokens": 9})
    assert "never drops" not in caplog.text
