"""Which dispatcher a layer gets."""

from collections.abc import Callable

import torch

from moe_plugin import registry
from moe_plugin.dispatch.allgather import AllGatherDispatcher
from moe_plugin.dispatch.alltoall import AllToAllDispatcher
from moe_plugin.dispatch.destinations import reach
from moe_plugin.dispatch.local import LocalDispatcher
from moe_plugin.dispatch.placement import has_peer_access, locate
from moe_plugin.dispatch.protocol import Dispatcher, DispatchSetup
from moe_plugin.dispatch.rowwise import RowwiseDispatcher
from moe_plugin.errors import ConfigError
from moe_plugin.groups import Group
from moe_plugin.notices import log_once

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
# To avoid a host wait, it sends at most this many times the bytes of alltoall.
MOST_BYTES = 1.25


def check_dispatcher(name: str, group: Group) -> None:
    """Refuse what cannot work in this layout. Collective over `group`."""
    if group is None or group.size() == 1:
        return
    if name == "local":
        raise ConfigError(
            f"needs all experts on one rank, not on {group.size()}; set <section>dispatcher=auto.",
            "dispatcher",
            "local",
            quoted=False,
        )
    if name == "rowwise" and (nodes := len(set(locate(group).nodes))) > 1:
        raise ConfigError(
            f"needs the expert group on one node, and it spans {nodes}; set <section>dispatcher=alltoall.",
            "dispatcher",
            "rowwise",
            quoted=False,
        )
    if name == "rowwise" and locate(group).cut_off:
        raise ConfigError(
            "needs GPUs that can all address each other's memory, and some in the expert group "
            "cannot; set <section>dispatcher=auto.",
            "dispatcher",
            "rowwise",
            quoted=False,
        )


def build_dispatcher(name: str, setup: DispatchSetup, device: torch.device) -> Dispatcher:
    on_gpu = device.type == "cuda"
    if name == "auto":
        name, reason = choose_dispatcher(setup, on_gpu, on_gpu and has_peer_access(setup.group))
        log_once(f"dispatcher=auto takes {name}: {reason}.")
    elif name in COMMUNICATING and setup.ranks == 1:
        log_once(f"dispatcher={name} has no rows to move with one expert rank, and runs as local.")
        return LocalDispatcher(setup)
    return (BUILT_IN[name] if name in BUILT_IN else registry.dispatchers[name])(setup)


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
    if setup.lending:
        return "alltoall", "lending needs a host wait where the GPUs cannot all address each other's memory"
    ratio, where = _gathered_over_sent(setup), " between nodes" * (len(set(setup.nodes)) > 1)
    if ratio <= MOST_BYTES:
        return "allgather", f"it sends {ratio:.3g} times the bytes of alltoall{where}, and needs no host wait"
    return "alltoall", f"allgather would send {ratio:.3g} times the bytes{where}"


def _gathered_over_sent(setup: DispatchSetup) -> float:
    """The rows of allgather over those of alltoall under uniform routing: between nodes, if there are several."""
    together = setup.ranks // len(set(setup.nodes)) if setup.relays else 1
    return together / reach(together * setup.local_experts, setup.num_experts, setup.top_k)
