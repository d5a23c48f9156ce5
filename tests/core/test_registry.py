"""A third party's parts, which use only what the package offers to outsiders."""

import importlib
import sys

import pytest
import torch

from moe_plugin import ConfigError, Step, registry
from tests import oracle
from tests.compare import assert_close
from tests.core.reference import make_layer, randn, select, wide_weights

SOURCE = """
from moe_plugin import Scales
from moe_plugin.dispatch import Work
from moe_plugin_kernels import sort_slots


class Negating:
    def __init__(self, setup):
        self.setup = setup

    def start(self, x, kept):
        return Transfer(Work(x, kept.weights, sort_slots(kept.experts, self.setup.num_experts)))


class Transfer:
    def __init__(self, work):
        self.wait = lambda: work

    def combine(self, y):
        return -y


class CloseFirstExpert:
    def __init__(self, budget):
        self.rows = budget.ranks * budget.routes

    def keep(self, requested):
        kept = requested.clone()
        kept[:, 0] = 0
        return kept


def sevenfold(top_k, expert_width, shared_width):
    return Scales(7, 1)


def proportional(bias, requested, rate):
    return bias - rate * requested
"""
PARTS = {
    "dispatchers": "Negating",
    "capacity_policies": "CloseFirstExpert",
    "merge_rules": "sevenfold",
    "bias_controllers": "proportional",
}


@pytest.fixture(params=["decorator", "entry_point"])
def name(request, tmp_path, monkeypatch):
    """The name under which all four parts are known."""
    name = f"by_{request.param}"
    (tmp_path / f"{name}.py").write_text(SOURCE)
    if request.param == "entry_point":
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        groups = (f"[moe_plugin.{group}]\n{name} = {name}:{part}\n" for group, part in PARTS.items())
        (info / "entry_points.txt").write_text("".join(groups))
    monkeypatch.syspath_prepend(tmp_path)
    if request.param == "decorator":
        for group, part in PARTS.items():
            getattr(registry, group).register(name)(getattr(importlib.import_module(name), part))
    yield name
    sys.modules.pop(name, None)


def test_a_third_party_adds_every_kind_of_part(name):
    capacity, bias = {"policy": name, "max_tokens": 23}, {"controller": name, "rate": 0.5}
    layer, x = make_layer(dispatcher=name, merge=name, capacity=capacity, bias=bias), randn(23, 12)
    weights, step = wide_weights(layer), Step(layer)
    routes = select(layer.config, weights, x.double())
    step.begin()
    y = layer(x)
    y.sum().backward()
    step.end()
    w1, w2 = weights["experts.w1"], weights["experts.w2"]
    assert_close(y, -oracle.routed(x, routes.experts, 7 * routes.probs, w1, w2, routes.experts != 0))
    assert_close(layer.router.balancer.bias, -0.5 * oracle.counts(routes.experts, 8))


@pytest.mark.parametrize(("label", "rows", "extra"), [("overfull", 3, 0), ("inventive", 999, 1)])
def test_a_policy_that_breaks_its_word_is_stopped(label, rows, extra):
    @registry.capacity_policies.register(label)
    class Policy:
        def __init__(self, budget):
            self.rows = rows

        def keep(self, requested):
            return requested + extra

    with pytest.raises(ConfigError, match="kept more routes"):
        make_layer(capacity={"policy": label, "max_tokens": 9})(torch.ones(9, 12))


@pytest.mark.parametrize(
    ("group", "taken"),
    [("merge_rules", "olmo"), ("merge_rules", "Mine"), ("dispatchers", "auto"), ("capacity_policies", "dropless")],
)
def test_a_name_that_could_never_be_chosen_is_refused(group, taken):
    with pytest.raises(ConfigError, match="cannot register"):
        getattr(registry, group).register(taken)
