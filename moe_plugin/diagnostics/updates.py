"""The updates that `UpdateQueue` applies. Each adds a stack of E queued entries to the monitor's counters.

`rows [E]` gives each entry's layer. The other tensors are copies, which an update may overwrite.
"""

import torch
from torch import Tensor

from moe_plugin.balancing.losses import relative_load
from moe_plugin.diagnostics.batch import alignment, concentration, decisiveness
from moe_plugin.diagnostics.names import POSITION_BINS
from moe_plugin.diagnostics.queue import Table


def add_requests(
    table: Table, rows: Tensor, scores: Tensor, experts: Tensor, weights: Tensor, requested: Tensor, *, batches: bool
) -> None:
    """`scores [E,T,N]`, `experts` and `weights [E,T,K]`, `requested [E,N]`. If `batches`, each is a balance batch."""
    padding = experts[..., 0] < 0
    mass = scores.masked_fill_(padding[..., None], 0).sum(1)
    margin, sum_p2 = decisiveness(scores, experts)
    # Any score that is not finite, selected or not, makes the margin so too.
    columns = torch.stack([~padding, margin, sum_p2, weights.square().sum(2), ~margin.isfinite()], 1)
    _add(table.sums["tokens"], rows, columns.masked_fill_(padding[:, None], 0).sum(2))
    _add(table.sums["requested"], rows, requested)
    _add(table.sums["mass"], rows, mass)
    if batches:
        add_batches(table, rows, requested[:, None], mass[:, None])


def add_batches(table: Table, rows: Tensor, counts: Tensor, mass: Tensor) -> None:
    """The requested `counts` and summed scores of B balance batches each, both `[E,B,N]`."""
    values, real = alignment(counts, mass), mass.sum(2, keepdim=True) != 0
    _add(table.sums["batches"], rows, torch.cat([real, values], 2).where(real, 0).sum(1))
    extremes = torch.stack([values[..., 0], -values[..., 1]], 2)
    _keep_largest(table.extremes[:, :2], rows, extremes.where(real, -torch.inf).amax(1))


def add_places(table: Table, rows: Tensor, places: Tensor, experts: Tensor) -> None:
    """`places [E,T]` are the position bins of the tokens that request `experts [E,T,K]`."""
    _add(table.sums["places"][:, 0], rows, _histograms(places, (experts >= 0).sum(2), POSITION_BINS))


def add_drops(table: Table, rows: Tensor, places: Tensor, experts: Tensor, weights: Tensor, lost: Tensor) -> None:
    """`lost [E,T,K]` marks the routes that capacity dropped."""
    dropped, losses = table.sums["dropped"], lost.sum(2)
    _add(dropped, rows, _histograms(experts.clamp_(min=0).flatten(1), lost.flatten(1).long(), dropped.shape[1]))
    _add(table.sums["places"][:, 1], rows, _histograms(places, losses, POSITION_BINS))
    columns = [losses > 0, losses == lost.shape[2], (weights * lost).sum(2), weights.sum(2)]
    _add(table.sums["lost"], rows, torch.stack(columns, 1).sum(2))


def add_dispatches(
    table: Table, rows: Tensor, requested: Tensor, kept: Tensor, held: Tensor | None = None, *, capacity: int | None
) -> None:
    """`requested` and `kept [E,sources,N]`, and under lending `Admitted.held`. A rank takes `capacity` routes."""
    by_expert = torch.stack([requested.sum(1), kept.sum(1)], 1)
    by_rank = by_expert.unflatten(2, (requested.shape[1], -1)).sum(3)
    experts, ranks = concentration(by_expert), concentration(by_rank)
    imbalances = torch.cat([experts[..., 0], ranks[..., 0]], 1)
    executed = by_rank[:, 1] if held is None else held.sum(2)
    use, real = executed.double() / (capacity or torch.nan), by_expert[:, 0].any(1, keepdim=True)
    if held is not None:
        borrowed = held.chunk(2, 2)[1].flatten(1)
        loans = [borrowed.sum(1).double() / executed.sum(1), (borrowed > 0).sum(1), concentration(executed)[:, 0]]
        _add(table.sums["loans"], rows, torch.stack([real[:, 0], *loans], 1).where(real, 0))
    values = torch.cat([real, imbalances, experts[:, 1, 1:], use.mean(1, keepdim=True)], 1)
    _add(table.sums["dispatches"], rows, values.where(real, 0))
    extremes = torch.cat([imbalances, use.amax(1, keepdim=True)], 1)
    _keep_largest(table.extremes[:, 2:], rows, extremes.where(real, -torch.inf))


def add_losses(table: Table, rows: Tensor, losses: Tensor, calls: Tensor, *, term: int, coefficient: float) -> None:
    """One step's mean `losses [E]`. A layer added its loss `calls [E]` times a microbatch, or not at all."""
    _add(table.sums["terms"][:, :, term], rows, torch.stack([calls > 0, losses, losses * calls * coefficient], 1))


def add_swings(table: Table, rows: Tensor, before: Tensor, after: Tensor) -> None:
    """The requested counts `[E,N]` of two consecutive steps."""
    loads = relative_load(torch.stack([before, after]), torch.float64)
    products = (loads - loads.mean(2, keepdim=True)).prod(0).mean(1)
    _add(table.sums["swing"], rows, torch.stack([products**0, products], 1))


def add_moves(table: Table, rows: Tensor, first: Tensor, second: Tensor, third: Tensor) -> None:
    """The bias `[E,N]` after three consecutive steps."""
    turns = (second - first).sign() * (third - second).sign()
    _add(table.sums["moves"], rows, torch.stack([turns != 0, turns < 0], 1).sum(2))


def _histograms(bins: Tensor, amounts: Tensor, size: int) -> Tensor:
    return amounts.new_zeros(len(bins), size).scatter_add_(1, bins, amounts)


def _add(sums: Tensor, rows: Tensor, values: Tensor) -> None:
    sums.index_add_(0, rows, values.double())


def _keep_largest(extremes: Tensor, rows: Tensor, values: Tensor) -> None:
    extremes.scatter_reduce_(0, rows[:, None].expand_as(values), values, "amax")
