"""One matrix an expert, given as a stack or in pieces that may lie anywhere on the device."""

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

Weights = Tensor | Sequence[Tensor]  # a stack [E,M,N], or pieces in expert order, each [M,N] or a stack

# A CUDA graph replays the address of a table that it has captured, so such a table must outlive the cache.
_captured: dict[int, Tensor] = {}


def pieces_of(w: Weights) -> list[Tensor]:
    return [w] if isinstance(w, Tensor) else list(w)


def experts_in(piece: Tensor) -> int:
    return piece.shape[0] if piece.dim() == 3 else 1


def count_experts(pieces: Sequence[Tensor]) -> int:
    count = 0
    for piece in pieces:
        count += piece.shape[0] if piece.dim() == 3 else 1
    return count


def lie_in_reverse(pieces: Sequence[Tensor]) -> bool:
    """Whether these are single matrices in one storage, the last of them first."""
    if len(pieces) == 1 or pieces[0].data_ptr() < pieces[-1].data_ptr() or 3 in map(Tensor.dim, pieces):
        return False
    return pieces[0].untyped_storage().data_ptr() == pieces[-1].untyped_storage().data_ptr()


class Placement(NamedTuple):
    """What a kernel has to know of some matrices when it is compiled."""

    experts: int
    height: int
    width: int
    stacked: bool  # Otherwise a table tells where each lies,
    unit: int  # in steps of so many elements. It is 8 where all distances allow it, and so wide loads.


class Matrices:
    """`pieces` are contiguous, and share a dtype, a device and their last two sizes.

    Megatron has a piece for each expert, so what runs in every step avoids a Python function call for each piece.
    """

    def __init__(self, pieces: Sequence[Tensor]) -> None:
        self.pieces, self.stacked, self.dtype = pieces, len(pieces) == 1, pieces[0].dtype
        self.height, self.width = pieces[0].shape[-2:]
        self.count = sum(map(Tensor.numel, pieces)) // (self.height * self.width)

    def unbind(self) -> list[Tensor]:
        return [matrix for piece in self.pieces for matrix in (piece.unbind() if piece.dim() == 3 else (piece,))]

    def view(self) -> Tensor | None:
        """[E,M,N] on the same memory, if the matrices lie evenly spaced and in order in one storage."""
        first, size = self.pieces[0], self.height * self.width
        if self.stacked:
            return first if first.dim() == 3 else first[None]
        steps = {after - before for before, after in pairwise(self._addresses())}
        stride = steps.pop() // self.dtype.itemsize
        # Evenly spaced matrices whose first and last share a storage all lie in it.
        if steps or stride < size or first.untyped_storage().data_ptr() != self.pieces[-1].untyped_storage().data_ptr():
            return None
        return first.as_strided((self.count, self.height, self.width), (stride, self.width, 1))

    def stack(self) -> Tensor:
        """[E,M,N]: a view where there is one, and otherwise a copy."""
        view = self.view()
        return torch.cat([p.view(-1, self.height, self.width) for p in self.pieces]) if view is None else view

    def locate(self) -> tuple[Tensor, Tensor | None, Placement]:
        """A base and a table: matrix e starts table[e] · unit elements after the base. A stack needs no table."""
        if self.stacked:
            return self.pieces[0], None, Placement(self.count, self.height, self.width, True, 8)
        addresses = self._addresses()
        starts = addresses if len(addresses) == len(self.pieces) else [*map(Tensor.data_ptr, self.pieces)]
        base = self.pieces[starts.index(lowest := min(starts))]
        table, unit = _table(tuple([address - lowest for address in addresses]), self.dtype.itemsize, base.device)
        if base.is_cuda and torch.cuda.is_current_stream_capturing():
            _captured[id(table)] = table
        return base, table, Placement(self.count, self.height, self.width, False, unit)

    def _addresses(self) -> list[int]:
        if len(self.pieces) == self.count:
            return [*map(Tensor.data_ptr, self.pieces)]
        size = self.height * self.width * self.dtype.itemsize
        return [piece.data_ptr() + index * size for piece in self.pieces for index in range(experts_in(piece))]


@functools.lru_cache(maxsize=4096)
def _table(distances: tuple[int, ...], itemsize: int, device: torch.device) -> tuple[Tensor, int]:
    """Cached, because copying it to a GPU makes the host wait. Parameters and their buffers rarely move."""
    unit = 8 if all(distance % (8 * itemsize) == 0 for distance in distances) else 1
    return torch.tensor([distance // (unit * itemsize) for distance in distances], device=device), unit
