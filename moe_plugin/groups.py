"""The process groups that a layer works in. `None` means this rank alone, not the default group."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None
_Value = TypeVar("_Value")

# PyTorch 2.13 renamed these two, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def world_group() -> Group:
    return dist.group.WORLD if dist.is_initialized() else None


def group_size(group: Group) -> int:
    return 1 if group is None else group.size()


def group_rank(group: Group) -> int:
    return 0 if group is None else group.rank()


def summed(tensor: Tensor, group: Group) -> Tensor:
    """The sum over `group`. `tensor` is left as it is."""
    if group_size(group) == 1:
        return tensor
    total = tensor.clone()
    dist.all_reduce(total, group=group)
    return total


def gathered(tensor: Tensor, group: Group) -> Tensor:
    """Every rank's `tensor`, joined along the first axis."""
    if group_size(group) == 1:
        return tensor
    whole = tensor.new_empty(group_size(group) * len(tensor), *tensor.shape[1:])
    _all_gather(whole, tensor.contiguous(), group=group)
    return whole


def gathered_objects(value: _Value, group: Group) -> list[_Value]:
    """Every rank's `value`, in rank order. This synchronises the GPU."""
    values: list[Any] = [value] * group_size(group)
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values


@contextlib.contextmanager
def failing_together(*kinds: type[Exception]) -> Iterator[None]:
    """All ranks leave the block together. If it raises one of `kinds` on any of them, it does so on all."""
    try:
        yield
    except kinds as error:
        gathered_objects(error, world_group())
        raise
    errors: list[Exception | None] = gathered_objects(None, world_group())
    for theirs in filter(None, errors):
        raise theirs


def scattered_sum(whole: Tensor, group: Group) -> Tensor:
    """This rank's part of the sum over `group`: a reduce-scatter, the backward of `gathered`."""
    part = whole.new_empty(len(whole) // group_size(group), *whole.shape[1:])
    _reduce_scatter(part, whole.contiguous(), group=group)
    return part


def padded(tensor: Tensor, rows: int, fill: int = 0) -> Tensor:
    """`tensor [T,W]` padded to `rows` rows, for collectives that need one shape on every rank."""
    return tensor if len(tensor) == rows else torch.nn.functional.pad(tensor, (0, 0, 0, rows - len(tensor)), value=fill)


@dataclass(frozen=True)
class TokenGroups:
    """How the tokens of one layer are spread. Neither group crosses pipeline stages."""

    sequence: Group  # Ranks that share one microbatch: tensor × context.
    batch: Group  # All ranks that hold tokens: tensor × context × data.

    @staticmethod
    def data_parallel() -> "TokenGroups":
        """Plain data parallelism over the default group."""
        return TokenGroups(None, world_group())

    @property
    def shards(self) -> int:
        return group_size(self.sequence)

    @property
    def replicas(self) -> int:
        return group_size(self.batch) // self.shards
