"""Finds routing faults in a run's metrics. It needs NumPy only, so it can also judge a run's files afterwards."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np

from moe_plugin.diagnostics.files import Finding, Layer, RoutingRecord
from moe_plugin.diagnostics.options import Kind, Thresholds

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
    "nonfinite_tokens",
)
# With fewer requests for the average expert in an interval, chance alone leaves some with almost none.
_LEAST_MEAN_LOAD = 32
# The balance loss pushes a healthy layer's centred product a little below zero, at a balance near perfect.
_LEAST_IMBALANCE = 1.2
_DRIFT_SHARE = 0.25  # of the centred product's threshold, which is enough while imbalance grows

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
_ADVICE = {
    "gerrymandering": "Branch from an earlier checkpoint with a tenth of the balance coefficient, or balance by bias.",
    "dying_experts": "Turn on the bias controller or raise its rate. Raise the balance coefficient only if the "
    "centred product is positive.",
    "sustained_drops": "Raise the capacity factor or go dropless, or strengthen balancing.",
    "oscillating_bias": "Lower the bias rate.",
    "nonfinite_scores": "Resume from the last checkpoint with a lower learning rate or a router z-loss, and check "
    "this layer's input.",
}


class Alarm:
    """A fault fires once it has held for `patience` more steps than it has not, and again only after it has cleared."""

    def __init__(self, layers: Sequence[Layer], thresholds: Thresholds | None = None) -> None:
        self.layers, self.thresholds = tuple(layers), thresholds or Thresholds()
        self._experts = np.array([layer.num_experts for layer in layers])
        self._held = {kind: np.zeros(len(layers)) for kind in get_args(Kind)}
        self._raised = {kind: np.zeros(len(layers), bool) for kind in get_args(Kind)}
        self._smooth, self._best = np.full((2, len(layers)), np.nan)  # imbalance, and the lowest that it has been

    def replay(self, record: RoutingRecord) -> list[Finding]:
        """Take in a whole record. Returns what would have fired."""
        columns = np.array(record["metrics"][:, :, [record.metric_names.index(name) for name in _READS]])
        rest = zip(record["steps"], record["lengths"], record["requested_by_place"], strict=True)
        findings = []
        for metrics, (step, length, places) in zip(columns, rest, strict=True):
            interval = {"steps": step, "lengths": length, "requested_by_place": places}
            findings += self.update(interval | dict(zip(_READS, metrics.T, strict=True)))
        return findings

    def update(self, interval: Any) -> list[Finding]:
        """Take in the next `Interval`. Returns the faults that begin with it."""
        step, length, limits = int(interval["steps"]), int(interval["lengths"]), self.thresholds
        metrics = {name: interval[name] for name in _READS}
        self._follow(metrics["imbalance"], length)
        findings = []
        for kind, holds in self._conditions(metrics, interval["requested_by_place"].sum(1), step).items():
            patience = 1 if kind == "nonfinite_scores" else limits.patience
            held = self._held[kind] = np.clip(self._held[kind] + np.where(holds, length, -length), 0, 2 * patience)
            firing = (held >= patience) & ~self._raised[kind]
            self._raised[kind] = (self._raised[kind] | firing) & (held > 0)
            if kind not in limits.ignore:
                findings += [self._finding(step, kind, int(index), metrics) for index in np.flatnonzero(firing)]
        return findings

    def _follow(self, imbalance: np.ndarray, length: int) -> None:
        moved = self._smooth + min(1, length / self.thresholds.patience) * (imbalance - self._smooth)
        self._smooth = np.where(np.isnan(moved), np.fmin(self._smooth, imbalance), moved)
        self._best = np.fmin(self._best, self._smooth)

    def _conditions(self, metrics: Mapping[str, np.ndarray], routes: np.ndarray, step: int) -> dict[str, np.ndarray]:
        limits, centred = self.thresholds, metrics["centred_product"]
        settled = step > limits.warmup  # A new router starves experts and overflows ranks, and then recovers.
        opposed = (centred < -limits.centred_product) & (metrics["imbalance"] > _LEAST_IMBALANCE)
        drifting = (centred < -_DRIFT_SHARE * limits.centred_product) & (
            self._smooth > limits.imbalance_growth * self._best
        )
        starving = (metrics["starved_experts"] >= limits.starved_share * self._experts) | (metrics["dead_experts"] > 0)
        return {
            "gerrymandering": opposed | (drifting & settled),
            "dying_experts": starving & (routes >= _LEAST_MEAN_LOAD * self._experts) & settled,
            "sustained_drops": (metrics["drop_rate"] > limits.drop_rate) & settled,
            "oscillating_bias": (metrics["load_swing"] > limits.load_swing)
            & (metrics["bias_reversals"] > 0.5)
            & settled,
            "nonfinite_scores": metrics["nonfinite_tokens"] > 0,
        }

    def _finding(self, step: int, kind: str, index: int, metrics: Mapping[str, np.ndarray]) -> Finding:
        values = {name: column[index] for name, column in metrics.items()}
        evidence = _EVIDENCE[kind].format(**values, best=self._best[index], experts=self._experts[index])
        return Finding(step, self.layers[index].name, kind, evidence, _ADVICE[kind])
