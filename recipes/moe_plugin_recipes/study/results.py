"""What a study hands back, and how figures over several seeds are printed."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

BySeed = dict[str, list[float]]  # metric → one value a seed


@dataclass(frozen=True)
class Result:
    values: dict[str, Any]  # what --json prints
    text: str
    figure: Figure


def by_seed(runs: Sequence[Mapping[str, float]]) -> BySeed:
    return {metric: [run[metric] for run in runs] for metric in runs[0]}


def summary(metrics: BySeed) -> dict[str, Any]:
    """Each metric's mean under its own name, and all its values under `by_seed`."""
    return {metric: statistics.fmean(values) for metric, values in metrics.items()} | {"by_seed": metrics}


def differences(values: Sequence[float], baseline: Sequence[float]) -> list[float]:
    """Seed by seed. Runs of one seed see the same batches, so this varies less than either does."""
    return [value - base for value, base in zip(values, baseline, strict=True)]


def spread(values: Sequence[float], digits: int = 3) -> str:
    """The mean ± the sample standard deviation, which one seed does not have."""
    mean = f"{statistics.fmean(values):z.{digits}f}"
    return f"{mean} ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else mean


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Aligned for a terminal, and valid as Markdown."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
