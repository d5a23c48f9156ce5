"""Which dispatcher a layer gets."""

from collections.abc import Callable

import torch

from moe_plugin import registry
from moe_plugin.dispatch.allgather import AllGatherDispatcher
from moe_plugin.dispatch.alltoall import AllToAllDispatcher
from moe_plugin.dispatch.local import LocalDispatcher
from moe_plugin.dispatch.peer_memory import locate
from moe_plugin.dispatch.protocol import Dispatcher, DispatchSetup
from moe_plugin.dispatch.rowwise import RowwiseDispatcher
from moe_plugin.errors import ConfigError
from moe_plugin.groups import Group
from moe_plugin.notices import log_once
from moe_plugin_kernels.tracing import constant

COMMUNICATING = ("alltoall", "allgather", "rowwise")
# These hold nothing but their setup, so a compiled graph can build one afresh. It could not search the registry.
BUILT_IN: dict[str, Callable[[DispatchSetup], Dispatcher]] = {
    "local": LocalDispatcher,
    "alltoall": AllToAllDispatcher,
    "allgather": AllGatherDispatcher,
    "rowwise": RowwiseDispatcher,
}
# Sync-free dispatch reserves rows for the worst case. `auto` pays for at most this many times the balanced load.
MOST_RESERVED = 2


def check_dispatcher(name: str, group: Group) -> None:
    """Refuse what cannot work in this layout. Collective over `group`."""
    if group is None or group.size() == 1:
        return
    if name == "local":
        raise ConfigError(
            f"dispatcher=local needs all experts on one rank, not on {group.size()}; set dispatcher=auto."
        )
    if name == "rowwise" and (nodes := locate(group).nodes) > 1:
        raise ConfigError(
            f"dispatcher=rowwise needs the expert group on one node, and it spans {nodes}; set dispatcher=alltoall."
        )
    if name == "rowwise" and locate(group).cut_off:
        raise ConfigError(
            "dispatcher=rowwise needs GPUs that can all address each other's memory, and some in the expert group "
            "cannot; set dispatcher=auto."
        )


def build_dispatcher(name: str, setup: DispatchSetup, device: torch.device) -> Dispatcher:
    on_gpu = device.type == "cuda"
    if name == "auto":
        name, reason = choose_dispatcher(setup, on_gpu, on_gpu and _peer_access(setup.group))
        log_once(f"dispatcher=auto takes {name}: {reason}.")
    elif name in COMMUNICATING and setup.ranks == 1:
        log_once(f"dispatcher={name} has no rows to move with one expert rank, and runs as local.")
        return LocalDispatcher(setup)
    return (BUILT_IN[name] if name in BUILT_IN else registry.dispatchers[name])(setup)


@constant
def _peer_access(group: Group) -> bool:
    return group is not None and group.size() > 1 and locate(group).peer_access


def choose_dispatcher(setup: DispatchSetup, on_gpu: bool, peer_access: bool) -> tuple[str, str]:
    """What `auto` takes, and why."""
    if setup.ranks == 1:
        return "local", "all experts are on one rank"
    if not on_gpu:
        return "alltoall", "a host wait costs nothing on a CPU"
    if setup.max_tokens is None:
        return "alltoall", "without capacity.max_tokens, ranks may differ in their token counts"
    ratio = setup.reserved_rows(setup.max_tokens) / (setup.max_tokens * setup.top_k)
    if ratio > MOST_RESERVED:
        return "alltoall", f"sync-free dispatch would reserve {ratio:.3g} times the balanced rows"
    if peer_access:
        return "rowwise", "the expert group's GPUs can address each other's memory"
    if setup.ranks <= setup.top_k:
        return "allgather", "with no more ranks than top_k, it sends no more than alltoall and needs no host wait"
    return "alltoall", "the expert group is large and its GPUs cannot all address each other's memory"
