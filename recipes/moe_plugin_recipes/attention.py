"""A recipe's options for scaled rotary positions and for latent attention. Nothing here imports PyTorch."""

from dataclasses import dataclass, fields
from typing import Literal

from moe_plugin.config import MAX_WIDTH
from moe_plugin.config.fields import Options

ROPE_SCALING_KEYS = {
    "linear": (),
    "llama3": ("original_max_positions", "low_freq_factor", "high_freq_factor"),
    "yarn": ("original_max_positions", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
}


@dataclass(frozen=True)
class RopeScaling(Options):
    """Stretches rotary positions.

    Attributes:
        type: The method.
        factor: How many times longer the context becomes. `linear` needs nothing else.
        original_max_positions: For `llama3` and `yarn`: the sequence length before the scaling.
        low_freq_factor, high_freq_factor: For `llama3`: wavelengths above `original_max_positions` over the low factor
            are stretched in full, and those below it over the high factor are not.
        beta_fast, beta_slow: For `yarn`: dimensions that turn over `beta_fast` times in the original context are not
            stretched, and those that turn under `beta_slow` times are stretched in full.
        mscale: For `yarn`, as in Megatron: with m(x) = 0.1·x·ln(factor) + 1, the rotated parts of queries and keys are
            multiplied by m(mscale) / m(mscale_all_dim).
        mscale_all_dim: See `mscale`. Latent attention also multiplies its logits by m(mscale_all_dim)².
        truncate: For `yarn`: round the range between the two betas to whole dimensions.
    """

    type: Literal["linear", "llama3", "yarn"]
    factor: float
    original_max_positions: int | None = None
    low_freq_factor: float = 1
    high_freq_factor: float = 4
    beta_fast: float = 32
    beta_slow: float = 1
    mscale: float = 1
    mscale_all_dim: float = 0
    truncate: bool = True

    def check(self) -> None:
        used = ("type", "factor", *ROPE_SCALING_KEYS[self.type])
        for key in fields(self):
            unset = getattr(self, key.name) == key.default
            self.require(key.name, key.name in used or unset, f"has no meaning for type={self.type}; remove it.")
        self.require_range("factor", 1)
        given = self.type == "linear" or self.original_max_positions is not None
        self.require("original_max_positions", given, "must be the sequence length from before the scaling.")
        self.require_range("original_max_positions", 1, 2**24)
        for low, high in (("low_freq_factor", "high_freq_factor"), ("beta_slow", "beta_fast")):
            self.require(low, 0 < getattr(self, low) < getattr(self, high), f"must be above 0 and below {high}.")
        self.require_range("mscale_all_dim", 0)


@dataclass(frozen=True)
class LatentAttention(Options):
    """DeepSeek's multi-head latent attention, under transformers' names.

    Attributes:
        kv_lora_rank: The width of the latent of keys and values.
        qk_nope_head_dim: The part of a query or key head that does not rotate.
        qk_rope_head_dim: The part that rotates, which must be even.
        v_head_dim: A value head's width.
        q_lora_rank: The width of the queries' latent. By default they have none.
        norm_eps: The epsilon of the latents' norms, which transformers fixes at 1e-6.
    """

    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    q_lora_rank: int | None = None
    norm_eps: float = 1e-6

    def check(self) -> None:
        for name in LATENT_WIDTHS:
            self.require_range(name, 1, MAX_WIDTH)
        self.require("qk_rope_head_dim", self.qk_rope_head_dim % 2 == 0, "must be even, for rotary positions.")
        self.require("norm_eps", self.norm_eps > 0, "must be above 0.")

    @property
    def kv_down_width(self) -> int:
        """The latent of keys and values, followed by the rotary key that all heads share."""
        return self.kv_lora_rank + self.qk_rope_head_dim


LATENT_WIDTHS = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "q_lora_rank")
