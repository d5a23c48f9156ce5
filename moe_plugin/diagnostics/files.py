"""The files in which a monitor records a run, version 1. Reading them needs NumPy, not PyTorch.

A recipe keeps them in `<run_dir>/routing/`. `header.json` has the version, each `Layer`, and the names along the
metric and term axes. Each array below is a file `<name>.bin` of raw little-endian rows, one for each logging interval.

The shapes are those of one row: L layers, M metrics, N experts, P ranks of an expert group, B parts of the sequence.
Where layers differ, N and P are the largest, and the rest is zero. Counts are sums over the interval and all ranks.

    steps               []        int64    optimizer steps finished at the interval's end; written last
    lengths             []        int64    optimizer steps in the interval
    loss                []        float32  mean task loss (cross-entropy); NaN if the loop gave none
    mtp_loss            []        float32  mean weighted loss of Megatron's multi-token prediction; 0 if none
    other_loss          []        float32  mean of the objective's further terms outside the MoE layers; 0 if none
    metrics             [L,M]     float32  in the header's order; NaN where not measured
    losses              [L,7]     float32  mean unscaled loss of each scope, and the z-loss; NaN where it is off
    weighted_losses     [L,7]     float32  the same times its coefficient. With the losses above: the objective
    requested           [L,N]     int64    requested routes by expert
    dropped             [L,N]     int64    dropped routes by expert; kept = requested − dropped
    soft_mass           [L,N]     float32  mean normalised score of each expert
    bias                [L,N]     float32  the selection bias at the interval's end
    traffic             [L,P,P]   float32  requested routes from a source (row) to a destination, over all groups
    dropped_by_source   [L,P]     int64    dropped routes by source; its requested ones are its row of `traffic`
    requested_by_place  [L,B]     int64    requested routes by position, in B equal parts of the sequence
    dropped_by_place    [L,B]     int64    dropped routes, likewise

`samples.bin` has records of one dispatch (a microbatch of each source of one expert group), for some layers in each
interval: `step` int64 (the interval's), `layer` int64 (an index), `requested` and `kept` `[P,N]` int32 by source and
expert. The layer's capacity settings turn the one into the other. `alarms.jsonl` has one `Finding` a line,
and `thresholds.json` the alarm's settings.

Files only grow, and whatever lies beyond the last entry of `steps` is ignored, so a live or killed run reads whole.
A resumed run cuts them back to its checkpoint. Arrays are mapped, not loaded: slice the large ones before use.
"""

import contextlib
import dataclasses
import json
import logging
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from moe_plugin.atomic import remove_drafts, write_text
from moe_plugin.diagnostics.names import LENDING, METRICS, POSITION_BINS, TERMS
from moe_plugin.errors import ConfigError, nearest

VERSION = 1


@dataclass(frozen=True)
class Layer:
    """One watched layer.

    Attributes:
        name: The layer's name in the metrics.
        num_experts, top_k: N and K.
        ranks: P, the ranks of its expert group.
        scope: The scope of the balance batches over which its balance metrics are computed.
        policy: A capacity policy's name, or `megatron` for Megatron's limit on each source's experts.
        factor, order, overflow: As in `Capacity`.
        max_tokens: The most tokens of one source, which pools its expert-tensor ranks.
        rows: The most routes that one destination keeps.
        hashed: Whether it is a hash layer, whose table alone decides the load.
    """

    name: str
    num_experts: int
    top_k: int
    ranks: int = 1
    scope: str = "local"
    policy: str = "dropless"
    factor: float | None = None
    order: str = "tail"
    max_tokens: int | None = None
    rows: int | None = None
    overflow: str = "drop"
    hashed: bool = False


@dataclass(frozen=True)
class Finding:
    """One alarm in one layer.

    Attributes:
        step: The step at which it fired.
        layer: The layer's name.
        kind: `gerrymandering`, `dying_experts`, `sustained_drops`, `oscillating_bias` or `nonfinite_scores`.
        evidence: What was measured, as a sentence.
        advice: What to try.
    """

    step: int
    layer: str
    kind: str
    evidence: str
    advice: str

    def __str__(self) -> str:
        return f"Step {self.step}, {self.layer}: {self.kind.replace('_', ' ')}. {self.evidence} {self.advice}"


