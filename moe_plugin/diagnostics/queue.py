"""The monitor's counters for all of a rank's layers, and the tensors that wait to be added to them.

The metrics take dozens of kernel launches, which is too many for one layer's microbatch. So an observer only queues
tensors that the layer has already made, and the arithmetic runs later, once for many layers and microbatches.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from moe_plugin.balancing import balancer
from moe_plugin.diagnostics.counters import local_shapes, total_size, views
from moe_plugin.diagnostics.names import EXTREMES

WAITING_BYTES = 2**25
_OVERHEAD_BYTES = 1024  # of each queued tensor: the allocator's rounding and the Python object


class Table:
    """`sums[name]` is `[layers,...]`, for the layers that have `num_experts`."""

    def __init__(self, layers: int, num_experts: int, device: torch.device) -> None:
        shapes = local_shapes(num_experts)
        self.flat = torch.zeros(layers, total_size(shapes), dtype=torch.float64, device=device)
        self.sums = views(self.flat, shapes)
        self.extremes = self.flat.new_full((layers, len(EXTREMES)), -torch.inf)  # The centred product is negated.
        self.rows = torch.arange(layers, device=device).unbind()  # Copying row numbers from the host would synchronise.


@dataclass
class _Batch:
    entries: list[tuple[Tensor, ...]] = field(default_factory=list)
    size: int = 0


class UpdateQueue:
    def __init__(self) -> None:
        self._layers = 0
        self._tables: dict[tuple[int, torch.device], Table] = {}
        self._batches: dict[tuple[Any, ...], _Batch] = {}
        self._size = 0
        self._marked: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    def add_layer(self) -> int:
        """Returns the new layer's row in the tables. It resets all counters."""
        self._layers, self._tables, self._batches, self._size = self._layers + 1, {}, {}, 0
        return self._layers - 1

    def table(self, num_experts: int, device: torch.device) -> Table:
        # On first use, since a model may be watched before it has moved to its device.
        if (num_experts, device) not in self._tables:
            self._tables[num_experts, device] = Table(self._layers, num_experts, device)
        return self._tables[num_experts, device]

    def post(self, update: Callable[..., None], table: Table, row: int, *tensors: Tensor, **settings: Hashable) -> None:
        """Have `update(table, rows, *stacked, **settings)` called on all entries that agree in settings and shapes."""
        if balancer.capturing(table.flat):  # A replay runs no Python, so the update has to be part of the graph.
            self._apply(update, table, [(table.rows[row], *tensors)], settings)
            return
        key = (update, table, tuple(settings.items()), *(tensor.shape for tensor in tensors))
        batch = self._batches.get(key) or self._batches.setdefault(key, _Batch())
        size = sum(tensor.nbytes + _OVERHEAD_BYTES for tensor in tensors)
        batch.entries.append((table.rows[row], *tensors))
        batch.size += size
        self._size += size
        while self._size > WAITING_BYTES:
            self._flush(max(self._batches, key=lambda key: self._batches[key].size))

    def flush(self) -> None:
        """Bring every table up to date."""
        for key in list(self._batches):
            self._flush(key)

    def clear(self) -> None:
        for table in self._tables.values():
            table.flat.zero_()
            table.extremes.fill_(-torch.inf)

    def mark(self) -> None:
        """Remember the tables as they are now, for `revert`."""
        self.flush()
        self._marked = {key: (table.flat.clone(), table.extremes.clone()) for key, table in self._tables.items()}

    def revert(self) -> None:
        """Forget all that was posted since `mark`, or since the start."""
        self._batches, self._size = {}, 0
        self.clear()
        for key, (flat, extremes) in self._marked.items():
            self._tables[key].flat.copy_(flat)
            self._tables[key].extremes.copy_(extremes)

    def _flush(self, key: tuple[Any, ...]) -> None:
        (update, table, settings), batch = key[:3], self._batches.pop(key)
        self._size -= batch.size
        self._apply(update, table, batch.entries, dict(settings))

    @staticmethod
    @torch.no_grad()
    def _apply(update: Callable[..., None], table: Table, entries: list[tuple[Tensor, ...]], settings: Any) -> None:
        update(table, *map(torch.stack, zip(*entries, strict=True)), **settings)
