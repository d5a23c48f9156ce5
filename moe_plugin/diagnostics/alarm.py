"""The rules that find routing faults, for the alarm in a run and for the report after it. They need NumPy only."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np

from moe_plugin.atomic import write_text
from moe_plugin.config.fields import build
from moe_plugin.diagnostics.files import Finding, Layer, RoutingRecord
from moe_plugin.diagnostics.names import TERMS
from moe_plugin.diagnostics.options import Kind, Thresholds
from moe_plugin.errors import ConfigError

ARRAYS = ("steps", "lengths", "requested_by_place", "weighted_losses")  # that `Alarm.update` reads, beside metrics
_THRESHOLDS_FILE = "thresholds.json"
_READS = (
    "centred_product",
    "imbalance",
    "never_selected_mass",
    "margin",
    "dead_experts",
    "starved_experts",
    "drop_rate",
    "tokens_losing_any",
    "requested_rank_imbalance",
    "load_swing",
    "bias_reversals",
    "bias_range",
    "bias_drift",
    "nonfinite_tokens",
)
# With fewer requests for the average expert in an interval, chance alone leaves some with almost none.
_LEAST_MEAN_LOAD = 32
# The balance loss pushes a healthy layer's centred product a little below zero, when the load is nearly even.
_LEAST_IMBALANCE = 1.2
_DRIFT_SHARE = 0.25  # of the centred product's threshold, which is enough while imbalance grows

_LEND = " With capacity.policy=rank, capacity.overflow=lend drops nothing and keeps the same buffers."
_EVIDENCE = {
    "gerrymandering": "The centred product is {centred_product:.3f}, so the balance loss reads better than balanced, "
    "while max/mean load is {imbalance:.2f} (at best {best:.2f}); never-selected experts hold "
    "{never_selected_mass:.1%} of the soft mass, and the top-K margin is {margin:.2g}.",
    "dying_experts": "{starved_experts:.0f} of {experts} experts get under a tenth of the mean load, and "
    "{dead_experts:.0f} get none.",
    "sustained_drops": "Capacity drops {drop_rate:.1%} of routes, from {tokens_losing_any:.1%} of tokens; the hottest "
    "rank is asked for {requested_rank_imbalance:.2f} times the mean.",
    "oscillating_bias": "{bias_reversals:.0%} of bias moves reverse the one before, and loads swing by "
    "{load_swing:.0%} of the mean from step to step.",
    "nonfinite_scores": "{nonfinite_tokens:.0f} tokens have scores that are NaN or infinite.",
}


class Alarm:
    """Each fault has a counter in each layer, which goes up in steps that meet its condition and down in the others.

    The alarm fires when the counter reaches `patience`, and again only after it has fallen to zero.
    """

    def __init__(self, layers: Sequence[Layer], thresholds: Thresholds | None = None) -> None:
        self.layers, self.thresholds = tuple(layers), thresholds or Thresholds()
        self._experts = np.array([layer.num_experts for layer in layers])
        self._hashed = np.array([layer.hashed for layer in layers], bool)
        self._counters = {kind: np.zeros(len(layers)) for kind in get_args(Kind)}
        self._raised = {kind: np.zeros(len(layers), bool) for kind in get_args(Kind)}
        self._smooth, self._best = np.full((2, len(layers)), np.nan)  # imbalance, and the lowest that it has been
        # Which terms each layer trains on. The recorded losses tell, whichever host or schedule sets them.
        self._has_term = np.zeros((len(layers), len(TERMS)), bool)
        self._step = 0
        self._metrics: dict[str, np.ndarray] = {}  # of the last interval

    def replay(self, record: RoutingRecord) -> list[Finding]:
        """Take in a whole record. Returns what would have fired."""
        columns = np.array(record["metrics"][:, :, [record.metric_names.index(name) for name in _READS]])
        findings = []
        for index, metrics in enumerate(columns):
            interval = {name: record[name][index] for name in ARRAYS}
            findings += self.update(interval | dict(zip(_READS, metrics.T, strict=True)))
        return findings

    def update(self, interval: Any) -> list[Finding]:
        """Take in the next `Interval`. Returns the faults that begin with it."""
        length, limits = int(interval["lengths"]), self.thresholds
        self._step, self._metrics = int(interval["steps"]), {name: interval[name] for name in _READS}
        # Scores that are not finite make every loss NaN, which otherwise means that it is off.
        unknown = self._metrics["nonfinite_tokens"][:, None] > 0
        self._has_term = np.where(unknown, self._has_term, interval["weighted_losses"] > 0)
        self._follow_imbalance(length)
        findings = []
        for kind, holds in self._conditions(interval["requested_by_place"].sum(1)).items():
            patience = 1 if kind == "nonfinite_scores" else limits.patience
            counter = np.clip(self._counters[kind] + np.where(holds, length, -length), 0, 2 * patience)
            firing = (counter >= patience) & ~self._raised[kind]
            self._counters[kind], self._raised[kind] = counter, (self._raised[kind] | firing) & (counter > 0)
            findings += self._findings(kind, firing)
        return findings

    def lasting(self) -> list[Finding]:
        """The faults whose counter is still at `patience` or above, with the last interval's evidence."""
        kinds = [kind for kind in self._counters if kind != "nonfinite_scores"]
        return [x for kind in kinds for x in self._findings(kind, self._counters[kind] >= self.thresholds.patience)]

    def save_thresholds(self, folder: str | os.PathLike[str]) -> None:
        """Beside the routing files, so that the report applies the same ones."""
        write_text(Path(folder).expanduser() / _THRESHOLDS_FILE, json.dumps(dataclasses.asdict(self.thresholds)) + "\n")

    @property
    def _has_balance_loss(self) -> np.ndarray:
        return np.delete(self._has_term, TERMS.index("z"), axis=1).sum(1) > 0

    def _follow_imbalance(self, length: int) -> None:
        imbalance = self._metrics["imbalance"]
        moved = self._smooth + min(1, length / self.thresholds.patience) * (imbalance - self._smooth)
        self._smooth = np.where(np.isnan(moved), np.fmin(self._smooth, imbalance), moved)
        self._best = np.fmin(self._best, self._smooth)

    def _conditions(self, routes: np.ndarray) -> dict[str, np.ndarray]:
        limits, metrics = self.thresholds, self._metrics
        centred, biased = metrics["centred_product"], metrics["bias_range"] > 0
        settled = self._step > limits.warmup  # A new router starves experts and overflows ranks, and then recovers.
        # A bias works by sending load against the scores. With one, only growing imbalance under a loss is a fault.
        opposed = (centred < -limits.centred_product) & (metrics["imbalance"] > _LEAST_IMBALANCE) & ~biased
        growing = self._smooth > limits.imbalance_growth * self._best
        drifting = (centred < -_DRIFT_SHARE * limits.centred_product) & growing & (self._has_balance_loss | ~biased)
        starving = (metrics["starved_experts"] >= limits.starved_share * self._experts) | (metrics["dead_experts"] > 0)
        swinging = (metrics["load_swing"] > limits.load_swing) & (metrics["bias_reversals"] > 0.5)
        return {
            "gerrymandering": (opposed | (drifting & settled)) & ~self._hashed,  # Its scores select nothing.
            "dying_experts": starving & (routes >= _LEAST_MEAN_LOAD * self._experts) & settled,
            "sustained_drops": (metrics["drop_rate"] > limits.drop_rate) & settled,
            "oscillating_bias": swinging & settled,
            "nonfinite_scores": metrics["nonfinite_tokens"] > 0,
        }

    def _findings(self, kind: str, chosen: np.ndarray) -> list[Finding]:
        findings = []
        for index in np.flatnonzero(chosen).tolist() if kind not in self.thresholds.ignore else ():
            values = {name: column[index] for name, column in self._metrics.items()}
            evidence = _EVIDENCE[kind].format(**values, best=self._best[index], experts=self._experts[index])
            advice = self._advice(kind, index, values)
            findings.append(Finding(self._step, self.layers[index].name, kind, evidence, advice))
        return findings

    def _advice(self, kind: str, index: int, values: Mapping[str, float]) -> str:
        """It never tells a layer to lower what is off, or to turn on what is on."""
        has_loss = self._has_balance_loss[index]
        if values["bias_drift"] > 0 or not np.isnan(values["bias_reversals"]):
            by_bias = "raise the bias rate"
        else:
            by_bias = "let the bias move again" if values["bias_range"] > 0 else "turn on the bias controller"
        stronger = by_bias
        if values["centred_product"] > 0:  # Otherwise the balance loss does not see the imbalance.
            stronger += ", or raise the balance coefficient" if has_loss else ", or add a balance loss"
        if self.layers[index].hashed:
            stronger = "spread the frequent token ids evenly over the experts in the layer's tid2eid"
        if kind == "gerrymandering" and has_loss:
            return f"Branch from an earlier checkpoint with a tenth of the balance coefficient, and {by_bias}."
        if kind == "gerrymandering":
            return f"No balance loss is recorded here. If your loop adds its own, weaken that; otherwise {by_bias}."
        if kind == "dying_experts":
            return f"To bring them back, {stronger}."
        if kind == "sustained_drops":
            factor = f" from {self.layers[index].factor:g}" if self.layers[index].factor else ""
            lend = "" if self.layers[index].ranks == 1 else _LEND
            fixes = f"Raise the capacity factor{factor} (moe-plugin plan RUN finds one), or go dropless."
            return f"{fixes} To even out the load, {stronger}.{lend}"
        if kind == "oscillating_bias":
            return "Lower the bias rate."
        z_loss = "a stronger" if self._has_term[index, TERMS.index("z")] else "a"
        return (
            f"Resume from the last checkpoint with a lower learning rate or {z_loss} router z-loss, and check this "
            "layer's input."
        )


def read_thresholds(folder: Path) -> Thresholds:
    """Those of the run whose routing files are in `folder`. Release 0.1 stored none, and gets the defaults."""
    file = folder / _THRESHOLDS_FILE
    try:
        return build(Thresholds, json.loads(file.read_bytes())) if file.exists() else Thresholds()
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ConfigError(f"{str(file)!r} cannot be read ({error}); delete it to use the default thresholds.") from None
