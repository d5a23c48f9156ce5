"""The monitor's and the alarm's settings. Nothing here imports PyTorch."""

from dataclasses import dataclass, field
from typing import Literal

from moe_plugin.config.fields import Options

Kind = Literal["gerrymandering", "dying_experts", "sustained_drops", "oscillating_bias", "nonfinite_scores"]


@dataclass(frozen=True)
class Thresholds(Options):
    """When the alarm fires.

    Attributes:
        patience: A counter rises in each step that meets an alarm's condition, and falls in each other step. The alarm
            fires when it reaches this.
        warmup: The run's first steps, in which most conditions are not checked. Set it to the learning rate's warm-up
            if that is longer.
        centred_product: How far below 0 the centred product must be for `gerrymandering`.
        imbalance_growth: The factor over its best value so far at which imbalance counts as growing, for
            `gerrymandering`.
        starved_share: The share of starved experts that raises `dying_experts`.
        drop_rate: The share of dropped routes that raises `sustained_drops`.
        load_swing: The swing of the loads, over their mean, that raises `oscillating_bias`.
        ignore: Kinds of alarm to silence.
    """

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
    """The options that all routing monitors take as keywords.

    Attributes:
        every: Optimizer steps in a logging interval. In a recipe, a checkpoint also ends one.
        sampled_layers: For this many layers, taken in turn, an interval keeps one dispatch's counts by source rank and
            expert. `moe-plugin plan` replays them.
        log_layers: Send loggers each layer's metrics as well as the summary. That is some 40 scalars a layer, which
            rank 0 writes while the others wait. The files always have them.
        alarm: The alarm's `Thresholds`, or a mapping of them.
    """

    every: int = 10
    sampled_layers: int = 8
    log_layers: bool = False
    alarm: Thresholds = field(default_factory=Thresholds)

    def check(self) -> None:
        self.require_range("every", 1)
        self.require_range("sampled_layers", 0)
