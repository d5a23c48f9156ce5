"""What the page shows of one run. Its size does not depend on the run's length."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moe_plugin.diagnostics.names import METRICS, OUTER_TERMS, TERMS
from moe_plugin_recipes.report.history import History, quietly

POINTS = 300
FRAMES = 6
TENTHS = 10


@dataclass(frozen=True)
class Drops:
    """Shares of the requested routes over the whole run; NaN where there were none."""

    rate: float
    by_layer_and_expert: np.ndarray  # [L,N]
    by_expert: np.ndarray  # [N]
    by_source: np.ndarray  # [R]
    by_place: np.ndarray  # [B]


@dataclass(frozen=True)
class Frame:
    first: int  # steps
    last: int
    load: np.ndarray  # [L,N] requested routes over their layer's mean


class Run:
    """`curves[name]` is `[P,L]` for a metric or a loss term, and `[P]` for the task's losses."""

    def __init__(self, name: str, folder: Path) -> None:
        history = History(folder)
        self.name, self.folder, self.layers, self.alarms = name, folder, history.layers, history.alarms
        self.intervals, self.first_step = len(history), int(history.steps[0] - history.lengths[0] + 1)
        self._history, windows = history, history.windows(POINTS)
        self.steps = history.steps[[window[-1] for window in windows]]
        self.lengths = np.array([history.lengths[window.start : window.stop].sum() for window in windows])
        with quietly():
            self.curves, dropping = self._curves(windows)
            # The early tenth is the second, which leaves out the start's transient.
            self.tenths = np.array_split(np.arange(len(windows)), min(TENTHS, len(windows)))
            self.early, self.late = self.tenths[1 if len(self.tenths) > 2 else 0], self.tenths[-1]
            late, by_rank = range(windows[self.late[0]].start, len(history)), history.same_ranks_since()
            self.late_requested = history.total("requested", late)  # [L,N]
            self.late_load = self._over_mean(self.late_requested)
            self.late_soft = self._over_mean(history.total("soft_mass", late))
            self.traffic = history.total("traffic", late[max(0, by_rank - late.start) :])  # [L,R,R]
            self.frames = [self._frame(window) for window in history.windows(FRAMES)]
            self.hottest = int(np.nan_to_num(self.over("imbalance", self.late)).argmax())
            self.hottest_load = self._layer_load(windows, self.hottest)  # [P,N]
            self.drops = self._drops(dropping, by_rank) if len(dropping) else None
        self.faults = history.faults()
        self.thinned = history.thinned
        self.logged = read_step_log(folder / "metrics.jsonl")

    def over(self, name: str, points: np.ndarray) -> np.ndarray:
        """A curve's mean over the steps of some of its `points`."""
        values = self.curves[name][points]
        with quietly():
            return self.lengths[points] @ np.nan_to_num(values) / (self.lengths[points] @ np.isfinite(values))

    def span(self, points: np.ndarray) -> tuple[int, int]:
        return int(self.steps[points[0]] - self.lengths[points[0]] + 1), int(self.steps[points[-1]])

    def _curves(self, windows: list[range]) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Every interval is read, so no spike is missed. Also gives the intervals that dropped a route."""
        history, points, dropping = self._history, [], []
        for window in windows:
            metrics = history.rows("metrics", window)
            point = dict(zip(METRICS, history.mean(metrics, window).T, strict=True))
            for column, name in enumerate(METRICS):
                if name.endswith("_worst") or name == "nonfinite_tokens":
                    extreme = np.fmin if name == "centred_product_worst" else np.fmax
                    point[name] = extreme.reduce(metrics[:, :, column])
            dropping.append(window.start + np.flatnonzero((metrics[:, :, METRICS.index("drop_rate")] > 0).any(1)))
            weighted = history.mean(history.rows("weighted_losses", window), window)
            point |= {f"weighted_{term}": values for term, values in zip(TERMS, weighted.T, strict=True)}
            points.append(point | {n: history.mean(history.rows(n, window), window) for n in OUTER_TERMS.values()})
        curves = {name: np.array([point[name] for point in points], np.float64) for name in points[0]}
        return curves | {"balance_loss": 1 + curves["centred_product"]}, np.concatenate(dropping)

    def _over_mean(self, amounts: np.ndarray) -> np.ndarray:
        experts = np.array([layer.num_experts for layer in self.layers])[:, None]
        ratio = amounts * experts / amounts.sum(1, keepdims=True)
        return np.where(np.arange(amounts.shape[1]) < experts, ratio, np.nan)

    def _frame(self, window: range) -> Frame:
        history = self._history
        first, last = history.steps[window[0]] - history.lengths[window[0]] + 1, history.steps[window[-1]]
        return Frame(int(first), int(last), self._over_mean(history.total("requested", window, 1 / FRAMES)))

    def _layer_load(self, windows: list[range], layer: int) -> np.ndarray:
        # A few intervals of each window: one layer's counts lie scattered over the whole file.
        picks = [window[:: math.ceil(len(window) / 4)] for window in windows]
        self._history.thinned |= sum(map(len, picks)) < self.intervals
        counts = np.array([self._history.rows("requested", pick, layer).sum(0) for pick in picks])
        counts = counts[:, : self.layers[layer].num_experts]
        return counts / counts.mean(1, keepdims=True)

    def _drops(self, dropping: np.ndarray, by_rank: int) -> Drops:
        history, everything = self._history, range(self.intervals)
        dropped, requested = history.total("dropped", dropping), history.total("requested", everything)
        by_source = history.total("dropped_by_source", dropping[dropping >= by_rank]).sum(0)
        by_place = history.total("dropped_by_place", dropping).sum(0)
        return Drops(
            float(np.nanmean(self.over("drop_rate", np.arange(len(self.steps))))),
            dropped / requested,
            dropped.sum(0) / requested.sum(0),
            by_source / history.total("traffic", everything[by_rank:]).sum((0, 2)),
            by_place / history.total("requested_by_place", everything).sum(0),
        )


def read_step_log(path: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Steps and values of what only a recipe's `metrics.jsonl` has. Any line may be torn, or someone else's."""
    series: dict[str, list[tuple[float, float]]] = {"loss": [], "val_loss": [], "tokens_per_s": []}
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        try:
            row = json.loads(line)
            for name, pairs in series.items():
                if row.get(name) is not None:
                    pairs.append((float(row["step"]), float(row[name])))
        except (ValueError, TypeError, KeyError, AttributeError):
            continue
    found = {}
    for name, pairs in series.items():
        if pairs:
            parts = np.array_split(np.array(pairs), min(POINTS, len(pairs)))
            # Held-out losses are not noisy, and the last one is quoted.
            points = np.array([part[-1] if name == "val_loss" else part.mean(0) for part in parts])
            found[name] = points[:, 0], points[:, 1]
    return found
