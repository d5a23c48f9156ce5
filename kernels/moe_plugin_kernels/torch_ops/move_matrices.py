import torch
from torch import Tensor

from ..matrices import Matrices


def push_matrices(
    own: Matrices, buffers: tuple[Tensor, ...], addresses: Tensor, wanted: Tensor, start: int, dtype: torch.dtype
) -> None:
    matrices = own.unbind()
    for peer, expert in wanted.nonzero().tolist():
        _place(buffers[peer], start, expert, matrices[expert], dtype).copy_(matrices[expert])


def add_peer_matrices(
    own: Matrices, buffers: tuple[Tensor, ...], addresses: Tensor, wanted: Tensor, start: int, dtype: torch.dtype
) -> None:
    for expert, (matrix, holders) in enumerate(zip(own.unbind(), wanted.T.tolist(), strict=True)):
        places = [
            _place(buffer, start, expert, matrix, dtype) for buffer, held in zip(buffers, holders, strict=True) if held
        ]
        if places:
            first, *others = (place.to(matrix.device) for place in places)
            matrix.add_(sum(others, first))


def clear_matrices(stack: Tensor, wanted: Tensor) -> None:
    for expert in wanted.nonzero()[:, 0].tolist():
        stack[expert].zero_()


def _place(buffer: Tensor, start: int, expert: int, like: Tensor, dtype: torch.dtype) -> Tensor:
    size = like.numel() * dtype.itemsize
    return buffer[start + expert * size :][:size].view(dtype).view(like.shape)
