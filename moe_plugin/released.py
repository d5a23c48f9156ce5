"""Lets what release 0.1 pickled still load: its option classes, and whole layers from `torch.save(model)`."""

import dataclasses
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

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


def register_old_paths() -> None:
    torch.serialization.add_safe_globals([(cls, f"moe_plugin.config.{cls.__name__}") for cls in FROZEN_CLASSES])
    torch.serialization.add_safe_globals([(Scales, "moe_plugin.merge.Scales")])
    for name, classes in _MOVED.items():
        module = sys.modules.setdefault(f"moe_plugin.{name}", types.ModuleType(f"moe_plugin.{name}"))
        vars(module).update(dict.fromkeys(classes, _Moved))


def upgraded(state: dict[str, Any], build: Callable[[MoEConfig], nn.Module]) -> dict[str, Any]:
    """A pickled layer's `state`, in today's form. It keeps the parameters themselves, which an optimizer may hold."""
    parts = state["_modules"]
    if not isinstance(parts["router"], _Moved):
        return state
    balancer = parts["router"].get_submodule("balancer")
    config = dataclasses.replace(state.pop("config"), balance=balancer.balance, bias=balancer.control)
    with torch.device("meta"), torch.random.fork_rng([]):
        layer: Any = build(config).train(state["training"])
    for name, parameter in nn.ModuleDict(parts).named_parameters():
        owner, _, key = name.rpartition(".")
        layer.get_submodule(owner).register_parameter(key, parameter)
    layer.router.balancer.load_state_dict({"bias": balancer.bias}, assign=True)
    layer.router.balancer.go_to_step(balancer.number)
    return vars(layer) | state | {"_modules": dict(layer.named_children())}
