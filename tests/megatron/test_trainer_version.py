"""Where Megatron's trainer is too old, all that needs it says so in one line."""

import json

import pytest
from megatron.core.transformer.spec_utils import build_module, import_module
from megatron.core.transformer.transformer_block import _get_block_submodules

from moe_plugin.megatron.compat import versions
from moe_plugin_recipes.cli import main


@pytest.fixture
def older(monkeypatch):
    monkeypatch.setattr(versions, "_RELEASE", min(versions._RELEASE, (0, 20)))


def test_the_launcher(older, capsys):
    assert main(["launch", "--num-experts", "4"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "Megatron-Core 0.21" in line


def test_the_doctor(older, capsys):
    assert main(["doctor", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["hosts"][-1]["state"].startswith("not found")


@pytest.mark.skipif(versions.has_trainer(), reason="the specs work here")
@pytest.mark.parametrize(
    ("name", "build"), [("gpt", lambda spec: _get_block_submodules(None, spec)), ("hybrid", build_module)]
)
def test_the_specs(name, build):
    with pytest.raises(SystemExit, match=r"Megatron-Core 0\.21.*launch pretrain_gpt"):
        build(import_module(("moe_plugin.megatron.specs", name)))
