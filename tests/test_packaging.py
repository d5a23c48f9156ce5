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
    [("torch", "2.11.0a0+a6c236b9fd.nv26.03"), ("triton", "3.7.1+gitf797708c.nv26.7")],
)
def test_the_builds_in_nvidias_containers_meet_the_requirements(name, version):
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
    # These two sections serve outside recipes too, so their pages name the keys without a prefix.
    names = [re.sub(r"^(moe|monitor\.alarm)\.", "", key) for key in keys(load_recipe("olmo-tiny"))]
    assert [name for name in names if f"`{name}`" not in manual] == []
