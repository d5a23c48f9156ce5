"""A run's routing in words: its problems, and answers to the main questions about it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from moe_plugin.diagnostics.files import Finding
from moe_plugin_recipes.report.history import quietly
from moe_plugin_recipes.report.run import Run

FEWEST_INTERVALS = 5  # for a trend
RISE = 1.2  # This only words a trend. What counts as a problem is up to `moe_plugin.diagnostics.alarm`.


@dataclass(frozen=True)
class Problem:
    kind: str  # as the alarm names it
    title: str
    evidence: str
    advice: str


@dataclass(frozen=True)
class Verdict:
    status: str  # healthy, attention, early or no_routing
    headline: str
    problems: tuple[Problem, ...]
    admitted: str
    bottlenecks: str
    balance: str
    steps: tuple[int, int]
    early: dict[str, float | None]  # `FIGURES` in the run's second tenth
    late: dict[str, float | None]  # and in its last


# Each is a mean over steps, and then the given function of the layers.
FIGURES: dict[str, Callable[[np.ndarray], Any]] = {
    "loss": np.nanmean,
    "balance_loss": np.nanmean,
    "imbalance": np.nanmax,
    "requested_rank_imbalance": np.nanmax,
    "drop_rate": np.nanmean,
    "tokens_losing_any": np.nanmean,
    "tokens_losing_all": np.nanmean,
    "weight_removed": np.nanmean,
    "starved_experts": np.nanmax,
}
_TITLES = {
    "nonfinite_scores": "non-finite scores",
    "gerrymandering": "Token Gerrymandering",
    "dying_experts": "dying experts",
    "sustained_drops": "sustained drops",
    "oscillating_bias": "an oscillating bias",
}


def judge(run: Run | None) -> Verdict:
    if run is None:
        headline = "No routing was recorded: the model is dense or untrained, or the monitor was off."
        return Verdict("no_routing", headline, (), "", "", "", (0, 0), dict.fromkeys(FIGURES), dict.fromkeys(FIGURES))
    with quietly():
        early, late = (
            {name: float(across(run.over(name, points))) for name, across in FIGURES.items()}
            for points in (run.early, run.late)
        )
        lasting = [x for x in run.faults if run.intervals >= FEWEST_INTERVALS or x.kind == "nonfinite_scores"]
        problems = _problems(run, lasting)
        gamed = sum(finding.kind == "gerrymandering" for finding in lasting)
        answers = _admitted(run, late), _bottlenecks(run), _balance(run, early, late, gamed)
    if problems:
        status, headline = "attention", f"Needs attention: {_listed([problem.title for problem in problems])}."
    elif run.intervals < FEWEST_INTERVALS or math.isnan(late["imbalance"]):
        status, headline = "early", f"Too early to tell: no alarm so far, but only {run.steps[-1]:,} steps are logged."
    else:
        dropped = f"{_share(late['drop_rate'])} of routes are" if late["drop_rate"] > 0 else "no route is"
        status = "healthy"
        headline = (
            f"Routing looks healthy: no alarm. In the run's last tenth, {dropped} dropped, and the worst layer's "
            f"busiest expert gets {late['imbalance']:.2f}× the mean load."
        )
    known = [{k: v if math.isfinite(v) else None for k, v in figures.items()} for figures in (early, late)]
    return Verdict(status, headline, tuple(problems), *answers, (run.first_step, int(run.steps[-1])), *known)


def _problems(run: Run, lasting: list[Finding]) -> list[Problem]:
    """One of each kind: the alarm's if it fired, and else what its rules find at the run's end."""
    problems = []
    for kind in dict.fromkeys(finding.kind for finding in (*run.alarms, *lasting)):
        alarms = [alarm for alarm in run.alarms if alarm.kind == kind]
        findings = alarms or [finding for finding in lasting if finding.kind == kind]
        first, layers = findings[0], f"{len({finding.layer for finding in findings})} of {len(run.layers)} layers"
        if alarms:
            evidence = f"The alarm fired at step {first.step:,} in {first.layer}: {first.evidence}"
            evidence += f" It fired in {layers}, last at step {alarms[-1].step:,}." if len(alarms) > 1 else ""
        else:
            evidence = f"Seen in {layers}. For example, in {first.layer} at step {first.step:,}: {first.evidence}"
        problems.append(Problem(kind, _TITLES.get(kind, kind.replace("_", " ")), evidence, first.advice))
    return problems


def _admitted(run: Run, late: dict[str, float]) -> str:
    if run.drops is None:
        limited = [layer for layer in run.layers if layer.policy != "dropless"]
        if not limited:
            return "Dispatch is dropless: every requested route ran."
        fullest = np.nanmax(run.curves["buffer_use_worst"])
        use = f" The fullest buffer reached {_share(fullest)}." if math.isfinite(fullest) else ""
        return f"Capacity admitted every requested route.{use}"
    drops, rates = run.drops, np.nanmean(run.curves["drop_rate"], 1)
    text = (
        f"Capacity dropped {_share(drops.rate)} of all routes: {_share(np.nanmax(rates))} at its worst, near step "
        f"{run.steps[np.nanargmax(rates)]:,}, and {_share(late['drop_rate'])} in the last tenth."
    )
    if late["tokens_losing_any"] > 0:
        text += (
            f" There, {_share(late['tokens_losing_any'])} of tokens lost a route, {_share(late['tokens_losing_all'])} "
            f"lost all, and {_share(late['weight_removed'])} of the mixture weight was removed."
        )
    if len(drops.by_source) > 1 and np.nansum(drops.by_source) > 0:
        text += (
            f" Source rank {np.nanargmax(drops.by_source)} lost the most, {_share(np.nanmax(drops.by_source))}, and "
            f"rank {np.nanargmin(drops.by_source)} the least, {_share(np.nanmin(drops.by_source))}."
        )
    return text


def _bottlenecks(run: Run) -> str:
    load, batch = run.late_load[run.hottest], run.over("imbalance", run.late)[run.hottest]
    if not (np.isfinite(load).any() and math.isfinite(batch)):
        return "No load was measured in the run's last tenth."
    text = (
        f"In the last tenth, {run.layers[run.hottest].name} was the most uneven layer: a batch's busiest expert got "
        f"{batch:.2f}× the mean. Over that whole time, its expert {np.nanargmax(load)} got {np.nanmax(load):.2f}× and "
        f"expert {np.nanargmin(load)} got {np.nanmin(load):.2f}×."
    )
    ranks = np.nan_to_num(run.over("requested_rank_imbalance", run.late))
    if (layer := run.layers[ranks.argmax()]).ranks > 1:
        text += (
            f" A dispatch's hottest rank was asked for {ranks.max():.2f}× the mean in {layer.name}, where rank "
            f"{run.traffic[ranks.argmax()].sum(0).argmax()} was asked for the most."
        )
        experts, wait = (np.nansum(run.over(name, run.late)) for name in ("expert_ms", "wait_ms"))
        if experts > 0 and wait > 0:
            text += f" In a forward, ranks waited {wait:.3g} ms for each other, against {experts:.3g} ms in experts."
    return text


def _balance(run: Run, early: dict[str, float], late: dict[str, float], gamed: int) -> str:
    if run.intervals < FEWEST_INTERVALS or math.isnan(early["imbalance"] + late["imbalance"]):
        return "Too few intervals are measured to show a trend."
    change = late["imbalance"] / early["imbalance"]
    if gamed:
        answer = f"Only the surrogate: {gamed} of {len(run.layers)} layers have a balance loss below 1 on uneven load."
    elif change > RISE:
        lower = late["balance_loss"] < early["balance_loss"]
        answer = f"Balance got worse, {'although the balance loss fell' if lower else 'and the balance loss shows it'}."
    elif change < 0.95:
        answer = "Balance itself improved."
    elif late["balance_loss"] > RISE:
        answer = "Neither: load stayed uneven, and the balance loss shows it."
    else:
        answer = "Balance held about steady."
    text = (
        f"{answer} From the second tenth to the last, the worst layer's imbalance went from {early['imbalance']:.2f} "
        f"to {late['imbalance']:.2f}, and the mean balance loss from {early['balance_loss']:.3f} to "
        f"{late['balance_loss']:.3f}."
    )
    if math.isfinite(early["loss"] + late["loss"]):
        text += f" The task loss went from {early['loss']:.3f} to {late['loss']:.3f}."
    return text


def _share(value: float) -> str:
    return f"{100 * value:.3g}%" if value >= 1e-6 or not value else "under 0.0001%"


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
