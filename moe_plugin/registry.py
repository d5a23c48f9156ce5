"""Names for the parts that a third party can add, by decorator or by entry point."""

import pkgutil
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, TypeVar

from moe_plugin.errors import ConfigError, nearest

T = TypeVar("T")


class Registry:
    """Name → part. Parts are imported on first use, so that checking a name does not import PyTorch."""

    def __init__(self, group: str, reserved: tuple[str, ...] = (), **built_in: str) -> None:
        self.group = group
        self.reserved = reserved  # Names that can be chosen, and stand for no part.
        self._paths = built_in
        self._parts: dict[str, Any] = {}

    def register(self, name: str) -> Callable[[T], T]:
        """A decorator that adds a part under a lower-case `name`. It replaces an earlier part, but no built-in one."""
        if name != name.lower() or name in {*self.reserved, *self._paths}:
            raise ConfigError(f"{self.group} cannot register {name!r}; choose a lower-case name that is not built in.")

        def add(part: T) -> T:
            self._parts[name] = part
            return part

        return add

    def canonical(self, key: str, name: str) -> str:
        """`name` in lower case, if it is known. `key` is the setting that gave it."""
        known = {*self.reserved, *self._paths, *self._parts}
        if name.lower() not in known:
            known |= entry_points(group=self.group).names
        if name.lower() not in known:
            raise ConfigError(f"is unknown. {nearest(name.lower(), known)}", key, name)
        return name.lower()

    def __getitem__(self, name: str) -> Any:
        if name in self._paths:
            return pkgutil.resolve_name(self._paths[name])
        return self._parts[name] if name in self._parts else entry_points(group=self.group)[name].load()


score_functions = Registry(
    "moe_plugin.score_functions",
    reserved=("softmax", "topk_softmax", "sigmoid", "sqrtsoftplus"),  # The router's kernels compute these.
)
balance_losses = Registry("moe_plugin.balance_losses", switch="moe_plugin.balancing.losses:switch")
merge_rules = Registry(
    "moe_plugin.merge_rules",
    olmo="moe_plugin.config.merge:olmo",
    routed_unit_sum="moe_plugin.config.merge:routed_unit_sum",
    equal_branch_mass="moe_plugin.config.merge:equal_branch_mass",
    width_proportional="moe_plugin.config.merge:width_proportional",
)
bias_controllers = Registry(
    "moe_plugin.bias_controllers",
    sign="moe_plugin.balancing.bias:sign",
    quantile="moe_plugin.balancing.quantile:Quantile",
)
capacity_policies = Registry(
    "moe_plugin.capacity_policies",
    reserved=("dropless",),
    rank="moe_plugin.dispatch.capacity:RankCapacity",
    expert="moe_plugin.dispatch.capacity:ExpertCapacity",
)
dispatchers = Registry(
    "moe_plugin.dispatchers",
    reserved=("auto", "megatron"),
    local="moe_plugin.dispatch.local:LocalDispatcher",
    alltoall="moe_plugin.dispatch.alltoall:AllToAllDispatcher",
    allgather="moe_plugin.dispatch.allgather:AllGatherDispatcher",
    rowwise="moe_plugin.dispatch.rowwise:RowwiseDispatcher",
)
experts = Registry(
    "moe_plugin.experts", reserved=("auto", "triton", "grouped_mm", "torch", "transformer_engine", "megatron")
)
