"""What an installation promises."""

import dataclasses
import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from moe_plugin_recipes.loading import load_recipe

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("name", "version"),
    [("torch", "2.11.0a0+eb65b36914.nv26.2"), ("triton", "3.6.0+git9844da95.nv26.2"), ("megatron-core", "0.21.0rc0")],
)
def test_builds_numbered_like_a_containers_are_not_replaced(name, version):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    requirements = {requirement.name: requirement for requirement in map(Requirement, dependencies)}
    assert requirements[name].specifier.contains(version, prereleases=True)
    assert "transformer-engine" not in requirements


def keys(options, path=""):
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        yield from keys(value, f"{path}{field.name}.") if dataclasses.is_dataclass(value) else [path + field.name]


def test_the_manual_has_every_recipe_key():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [key for key in keys(load_recipe("olmo-tiny")) if f"`{key.removeprefix('moe.')}`" not in manual] == []


@pytest.mark.parametrize("page", ["layer.md", "balancing.md"])
def test_the_manuals_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