@dataclass(frozen=True)
class RoutingRecord:
    """A run's routing files. `record[name]` is one of their arrays, or one metric as `[intervals, layers]`.

    Attributes:
        layers: The watched layers.
        metric_names: The names along the last axis of the `metrics` array.
        arrays: Every array by name, mapped from its file.
        samples: The sampled dispatches.
        alarms: Every alarm so far.
    """

    layers: tuple[Layer, ...]
    metric_names: tuple[str, ...]
    arrays: dict[str, np.ndarray]
    samples: np.ndarray
    alarms: tuple[Finding, ...]

    def __len__(self) -> int:
        return len(self.arrays["steps"])

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self.arrays:
            return self.arrays[name]
        if name not in self.metric_names:
            raise ConfigError(f"{name!r} is not recorded. {nearest(name, [*self.arrays, *self.metric_names])}")
        return np.array(self.arrays["metrics"][:, :, self.metric_names.index(name)])


def row_types(layers: Sequence[Layer], metrics: int = len(METRICS)) -> dict[str, np.dtype]:
    """The type of one row of each file. `steps` comes last, since writing it commits the interval."""
    count, experts, ranks = len(layers), max(x.num_experts for x in layers), max(x.ranks for x in layers)
    split = "<i4", (ranks, experts)
    types: dict[str, Any] = {
        "samples": [("step", "<i8"), ("layer", "<i8"), ("requested", *split), ("kept", *split)],
        "lengths": "<i8",
        "loss": "<f4",
        "mtp_loss": "<f4",
        "other_loss": "<f4",
        "metrics": ("<f4", (count, metrics)),
        "losses": ("<f4", (count, len(TERMS))),
        "weighted_losses": ("<f4", (count, len(TERMS))),
        "requested": ("<i8", (count, experts)),
        "dropped": ("<i8", (count, experts)),
        "soft_mass": ("<f4", (count, experts)),
        "bias": ("<f4", (count, experts)),
        "traffic": ("<f4", (count, ranks, ranks)),
        "dropped_by_source": ("<i8", (count, ranks)),
        "requested_by_place": ("<i8", (count, POSITION_BINS)),
        "dropped_by_place": ("<i8", (count, POSITION_BINS)),
        "steps": "<i8",
    }
    return {name: np.dtype(kind) for name, kind in types.items()}


def read_routing(folder: str | os.PathLike[str]) -> RoutingRecord:
    """The whole intervals in `folder`, or in its `routing` folder."""
    path = Path(folder).expanduser()
    path = path / "routing" if (path / "routing" / "header.json").is_file() else path
    layers, names = _read_header(path)
    types = row_types(layers, len(names))
    steps = _committed_steps(path)  # First, so that the others hold at least as much.
    arrays = {name: steps if name == "steps" else _mapped(path / f"{name}.bin", kind) for name, kind in types.items()}
    samples = arrays.pop("samples")
    whole = min(map(len, arrays.values()))
    last = int(steps[whole - 1]) if whole else -1
    samples, alarms = samples[: _count_until(samples["step"], last)], _read_alarms(path, last)
    return RoutingRecord(layers, names, {name: rows[:whole] for name, rows in arrays.items()}, samples, alarms)


