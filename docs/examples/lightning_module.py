"""A byte-level language model with our MoE layer, under a stock Lightning Trainer."""

import argparse
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from moe_plugin import MoE, MoEConfig
from moe_plugin.lightning import ExpertBiasUpdate, LoadBalancing, WindowLoader

WIDTH, LENGTH = 64, 64


class ByteModel(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.mix = nn.Conv1d(WIDTH, WIDTH, kernel_size=4)
        self.norm = nn.RMSNorm(WIDTH)
        self.moe = MoE(MoEConfig(hidden_size=WIDTH, expert_width=32, num_experts=8, top_k=2, shared_width=32))
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        x = x + self.mix(F.pad(x.mT, (3, 0))).mT  # Each place sees the three before it.
        return self.head(x + self.moe(self.norm(x)))

    def training_step(self, batch: Tensor) -> Tensor:
        # The balance loss is not added here: the layer puts its gradient into backward.
        loss = F.cross_entropy(self(batch[:, :-1]).mT, batch[:, 1:])
        self.log("loss", loss)
        return loss

    def routing_prepass(self, batch: Tensor) -> None:
        """Only the exact_global scope needs this and the WindowLoader."""
        self(batch[:, :-1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def main() -> dict[str, float]:
    L.seed_everything(0)
    text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
    loader = DataLoader(text.unfold(0, LENGTH + 1, LENGTH), batch_size=8, shuffle=True)  # type: ignore[arg-type]
    trainer = L.Trainer(
        callbacks=[LoadBalancing("exact_global", coeff=0.01), ExpertBiasUpdate(rate=1e-3)],
        accumulate_grad_batches=2,
        max_steps=60,
        devices=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(ByteModel(), WindowLoader(loader))
    return {name: round(value.item(), 3) for name, value in trainer.callback_metrics.items()}


if __name__ == "__main__":
    print(main())
