"""The contract with Megatron's DDP for weight gradients that a GEMM adds straight into its buffer."""

import functools

import torch
from torch import Tensor


def main_grad_of(weight: Tensor) -> Tensor:
    buffer = getattr(weight, "main_grad", None)
    if buffer is None:
        raise RuntimeError(
            "main_grad=True, but the expert weight has no main_grad; "
            "wrap the model in Megatron's DistributedDataParallel, or pass main_grad=False"
        )
    if buffer.shape != weight.shape or buffer.device != weight.device or not buffer.is_contiguous():
        raise ValueError(
            f"main_grad must be contiguous, of shape {tuple(weight.shape)} and on {weight.device}; "
            f"it has shape {tuple(buffer.shape)} and strides {buffer.stride()} on {buffer.device}"
        )
    return buffer


def mark_accumulated(weight: Tensor) -> Tensor:
    """Tell DDP that `weight.main_grad` is up to date, and return the gradient to hand to autograd.

    With overlapped reduction DDP's hook insists on a `.grad`, and under `zero_out_wgrad` it adds that to main_grad.
    A sparse tensor without entries is a true zero that takes no memory. Autograd would copy an expanded zero to
    full size, and a shared dense dummy would hold a weight's worth of memory for the whole run.
    """
    weight.grad_added_to_main_grad = True  # type: ignore[attr-defined]
    return _sparse_zero(weight.shape, weight.dtype, weight.device).detach()


@functools.cache
def _sparse_zero(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Cached, since making one takes several times as long as an alias of it, and each expert needs two."""
    return torch.zeros(shape, dtype=dtype, device=device, layout=torch.sparse_coo)


def wait_before_hooks(weight: Tensor) -> None:
    """Make the next run of the weight's accumulation node wait for the current stream.

    That node runs on the stream that DDP was built on, and autograd synchronises it only with a gradient that it
    receives. A compiled graph gives it none, so DDP's hook could reduce a `main_grad` that is still being written.
    """
    streams = torch.get_device_module(weight.device)
    writer = streams.current_stream()

    def wait(_: Tensor | None) -> None:
        streams.current_stream().wait_stream(writer)
        handle.remove()

    handle = weight.register_hook(wait)
