"""Each data replica's share of the corpus, step by step."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from moe_plugin_recipes.data import Corpus
from moe_plugin_recipes.recipe import Train


class CorpusBatches(LightningDataModule):
    """Step n trains on sequences n·global_batch onwards, so the step's number is the whole data position.

    Each replica's microbatch is a run of consecutive sequences, and the replicas take turns, as in Megatron.
    """

    def __init__(self, corpus: Corpus, train: Train, first_step: int) -> None:
        super().__init__()
        self.corpus, self.train, self.first_step = corpus, train, first_step

    def train_dataloader(self) -> Iterator[dict[str, Tensor]]:
        sequences = self.corpus.training(self.train.seed)
        return (self._batch(sequences, step) for step in itertools.count(self.first_step))

    def val_dataloader(self) -> Any:
        sequences = self.corpus.validation(self.train.validation_batches * self.train.global_batch)
        # A list of batches would be taken for a list of loaders.
        batches: Any = [self._batch(sequences, step) for step in range(self.train.validation_batches)]
        return torch.utils.data.DataLoader(batches, batch_size=None)

    def _batch(self, sequences: Any, step: int) -> dict[str, Tensor]:
        assert self.trainer is not None
        place = self.trainer.distributed_sampler_kwargs
        assert place is not None
        size = self.train.global_batch
        numbers = np.arange(step * size, (step + 1) * size).reshape(-1, place["num_replicas"], self.train.micro_batch)
        tokens = torch.from_numpy(np.stack([sequences[number] for number in numbers[:, place["rank"]].flat]))
        return {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}
