"""The two blocks that Megatron has only from Transformer Engine in a form fit for training, in plain PyTorch."""

from typing import Any

import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn


class RMSNorm(nn.RMSNorm):
    """Megatron's own wrapper of this refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps)
        # Each tensor rank sees other tokens or heads, and this flag has Megatron sum their gradients.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel


class CausalAttention(nn.Module):
    """Fused attention. Megatron's own builds the whole score matrix."""

    def __init__(self, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self.dropout = config.attention_dropout

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        """`[s,b,heads,d]` each → `[s,b,heads·d]`."""
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        options: dict[str, Any] = {"is_causal": True, "enable_gqa": key.shape[1] != query.shape[1]}
        if self.training and self.dropout:
            with tensor_parallel.get_cuda_rng_tracker().fork():  # Other heads on each tensor rank, so other masks.
                out = F.scaled_dot_product_attention(query, key, value, dropout_p=self.dropout, **options)
        else:
            out = F.scaled_dot_product_attention(query, key, value, **options)
        return out.permute(2, 0, 1, 3).flatten(2)
