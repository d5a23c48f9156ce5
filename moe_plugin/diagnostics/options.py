"""The monitor's and the alarm's settings. Nothing here imports PyTorch."""

from dataclasses import dataclass, field
from typing import Literal

from moe_plugin.config.fields import Options

Kind = Literal["gerrymandering", "dying_experts", "sustained_drops", "oscillating_bias", "nonfinite_scores"]


@dataclass(frozen=True)
class Thresholds(Options):
    """When the alarm fires. `patience` and `warmup` are in optimizer steps."""

    patience: int = 50
    warmup: int = 200
    centred_product: float = 0.04
    imbalance_growth: float = 1.25
    starved_share: float = 0.05
    drop_rate: float = 0.01
    load_swing: float = 0.2
    ignore: tuple[Kind, ...] = ()

    def check(self) -> None:
        self.require_range("patience", 1)
        self.require_range("warmup", 0)
        self.require_range("imbalance_growth", 1)
        for name in ("centred_product", "starved_share", "drop_rate", "load_swing"):
            self.require(name, getattr(self, name) > 0, "must be above 0; to silence an alarm, list it in ignore.")


@dataclass(frozen=True)
class Monitoring(Options):
    """`every` is the logging interval in optimizer steps. Each interval samples a dispatch of `sampled_layers`."""

    every: int = 10
    sampled_layers: int = 8
    log_layers: bool = False
    alarm: Thresholds = field(default_factory=Thresholds)

    def check(self) -> None:
        self.require_range("every", 1)
        self.require_range("sampled_layers", 0)
