"""Which document each token of a Megatron microbatch belongs to."""

from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.spec_utils import build_module
from torch import Tensor, nn

from moe_plugin.balancing.losses import Documents


def documents_of(hidden: Tensor, packing: PackedSeqParams | None, run: int, context_ranks: int) -> Documents:
    """For `hidden [s,b,H]`: the batch's columns, or the pack's sequences.

    Context parallelism gives each rank an equal part of every packed sequence, and sequence parallelism then cuts
    that rank's tokens into consecutive runs, of which this is number `run`.
    """
    length, columns = hidden.shape[:2]
    if packing is None or packing.cu_seqlens_q is None:
        return Documents(torch.arange(columns, device=hidden.device).repeat(length), columns)
    bounds = packing.cu_seqlens_q if packing.cu_seqlens_q_padded is None else packing.cu_seqlens_q_padded
    # Tokens are packed column after column. Those past the last bound form one more document.
    places = torch.arange(length, device=hidden.device)[:, None] + run * length * columns
    places = places + torch.arange(columns, device=hidden.device) * length
    ends = (bounds[1:] // context_ranks).to(places)
    return Documents(torch.searchsorted(ends, places.flatten(), right=True), len(bounds))


class PackingRelay:
    """Carries a pack's boundaries from attention to the MoE layer that runs next, where Megatron does not."""

    def __init__(self) -> None:
        self.packing: PackedSeqParams | None = None

    def note(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.packing = kwargs.get("packed_seq_params")


class WatchedAttention:
    """Builds the `attention` spec unchanged, apart from a hook that tells `relay` of each call."""

    def __new__(cls, *args: Any, attention: Any, relay: PackingRelay, **kwargs: Any) -> Any:
        # The spec's own params are repeated beside it, where multi-token prediction looks for the mask type.
        kwargs = {key: value for key, value in kwargs.items() if key not in getattr(attention, "params", ())}
        module = build_module(attention, *args, **kwargs)
        module.register_forward_pre_hook(relay.note, with_kwargs=True)
        return module
