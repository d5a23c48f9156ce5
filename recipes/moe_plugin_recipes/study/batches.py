"""Sequences drawn from the domains. A sequence is `[S+1]` bytes: S inputs, and their targets one place on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_plugin_recipes.study.domains import Domain
from moe_plugin_recipes.study.settings import Training


class Batches:
    def __init__(self, settings: Training, domains: Sequence[Domain]) -> None:
        self._settings = settings
        self._train = [self._windows(domain.train) for domain in domains]
        held_out = [self._windows(domain.held_out) for domain in domains]
        places = torch.linspace(0, 1, settings.eval_sequences, dtype=torch.float64)
        # [domains, sequences, S+1], the same for every seed
        self.held_out = torch.stack([rows[(places * (len(rows) - 1)).long()] for rows in held_out]).long()

    def draw(self, seed: int, step: int, groups: int) -> Tensor:
        """One step's `[groups, batch / groups, S+1]`. Each group holds one domain, and the domains take turns."""
        # PyTorch's generator reads only 32 bits of its seed, and a tuple of integers hashes alike in every process.
        generator = torch.Generator().manual_seed(hash((seed, step)) % 2**32)
        count, size = len(self._train), self._settings.batch // groups
        order = torch.cat([torch.randperm(count, generator=generator) for _ in range(0, groups, count)])[:groups]
        chosen = [self._train[domain] for domain in order.tolist()]
        return torch.stack([rows[torch.randint(len(rows), (size,), generator=generator)] for rows in chosen]).long()

    def mixed(self, seed: int, step: int) -> Tensor:
        """One step as one microbatch `[1, batch, S+1]` of all the domains."""
        return self.draw(seed, step, self._settings.batch).transpose(0, 1)

    def _windows(self, text: bytes) -> Tensor:
        return torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, self._settings.sequence_length + 1, 1)
