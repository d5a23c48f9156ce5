"""Megatron's .bin/.idx reader, through the private classes behind `IndexedDataset`. Checked against 0.16 and 0.21."""

from pathlib import Path
from typing import Any

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset


class _QuietDataset(IndexedDataset):
    def __del__(self) -> None:
        """Megatron's prints a traceback when the index could not be read."""


def open_indexed(prefix: Path) -> tuple[Any, np.dtype, int, int]:
    """The reader of the .bin file, the type of its ids, the bytes that the index expects, and its documents.

    Megatron writes sequences back to back, so the index has nothing more to tell. Dropping it, and reading without
    a memory map, leaves no descriptor open, which `IndexedDataset` itself would for each of thousands of shards.
    """
    dataset = _QuietDataset(str(prefix), mmap=False)
    index, dtype = dataset.index, np.dtype(dataset.index.dtype)
    size = int(index.sequence_pointers[-1]) + int(index.sequence_lengths[-1]) * dtype.itemsize if len(index) else 0
    return dataset.bin_reader, dtype, size, max(len(index.document_indices) - 1, 0)
