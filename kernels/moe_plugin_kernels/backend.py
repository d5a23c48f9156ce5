"""The choice between `triton_ops` and `torch_ops`, which offer the same operations with the same signatures."""

import functools
from types import ModuleType
from typing import Literal

from . import torch_ops

Backend = Literal["triton", "torch"]


@functools.cache
def operations(backend: Backend) -> ModuleType:
    if backend == "torch":
        return torch_ops
    if backend == "triton":
        from . import triton_ops

        return triton_ops
    raise ValueError(f"backend is {backend!r}; use 'triton' or 'torch'")
