"""The merge study: each merge rule's scale at initialisation, against a dense MLP's.

It is shown beside the Olmo-core 3 report's measurements (Figure 70), and its predictions from the merge coefficients:
their width-weighted mean (Eq. 84) and the variance ratio (Eq. 85).
"""

import statistics

from matplotlib.figure import Figure
from tqdm import trange

from moe_plugin_recipes.study.figures import panels
from moe_plugin_recipes.study.memory import require_memory
from moe_plugin_recipes.study.merge_scales import RULES, Trial, backward_scales, forward_scales
from moe_plugin_recipes.study.results import BySeed, Result, by_seed, spread, summary, table
from moe_plugin_recipes.study.settings import Merge

# Figure 70, in the order of RULES. It is only ever shown beside the measurements.
PUBLISHED: dict[str, tuple[float, ...]] = {
    "output_rms": (1.016, 0.411, 0.205, 0.216),
    "input_grad_rms": (1.016, 0.410, 0.205, 0.216),
    "input_grad_rms_with_router": (1.054, 0.417, 0.208, 0.225),
    "routed_down_grad_rms": (1.000, 0.250, 0.125, 0.222),
    "shared_down_grad_rms": (1.000, 1.000, 0.500, 0.111),
    "cosine": (0.984, 0.812, 0.812, 0.970),
}
_PANELS = {
    "(a) Output RMS / dense": {"output_rms": ""},
    "(b) Input-gradient RMS / dense": {"input_grad_rms": "router fixed", "input_grad_rms_with_router": "with router"},
    "(c) Down-weight gradient RMS / olmo": {"routed_down_grad_rms": "routed", "shared_down_grad_rms": "shared"},
    "(d) Cosine to the dense output": {"cosine": ""},
}
_PREDICTED = ("output_rms", "input_grad_rms", "cosine", "mean_coefficient")


def run(settings: Merge) -> Result:
    full = Trial(settings.layer(shared_width=settings.shared_width), settings.init_std, settings.tokens)
    small = full.shrunk(settings.backward_hidden_size, settings.backward_tokens)
    require_memory(max(full.floats(settings.top_k), 2 * small.floats(settings.num_experts)), "the widths or the tokens")
    rules: dict[str, BySeed] = {rule: {} for rule in RULES}
    for measure, trial, seeds in (
        (forward_scales, full, settings.seeds),
        (backward_scales, small, settings.backward_seeds),
    ):
        runs = [measure(trial, settings.seed + n) for n in trange(seeds, unit="seed", leave=False, disable=None)]
        for rule in RULES:
            rules[rule] |= by_seed([scales[rule] for scales in runs])
    values = {rule: summary(metrics) for rule, metrics in rules.items()}
    published = PUBLISHED if _is_the_reports(settings) else {}
    for place, rule in enumerate(RULES if published else ()):
        values[rule]["published"] = {metric: figures[place] for metric, figures in published.items()}
    return Result(values, _text(rules, published), _figure(rules, published))


def _is_the_reports(settings: Merge) -> bool:
    keys = ("hidden_size", "expert_width", "shared_width", "num_experts", "top_k", "init_std")
    return all(getattr(settings, key) == getattr(Merge, key) for key in keys)


def _text(rules: dict[str, BySeed], published: dict[str, tuple[float, ...]]) -> str:
    rows: list[list[str]] = []
    gaps: dict[str, list[float]] = {"published": [], "predicted": []}
    for metric in (metric for metric in (*PUBLISHED, "mean_coefficient") if metric in rules["olmo"]):
        rows.append([metric, *(spread(rules[rule][metric]) for rule in RULES)])
        references = [("published", published[metric])] if metric in published else []
        if metric in _PREDICTED:
            references.append(("predicted", _means(rules, f"predicted_{metric}")))
        for source, expected in references:
            rows.append([f"  {source}", *(f"{value:.3f}" for value in expected)])
            gaps[source] += [abs(a - b) for a, b in zip(_means(rules, metric), expected, strict=True)]
    lines = [f"Mean ± standard deviation over seeds. Σp² = {spread(rules['olmo']['sum_p_squared'], 4)}."]
    lines.append("Predicted values follow from the merge's factors; published ones are the Olmo-core 3 report's.")
    lines += [
        f"Largest difference from the {source} values: {max(found):.4f}." for source, found in gaps.items() if found
    ]
    return "\n".join([table(["", *RULES], rows), "", *lines])


def _figure(rules: dict[str, BySeed], published: dict[str, tuple[float, ...]]) -> Figure:
    figure, axes = panels("Merge rules at initialisation (whiskers: the range over seeds)", 2, 2)
    for panel, (title, series) in zip(axes, _PANELS.items(), strict=True):
        series = {metric: label for metric, label in series.items() if metric in rules["olmo"]}
        for index, (metric, label) in enumerate(series.items()):
            places = [place + 0.4 * index - 0.2 * (len(series) - 1) for place in range(len(RULES))]
            seeds = [rules[rule][metric] for rule in RULES]
            bars = panel.bar(places, _means(rules, metric), 0.38, label=label, alpha=0.7)
            panel.bar_label(bars, fmt="%.3f", padding=6, fontsize=8)
            panel.vlines(places, list(map(min, seeds)), list(map(max, seeds)), "k")
            if metric in published:
                panel.plot(places, published[metric], "kx", label="" if index else "published")
            if metric in _PREDICTED:
                predicted = _means(rules, f"predicted_{metric}")
                panel.plot(places, predicted, "ko", fillstyle="none", label="predicted")
        panel.set_xticks(range(len(RULES)), [rule.replace("_", "\n", 1) for rule in RULES])
        panel.set(title=title, ylim=(0, 1.4 * max(max(rules[rule][metric]) for rule in RULES for metric in series)))
        panel.legend(loc="upper center", ncols=4, fontsize=8, frameon=False)
    return figure


def _means(rules: dict[str, BySeed], metric: str) -> tuple[float, ...]:
    return tuple(statistics.fmean(rules[rule][metric]) for rule in RULES)
