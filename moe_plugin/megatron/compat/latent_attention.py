"""Lets Megatron's latent attention be built and trained without Transformer Engine."""

import functools
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch import Tensor

from moe_plugin.errors import ConfigError
from moe_plugin.megatron.compat.versions import accepts


@functools.cache
def allow_local_latent_attention() -> None:
    """These patches change only models that Megatron could not otherwise build or run."""
    _sum_rotary_key_gradient()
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


def _sum_rotary_key_gradient() -> None:
    """All heads share one rotary key, so its gradient must be summed over the tensor-parallel ranks.

    0.16 to 0.21 do that only if the key's projection is split by token, as Transformer Engine's is.
    """
    stock = multi_latent_attention.MLASelfAttention.__init__

    @functools.wraps(stock)
    def with_summed_gradient(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        local = isinstance(self.linear_kv_down_proj, tensor_parallel.ColumnParallelLinear)
        if local and self.config.tensor_model_parallel_size > 1:
            if not self.config.sequence_parallel:
                raise ConfigError(
                    "Without Transformer Engine, latent attention gets a wrong gradient under tensor parallelism "
                    "alone; add --sequence-parallel."
                )
            self.linear_kv_down_proj.register_forward_hook(_split_by_token)

    multi_latent_attention.MLASelfAttention.__init__ = with_summed_gradient


def _split_by_token(_: Any, __: Any, output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
    """`[s,b,width/ranks]` → `[s/ranks,b,width]`."""
    whole = tensor_parallel.gather_from_tensor_model_parallel_region(output[0])
    return tensor_parallel.scatter_to_sequence_parallel_region(whole), output[1]
