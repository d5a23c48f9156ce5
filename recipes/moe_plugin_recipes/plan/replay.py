"""Everything that `plan RUN` says, as plain values: what other capacities would have dropped of the same requests."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from moe_plugin.diagnostics.files import RoutingRecord
from moe_plugin_recipes.plan.lending import Machine, lending
from moe_plugin_recipes.plan.samples import BUILT_IN, LayerSamples, Setting, draw_samples

FACTORS = (1.0, 1.1, 1.25, 1.5, 2.0)
ORDERS = ("tail", "fair")
_STEPS_IN_ONE = 100  # Factors are searched in hundredths.


def replay(
    record: RoutingRecord,
    factors: Sequence[float] | None = None,
    policies: Sequence[str] | None = None,
    target: float = 0.001,
    from_step: int = 0,
    samples: int = 4000,
    **machine: Any,
) -> dict[str, Any]:
    drawn, available = draw_samples(record, from_step, samples)
    own = list(dict.fromkeys(Setting.of(part.layer) for part in drawn))
    if factors is None:
        factors = [*FACTORS, *(part.layer.factor for part in drawn if part.layer.factor)]
    if policies is None:
        policies = [*BUILT_IN, *(setting.policy for setting in own if setting.policy != "megatron")]
    limited = [policy for policy in dict.fromkeys(policies) if policy != "dropless"]
    settings = [Setting(p, order, factor) for p in limited for order in ORDERS for factor in sorted(set(factors))]
    settings = list(dict.fromkeys([*settings, *own, Setting("dropless")]))
    lent = any(part.layer.overflow == "lend" for part in drawn)
    return {
        "dispatches": sum(len(part.requested) for part in drawn),
        "recorded_dispatches": available,
        "layers": [layer.name for layer in record.layers],
        "logged": _logged(record, drawn, from_step),
        "settings": [_outcome(record, drawn, setting) | {"own": own == [setting] and not lent} for setting in settings],
        "target": target,
        "smallest": [_smallest(drawn, Setting(policy, own[0].order), target) for policy in limited],
        "lending": lending(drawn, factors, Machine(**machine)),
        "notes": _notes(record, drawn),
    }


def _logged(record: RoutingRecord, drawn: list[LayerSamples], from_step: int) -> dict[str, Any]:
    """The samples as they ran, beside their replay and beside all dispatches of the same steps."""
    requested = sum(int(part.requested.sum()) for part in drawn)
    kept = differing = 0
    for part in drawn:
        again = np.concatenate([kept for _, kept in part.replayed(Setting.of(part.layer))])
        kept, differing = kept + int(again.sum()), differing + int((again != part.kept).any((1, 2)).sum())
    later = record["steps"] >= from_step
    rates = np.ma.masked_invalid(record["drop_rate"][later])
    weights = np.broadcast_to(record["lengths"][later, None], rates.shape)
    return {
        "steps": [int(record["steps"][later][0] - record["lengths"][later][0] + 1), int(record["steps"][-1])],
        "drop_rate": float(_ratio(requested - sum(int(part.kept.sum()) for part in drawn), requested)),
        "replayed_drop_rate": float(_ratio(requested - kept, requested)),
        "differing_dispatches": differing,
        "unsampled_drop_rate": float(np.ma.average(rates, weights=weights)) if rates.count() else None,
    }


def _outcome(record: RoutingRecord, drawn: list[LayerSamples], setting: Setting) -> dict[str, Any]:
    ranks, experts = record.samples.dtype["requested"].shape
    # Requested routes, then dropped ones.
    by_expert, by_source = np.zeros((2, len(record.layers), experts), np.int64), np.zeros((2, ranks), np.int64)
    rates, reserved = [], 0
    for part in drawn:
        reserved += len(part.requested) * part.layer.ranks * part.rows(setting)
        for requested, kept in part.replayed(setting):
            lost = requested - kept
            for kind, counts in enumerate((requested, lost)):
                by_expert[kind, part.index, : part.layer.num_experts] += counts.sum((0, 1))
                by_source[kind, : part.layer.ranks] += counts.sum((0, 2))
            rates.append(_ratio(lost.sum((1, 2)), requested.sum((1, 2))))
    (requested_routes, dropped_routes), dispatches = by_source.sum(1).tolist(), np.concatenate(rates)
    by_layer = by_expert.sum(2)
    return dataclasses.asdict(setting) | {
        "rows": max(part.rows(setting) for part in drawn),
        "requested": requested_routes,
        "dropped": dropped_routes,
        "drop_rate": float(_ratio(dropped_routes, requested_routes)),
        "buffer_use": (requested_routes - dropped_routes) / reserved,
        "dispatches_dropping": float((dispatches > 0).mean()),
        "worst_dispatch": float(dispatches.max()),
        "worst_expert": float(_ratio(by_expert[1], by_expert[0]).max()),
        "by_layer": [lost / asked if asked else None for asked, lost in by_layer.T.tolist()],
        "by_source": _ratio(by_source[1], by_source[0]).tolist(),
        "by_expert": _ratio(by_expert[1].sum(0), by_expert[0].sum(0)).tolist(),
    }


def _smallest(drawn: list[LayerSamples], setting: Setting, target: float) -> dict[str, Any]:
    """By bisection, since a larger budget never drops more. The factor is None if no budget is enough."""
    requested = sum(int(part.requested.sum()) for part in drawn)

    def at(hundredths: int) -> Setting:
        return dataclasses.replace(setting, factor=hundredths / _STEPS_IN_ONE)

    def rate(hundredths: int) -> float:
        kept = sum(int(kept.sum()) for part in drawn for _, kept in part.replayed(at(hundredths)))
        return float(_ratio(requested - kept, requested))

    # At a factor of N, any one expert can take every route.
    enough, limit = 2 * _STEPS_IN_ONE, _STEPS_IN_ONE * max(part.layer.num_experts for part in drawn)
    while rate(enough) > target:
        if enough >= limit:
            return {"policy": setting.policy, "factor": None, "rows": None, "drop_rate": rate(enough)}
        enough *= 2
    least = bisect.bisect_left(range(enough), True, lo=1, key=lambda hundredths: rate(hundredths) <= target)
    rows = max(part.rows(at(least)) for part in drawn)
    return {"policy": setting.policy, "factor": at(least).factor, "rows": rows, "drop_rate": rate(least)}


def _notes(record: RoutingRecord, drawn: list[LayerSamples]) -> list[str]:
    notes = []
    if all(part.layer.ranks == 1 for part in drawn):
        notes.append("The run had one expert rank, where the rank policy never drops at a factor of 1 or more.")
    if any(part.layer.max_tokens is None for part in drawn):
        notes.append("The run set no capacity.max_tokens, so budgets come from its largest sampled microbatch.")
    if unseen := len(record.layers) - len(drawn):
        notes.append(f"{unseen} of {len(record.layers)} layers have no dispatch among these.")
    return notes


def _ratio(part: Any, whole: Any) -> Any:
    return part / np.maximum(whole, 1)
