"""Each data replica's share of the corpus, step by step."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from moe_plugin_recipes.data import Corpus
from moe_plugin_recipes.data.corpus import ValidationSequences
from moe_plugin_recipes.recipe import Train


class CorpusBatches(LightningDataModule):
    """Step n trains on sequences n·global_batch onwards, so the step's number is the whole data position.

    Each replica's microbatch is a run of consecutive sequences, and the replicas take turns, as in Megatron.
    """

    def __init__(
        self, corpus: Corpus, train: Train, first_step: int, held_out: ValidationSequences | None = None
    ) -> None:
        super().__init__()
        self.corpus, self.train, self.first_step = corpus, train, first_step
        self.held_out = held_out or corpus.validation(train.validation_batches * train.global_batch)

    def train_dataloader(self) -> Iterator[dict[str, Tensor]]:
        sequences = self.corpus.training(self.train.seed)
        return (self._batch(sequences, step) for step in itertools.count(self.first_step))

    def val_dataloader(self) -> Any:
        steps: Any = range(self.train.validation_batches)
        return torch.utils.data.DataLoader(steps, None, collate_fn=functools.partial(self._batch, self.held_out))

    def _batch(self, sequences: Any, step: Any) -> dict[str, Tensor]:
        assert self.trainer is not None
        place = self.trainer.distributed_sampler_kwargs
        assert place is not None
        size = self.train.global_batch
        numbers = np.arange(step * size, (step + 1) * size).reshape(-1, place["num_replicas"], self.train.micro_batch)
        tokens = torch.from_numpy(np.stack([sequences[number] for number in numbers[:, place["rank"]].flat]))
        return {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}
