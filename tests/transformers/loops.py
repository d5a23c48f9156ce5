"""A transformers model as a user wraps it for Lightning."""

import lightning as L
import torch

from tests.transformers.families import batch

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def rows(count):
    tokens = batch(count)["input_ids"]
    return [{"input_ids": row, "labels": row} for row in tokens]


class Tuned(L.LightningModule):
    def __init__(self, model, optimizer=lambda weights: torch.optim.SGD(weights, 1.0)):
        super().__init__()
        self.model, self.optimizer, self.losses = model, optimizer, []

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.model(**batch)

    def routing_prepass(self, batch):
        self.model(**batch)

    def configure_optimizers(self):
        return self.optimizer(self.parameters())
