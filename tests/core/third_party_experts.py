"""An expert module as a third party would write it: linear experts, from public names only."""

import torch
from torch import nn

from moe_plugin import registry
from moe_plugin_kernels import gather_rows, sum_rows


@registry.experts.register("linear")
class LinearExperts(nn.Module):
    def __init__(self, config, count, width):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, config.hidden_size, config.hidden_size))

    def reset_parameters(self):
        nn.init.normal_(self.weight, std=0.1)

    def forward(self, work):
        sizes = work.slots.offsets.diff().tolist()
        used = sum(sizes)
        rows = gather_rows(work.x, work.slots, backend="torch")
        out = torch.cat([part @ matrix.T for part, matrix in zip(rows[:used].split(sizes), self.weight, strict=True)])
        out = (out * work.weights.flatten()[work.slots.order[:used], None]).to(rows.dtype)
        return sum_rows(torch.cat([out, rows[used:]]), work.slots, backend="torch")
