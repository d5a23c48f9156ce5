"""The launcher's own flag is checked before PyTorch loads, and Megatron's are left alone."""

import importlib.util
import subprocess
import sys

import pytest

from moe_plugin_recipes.cli import main
from moe_plugin_recipes.launch.settings import read_settings


def test_our_keys_are_found_among_megatrons_flags():
    flags = "--lr -1e-3 --plugin step=route monitor.every=5 --moe-layer-freq [0,1] --plugin moe.balance.coeff=1e-2"
    settings = read_settings([*flags.split(), "--plugin=monitor.folder=007"])
    assert (settings.step, settings.moe) == ("route", {"balance": {"coeff": 0.01}})
    assert (settings.monitor.every, settings.monitor.folder, settings.monitor.asked_for) == (5, "007", True)
    assert not read_settings(["--bf16"]).monitor.asked_for


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--plugin", "write, for example, --plugin step=route"),
        ("--plugin route", "write key=value"),
        ("--plugin step=fast", "one of auto, watch, balance, route, compute"),
        ("--plugin moe.dispacher=local", "Did you mean dispatcher?"),
        ("--plugin moe=3", "moe=3 must be a mapping"),
        ("--plugin every=5", "Did you mean monitor.every?"),
        ("--plugin monitor.every=0", "monitor.every=0 is out of range"),
        ("--plugin monitor.enabled=false monitor.stop=true", "needs monitor.enabled=true"),
        ("--import nowhere_to_be_found", "put it on PYTHONPATH"),
    ],
)
def test_a_bad_setting(flags, expected, capsys):
    assert main(["launch", "--num-layers", "2", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line


def test_a_bad_setting_does_not_wait_for_pytorch():
    script = "import sys, moe_plugin_recipes.cli as c; "
    script += "c.main(['launch', '--plugin=x=1']); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_old_megatron_is_named_with_the_way_out(capsys):
    if importlib.util.find_spec("megatron.training"):
        pytest.skip("this Megatron-Core has its trainer")
    assert main(["launch", "--num-layers", "2"]) == 2
    assert "Megatron-Core 0.21" in (said := capsys.readouterr().err) and "launch pretrain_gpt.py" in said