class RoutingWriter:
    """Appends to `folder`, after forgetting whatever it holds beyond `step`.

    If the layers or their settings differ, or `step` is 0, the earlier files move to a folder `until-step-N` in it.
    Damaged ones move, uncut, to `damaged-N`: they must neither stop the training nor be lost.
    """

    def __init__(self, folder: str | os.PathLike[str], layers: Sequence[Layer], step: int = 0) -> None:
        self.path, self.types = Path(folder).expanduser(), row_types(layers)
        self._columns = len(METRICS)
        self.path.mkdir(parents=True, exist_ok=True)
        if (self.path / "header.json").exists() and (earlier := self._intact()) is not None:
            # Files from before lending existed go on without its metrics, which their layers do not have.
            same = earlier.layers == tuple(layers) and earlier.metric_names in (METRICS, METRICS[: -len(LENDING)])
            # Starting from 0 may be a resume that forgot to say so, which must not erase the run's history.
            if last := self._cut(earlier, step or 2**62):
                if same and step:
                    self._columns = len(earlier.metric_names)
                    return
                self._set_aside(f"until-step-{last}")
        for name in self._files:
            (self.path / name).write_bytes(b"")
        header = {"version": VERSION, "layers": list(map(dataclasses.asdict, layers)), "metrics": METRICS}
        self._replace("header.json", json.dumps(header | {"terms": TERMS}, indent=1) + "\n")

    def append(self, interval: Mapping[str, Any], findings: Sequence[Finding] = ()) -> None:
        """`interval` has one row of each array, and any number of `samples`."""
        rows = {name: np.asarray(interval[name], kind.base) for name, kind in self.types.items()}
        for name, row in rows.items():
            if name != "samples" and row.shape != self.types[name].shape:
                raise ConfigError(f"{name} has shape {row.shape}; give {self.types[name].shape}.")
        rows["metrics"] = rows["metrics"][:, : self._columns]
        if findings:
            with open(self.path / "alarms.jsonl", "a", encoding="utf-8") as lines:
                lines.write(_lines(findings))
        for name, row in rows.items():
            with open(self.path / f"{name}.bin", "ab") as file:
                file.write(row.tobytes())

    @property
    def _files(self) -> list[str]:
        return ["alarms.jsonl", *(f"{name}.bin" for name in self.types)]

    def _cut(self, record: RoutingRecord, step: int) -> int:
        """Returns the last step that stays, or 0."""
        whole = _count_until(record["steps"], step)
        last = int(record["steps"][whole - 1]) if whole else 0
        samples = _count_until(record.samples["step"], last)
        for name, kind in reversed(row_types(record.layers, len(record.metric_names)).items()):
            with open(self.path / f"{name}.bin", "ab") as file:
                file.truncate((samples if name == "samples" else whole) * kind.itemsize)
        self._replace("alarms.jsonl", _lines([finding for finding in record.alarms if finding.step <= last]))
        return last

    def _intact(self) -> RoutingRecord | None:
        with contextlib.suppress(ConfigError):
            record = read_routing(self.path)
            if len(record) == len(_committed_steps(self.path)):
                return record
        name = f"damaged-{len(list(self.path.glob('damaged-*'))) + 1}"
        self._set_aside(name)
        logging.getLogger("moe_plugin").warning("Routing files that cannot be read moved to %s.", self.path / name)
        return None

    def _set_aside(self, folder: str) -> None:
        (self.path / folder).mkdir(exist_ok=True)
        for name in (*self._files, "header.json"):
            with contextlib.suppress(FileNotFoundError):
                (self.path / name).replace(self.path / folder / name)

    def _replace(self, name: str, text: str) -> None:
        remove_drafts(self.path / name)
        write_text(self.path / name, text)


def _read_header(path: Path) -> tuple[tuple[Layer, ...], tuple[str, ...]]:
    try:
        header = json.loads((path / "header.json").read_bytes())
        if header["version"] == VERSION:
            layers, names = tuple(Layer(**layer) for layer in header["layers"]), tuple(header["metrics"])
            sizes = [size for layer in layers for size in (layer.num_experts, layer.top_k, layer.ranks)]
            if not (names and min(map(operator.index, sizes)) > 0):
                raise ValueError("a size is not positive")
            return layers, names
    except OSError:
        raise ConfigError(f"{str(path)!r} holds no routing record; give the folder of a monitored run.") from None
    except (ValueError, KeyError, TypeError):
        raise ConfigError(f"{str(path / 'header.json')!r} is not a routing header; give another folder.") from None
    raise ConfigError(f"{str(path)!r} has routing files of version {header['version']}; upgrade moe-plugin.")


def _mapped(path: Path, kind: np.dtype) -> np.ndarray:
    rows = path.stat().st_size // kind.itemsize if path.exists() else 0
    return np.memmap(path, kind.base, "r", shape=(rows, *kind.shape)) if rows else np.empty(0, kind)


def _committed_steps(path: Path) -> np.ndarray:
    """As far as they rise: a machine that crashes can leave zeros at the end of a file."""
    steps = np.array(_mapped(path / "steps.bin", np.dtype("<i8")))
    return steps[np.logical_and.accumulate(np.diff(steps, prepend=0) > 0)]


def _count_until(steps: np.ndarray, last: int) -> int:
    # From the end, which touches only the pages that are cut.
    count = len(steps)
    while count and steps[count - 1] > last:
        count -= 1
    return count


def _read_alarms(path: Path, last: int) -> tuple[Finding, ...]:
    file = path / "alarms.jsonl"
    lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []  # The last is empty, or torn.
    try:
        findings = [Finding(**json.loads(line)) for line in lines if line.strip()]
        return tuple(finding for finding in findings if finding.step <= last)
    except (ValueError, TypeError):
        raise ConfigError(f"{str(file)!r} has a line that is not an alarm; remove that line.") from None


def _lines(findings: Sequence[Finding]) -> str:
    return "".join(json.dumps(dataclasses.asdict(finding)) + "\n" for finding in findings)
