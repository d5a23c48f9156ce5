"""Where the ranks of an expert group run. Ranks with the same host name are on one node."""

import functools
import socket
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_plugin.compat import group_named
from moe_plugin.groups import Group, gathered_objects
from moe_plugin_kernels.tracing import constant


@dataclass(frozen=True)
class Placement:
    """Where a group's ranks run. It is the same on all of them."""

    nodes: tuple[int, ...]  # each rank's node, numbered from 0
    peer_access: bool  # Each rank has a GPU of its own, and can address all the others.
    cut_off: bool  # Some rank sees another's GPU, and cannot address it.


def locate(group: dist.ProcessGroup) -> Placement:
    """Collective, the first time that it is asked of a group."""
    if group not in _placements:
        device = torch.cuda.current_device() if torch.cuda.is_available() else None
        nodes, devices = zip(*gathered_objects((socket.gethostname(), device), group), strict=True)
        apart = len(set(nodes)) == 1 and None not in devices and len(set(devices)) == len(devices)
        visible = apart and max(devices) < torch.cuda.device_count()
        reaches = visible and all(d == device or torch.cuda.can_device_access_peer(device, d) for d in devices)
        reach, cut_off = zip(*gathered_objects((reaches, visible and not reaches), group), strict=True)
        _placements[group] = Placement(tuple(map(list(dict.fromkeys(nodes)).index, nodes)), all(reach), any(cut_off))
    return _placements[group]


_placements: weakref.WeakKeyDictionary[dist.ProcessGroup, Placement] = weakref.WeakKeyDictionary()


def nodes_of(group: Group) -> tuple[int, ...]:
    """`locate(group).nodes`, in a form that `torch.compile` can trace."""
    return () if group is None or group.size() == 1 else _located(group.group_name, "nodes")


def has_peer_access(group: Group) -> bool:
    return group is not None and group.size() > 1 and _located(group.group_name, "peer_access")


@constant
def _located(group_name: str, field: str) -> Any:
    """By name, because the compiler would pass a stand-in for the group."""
    return getattr(locate(group_named(group_name)), field)


def on_device(table: tuple[Any, ...], device: torch.device) -> Tensor:
    """`table` as a tensor that nobody may change. A copy to the device in each forward would be a host wait."""
    return torch.tensor(table, device=device) if torch.compiler.is_compiling() else _cached(table, device)


@functools.cache
def _cached(table: tuple[Any, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(table, device=device)
