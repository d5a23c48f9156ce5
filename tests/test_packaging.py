"""What an installation promises."""

import dataclasses
import importlib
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


def test_the_reference_has_every_recipe_key():
    reference = (ROOT / "docs/reference/recipe-keys.md").read_text()
    assert [key for key in keys(load_recipe("olmo-tiny")) if f"| `{key}` |" not in reference] == []


# A name may be added here, and never removed.
PROMISED = {
    "moe_plugin": "Balance BalanceLoss Bias BiasController Capacity ConfigError KernelChoice LayerReport MoE "
    "MoEConfig Routes Scales Step balance_loss preset rank_keep record_routes replay_routes route shard",
    "moe_plugin.diagnostics": "Finding Interval Layer Monitor Monitoring RoutingRecord Thresholds read_routing",
    "moe_plugin.dispatch": "Borrowed Budget CapacityPolicy DispatchSetup Dispatcher KeptRoutes LoanPlan Transfer Work",
    "moe_plugin.lightning": "ExpertBiasUpdate ExpertParallelStrategy GPTModule LoadBalancing MegatronStrategy "
    "RoutingMonitor WindowLoader",
    "moe_plugin.megatron": "RoutingWatch config_from_megatron install run_on_cpu with_prepass",
    "moe_plugin.megatron.specs": "gpt_with hybrid_with",
    "moe_plugin.transformers": "BalancingCallback attach detach load_pretrained save_pretrained",
}


@pytest.mark.parametrize("name", PROMISED)
def test_the_public_names_are_the_promised_ones(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PROMISED[name].split())
    assert all(getattr(module, public).__doc__ for public in module.__all__)
