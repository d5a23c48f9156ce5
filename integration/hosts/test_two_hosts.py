"""Two hosts with two ranks each, whose only connection is a slow link."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from integration.core.parity import LEND, TOKENS, case, check_step, shard
from integration.hosts.network import ADDRESSES, LINK, Hosts, bytes_sent, finish, outcomes
from integration.recipes.jobs import before_step
from integration.recipes.runs import assert_same_curve, command, metrics, train
from moe_plugin import ConfigError
from moe_plugin.dispatch.placement import nodes_of
from tests.core.reference import make_layer, randn, watch_admission

SPREAD = "parallel.expert=4 train.lr=0.01 moe.bias.rate=0.01 train.checkpoint_every=2"
LENDING = f"{SPREAD} moe.capacity.policy=rank moe.capacity.factor=1 moe.capacity.overflow=lend"


@pytest.fixture
def hosts(request):
    with Hosts(getattr(request, "param", "200mbit")) as hosts:
        yield hosts


def a_token_crosses_once():
    width, count = 1024, 128
    layer = shard(make_layer(hidden_size=width, expert_width=2, num_experts=32, top_k=8, dispatcher="alltoall"))
    seen, x = watch_admission(layer.transport), randn(count, width, seed=dist.get_rank()).requires_grad_()
    before = bytes_sent()
    dist.barrier()
    layer(x).sum().backward()
    dist.barrier()
    remote = seen[0].experts // 16 != dist.get_rank() // 2
    totals = torch.tensor([bytes_sent() - before, int(remote.any(1).sum()), int(remote.sum())])
    dist.all_reduce(totals)
    sent, tokens, routes = (totals / torch.tensor([2, 1, 1])).tolist()  # Both ranks of a host read one counter.
    assert 1 < sent / (4 * tokens * 4 * width) < 1.1 and routes > 3.5 * tokens, (sent, tokens, routes)


def layers():
    dist.init_process_group("gloo")
    assert nodes_of(dist.group.WORLD) == (0, 0, 1, 1)
    for capacity in ({"max_tokens": TOKENS}, LEND):
        for load in ("uniform", "skewed", "collapsed", "idle experts", "no tokens"):
            with case(capacity, load):
                check_step(load, capacity=capacity, num_experts=16, top_k=3)
    a_token_crosses_once()
    with pytest.raises(ConfigError, match="spans 2; set dispatcher=alltoall"):
        shard(make_layer(dispatcher="rowwise"))
    dist.barrier()


def test_the_layer_equals_the_oracle_and_sends_each_token_once(hosts):
    finish(hosts.start(layers))


def train_on_a_host(arguments, stalled=None):
    """With `stalled`, the second host makes that file at the start of step 4, and goes no further."""
    from moe_plugin_recipes.cli import main

    if stalled and os.environ["GROUP_RANK"] == "1":
        before_step(4, lambda _: (stalled.touch(), time.sleep(600)))
    return main(arguments)


@pytest.mark.slow
def test_a_run_that_loses_a_host_stops_and_resumes_along_the_dropless_curve(hosts, tmp_path):
    train(4, command(tmp_path / "dropless", SPREAD))
    arguments, stalled = command(tmp_path / "run", LENDING), tmp_path / "stalled"
    ranks = hosts.start(train_on_a_host, arguments, stalled)
    while not stalled.exists():
        assert all(process.is_alive() for process, _ in ranks), outcomes(ranks, 0)
        time.sleep(0.2)
    hosts.run(1, f"ip address del {ADDRESSES[1]}/24 dev {LINK}")  # As after a power cut, no connection is closed.
    for process, _ in ranks[2:]:
        process.kill()
    for status, errors in outcomes(ranks[:2], 180):
        assert status == 1 and "on host1) died" in errors, errors

    hosts.run(1, f"ip address add {ADDRESSES[1]}/24 dev {LINK}")
    finish(hosts.start(train_on_a_host, arguments))
    assert_same_curve(metrics(tmp_path / "run"), metrics(tmp_path / "dropless"))


@pytest.mark.slow
def test_training_refuses_rowwise_on_every_rank(hosts, tmp_path):
    ranks = hosts.start(train_on_a_host, command(tmp_path, f"{SPREAD} moe.dispatcher=rowwise"))
    found = outcomes(ranks)
    assert [status for status, _ in found] == [2] * 4, found
    assert "needs the expert group on one node" in "".join(errors for _, errors in found)


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["200mbit", "100mbit"], indirect=True)
def test_the_benchmark_under_torchrun(hosts):
    """`pytest -s` shows the times."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2", "--node-rank"]
    bench = f"--master-addr={ADDRESSES[0]} -m moe_plugin_recipes bench --dispatch-targets --samples 3 --json".split()
    variables = os.environ | {"GLOO_SOCKET_IFNAME": LINK, "CUDA_VISIBLE_DEVICES": ""}
    launchers = [
        subprocess.Popen([*hosts.on(host), *launch, str(host), *bench], env=variables, stdout=subprocess.PIPE)
        for host in range(2)
    ]
    try:
        printed = [launcher.communicate(timeout=400)[0] for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.terminate()
    print(printed[0].decode())
    sent, timed = json.loads(printed[0])
    assert 0.25 < sent["figure"] <= 0.28 and sent["verdict"] == "met" and timed["figure"] is not None
