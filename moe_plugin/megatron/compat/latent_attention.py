"""Lets Megatron's latent attention be built without Transformer Engine."""

import functools
from typing import Any

from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention

from moe_plugin.megatron.compat.versions import accepts


@functools.cache
def allow_local_latent_attention() -> None:
    """These patches change only what would otherwise raise a `TypeError`."""
    # 0.16 mistakes its own stand-ins for Transformer Engine's classes, and gives them to `isinstance`.
    if not isinstance(multi_latent_attention.TELinear, type):
        multi_latent_attention.HAVE_TE = False
    # 0.21 does the same with None.
    if getattr(multi_latent_attention, "QuantizedTensor", ()) is None:
        multi_latent_attention.QuantizedTensor = type("QuantizedTensor", (), {})
    # 0.16 to 0.21 tell the core attention the two head sizes, which only Transformer Engine's takes.
    if accepts(stock := DotProductAttention.__init__, "v_channels"):
        return

    @functools.wraps(stock)
    def with_head_sizes(self: Any, *args: Any, k_channels: Any = None, v_channels: Any = None, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if v_channels is not None:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    DotProductAttention.__init__ = with_head_sizes
