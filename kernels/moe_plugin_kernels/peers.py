"""Reading rows out of other ranks' memory: the rowwise dispatcher's transport."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .backend import Backend, operations

_ALIGNMENT = 128


@dataclass(frozen=True)
class Peers:
    """Memory that every rank can read: symmetric memory on a GPU, shared memory on a CPU."""

    buffers: tuple[Tensor, ...]  # one flat uint8 buffer for each rank, of equal sizes, 128-byte aligned
    addresses: Tensor  # [ranks] int64 data pointers of the buffers, on the device

    def __post_init__(self) -> None:
        if self.addresses.dtype != torch.int64 or self.addresses.shape != (len(self.buffers),):
            raise ValueError(f"Peers.addresses must hold one int64 for each of the {len(self.buffers)} buffers")
        for rank, buffer in enumerate(self.buffers):
            if buffer.dtype != torch.uint8 or buffer.shape != (self.buffers[0].numel(),):
                raise ValueError(f"Peers.buffers[{rank}] must be flat uint8, and as long as the others")
            # Kernels promise 16 bytes to the compiler; the rest of the alignment only helps speed.
            if buffer.data_ptr() % 16:
                raise ValueError(f"Peers.buffers[{rank}] must be aligned to {_ALIGNMENT} bytes")


def pull_rows(
    peers: Peers,
    rank: Tensor,
    row: Tensor,
    *,
    start: int,
    width: int,
    dtype: torch.dtype,
    backend: Backend,
    addend: Tensor | None = None,
) -> Tensor:
    """[S,width]: out[s] = Σ_j peer[rank[s,j]][row[s,j]] over the j with row[s,j] ≥ 0; zeros if there is none.

    Each peer's buffer is read from byte `start` as rows of `width` × `dtype`. `rank` and `row` are [S,J] int32.
    Floats sum in order, in at least fp32, and integers exactly. The caller orders this read after the peers' writes.
    `addend` [S,width] is added last, in the same pass. Not differentiable.
    """
    if rank.dim() != 2 or rank.shape != row.shape or not rank.dtype == row.dtype == torch.int32:
        raise ValueError(
            f"rank and row must both be [S,J] int32, not {rank.dtype} {tuple(rank.shape)} "
            f"and {row.dtype} {tuple(row.shape)}"
        )
    if start % _ALIGNMENT or not 0 <= start <= peers.buffers[0].numel():
        raise ValueError(f"start is {start}; it must be a multiple of {_ALIGNMENT} within the buffers")
    if width < 1:
        raise ValueError(f"width is {width}; it must be at least 1")
    if addend is not None and addend.shape != (len(row), width):
        raise ValueError(f"addend has shape {tuple(addend.shape)}; give {len(row), width}")
    addend = None if addend is None else addend.contiguous()
    return operations(backend).pull_rows(
        peers.buffers,
        peers.addresses,
        rank.contiguous(),
        row.contiguous(),
        start=start,
        width=width,
        dtype=dtype,
        addend=addend,
    )
