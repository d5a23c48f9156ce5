"""The command itself, the alarm inside Megatron's loop, and the specs for Megatron's own scripts."""

import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import yaml

from integration.launch.jobs import MODEL, largest_gap, ours, stock
from integration.launch.test_script import SCRIPT
from integration.ranks import run_ranks
from moe_plugin import ConfigError
from moe_plugin.diagnostics import read_routing

OURS = {"PluginRouter", "DispatcherAdapter", "PluginSequentialMLP"}


def command(starter, folder, flags="", script=()):
    words = f"{MODEL} --train-iters 20 --log-interval 1 --moe-aux-loss-coeff 0.01 --save-interval 20 {flags}".split()
    done = subprocess.run(
        [sys.executable, *starter, "-m", "moe_plugin_recipes", "launch", *script, *words, "--save", folder],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"\| lm loss: (\S+)", done.stdout)]
    assert len(losses) == 20 and losses[-1] < losses[0] - 0.1
    assert "moe-plugin takes the Compute step." in done.stdout and "| load_balancing_loss: 1." in done.stdout
    assert read_routing(folder / "routing")["requested"].sum() == 20 * 8 * 16 * 2 * 2  # steps × tokens × K × layers
    # The checkpoint describes the stock job, so a trainer without the plugin can build the model from it.
    assert "moe_plugin" not in (folder / "iter_0000020/run_config.yaml").read_text()


def test_megatrons_trainer_learns_through_the_command(tmp_path):
    command([], tmp_path / "with a space")


@pytest.mark.slow
def test_a_named_script_needs_no_torchrun(tmp_path, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    command([], tmp_path, "--distributed-backend gloo" * (not torch.cuda.is_available()), [SCRIPT])


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    if torch.cuda.device_count() == 1:
        pytest.skip("torchrun gives each rank a GPU of its own")
    starter = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command(starter, tmp_path, "--expert-model-parallel-size 2")


def alarms(folder):
    job = """--expert-model-parallel-size 2 --train-iters 5 --save-interval 100 --use-distributed-optimizer
    --overlap-grad-reduce --overlap-param-gather --plugin moe.capacity.policy=rank moe.capacity.factor=0.5"""
    watched = f"{job} monitor.every=1 monitor.alarm.warmup=0 monitor.alarm.patience=2"
    straight = ours(f"{watched} monitor.checkpoint=true --save {folder}/on")
    saved = min((folder / "on/routing").glob("alarm-step-*"))
    step = int(saved.name.rpartition("-")[2])
    branch = ours(f"{job} --load {saved}")
    assert list(branch.loss) == list(range(step + 1, 6)) and largest_gap(branch, straight) == 0

    stopped = ours(f"{watched} monitor.stop=true monitor.checkpoint=true --save {folder}/off")
    assert [path.name for path in (folder / "off/routing").glob("alarm-step-*")] == [saved.name]
    assert list(stopped.loss) == list(range(1, step + 1)) and step < 5
    assert (folder / "off/latest_checkpointed_iteration.txt").read_text() == str(step)


def test_an_alarm_saves_a_checkpoint_to_branch_from_or_stops_every_rank(tmp_path):
    run_ranks(2, alarms, tmp_path)


def specs(folder):
    job = "--expert-model-parallel-size 2 --mtp-num-layers 1 --moe-aux-loss-coeff 0.1 --train-iters 6 --save-interval 2"
    straight = stock(f"{job} --save {folder}/stock")
    spec = "--spec moe_plugin.megatron.specs gpt"
    moved = stock(f"{job} {spec} --load {folder}/stock --ckpt-step 2 --save {folder}/ours --exit-interval 4")
    back = stock(f"{job} --load {folder}/ours")
    assert moved.parts == OURS and not back.parts & OURS
    assert largest_gap(moved, straight) < 1e-5 and largest_gap(back, straight) < 1e-5
    with pytest.raises(ConfigError, match="trained with routed_scale=1"):
        stock(f"{job} --spec integration.launch.own_specs olmo --load {folder}/ours")


def hybrid_specs(folder):
    job = "--expert-model-parallel-size 2 --hybrid-layer-pattern EE --moe-aux-loss-coeff 0.1 --train-iters 4"
    job += " --save-interval 2 --spec integration.launch.own_specs"
    straight = stock(f"{job} stock_hybrid --save {folder}/hybrid")
    moved = stock(f"{job} hybrid --load {folder}/hybrid --ckpt-step 2 --save {folder}/our-hybrid")
    assert moved.parts == OURS and largest_gap(moved, straight) < 1e-5
    dist.barrier()
    assert yaml.safe_load((folder / "our-hybrid/iter_0000004/run_config.yaml").read_text())["model"]
    assert (
        stock(f"{job} hybrid --load {folder}/our-hybrid --train-iters 5 --override-opt-param-scheduler").parts == OURS
    )


def hash_layers(folder):
    job = """--tensor-model-parallel-size 2 --sequence-parallel --num-layers 3 --hybrid-layer-pattern EEE
    --moe-num-hash-layers 1 --moe-router-score-function sqrtsoftplus --moe-router-enable-expert-bias
    --moe-router-load-balancing-type none --moe-z-loss-coeff 0.1 --recompute-granularity selective
    --recompute-modules moe --train-iters 4 --save-interval 1 --spec integration.launch.own_specs"""
    straight = stock(f"{job} stock_hybrid --save {folder}/stock")
    moved = stock(f"{job} hybrid --load {folder}/stock --ckpt-step 1 --save {folder}/ours --exit-interval 3")
    back = stock(f"{job} stock_hybrid --load {folder}/ours")
    assert moved.parts == OURS and (list(moved.loss), list(back.loss)) == ([2, 3], [4])
    assert largest_gap(moved, straight) < 1e-5 and largest_gap(back, straight) < 1e-5


@pytest.mark.parametrize(
    "check", [specs, *(pytest.param(check, marks=pytest.mark.slow) for check in (hybrid_specs, hash_layers))]
)
def test_megatrons_own_scripts_take_our_specs(tmp_path, check):
    run_ranks(2, check, tmp_path)
