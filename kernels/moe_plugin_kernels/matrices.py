"""One matrix an expert, given as a stack or in pieces that may lie anywhere on the device."""

import functools
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

Weights = Tensor | Sequence[Tensor]  # a stack [E,M,N], or pieces in expert order, each [M,N] or a stack

# A CUDA graph replays the address of a table that it has captured, so such a table must outlive the cache.
_captured: dict[int, Tensor] = {}


def pieces_of(w: Weights) -> list[Tensor]:
    return [w] if isinstance(w, Tensor) else list(w)


def experts_in(piece: Tensor) -> int:
    return piece.shape[0] if piece.dim() == 3 else 1


def lie_in_reverse(pieces: Sequence[Tensor]) -> bool:
    """Whether these are single matrices in one storage, the last of them first."""
    if len(pieces) == 1 or pieces[0].data_ptr() < pieces[-1].data_ptr() or any(piece.dim() == 3 for piece in pieces):
        return False
    return pieces[0].untyped_storage().data_ptr() == pieces[-1].untyped_storage().data_ptr()


class Matrices:
    """`pieces` are contiguous, and share a dtype, a device and their last two sizes."""

    def __init__(self, pieces: Sequence[Tensor]) -> None:
        self.pieces = pieces
        self.stacked = len(pieces) == 1
        self.count = sum(map(experts_in, pieces))
        self.height, self.width = pieces[0].shape[-2:]
        self.dtype = pieces[0].dtype
        self._located: tuple[Tensor, Tensor | None, int] | None = (pieces[0], None, 8) if self.stacked else None

    def unbind(self) -> list[Tensor]:
        return [matrix for piece in self.pieces for matrix in (piece.unbind() if piece.dim() == 3 else (piece,))]

    def view(self) -> Tensor | None:
        """[E,M,N] on the same memory, if the matrices lie evenly spaced and in order in one storage."""
        first, size = self.pieces[0], self.height * self.width
        if self.stacked:
            return first if first.dim() == 3 else first[None]
        steps = {after - before for before, after in pairwise(self._addresses())}
        stride = steps.pop() // self.dtype.itemsize
        if steps or stride < size or len({piece.untyped_storage().data_ptr() for piece in self.pieces}) > 1:
            return None
        return first.as_strided((self.count, self.height, self.width), (stride, self.width, 1))

    def stack(self) -> Tensor:
        """[E,M,N]: a view where there is one, and otherwise a copy."""
        view = self.view()
        return torch.cat([p.view(-1, self.height, self.width) for p in self.pieces]) if view is None else view

    @property
    def located(self) -> tuple[Tensor, Tensor | None, int]:
        """(base, table, unit): matrix e starts table[e] · unit elements after `base`. A stack needs no table.

        The unit is 8 where all distances allow it, which tells a kernel that it may use wide loads.
        """
        if self._located:
            return self._located
        base = min(self.pieces, key=Tensor.data_ptr)
        start = base.data_ptr()
        table, unit = _table(tuple(address - start for address in self._addresses()), self.dtype.itemsize, base.device)
        if base.is_cuda and torch.cuda.is_current_stream_capturing():
            _captured[id(table)] = table
        self._located = base, table, unit
        return self._located

    def _addresses(self) -> list[int]:
        size = self.height * self.width * self.dtype.itemsize
        return [piece.data_ptr() + index * size for piece in self.pieces for index in range(experts_in(piece))]


@functools.lru_cache(maxsize=4096)
def _table(distances: tuple[int, ...], itemsize: int, device: torch.device) -> tuple[Tensor, int]:
    """Cached, because copying it to a GPU makes the host wait. Parameters and their buffers rarely move."""
    unit = 8 if all(distance % (8 * itemsize) == 0 for distance in distances) else 1
    return torch.tensor([distance // (unit * itemsize) for distance in distances], device=device), unit
