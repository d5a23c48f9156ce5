"""The scopes study: five balance scopes and the bias controller, where each microbatch holds one domain."""

import itertools
from collections.abc import Sequence

from torch import Tensor
from tqdm import tqdm

from moe_plugin import Balance, Bias, MoEConfig
from moe_plugin.balancing.losses import relative_load
from moe_plugin.config import Scope
from moe_plugin_recipes.study import recovery
from moe_plugin_recipes.study.batches import Batches
from moe_plugin_recipes.study.domains import Domain
from moe_plugin_recipes.study.figures import compare_arms
from moe_plugin_recipes.study.results import Result, by_seed, differences, spread, summary, table
from moe_plugin_recipes.study.settings import Scopes
from moe_plugin_recipes.study.specialisation import domain_counts, specialisation
from moe_plugin_recipes.study.trainer import Trainer

# One process plays all the ranks. Joining their current microbatches into one pools the counts as the all-reduce
# would, so `synchronized` is the local loss of the joined microbatch; `local` alone keeps the ranks apart.
_SCOPES: dict[str, Scope] = {
    "instance": "instance",
    "local": "local",
    "synchronized": "local",
    "online_global": "online_global",
    "exact_global": "exact_global",
}
ARMS = (*_SCOPES, "bias", "none")
_METRICS = {
    "loss": "Cross-entropy",
    "loss_minus_local": "Minus local's",
    "imbalance": "Imbalance, all domains",
    "domain_imbalance": "Imbalance, one domain",
    "specialisation": "Specialisation",
}


def run(settings: Scopes, domains: Sequence[Domain]) -> Result:
    if settings.start == "collapsed":
        return recovery.run(settings, domains)
    batches = Batches(settings, domains)
    runs: dict[str, list[dict[str, float]]] = {arm: [] for arm in ARMS}
    jobs = list(itertools.product(range(settings.seed, settings.seed + settings.seeds), ARMS))
    for seed, arm in tqdm(jobs, unit="run", leave=False, disable=None):
        trainer = Trainer(settings, arm_config(settings, arm), seed)
        for step in range(settings.steps):
            window = batches.draw(seed, step, settings.microbatches * settings.ranks)
            trainer.train(in_one_process(window.unflatten(0, (settings.microbatches, settings.ranks)), arm))
        runs[arm].append(_measure(trainer, batches.held_out))
    arms = {arm: by_seed(found) for arm, found in runs.items()}
    for metrics in arms.values():
        metrics["loss_minus_local"] = differences(metrics["loss"], arms["local"]["loss"])
    rows = ([arm, *(spread(metrics[metric]) for metric in _METRICS)] for arm, metrics in arms.items())
    note = (
        f"Mean ± standard deviation over seeds, on held-out {', '.join(domain.name for domain in domains)}.\n"
        f"One process gave the gradients of {settings.ranks} ranks with {settings.microbatches} microbatches each."
    )
    return Result(
        {arm: summary(metrics) for arm, metrics in arms.items()},
        f"{table(['Balancing', *_METRICS.values()], rows)}\n\n{note}",
        compare_arms("Balance scopes on single-domain microbatches", arms, _METRICS),
    )


def arm_config(settings: Scopes, arm: str) -> MoEConfig:
    if arm in _SCOPES:
        return settings.layer(balance=Balance(_SCOPES[arm], settings.coeff))
    return settings.layer(bias=Bias(settings.bias_rate if arm == "bias" else 0.0))


def in_one_process(window: Tensor, arm: str) -> Tensor:
    """`window [microbatches,ranks,B,S+1]` → the fewest microbatches that give one process the same gradient."""
    if arm == "local":
        return window.flatten(0, 1)
    if arm in ("synchronized", "online_global", "exact_global"):
        return window.flatten(1, 2)
    return window.flatten(0, 2)[None]


def _measure(trainer: Trainer, held_out: Tensor) -> dict[str, float]:
    loss, layers = trainer.evaluate(held_out)
    counts = [domain_counts(layer.routes.experts, len(held_out), trainer.settings.num_experts) for layer in layers]
    return {
        "loss": loss,
        "imbalance": max(float(relative_load(layer.sum(0), layer.dtype).max()) for layer in counts),
        "domain_imbalance": max(float(relative_load(layer, layer.dtype).max()) for layer in counts),
        "specialisation": sum(map(specialisation, counts)) / len(counts),
    }
