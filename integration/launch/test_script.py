"""A team's own script, run unchanged by the launcher."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

from integration.cases import run_cases
from integration.launch.jobs import MODEL, fresh_trainer, largest_gap, stock
from moe_plugin import ConfigError
from moe_plugin.diagnostics import read_routing
from moe_plugin.megatron import run_on_cpu
from moe_plugin.megatron.compat.trainer import use_compiled_helpers
from moe_plugin_recipes.launch.script import run_script

SCRIPT = str(Path(__file__).with_name("team_script.py"))
GLOBAL = "--moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 1 --train-iters 3"


def words(flags):
    return f"{MODEL} --distributed-backend {dist.get_backend()} --log-interval 1 {GLOBAL} {flags}".split()


def alone(flags):
    with fresh_trainer() as run:
        run_on_cpu()
        use_compiled_helpers()
        sys.argv = [SCRIPT, *words(flags)]
        runpy.run_path(SCRIPT, run_name="__main__")
    return run.printed


def launched(flags):
    with fresh_trainer() as run:
        run_script(SCRIPT, words(flags))
    return run.printed


def curve(printed):
    return [float(value) for value in re.findall(r"\| (?:lm loss|grad norm): (\S+)", printed)]


def the_exact_loss_and_the_monitor_follow_the_scripts_own_model(folder):
    """With one microbatch a step, stock's global loss is the exact one."""
    alone(f"--team-scale 2 --save {folder}/start --save-interval 1 --exit-interval 1")
    job = f"--team-scale 2 --load {folder}/start"
    whole = curve(alone(f"{job} --micro-batch-size 8"))
    printed = launched(f"{job} --plugin moe.balance.scope=exact_global monitor.folder={folder}")
    assert len(whole) == 4 and curve(printed) == pytest.approx(whole, rel=1e-5, abs=0)
    assert curve(alone(job)) != pytest.approx(whole, rel=1e-4)
    assert "merge.routed=2.0" in printed.partition("not what its flags describe")[2]
    assert read_routing(folder)["requested"].sum() == 2 * 8 * 16 * 2 * 2  # steps × tokens × K × layers


def a_dry_run_ends_with_the_verdict(folder):
    assert launched("--plugin dry_run=true").splitlines()[-7].startswith("moe-plugin takes the ")


def a_spec_is_refused_with_the_way_out(folder):
    with pytest.raises(AssertionError, match=r"moe-plugin launch SCRIPT\.py"):
        alone("--spec moe_plugin.megatron.specs gpt")


def a_spec_runs_the_prepass(folder):
    stock(f"{GLOBAL} --save {folder} --save-interval 1 --exit-interval 1")
    job = f"{GLOBAL} --load {folder}"
    exact = stock(f"{job} --spec integration.launch.own_specs exact")
    assert largest_gap(exact, stock(f"{job} --micro-batch-size 8")) < 1e-5


def dropout_resumes_exactly_with_an_older_trainers_loaders(folder):
    """Those have no generator of their own."""

    class OlderLoader(DataLoader):
        def __init__(self, *args, generator=None, **kwargs):
            super().__init__(*args, **kwargs)

    job = "--hidden-dropout 0.1 --attention-dropout 0.1 --save-interval 1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.utils.data.DataLoader", OlderLoader)
        straight = curve(launched(f"{job} --save {folder}"))
        assert curve(launched(f"{job} --load {folder} --ckpt-step 2")) == straight[4:] != []


def a_script_that_never_trains_is_refused(folder):
    (folder / "idle.py").write_text("")
    with pytest.raises(ConfigError, match="ran without the plugin"):
        run_script(str(folder / "idle.py"), [])


CASES = [
    the_exact_loss_and_the_monitor_follow_the_scripts_own_model,
    a_dry_run_ends_with_the_verdict,
    a_script_that_never_trains_is_refused,
    a_spec_is_refused_with_the_way_out,
    a_spec_runs_the_prepass,
    dropout_resumes_exactly_with_an_older_trainers_loaders,
]


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return dict(zip(CASES, run_cases(1, [(case, tmp_path_factory.mktemp("script")) for case in CASES]), strict=True))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_a_teams_script(faults, case):
    assert faults[case] is None, faults[case]
