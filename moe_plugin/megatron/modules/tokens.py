"""Where a rank's tokens lie in a Megatron microbatch: their positions, their documents and their padding."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import build_module
from torch import Tensor, nn

from moe_plugin.balancing.scopes import Documents
from moe_plugin.errors import ConfigError
from moe_plugin.megatron.compat.versions import cuts_whole_packs, has_contiguous_context


@dataclass(frozen=True)
class TokenLayout:
    """Which part of each sequence this rank holds. Tokens are laid out `[length, sequences]`.

    Context parallelism gives each rank one early and one late chunk of every sequence or packed document, or in a
    `contiguous` layout one stretch of the whole. With `whole_packs`, it cuts a pack as it does one sequence. Sequence
    parallelism then cuts that into equal consecutive parts.
    """

    part: int
    parts: int
    context_rank: int
    context_ranks: int
    contiguous: bool
    whole_packs: bool = False

    @staticmethod
    def of(config: TransformerConfig, tensor_group: Any, context_group: Any) -> "TokenLayout":
        part, parts = (tensor_group.rank(), tensor_group.size()) if config.sequence_parallel else (0, 1)
        context = context_group.rank(), context_group.size()
        return TokenLayout(part, parts, *context, has_contiguous_context(config), cuts_whole_packs())

    def _first(self, length: int) -> int:
        """Where this rank's `length` tokens begin among its context rank's, or among all in a contiguous layout."""
        return (self.part + self.contiguous * self.context_rank * self.parts) * length

    def positions(self, length: int, device: torch.device) -> tuple[Tensor, int]:
        """The positions `[length]` of this rank's tokens in their sequence, and that sequence's length."""
        places, held = torch.arange(length, device=device) + self._first(length), length * self.parts
        whole = held * self.context_ranks
        if self.context_ranks > 1 and not self.contiguous:
            before = self.context_rank * (held // 2)
            places = torch.where(places < held // 2, places + before, places + whole - held - before)
        return places, whole

    def documents(self, tokens: Tensor, packing: PackedSeqParams | None) -> Documents:
        """For `tokens [length, sequences, ...]`: the batch's sequences, or the documents of its pack."""
        (length, count), device = tokens.shape[:2], tokens.device
        sequence = torch.arange(count, device=device).expand(length, -1)
        if packing is None or packing.cu_seqlens_q is None:
            return Documents.of_sequences(sequence, count)
        bounds = packing.cu_seqlens_q if packing.cu_seqlens_q_padded is None else packing.cu_seqlens_q_padded
        # Tokens are packed one sequence after another. Those past the last bound form one more document.
        order = torch.arange(length, device=device)[:, None] + sequence * length
        if self.whole_packs:
            places, ends = self.positions(length * count, device)[0][order], bounds[1:].to(order)
        else:
            places = order + self._first(length * count)
            ends = (bounds[1:] // (1 if self.contiguous else self.context_ranks)).to(order)
        return Documents(torch.searchsorted(ends, places.flatten(), right=True), len(bounds))

    def padding(self, mask: Tensor, tokens: Tensor) -> Tensor:
        """`[T]` bool, from a `mask [length, sequences]` that is true or 1 at padding."""
        length = len(tokens)
        if self.parts > 1 and len(mask) == length * self.parts:  # Some versions cut it on the first stage only.
            mask = mask[self.part * length : (self.part + 1) * length]
        if mask.shape != tokens.shape[:2]:
            raise ConfigError(
                f"padding_mask is {tuple(mask.T.shape)}; give [batch, sequence] = {tuple(tokens.shape[1::-1])}."
            )
        return mask.flatten().bool()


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
