"""Times a training step under each balance scope, taking turns within one run.

python docs/examples/scope_costs.py olmo-tiny parallel.devices=2 train.micro_batch=2
"""

import statistics
import sys
from collections import defaultdict
from typing import Any, get_args

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from moe_plugin import Step
from moe_plugin.config import Scope
from moe_plugin.lightning import MegatronStrategy
from moe_plugin_recipes.data import open_corpus
from moe_plugin_recipes.loading import load_recipe
from moe_plugin_recipes.training.batches import CorpusBatches
from moe_plugin_recipes.training.model import gpt_module

CHOICES = {"no loss": {"coeff": 0}} | {scope: {"scope": scope, "coeff": 0.01} for scope in get_args(Scope)}
ROUNDS = 10  # The first only warms up.


class Turns(Callback):
    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self.name = list(CHOICES)[trainer.global_step % len(CHOICES)]
        Step(module).configure(balance=CHOICES[self.name])

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.seconds[self.name].append(1 / float(trainer.callback_metrics["tokens_per_s"]))


if __name__ == "__main__":
    recipe = load_recipe(sys.argv[1], sys.argv[2:])
    corpus, turns = open_corpus(recipe.data, recipe.model.sequence_length), Turns()
    trainer = Trainer(
        strategy=MegatronStrategy(recipe.train.micro_batch),
        devices=recipe.parallel.ranks_per_node,
        max_steps=ROUNDS * len(CHOICES),
        callbacks=[turns],
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(
        gpt_module(recipe, corpus.vocab_size, torch.cuda.is_available()), CorpusBatches(corpus, recipe.train, 0)
    )
    for name, seconds in turns.seconds.items() if trainer.is_global_zero else ():
        ratios = [time / base for time, base in zip(seconds, turns.seconds["no loss"], strict=True)][1:]
        low, median, high = statistics.quantiles(ratios)
        print(f"{name:14} {median:.2f} (quartiles {low:.2f} to {high:.2f})")
