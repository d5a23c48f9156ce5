"""Bytes that cross between ranks, read from the arguments of the calls that move them."""

import itertools
from collections.abc import Callable, Collection
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from moe_plugin.dispatch import rowwise
from moe_plugin.dispatch.peer_memory import PeerMemory
from moe_plugin_kernels import Peers, pull_rows


def traffic(step: Callable[[], object], peers: Collection[int] | None = None) -> dict[str, int]:
    """This rank's figures for one step, with all other ranks or only with `peers`.

    A row that it pulls counts here, so only the ranks' mean is bytes *sent*.
    """
    meter = _Meter(set(range(dist.get_world_size())) - {dist.get_rank()} if peers is None else set(peers))
    with (
        mock.patch.object(rowwise, "pull_rows", meter.pull_rows),
        mock.patch.object(PeerMemory, "of", wraps=PeerMemory.of) as peer_memory,
        torch.compiler.set_stance("force_eager"),
        meter,
    ):
        step()
    # Peer memory outlives a case and never shrinks, so its present size may be another case's.
    scratch = max((call.args[2] for call in peer_memory.call_args_list), default=0)
    return {"bytes_sent": meter.moved, "buffer_bytes": meter.buffer, "peer_memory_bytes": scratch}


class _Meter(TorchDispatchMode):
    """Sees every collective, under whatever name it was imported, in backward too."""

    def __init__(self, peers: set[int]) -> None:
        super().__init__()
        self.peers = peers
        self.moved = self.buffer = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            self._collective(func.overloadpacket.__name__, args)
        return func(*args, **kwargs or {})

    def pull_rows(self, peers: Peers, rank: Tensor, row: Tensor, **options: Any) -> Tensor:
        pulled = pull_rows(peers, rank, row, **options)
        remote = int(((row >= 0) & torch.isin(rank, rank.new_tensor(list(self.peers)))).sum())
        self._add(remote * pulled.shape[1] * pulled.itemsize, pulled)
        return pulled

    def _collective(self, name: str, args: Any) -> None:
        group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
        ranks = group.size()
        if ranks == 1 or name == "barrier":
            return
        filled, given = args[:2]
        counted = [rank in self.peers for rank in dist.get_process_group_ranks(group)]
        if name == "alltoall_base_":
            splits = args[4] or [len(given) // ranks] * ranks
            self._add(sum(itertools.compress(splits, counted)) * given[:1].nbytes, filled)
        elif name == "_allgather_base_":
            self._add(given.nbytes * sum(counted), filled)
        elif name == "_reduce_scatter_base_":
            self._add(filled.nbytes * sum(counted), filled)
        elif name == "allreduce_":
            self._add(2 * filled[0].nbytes * sum(counted) // ranks, filled[0])
        else:
            raise NotImplementedError(f"the bytes of c10d::{name} cannot be counted")

    def _add(self, moved: int, filled: Tensor) -> None:
        self.moved += moved
        self.buffer = max(self.buffer, filled.nbytes)
