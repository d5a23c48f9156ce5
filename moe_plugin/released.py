"""Lets what release 0.1 pickled still load: its option classes, and whole layers from `torch.save(model)`."""

import dataclasses
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from moe_plugin.balancing.step import Step
from moe_plugin.config import MoEConfig
from moe_plugin.config.fields import FROZEN_CLASSES
from moe_plugin.config.merge import Scales

# Its private classes, whose modules no longer exist.
_MOVED = {
    "admission": ("Admission",),
    "balancer": ("Agenda", "Balancer", "Tally"),
    "capacity": ("Budget", "ExpertCapacity", "RankCapacity"),
    "router": ("Router",),
}


class _Moved(nn.Module):
    """Holds such an object's state until its layer is rebuilt."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class _MovedStep(Step):
    """It may be unpickled before its layers are rebuilt, so it finds their new balancers at its first use."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._pickled, self._microbatches = state["balancers"], None

    def __getstate__(self) -> dict[str, Any]:
        return {"balancers": self.balancers}

    @functools.cached_property
    def balancers(self) -> dict[str, Any]:  # type: ignore[override]
        return {name: vars(balancer).get("rebuilt", balancer) for name, balancer in self._pickled.items()}


def register_old_paths() -> None:
    torch.serialization.add_safe_globals([(cls, f"moe_plugin.config.{cls.__name__}") for cls in FROZEN_CLASSES])
    torch.serialization.add_safe_globals([(Scales, "moe_plugin.merge.Scales")])
    stand_ins: dict[str, dict[str, type]] = {name: dict.fromkeys(classes, _Moved) for name, classes in _MOVED.items()}
    for name, classes in (stand_ins | {"step": {"Step": _MovedStep}}).items():
        module = sys.modules.setdefault(f"moe_plugin.{name}", types.ModuleType(f"moe_plugin.{name}"))
        vars(module).update(classes)


def upgraded(state: dict[str, Any], build: Callable[[MoEConfig], nn.Module]) -> dict[str, Any]:
    """A pickled layer's `state`, in today's form.

    Only the router and the transport are new objects. The parameters, which an optimizer may hold, stay the same, as
    do hooks and whatever a subclass or its user has added or replaced.
    """
    parts = state["_modules"]
    if not isinstance(parts["router"], _Moved):
        return state
    balancer = parts["router"].get_submodule("balancer")
    config = dataclasses.replace(state.pop("config"), balance=balancer.balance, bias=balancer.control)
    with torch.device("meta"), torch.random.fork_rng([]):
        layer: Any = build(config)
    layer.router.balancer.load_state_dict({"bias": balancer.bias}, assign=True)
    layer.router.balancer.go_to_step(balancer.number)
    for name in ("router", "transport"):
        parts[name] = _replacement(parts[name], layer.get_submodule(name))
    fresh = {type(part): vars(part) for part in (layer.experts, layer.shared) if part is not None}
    for module in nn.ModuleDict(parts).modules():  # They kept their classes, and may lack newer attributes.
        vars(module).update(fresh.get(type(module), {}) | vars(module))
    return vars(layer) | state


def _replacement(old: nn.Module, new: nn.Module) -> nn.Module:
    """`new`, with the parameters, hooks and mode of `old`. Layers that shared a part go on sharing it."""
    if "rebuilt" not in vars(old):
        vars(new).update({key: value for key, value in vars(old).items() if "hook" in key or key == "training"})
        for name, parameter in old.named_parameters(recurse=False):
            new.register_parameter(name, parameter)
        fresh = dict(new.named_children())
        for name, child in old.named_children():
            new.add_module(name, _replacement(child, fresh[name]) if name in fresh else child)
        vars(old)["rebuilt"] = new
    return vars(old)["rebuilt"]
