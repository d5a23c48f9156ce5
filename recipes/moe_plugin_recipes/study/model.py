"""The small byte-level Transformer that the training studies share. Every block's MLP is the plugin's layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_plugin import MoE, MoEConfig
from moe_plugin.initialization import INIT_STD
from moe_plugin_recipes.study.settings import Training

VOCABULARY = 256


class LanguageModel(nn.Module):
    def __init__(self, settings: Training, config: MoEConfig) -> None:
        super().__init__()
        width = settings.hidden_size
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.empty(settings.sequence_length, width))
        self.attention = nn.ModuleList(_Attention(width, settings.heads) for _ in range(settings.layers))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        for weight in self.parameters():
            nn.init.normal_(weight, std=INIT_STD)
        # Drawn last, so that models with different experts still share all other initial weights.
        self.moe = nn.ModuleList(MoE(config) for _ in range(settings.layers))

    def forward(self, sequences: Tensor) -> Tensor:
        """`sequences [B,S+1]` → their mean cross-entropy, in nats a byte."""
        x = self.embedding(sequences[:, :-1]) + self.positions
        for attention, moe in zip(self.attention, self.moe, strict=True):
            x = x + attention(_normalized(x))
            x = x + moe(_normalized(x))
        return F.cross_entropy(self.head(_normalized(x)).flatten(0, 1), sequences[:, 1:].flatten())


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))


def _normalized(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])
