"""A module whose only gradient is the balance loss's, and what plain SGD must make of it."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

from moe_plugin import MoE, MoEConfig
from tests import oracle

EXPERTS, TOP_K, HIDDEN, LR = 6, 2, 8, 2.0
COEFF, RATE = 0.5, 0.01


def batches(count, seed=0):
    """`[count,2,5,H]`, with values that 16-bit floats hold exactly."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(count, 2, 5, HIDDEN, generator=generator) + 0.5).bfloat16().float()


def loader(data):
    return DataLoader(data, batch_size=None)


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fixed = {"accelerator": "cpu", "max_epochs": 1, "enable_model_summary": False}
    return Trainer(callbacks=list(callbacks), **quiet | fixed | options)


class Toy(LightningModule):
    def __init__(self, overflow_at=(), **options):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.moe = MoE(MoEConfig(HIDDEN, 4, EXPERTS, TOP_K, **options))
            self.moe.router.weight.data = (0.3 * torch.randn(EXPERTS, HIDDEN)).bfloat16().float()
        self.first_weight, self.overflow_at = self.moe.router.weight.detach().clone(), overflow_at

    def forward(self, batch):
        return self.moe(batch)

    def training_step(self, batch, index):
        return (self(batch).float() * (torch.inf if index in self.overflow_at else 0)).sum()

    def validation_step(self, batch):
        with torch.enable_grad():  # Even an evaluation that builds a graph must leave no trace.
            self(batch)

    def routing_prepass(self, batch):
        self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=LR)

    @property
    def outcome(self):
        """The router's change, and the bias."""
        return self.moe.router.weight.detach().double() - self.first_weight, self.moe.router.balancer.bias.clone()


def expected(scope, data, accumulate, skipped=(), coeff=lambda step: COEFF):
    """`Toy.outcome` and the last step's loss, for `data [replicas,batches,2,5,H]`."""
    first = Toy().first_weight.double()
    weight, bias = first.clone(), torch.zeros(EXPERTS, dtype=torch.float64)
    for step, window in enumerate(data.double().split(accumulate, 1)):
        replica, microbatch, document, _ = (
            index.flatten() for index in torch.meshgrid(*map(torch.arange, window.shape[:4]), indexing="ij")
        )
        places = oracle.Places(replica, 0 * replica, microbatch, document, replica >= 0)
        chosen = oracle.select(window.flatten(0, 3) @ weight.requires_grad_().T, TOP_K, bias=bias)
        loss = oracle.balance_objective(scope, chosen.scores, chosen.experts, places)
        # Lightning divides an incomplete last window by the full count.
        (gradient,) = torch.autograd.grad(coeff(step) * loss * window.shape[1] / accumulate, weight)
        if step not in skipped:
            weight = weight.detach() - LR * gradient
            bias = oracle.bias_update(bias, oracle.counts(chosen.experts, EXPERTS), RATE)
    return weight.detach() - first, bias, loss.item()
