"""The granularity study: coarse against fine-grained experts, with and without a shared one, at equal cost."""

import statistics
from collections.abc import Sequence
from typing import cast

from torch import Tensor
from tqdm import trange

from moe_plugin import Balance, MoE, MoEConfig
from moe_plugin_recipes.study.batches import Batches
from moe_plugin_recipes.study.domains import Domain
from moe_plugin_recipes.study.figures import compare_arms
from moe_plugin_recipes.study.results import Result, by_seed, differences, spread, summary, table
from moe_plugin_recipes.study.settings import Granularity
from moe_plugin_recipes.study.specialisation import domain_counts, output_similarity, route_overlap
from moe_plugin_recipes.study.trainer import Trainer

_METRICS = {
    "loss": "Cross-entropy",
    "loss_minus_coarse": "Minus coarse's",
    "relative_time": "CPU time / coarse's",
    "route_overlap": "Route overlap",
    "output_similarity": "Output cosine",
}
_SIZES = {
    "num_experts": "Experts",
    "top_k": "Top-K",
    "expert_width": "Width",
    "shared_width": "Shared width",
    "expert_parameters": "Parameters",
    "active_flops": "Active FLOPs",
    "router_parameters": "Router's parameters",
}


def run(settings: Granularity, domains: Sequence[Domain]) -> Result:
    batches, configs = Batches(settings, domains), arm_configs(settings)
    runs: dict[str, list[dict[str, float]]] = {arm: [] for arm in configs}
    for seed in trange(settings.seed, settings.seed + settings.seeds, unit="seed", leave=False, disable=None):
        trainers = {arm: Trainer(settings, config, seed) for arm, config in configs.items()}
        for step in range(settings.steps):
            sequences = batches.mixed(seed, step)
            for trainer in trainers.values():  # In turn, so that the machine's other work slows them all alike.
                trainer.train(sequences)
        for arm, trainer in trainers.items():
            runs[arm].append(_measure(trainer, trainers["coarse"], batches.held_out))
    arms = {arm: by_seed(found) for arm, found in runs.items()}
    for metrics in arms.values():
        metrics["loss_minus_coarse"] = differences(metrics["loss"], arms["coarse"]["loss"])
    sizes = {arm: _sizes(cast(MoE, trainer.model.moe[0])) for arm, trainer in trainers.items()}
    chance = {arm: config.top_k / config.num_experts for arm, config in configs.items()}
    shapes = ([arm, *(f"{sizes[arm][key]:,}" for key in _SIZES)] for arm in arms)
    rows = ([arm, *(spread(arms[arm][metric]) for metric in _METRICS), f"{chance[arm]:.3f}"] for arm in arms)
    text = [
        table(["One layer", *_SIZES.values()], shapes),
        table(["Experts", *_METRICS.values(), "Overlap by chance"], rows),
        f"Mean ± standard deviation over seeds, on held-out {', '.join(domain.name for domain in domains)}.",
    ]
    return Result(
        {arm: sizes[arm] | {"chance_overlap": chance[arm]} | summary(arms[arm]) for arm in arms},
        "\n\n".join(text),
        compare_arms("Expert granularity at equal FLOPs and parameters", arms, _METRICS),
    )


def arm_configs(settings: Granularity) -> dict[str, MoEConfig]:
    """The shared expert takes the place of one coarse expert, in both the total and the active count."""
    return {
        name + "_shared" * shared: settings.layer(
            num_experts=(settings.num_experts - shared) * split,
            top_k=(settings.top_k - shared) * split,
            expert_width=settings.expert_width // split,
            shared_width=settings.expert_width * shared,
            balance=Balance("local", settings.coeff),
        )
        for name, split in (("coarse", 1), ("fine", settings.split))
        for shared in (0, 1)
    }


def _sizes(layer: MoE) -> dict[str, int]:
    """Counted from the weights. FLOPs are the experts', for one token's forward."""
    config = layer.config
    routed = sum(weight.numel() for weight in layer.experts.parameters())
    shared = sum(weight.numel() for weight in layer.shared.parameters()) if layer.shared else 0
    return {key: getattr(config, key) for key in ("num_experts", "top_k", "expert_width", "shared_width")} | {
        "expert_parameters": routed + shared,
        "active_flops": 2 * (routed * config.top_k // config.num_experts + shared),
        "router_parameters": layer.router.weight.numel(),
    }


def _measure(trainer: Trainer, coarse: Trainer, held_out: Tensor) -> dict[str, float]:
    loss, layers = trainer.evaluate(held_out)
    config, seconds = layers[0].layer.config, statistics.median(trainer.seconds)
    counts = [domain_counts(layer.routes.experts, len(held_out), config.num_experts) for layer in layers]
    return {
        "loss": loss,
        "step_ms": 1000 * seconds,
        "relative_time": seconds / statistics.median(coarse.seconds),
        "route_overlap": statistics.fmean(route_overlap(layer, config.top_k) for layer in counts),
        "output_similarity": statistics.fmean(output_similarity(layer.layer.experts, layer.x) for layer in layers),
    }
