"""The scopes study from a collapsed router: how fast the quantile rule, the sign rule and the loss restore balance."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from moe_plugin import Balance, Bias, MoEConfig
from moe_plugin.balancing.losses import relative_load
from moe_plugin_recipes.study.batches import Batches
from moe_plugin_recipes.study.domains import Domain
from moe_plugin_recipes.study.figures import compare_arms
from moe_plugin_recipes.study.results import Result, by_seed, spread, summary, table
from moe_plugin_recipes.study.settings import Scopes
from moe_plugin_recipes.study.trainer import Trainer

BALANCED = 1.3  # max/mean load
_AVERAGED_STEPS = 5  # One small step's load is uneven by chance alone.
_ADVANTAGE = 4.0  # in logits, of the experts that the router collapses on
_METRICS = {"steps": f"Steps to max/mean < {BALANCED}", "imbalance": "Final imbalance", "loss": "Cross-entropy"}


def arm_configs(settings: Scopes) -> dict[str, MoEConfig]:
    """All under sigmoid scores, which are what published models balance by bias."""
    rates = (settings.bias_rate * factor for factor in (0.1, 1, 10))
    layers = {
        "quantile": settings.layer(bias=Bias(controller="quantile")),
        **{f"sign at {rate:g}": settings.layer(bias=Bias(rate)) for rate in rates},
        f"loss at {settings.coeff:g}": settings.layer(balance=Balance("local", settings.coeff)),
    }
    return {arm: dataclasses.replace(layer, score="sigmoid") for arm, layer in layers.items()}


def run(settings: Scopes, domains: Sequence[Domain]) -> Result:
    batches, configs = Batches(settings, domains), arm_configs(settings)
    runs: dict[str, list[dict[str, float]]] = {arm: [] for arm in configs}
    jobs = list(itertools.product(range(settings.seed, settings.seed + settings.seeds), configs))
    for seed, arm in tqdm(jobs, unit="run", leave=False, disable=None):
        runs[arm].append(_recover(settings, Trainer(settings, configs[arm], seed), batches, seed))
    arms = {arm: by_seed(found) for arm, found in runs.items()}
    rows = (
        [arm, _steps(metrics["steps"], settings.steps), spread(metrics["imbalance"]), spread(metrics["loss"])]
        for arm, metrics in arms.items()
    )
    start = min(min(metrics["first_imbalance"]) for metrics in arms.values())
    note = f"Mean ± standard deviation over seeds. Each run starts at a max/mean load of at least {start:.2f}."
    return Result(
        {arm: summary(metrics) for arm, metrics in arms.items()},
        f"{table(['Balancing', *_METRICS.values()], rows)}\n\n{note}",
        compare_arms("Recovery from a collapsed router", arms, _METRICS),
    )


def _recover(settings: Scopes, trainer: Trainer, batches: Batches, seed: int) -> dict[str, float]:
    """`steps` is one more than the run's length if the load never became even."""
    groups = settings.microbatches * settings.ranks
    collapse(trainer, batches.draw(seed, 0, groups))
    recent: deque[Tensor] = deque(maxlen=_AVERAGED_STEPS)
    history = []
    for step in range(settings.steps):
        reports = trainer.train(batches.draw(seed, step, groups).flatten(0, 1)[None])
        recent.append(torch.stack([report.requested for report in reports.values()]))
        history.append(_imbalance(torch.stack(list(recent)).sum(0)))
    loss, layers = trainer.evaluate(batches.held_out)
    counts = [layer.routes.experts.flatten().bincount(minlength=settings.num_experts) for layer in layers]
    return {
        "first_imbalance": history[0],
        "steps": next((step for step, value in enumerate(history, 1) if value < BALANCED), settings.steps + 1),
        "imbalance": _imbalance(torch.stack(counts)),
        "loss": loss,
    }


@torch.no_grad()
def collapse(trainer: Trainer, sequences: Tensor) -> None:
    """Turn the first K rows of each router towards its mean input, so that most tokens choose those experts."""
    for index in range(trainer.settings.layers):  # A layer's input depends on the routers before it.
        observed = trainer.evaluate(sequences)[1][index]
        moe, mean = observed.layer, observed.x.mean(0)
        moe.router.weight[: moe.config.top_k] += _ADVANTAGE * mean / mean.square().sum()


def _imbalance(counts: Tensor) -> float:
    return float(relative_load(counts, torch.float64).max())


def _steps(values: Sequence[float], limit: int) -> str:
    reached = [value for value in values if value <= limit]
    if len(reached) == len(values):
        return spread(values, 0)
    return f"{len(values) - len(reached)} of {len(values)} seeds never"
