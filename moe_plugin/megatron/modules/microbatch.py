"""A router's padding and documents, from what Megatron passes to it."""

from typing import Any

from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from moe_plugin.balancing.scopes import Documents
from moe_plugin.config import MoEConfig
from moe_plugin.errors import ConfigError
from moe_plugin.megatron.adoption.router import keeps_whole_samples
from moe_plugin.megatron.compat.versions import BLOCK_RECOMPUTE_KEEPS_PADDING
from moe_plugin.megatron.modules.tokens import PackingRelay, TokenLayout


class MicrobatchReader:
    """Refuses the cases in which Megatron withholds what balancing needs. `tokens` is any tensor `[s,b,...]`."""

    def __init__(self, config: TransformerConfig, tp_group: Any, cp_group: Any, relay: PackingRelay | None) -> None:
        self.config, self.relay = config, relay
        self.layout = TokenLayout.of(config, tp_group, cp_group)
        self.whole_samples = keeps_whole_samples(config)

    def documents(self, options: MoEConfig, tokens: Tensor, packing: PackedSeqParams | None) -> Documents | None:
        """Only the instance scope needs them."""
        scopes = options.loss_terms.keys()
        if getattr(packing, "local_cp_size", None) and scopes & {"instance", "microbatch"}:
            raise ConfigError(
                "The instance and microbatch scopes need fixed context groups; turn dynamic context parallelism off."
            )
        if "instance" not in scopes:
            return None
        return self.layout.documents(tokens, None if self.whole_samples else packing or self._relayed_packing())

    def _relayed_packing(self) -> PackedSeqParams | None:
        packing = self.relay.packing if self.relay else None
        if packing and self.config.recompute_granularity == "selective" and "moe" in self.config.recompute_modules:
            raise ConfigError(
                "This Megatron-Core does not tell a recomputed MoE layer where packed documents end, which the "
                "instance scope needs; take moe out of recompute_modules, or upgrade Megatron-Core."
            )
        return packing

    def padding(self, mask: Tensor, tokens: Tensor, training: bool) -> Tensor:
        by_block = self.config.recompute_granularity == "full" and self.config.recompute_method == "block"
        if by_block and training and not BLOCK_RECOMPUTE_KEEPS_PADDING:
            raise ConfigError(
                "Under recompute_method=block, this Megatron-Core withholds padding_mask from the layers that it does "
                "not recompute; set recompute_method=uniform, or upgrade Megatron-Core."
            )
        return self.layout.padding(mask, tokens)
