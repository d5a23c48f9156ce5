"""An evaluation's results, and `evaluation.json`, which passes them to the report. This needs no PyTorch.

`evaluation.json` and `moe-plugin eval --json` hold one object:

- `version`, `weights`: the format, 1, and the checkpoint or import.
- `data`, `tokens`: the path, or `all` for a blend, and the number of predicted tokens.
- `loss`, `perplexity`: cross-entropy in nats, and its exponential.
- `layers`: for each MoE layer, the `requested` routes by expert, and their `imbalance`, `cv`, `entropy_deficit`,
  `starved_experts` and `dead_experts`. These are the monitor's metrics, taken over all tokens at once.
- `paths`: with several paths, the fields from `data` to `layers` for each.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from moe_plugin import ConfigError
from moe_plugin.diagnostics.interval import STARVED_BELOW

VERSION = 1
FILE = "evaluation.json"


@dataclass(frozen=True)
class Measurement:
    """Of one path, or of the blend of all."""

    name: str
    tokens: int
    loss: float  # cross-entropy in nats
    requested: dict[str, list[int]]  # layer → requested routes by expert; empty for a dense model

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))  # The limit keeps it a float.

    def as_json(self) -> dict[str, Any]:
        layers = {name: layer_metrics(counts) | {"requested": counts} for name, counts in self.requested.items()}
        figures = {"tokens": self.tokens, "loss": self.loss, "perplexity": self.perplexity}
        return {"data": self.name, **figures, "layers": layers}


@dataclass(frozen=True)
class Evaluation:
    weights: str  # the checkpoint or import
    overall: Measurement
    paths: tuple[Measurement, ...]  # empty unless there are several

    def as_json(self) -> dict[str, Any]:
        paths = [path.as_json() for path in self.paths]
        return {"version": VERSION, "weights": self.weights, **self.overall.as_json(), "paths": paths}


def layer_metrics(requested: Sequence[int]) -> dict[str, float]:
    """The monitor's metrics of these names, over all evaluated tokens at once."""
    load = np.array(requested) / np.mean(requested)
    used = load[load > 0] / len(load)
    return {
        "imbalance": float(load.max()),
        "cv": float(load.std()),
        "entropy_deficit": float(1 + used @ np.log(used) / math.log(len(load))) if len(load) > 1 else 0.0,
        "starved_experts": int((load < STARVED_BELOW).sum()),
        "dead_experts": int((load == 0).sum()),
    }


def read_evaluation(folder: Path) -> Evaluation | None:
    file = folder / FILE
    if not file.exists():
        return None
    try:
        stored = json.loads(file.read_bytes())
        if (version := stored["version"]) == VERSION:
            overall, paths = _measurement(stored), tuple(map(_measurement, stored["paths"]))
            shapes = [{layer: len(counts) for layer, counts in x.requested.items()} for x in (overall, *paths)]
            if any(shape != shapes[0] for shape in shapes) or len(set(shapes[0].values())) > 1:
                raise ValueError("the layers differ")
            return Evaluation(str(stored["weights"]), overall, paths)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise ConfigError(f"{str(file)!r} is not an evaluation; delete it, or run moe-plugin eval again.") from None
    raise ConfigError(f"{str(file)!r} has format version {version}; upgrade moe-plugin to read it.")


def _measurement(stored: dict[str, Any]) -> Measurement:
    requested = {name: list(map(int, layer["requested"])) for name, layer in stored["layers"].items()}
    return Measurement(str(stored["data"]), int(stored["tokens"]), float(stored["loss"]), requested)
