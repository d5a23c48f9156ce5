"""A run's intervals as one sequence, reduced without loading any array whole."""

import contextlib
import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from moe_plugin import ConfigError
from moe_plugin.diagnostics.alarm import ARRAYS, Alarm, read_thresholds
from moe_plugin.diagnostics.files import Finding, RoutingRecord, read_routing
from moe_plugin.diagnostics.names import METRICS

MOST_BYTES = 2**27  # read from any one large array for one picture


class History:
    """Joins the parts that a resume under other settings set aside, as far back as the model stays the same."""

    def __init__(self, folder: Path) -> None:
        routing = folder / "routing" if (folder / "routing" / "header.json").is_file() else folder
        newest, self._thresholds = read_routing(routing), read_thresholds(routing)
        aside = [read_routing(header.parent) for header in routing.glob("until-step-*/header.json")]
        records = sorted(filter(len, aside), key=lambda record: record["steps"][-1], reverse=True)
        self.parts: list[tuple[RoutingRecord, int]] = []  # each with the number of its intervals that count
        before = math.inf
        pending = list(filter(len, [newest, *records]))
        while pending:
            # A resume cut its predecessor off at that very step. Longer parts may be those of an abandoned start.
            ends = [int(record["steps"][-1]) for record in pending]
            record = pending.pop(ends.index(int(before)) if before in ends else 0)
            if self.parts and _model(record) != _model(self.parts[0][0]):
                break
            if count := int((record["steps"] <= before).sum()):
                self.parts.insert(0, (record, count))
                before = int(record["steps"][0] - record["lengths"][0])
        if not self.parts:
            raise ConfigError(f"{str(folder)!r} has no whole logging interval yet; run this again after its first.")
        self.newest = self.parts[-1][0]
        self.layers = self.newest.layers
        self.steps, self.lengths = (
            np.concatenate([record[name][:count] for record, count in self.parts]) for name in ("steps", "lengths")
        )
        self.alarms = tuple(a for r, count in self.parts for a in r.alarms if a.step <= r["steps"][count - 1])
        self.thinned = False  # Whether any sum came from only some of its intervals.

    def __len__(self) -> int:
        return len(self.steps)

    def windows(self, most: int) -> list[range]:
        """Up to `most` runs of intervals, of nearly equal length."""
        edges = np.linspace(0, len(self), min(most, len(self)) + 1).round().astype(int).tolist()
        return [range(*ends) for ends in itertools.pairwise(edges)]

    def rows(self, name: str, intervals: Sequence[int] | np.ndarray, layer: int | None = None) -> np.ndarray:
        """`intervals` ascend. `metrics` come in the order of `METRICS`, whichever a file has."""
        pieces: list[np.ndarray] = []
        start, intervals = 0, np.asarray(intervals, np.int64)
        for record, count in self.parts:
            own = intervals[(intervals >= start) & (intervals < start + count)] - start
            start += count
            if len(own) or (record is self.newest and not pieces):
                piece = record[name][own] if layer is None else record[name][own, layer]
                pieces.append(_in_order(piece, record.metric_names) if name == "metrics" else piece)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def mean(self, rows: np.ndarray, window: range) -> np.ndarray:
        """Over the steps in which each value was measured."""
        weights = self.lengths[window.start : window.stop].astype(np.float32)
        measured = np.isfinite(rows)
        with quietly():
            return np.tensordot(weights, np.where(measured, rows, 0), 1) / np.tensordot(weights, measured, 1)

    def total(self, name: str, intervals: Sequence[int] | np.ndarray, share: float = 1) -> np.ndarray:
        """Summed over `intervals`; estimated from evenly spaced ones if they exceed their `share` of `MOST_BYTES`."""
        most = max(1, int(share * MOST_BYTES / self.newest[name][0].nbytes))
        chosen = np.asarray(intervals, np.int64)
        if len(chosen) > most:
            self.thinned = True
            chosen = chosen[((np.arange(most) + 0.5) * len(chosen) / most).astype(int)]
        return self.rows(name, chosen).sum(0, dtype=np.float64) * (len(intervals) / max(len(chosen), 1))

    def faults(self) -> list[Finding]:
        """What the alarm's rules find at the run's end, and any scores that were not finite.

        The end of a short run is all that there is to judge, so nothing waits for a warm-up, and `patience` is at most
        half the run.
        """
        patience = min(self._thresholds.patience, math.ceil(self.lengths.sum() / 2))
        alarm, fired = Alarm(self.layers, dataclasses.replace(self._thresholds, warmup=0, patience=patience)), []
        for window in self.windows(math.ceil(len(self) / 64)):
            arrays = {name: self.rows(name, window) for name in ARRAYS}
            for index, metrics in enumerate(self.rows("metrics", window)):
                interval = {name: rows[index] for name, rows in arrays.items()}
                fired += alarm.update(interval | dict(zip(METRICS, metrics.T, strict=True)))
        return [finding for finding in fired if finding.kind == "nonfinite_scores"] + alarm.lasting()

    def same_ranks_since(self) -> int:
        """The first interval from which arrays by rank can be added up."""
        ranks, start = [layer.ranks for layer in self.layers], len(self)
        for record, count in reversed(self.parts):
            if [layer.ranks for layer in record.layers] != ranks:
                break
            start -= count
        return start


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """NaN means not measured, so a mean of nothing is no cause for a warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def _model(record: RoutingRecord) -> list[tuple[str, int]]:
    return [(layer.name, layer.num_experts) for layer in record.layers]


def _in_order(metrics: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    if names == METRICS:
        return metrics
    missing = np.full(metrics.shape[:-1], np.nan, np.float32)
    return np.stack([metrics[..., names.index(name)] if name in names else missing for name in METRICS], -1)
