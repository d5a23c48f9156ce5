"""All ranks' counters → one logging interval's metrics, on the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from moe_plugin.diagnostics.files import Finding, Layer, row_types
from moe_plugin.diagnostics.names import BATCH, DISPATCH, EXTREMES, LENDING, METRICS, OUTER_TERMS, TERMS

STARVED_BELOW = 0.1  # of the mean load
Counters = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Interval:
    """One logging interval, the same on every rank.

    `interval[name]` is its row of one of the routing files' arrays, or one metric by layer.

    Attributes:
        layers: The watched layers.
        rows: Those rows, by name.
        findings: The alarms that fired in it.
    """

    layers: tuple[Layer, ...]
    rows: dict[str, Any]
    findings: list[Finding] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        return self.rows[name] if name in self.rows else self.rows["metrics"][:, METRICS.index(name)]

    def scalars(self, by_layer: bool = True) -> dict[str, float]:
        """For a logger: each metric over all layers and, if asked, for each. What was not measured is left out."""
        scalars = {"routing/alarms": float(len(self.findings))}
        for name, values in zip(METRICS, self["metrics"].T, strict=True):
            known = values[~np.isnan(values)]
            if len(known):
                worst = known.min() if name == "centred_product_worst" else known.max()
                overall = worst if name.endswith("_worst") else known.sum() if name in _SUMMED else known.mean()
                scalars[f"routing/{name}"] = overall
            if by_layer:
                scalars |= {f"routing/{x.name}/{name}": v for x, v in zip(self.layers, values, strict=True)}
        terms = {term: self[name] for term, name in OUTER_TERMS.items() if term == "task" or self[name]}
        for term, values in zip(TERMS, self["weighted_losses"].T, strict=True):
            if not np.isnan(values).all():
                terms[term] = np.nansum(values)
        scalars |= {f"objective/{name}": value for name, value in (terms | {"total": sum(terms.values())}).items()}
        return {name: float(value) for name, value in scalars.items() if not np.isnan(value)}


_SUMMED = ("dead_experts", "starved_experts", "nonfinite_tokens")


@np.errstate(divide="ignore", invalid="ignore")  # 0/0 is the NaN of "not measured".
def build_interval(
    layers: Sequence[Layer], counters: Sequence[Counters], step: int, length: int, losses: np.ndarray
) -> Interval:
    """`losses` holds each of `OUTER_TERMS` as a weighted sum and its weight."""
    types = row_types(layers)
    rows: dict[str, Any] = {name: np.zeros(kind.shape, kind.base) for name, kind in types.items()}
    sampled = [index for index, sums in enumerate(counters) if sums["sample"].any()]
    samples = np.zeros(len(sampled), types["samples"])
    samples["step"], samples["layer"] = step, sampled
    for place, index in enumerate(sampled):
        _put(samples["requested"][place], counters[index]["sample"][0])
        _put(samples["kept"][place], counters[index]["sample"][1])
    for index, (layer, sums) in enumerate(zip(layers, counters, strict=True)):
        metrics = _metrics(layer, sums, length)
        arrays = {name: sums[name] for name in ("requested", "dropped", "traffic", "dropped_by_source")} | {
            "metrics": np.array([metrics[name] for name in METRICS]),
            "losses": sums["terms"][1] / sums["terms"][0],
            "weighted_losses": sums["terms"][2] / sums["terms"][0],
            "soft_mass": sums["mass"] / sums["tokens"][0],
            "bias": sums["bias"][1],
            "requested_by_place": sums["places"][0],
            "dropped_by_place": sums["places"][1],
        }
        for name, values in arrays.items():
            _put(rows[name][index], values)
    for name, (total, weight) in zip(OUTER_TERMS.values(), losses, strict=True):
        rows[name] = total / weight if weight or name == "loss" else 0.0
    return Interval(tuple(layers), rows | {"steps": step, "lengths": length, "samples": samples})


def _put(target: np.ndarray, values: np.ndarray) -> None:
    target[tuple(map(slice, values.shape))] = values


def _metrics(layer: Layer, sums: Counters, length: int) -> dict[str, float]:
    tokens, margin, sum_p2, sum_r2, nonfinite = sums["tokens"]
    losing_any, losing_all, lost_weight, weight = sums["lost"]
    requested, (first_bias, bias) = sums["requested"], sums["bias"]
    counted = 1 if tokens else np.nan
    worst = sums["extremes"].max(0)
    worst[np.isinf(worst)] = np.nan
    worst[EXTREMES.index("centred_product")] *= -1
    return {
        **dict(zip(BATCH, sums["batches"][1:] / sums["batches"][0], strict=True)),
        **dict(zip(DISPATCH, sums["dispatches"][1:] / sums["dispatches"][0], strict=True)),
        **dict(zip(LENDING, sums["loans"][1:] / sums["loans"][0], strict=True)),
        **{f"{name}_worst": value for name, value in zip(EXTREMES, worst, strict=True)},
        "margin": margin / tokens if layer.top_k < layer.num_experts else np.nan,
        "sum_p2": sum_p2 / tokens,
        "variance_ratio": sums["widths"][0] * sum_r2 / tokens + sums["widths"][1],
        "tokens_losing_any": losing_any / tokens,
        "tokens_losing_all": losing_all / tokens,
        "drop_rate": sums["dropped"].sum() / requested.sum(),
        "weight_removed": lost_weight / weight if weight else 0 * counted,
        "dead_experts": (requested == 0).sum() * counted,
        "dead_mass": sums["mass"][requested == 0].sum() / tokens,
        "starved_experts": (requested < STARVED_BELOW * requested.mean()).sum() * counted,
        "nonfinite_tokens": nonfinite,
        "bias_range": bias.max() - bias.min(),
        "bias_drift": np.abs(bias - first_bias).max() / length,
        "bias_reversals": sums["moves"][1] / sums["moves"][0],
        "load_swing": np.sqrt(np.maximum(-sums["swing"][1] / sums["swing"][0], 0)),
        **dict(zip(("expert_ms", "dispatch_ms", "wait_ms"), _times(sums["times"]), strict=True)),
    }


def _times(times: np.ndarray) -> tuple[float, float, float]:
    """Milliseconds in the experts, in communication, and in waiting for other ranks.

    The last rank to reach a collective does not wait, so a group's shortest time is that of the communication alone.
    """
    times = times[times[:, 0] > 0]
    if not len(times):
        return np.nan, np.nan, np.nan
    groups, member = np.unique(times[:, 0], return_inverse=True)
    exchanges, least = times[:, [1, 3]], np.full((len(groups), 2), np.inf)
    np.minimum.at(least, member, exchanges)
    return times[:, 2].max(), least.sum(1).mean(), (exchanges - least[member]).sum(1).mean()
