"""The blocks that Megatron lacks, or has only from Transformer Engine in a form fit for training, in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn


class RMSNorm(nn.RMSNorm):
    """Megatron's own wrapper of this refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps)
        # Each tensor rank sees other tokens or heads, and this flag has Megatron sum their gradients.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel


class QueryNorm(RMSNorm):
    """One RMSNorm over all heads, as in OLMoE.

    Each tensor rank holds the whole weight and uses its own heads' part, since Megatron sums the gradient of whatever
    is named `q_layernorm` or `k_layernorm` over those ranks.
    """

    heads_setting = "num_attention_heads"

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(config, hidden_size * getattr(config, self.heads_setting), eps)

    def forward(self, x: Tensor) -> Tensor:
        """`[s,b,this rank's heads,d]` → the same."""
        if parallel_state.get_tensor_model_parallel_world_size() == 1:
            return super().forward(x.flatten(2)).view(x.shape)
        weight = self.weight.view(-1, *x.shape[2:])[parallel_state.get_tensor_model_parallel_rank()]
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        # The first sums in forward, and the second in backward.
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(wide.square().sum((2, 3), keepdim=True))
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares)
        return (wide * (squares / len(self.weight) + self.eps).rsqrt() * weight).to(x.dtype)


class KeyNorm(QueryNorm):
    heads_setting = "num_query_groups"


class CausalAttention(nn.Module):
    """Fused attention. Megatron's own builds the whole score matrix."""

    def __init__(self, config: TransformerConfig, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        self.scale = softmax_scale
        self.dropout = config.attention_dropout
        self.lookback = config.window_size[0] if config.window_size else None

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        """`[s,b,heads,d]` each → `[s,b,heads·d]`."""
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        options: dict[str, Any] = {"is_causal": True, "scale": self.scale, "enable_gqa": key.shape[1] != query.shape[1]}
        if self.lookback is not None and (length := query.shape[2]) > self.lookback + 1:
            band = query.new_ones(length, length, dtype=torch.bool).tril().triu(-self.lookback)
            options |= {"is_causal": False, "attn_mask": band}
        if self.training and self.dropout:
            with tensor_parallel.get_cuda_rng_tracker().fork():  # Other heads on each tensor rank, so other masks.
                out = F.scaled_dot_product_attention(query, key, value, dropout_p=self.dropout, **options)
        else:
            out = F.scaled_dot_product_attention(query, key, value, **options)
        return out.permute(2, 0, 1, 3).flatten(2)


def add_post_norms(layer: Any) -> None:
    """Normalise what attention and the MLP add to the residual stream, as Olmo 2 does."""
    config = layer.config
    for block, name in ((layer.self_attention, "post_attention_layernorm"), (layer.mlp, "post_feedforward_layernorm")):
        norm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
        layer.add_module(name, norm)
        block.register_forward_hook(lambda _, __, output, norm=norm: (norm(output[0]), *output[1:]))


def hide_spare_logits(output_layer: nn.Module, vocab_size: int) -> None:
    """Keep the embedding's padding, from row `vocab_size` on, out of the softmax."""

    def hide(_: nn.Module, __: Any, output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        logits, bias = output
        width = logits.shape[-1]
        own = vocab_size - width * parallel_state.get_tensor_model_parallel_rank()
        if own < width:
            logits = logits.masked_fill(torch.arange(width, device=logits.device) >= own, -torch.inf)
        return logits, bias

    output_layer.register_forward_hook(hide)
