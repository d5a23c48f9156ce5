"""A recipe as the planner needs it: with its ranks and its vocabulary settled, and without its data."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from moe_plugin import ConfigError
from moe_plugin_recipes import loading
from moe_plugin_recipes.data.tokenizer import load_tokenizer
from moe_plugin_recipes.recipe import Recipe

ASSUMED_VOCABULARY = 2**17
USUAL_NODE = 8


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    vocabulary: int  # padded
    notes: tuple[str, ...] = ()  # what was assumed

    @property
    def on_gpu(self) -> bool:
        """The machine that plans is rarely the one that trains, so `auto` means GPUs."""
        return self.recipe.parallel.accelerator != "cpu"

    @property
    def ranks(self) -> int:
        return self.recipe.parallel.ranks_per_node * self.recipe.parallel.node_count

    @property
    def element_bytes(self) -> int:
        return 4 if self.recipe.train.precision == "fp32" else 2

    @property
    def microbatches(self) -> int:
        """In one step, on one rank."""
        train = self.recipe.train
        return train.global_batch // (train.micro_batch * self.recipe.parallel.replicas)

    def chunks(self, stage: int) -> list[range]:
        """The layers of a pipeline stage, one range for each of its virtual stages."""
        parallel = self.recipe.parallel
        size = self.recipe.model.layers // (parallel.pipeline * parallel.virtual_pipeline)
        firsts = range(stage * size, self.recipe.model.layers, parallel.pipeline * size)
        return [range(first, first + size) for first in firsts]

    def is_moe(self, layer: int) -> bool:
        return layer >= self.recipe.model.dense_layers


def load_job(name: str, overrides: Sequence[str] = (), ranks: int | None = None) -> Job:
    tree = loading.parse_recipe(name)
    settled: list[str] = []
    notes: list[str] = []
    unnamed_tokenizer = False
    with contextlib.suppress(OmegaConfBaseException):  # `load_recipe` words these below.
        for override in overrides:
            loading.apply_override(tree, override)
        if isinstance(tree.get("parallel"), DictConfig | None):
            settled, notes = _settle_ranks(tree, ranks)
        if isinstance(data := tree.get("data"), DictConfig):
            unnamed_tokenizer = OmegaConf.is_missing(data, "tokenizer")
            settled += ["data.tokenizer=bytes"] * unnamed_tokenizer
            settled += ["data.path=null", "data.weights=null"] * OmegaConf.is_missing(data, "path")
    recipe = loading.load_recipe(name, [*overrides, *settled])
    if recipe.data.vocab_size:
        vocabulary = recipe.data.vocab_size
    elif unnamed_tokenizer:
        vocabulary = ASSUMED_VOCABULARY
        notes.append(f"The recipe names no tokenizer, so {vocabulary:,} tokens are assumed; set data.vocab_size.")
    else:
        vocabulary = _tokenizer_size(recipe.data.tokenizer)
    return Job(recipe, recipe.padded_vocabulary(vocabulary), tuple(notes))


def _settle_ranks(tree: DictConfig, ranks: int | None) -> tuple[list[str], list[str]]:
    """Overrides that stand in for a launcher, and notes on what they assume."""

    def given(key: str) -> int | None:
        value = OmegaConf.select(tree, f"parallel.{key}")
        return value if isinstance(value, int) and value > 0 else None

    notes = []
    if ranks is None:
        kinds = (("tensor", "context", "pipeline"), ("expert", "expert_tensor", "pipeline"))
        ranks = math.lcm(*(math.prod(given(key) or 1 for key in keys) for keys in kinds))
        if given("devices") or (ranks == 1 and not given("nodes")):
            return [], []
        if given("nodes"):
            note = f"Nodes of {USUAL_NODE} ranks are assumed; set parallel.devices."
            return [f"parallel.devices={USUAL_NODE}"], [note]
        notes.append(f"{ranks} ranks are the fewest that fit the layout; plan for more with --ranks.")
    devices = min(ranks, given("devices") or USUAL_NODE)
    if ranks % devices:
        raise ConfigError(f"{ranks} ranks do not fill nodes of {devices}; set parallel.devices to a divisor of that.")
    return [f"parallel.devices={devices}", f"parallel.nodes={ranks // devices}"], notes


def _tokenizer_size(name: str) -> int:
    try:
        return load_tokenizer(name).vocab_size
    except ConfigError as error:
        raise ConfigError(f"{error} To plan without it, set data.vocab_size.") from None
