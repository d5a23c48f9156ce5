"""The model of our own layers that the sharding tests use, and one training step of any model."""

import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

from moe_plugin import MoE, MoEConfig, Step
from tests.transformers.families import gradients
from tests.transformers.loops import rows

ROWS = 8  # in a step
BALANCE = {"scope": "exact_global", "coeff": 0.1}
ON_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class Stack(nn.Module):
    def __init__(self, **options):
        super().__init__()
        config = MoEConfig(16, 8, 8, 2, shared_width=8, balance=BALANCE, bias={"rate": 0.01}, **options)
        self.embed, self.head = nn.Embedding(96, 16), nn.Linear(16, 96)
        self.layers = nn.ModuleList(MoE(config) for _ in range(2))

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        y = self.layers[0](x)
        y += x  # In place, as many blocks add their residual.
        logits = self.head(y + checkpoint(self.layers[1], y, use_reentrant=False))
        return transformers.utils.ModelOutput(loss=nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()))


def stack(**options):
    torch.manual_seed(0)
    return Stack(**options)


def one_step(model, microbatches, bf16):
    """The gradients, their norm, and the state after a clipped step."""
    step, optimizer = Step(model), torch.optim.SGD(model.parameters(), 0.1)
    step.begin(len(microbatches))
    with step.prepass(), torch.autocast("cpu", enabled=bf16):
        for inputs in microbatches:
            model(**inputs)
    for inputs in microbatches:
        with torch.autocast("cpu", enabled=bf16):
            loss = model(**inputs).loss
        (loss / len(microbatches)).backward()
    found = {name: whole(gradient) for name, gradient in gradients(model).items()}
    norm = whole(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    optimizer.step()
    step.end()
    return found, norm, {key: whole(value).as_subclass(torch.Tensor) for key, value in model.state_dict().items()}


def microbatches(rank=0, world=1):
    return [default_collate([row]) for row in rows(ROWS)[rank::world]]
