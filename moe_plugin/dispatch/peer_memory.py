"""Scratch memory that every rank of a group on one node can read: symmetric memory on GPUs, a mapped file on CPUs."""

import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_plugin.errors import ConfigError
from moe_plugin.groups import gathered_objects
from moe_plugin_kernels import Peers

ALIGNMENT = 128


class PeerMemory:
    """One for each group and device, shared by all layers. It holds nothing between two exchanges.

    Memories whose barriers may run at once, on different streams, need different `channel`s: symmetric tensors from
    one allocation share their signal pad.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, size: int, channel: int = 0) -> None:
        self.size, self.rank = size, group.rank()
        buffers, self.barrier = (
            _symmetric(group, device, size, channel) if device.type == "cuda" else _mapped(group, size)
        )
        self.peers = Peers(buffers, torch.tensor([buffer.data_ptr() for buffer in buffers], device=device))

    @staticmethod
    def of(group: dist.ProcessGroup, device: torch.device, size: int) -> "PeerMemory":
        """At least `size` bytes a rank. Collective when it has to grow, so all ranks must ask for the same size."""
        by_device = _memories.setdefault(group, {})
        held = by_device[device].size if device in by_device else 0
        if not held or held < size:
            if device.type == "cuda":
                torch.cuda.synchronize(device)  # Queued kernels may still read the memory that this replaces.
            # PyTorch's pool keeps replaced symmetric memory, so doubling bounds what a creeping size can waste.
            with torch.inference_mode(False):  # Validation may come first, and training writes here too.
                by_device[device] = PeerMemory(group, device, max(size, 2 * held, ALIGNMENT))
        return by_device[device]

    def publish(self, tensors: Sequence[Tensor], starts: Sequence[int]) -> None:
        """From now until the next call, every rank's `tensors` lie at the byte offsets `starts` of its buffer."""
        self.barrier()  # No rank may write while another still reads.
        for tensor, start in zip(tensors, starts, strict=True):
            place = self.peers.buffers[self.rank][start : start + tensor.nbytes]
            place.view(tensor.dtype).view(tensor.shape).copy_(tensor)
        self.barrier()


_memories: dict[dist.ProcessGroup, dict[torch.device, PeerMemory]] = {}

_Allocation = tuple[tuple[Tensor, ...], Callable[[], Any]]  # every rank's buffer, and a barrier


def _symmetric(group: dist.ProcessGroup, device: torch.device, size: int, channel: int) -> _Allocation:
    import torch.distributed._symmetric_memory as symmetric

    mine = symmetric.empty(size, dtype=torch.uint8, device=device)
    handle = symmetric.rendezvous(mine, group)
    # Unlike `get_buffer`, this allows for a tensor that does not begin where its allocation does.
    buffers = tuple(
        mine if rank == group.rank() else handle.get_remote_tensor(rank, (size,), torch.uint8)
        for rank in range(group.size())
    )
    # The barrier is a kernel on the current stream, so the host goes on.
    return buffers, functools.partial(handle.barrier, channel=channel)


def _mapped(group: dist.ProcessGroup, size: int) -> _Allocation:
    with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="moe-plugin-") as file:
        path: str | None = file.name
        try:
            os.posix_fallocate(file.fileno(), 0, size)  # Otherwise a full /dev/shm shows as a bus error later.
        except OSError:
            path = None
        paths: list[Any] = gathered_objects(path, group)
        if None in paths:
            raise ConfigError(
                f"needs {size} bytes a rank in /dev/shm; enlarge it, or use alltoall.",
                "dispatcher",
                "rowwise",
                quoted=False,
            )
        buffers = tuple(torch.from_file(path, shared=True, size=size, dtype=torch.uint8) for path in paths)
        dist.barrier(group)  # The mappings outlive the files.
    return buffers, functools.partial(dist.barrier, group)
