"""What the options ask for, as far as that is known before PyTorch loads."""

import argparse
import os
from collections.abc import Sequence

from moe_plugin import ConfigError
from moe_plugin_recipes.bench.plan import OURS, SKEW, STOCK, Shape, StepCase
from moe_plugin_recipes.bench.stock_settings import stock_settings
from moe_plugin_recipes.loading import load_recipe


def launched_ranks() -> int:
    """How many ranks torchrun has started, or 1."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def check_shapes(shapes: Sequence[Shape], routings: Sequence[str], ranks: int) -> None:
    for shape in shapes:
        if shape.num_experts % ranks:
            raise ConfigError(
                f"--shape {shape.name} has {shape.num_experts} experts, which {ranks} ranks cannot share; change "
                "--shape or the number of ranks."
            )
        if "skewed" in routings and not shape.can_skew:
            raise ConfigError(
                f"--routing skewed needs at least {SKEW} times top_k experts, and --shape {shape.name} has fewer; "
                "choose router or uniform."
            )


def step_cases(arguments: argparse.Namespace, default: str) -> list[StepCase]:
    """Megatron comes first, since ours is checked against it."""
    if arguments.step is None and not arguments.suite:
        return []
    words = arguments.step or []
    name, *overrides = words if words and "=" not in words[0] else [default, *words]
    recipe = load_recipe(name, overrides + ["model.backend=torch"] * arguments.no_transformer_engine)
    stock_settings(recipe)
    return [StepCase(" ".join([name, *overrides]), recipe, contender) for contender in (STOCK, OURS)]
