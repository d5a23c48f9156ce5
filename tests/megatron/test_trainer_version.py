"""Where Megatron's trainer is too old, all that needs it says so in one line."""

import json

import pytest

from moe_plugin.megatron import specs, versions
from moe_plugin_recipes.cli import main


@pytest.fixture(autouse=True)
def older(monkeypatch):
    monkeypatch.setattr(versions, "_RELEASE", min(versions._RELEASE, (0, 20)))


def test_the_launcher(capsys):
    assert main(["launch", "--num-experts", "4"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "Megatron-Core 0.21" in line


@pytest.mark.parametrize("name", ["gpt", "hybrid"])
def test_the_specs(name):
    with pytest.raises(SystemExit, match=r"Megatron-Core 0\.21.*install"):
        getattr(specs, name)


def test_the_doctor(capsys):
    assert main(["doctor", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["hosts"][-1]["state"].startswith("not found")
