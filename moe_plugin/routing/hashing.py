"""A hash layer's table `[V,K]`, which names each token id's experts."""

import torch
from torch import Tensor

from moe_plugin.balancing.balancer import capturing
from moe_plugin.compat import version_of
from moe_plugin.config import MoEConfig
from moe_plugin.errors import ConfigError


def round_robin(options: MoEConfig, device: torch.device) -> Tensor:
    """The table that a new layer starts with, as in Megatron: id i takes the K experts from i on."""
    ids, slots = (torch.arange(size or 0, device=device) for size in (options.hash_vocab_size, options.top_k))
    return ((ids[:, None] + slots) % options.num_experts).int()


def look_up(table: Tensor, input_ids: Tensor | None, padding: Tensor | None) -> Tensor:
    """`[T,K]` int64. The ids of padding may be anything; any other outside the table fails as in an embedding."""
    if input_ids is None:
        raise ConfigError("A hash layer selects its experts by token id; call it with input_ids.")
    if input_ids.is_floating_point() or input_ids.dtype == torch.bool:
        raise ConfigError(f"input_ids are {input_ids.dtype}; give integers.")
    ids = input_ids.flatten().long()
    return table.index_select(0, ids if padding is None else ids.masked_fill(padding, 0)).long()


def check_table(table: Tensor, num_experts: int) -> None:
    """The kernels count on K different experts a token. This waits for the device, but only after a change."""
    if vars(table).get("checked_version", -1) == version_of(table) or capturing(table):
        return
    rows = table.sort(1).values
    wrong = (rows[:, 0] < 0) | (rows[:, -1] >= num_experts) | (rows.diff(dim=1) == 0).any(1)
    for token in wrong.nonzero()[:1, 0].tolist():
        raise ConfigError(
            f"The hash layer's tid2eid gives token {token} the experts {table[token].tolist()}; each row needs "
            f"different experts from 0 to {num_experts - 1}."
        )
    vars(table)["checked_version"] = version_of(table)
