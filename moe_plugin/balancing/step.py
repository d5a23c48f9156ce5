"""One optimizer step's life cycle: begin, prepass, microbatches, end."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from moe_plugin.balancing.balancer import TERMS, Balancer
from moe_plugin.balancing.losses import Window, narrowest_equal, relative_load
from moe_plugin.config.schedules import value_at
from moe_plugin.errors import ConfigError
from moe_plugin.groups import Group, summed
from moe_plugin.notices import log_once
from moe_plugin.routing.router import routers_in


@dataclass(frozen=True)
class LayerReport:
    """One layer in one step, over all ranks that hold its tokens. Tensors stay on the device."""

    requested: Tensor  # [N] int64
    kept: Tensor  # [N] int64
    losses: dict[str, Tensor]  # by scope, and "z"; unscaled
    coefficients: dict[str, float]  # by the same names
    non_finite: Tensor  # [] int64: tokens with an infinite or NaN logit. If there are any, the bias has not moved.

    def cpu(self) -> "LayerReport":
        losses = {term: loss.cpu() for term, loss in self.losses.items()}
        return LayerReport(self.requested.cpu(), self.kept.cpu(), losses, self.coefficients, self.non_finite.cpu())


def summarize(reports: Iterable[LayerReport]) -> dict[str, Tensor]:
    """Scalars for a log: the worst layer's imbalance, the drop rate, and each loss with its share of the objective."""
    layers = list(reports)
    if not layers:
        return {}
    requested = torch.stack([layer.requested.sum() for layer in layers]).sum()
    kept = torch.stack([layer.kept.sum() for layer in layers]).sum()
    metrics = {
        "imbalance": torch.stack([relative_load(layer.requested, torch.float32).max() for layer in layers]).max(),
        "drop_rate": (requested - kept).float() / requested.clamp(min=1),
    }
    for place, term in enumerate(dict.fromkeys(term for layer in layers for term in layer.losses)):
        name = "z_loss" if term == "z" else "balance_loss" if place == 0 else f"balance_loss_{term}"
        having = [layer for layer in layers if term in layer.losses]
        metrics[name] = torch.stack([layer.losses[term] for layer in having]).mean()
        weighted = [layer.coefficients[term] * layer.losses[term] for layer in having]
        metrics[f"{name}_weighted"] = torch.stack(weighted).sum()
    return metrics


def note_equal_scopes(balancer: Balancer, microbatches: int) -> None:
    for loss in balancer.balance.losses:
        if (equal := narrowest_equal(loss.scope, balancer.groups, microbatches)) != loss.scope:
            log_once(f"In this layout the {loss.scope} balance loss equals the {equal} one.")


class Step:
    """Drives the balance losses and the bias of every MoE layer in `model`, or in a list of model chunks.

    >>> step = Step(model)
    >>> step.begin(microbatches=len(window))
    >>> ...  # backward of each microbatch's loss / len(window), then the optimizer's step
    >>> reports = step.end()

    All ranks that hold a layer's tokens must make the same calls. The first `begin` compares their options; no other
    call waits for the device.
    """

    def __init__(self, model: nn.Module | Sequence[nn.Module]) -> None:
        self._routers = routers_in(model)
        self.balancers = {name: router.balancer for name, router in self._routers.items()}
        self._microbatches = 1

    def begin(self, microbatches: int = 1, *, loss_scale: Tensor | float = 1.0, number: int | None = None) -> None:
        """Open a step in which each microbatch's loss is multiplied by `loss_scale / microbatches`.

        Schedules are read at `number`, which otherwise counts calls of `end` from 0. Give it when resuming.
        """
        if microbatches < 1:
            raise ConfigError(f"microbatches={microbatches} must be at least 1.")
        self._microbatches = microbatches
        for router in self._routers.values():
            router.require_agreement(router.balancer.groups.batch)
        for balancer in self.balancers.values():
            if balancer.microbatches:
                raise ConfigError("A step began before the last one ended; call Step.end after each optimizer step.")
            balancer.number = balancer.number if number is None else number
            balancer.step_scale = loss_scale / microbatches
            note_equal_scopes(balancer, microbatches)

    @property
    def needs_prepass(self) -> bool:
        """Whether `prepass` must run before this step's first microbatch."""
        return self._microbatches > 1 and any("exact_global" in b.coefficients for b in self.balancers.values())

    @contextlib.contextmanager
    def prepass(self) -> Iterator[None]:
        """Run the forward of each of the step's microbatches in here, in order and in training mode.

        Gradients are off, and PyTorch's random state is put back afterwards, so that dropout repeats.
        """
        balancers = list(self.balancers.values())
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        seen: list[list[Tensor]] = [[] for _ in balancers]
        try:
            for balancer, forwards in zip(balancers, seen, strict=True):
                balancer.prepass = forwards
            with torch.no_grad(), torch.random.fork_rng(devices):
                yield
        finally:
            for balancer in balancers:
                balancer.prepass = None
            torch.clear_autocast_cache()  # Weights cast without gradients must not serve the real pass.
        counts = [
            sum(forwards, torch.zeros_like(b.tally.synchronized)) for b, forwards in zip(balancers, seen, strict=True)
        ]
        for balancer, forwards, total in zip(balancers, seen, self._summed(counts), strict=True):
            balancer.window = Window(total, len(forwards)) if forwards else None

    @torch.no_grad()
    def end(self, skipped: Tensor | bool = False) -> dict[str, LayerReport]:
        """Close the step after the optimizer's verdict: move each bias unless the step was `skipped`, and report."""
        balancers = self.balancers.values()
        floats = [
            torch.cat([b.tally.terms.flatten(), b.observer.step_mass]) if b.observer else b.tally.terms.flatten()
            for b in balancers
        ]
        counts, terms = self._summed([b.tally.counts for b in balancers]), self._summed(floats)
        reports = {}
        for (name, balancer), total, sums in zip(self.balancers.items(), counts, terms, strict=True):
            (requested, dropped), non_finite = total[:-1].view(2, -1), total[-1]
            verdict = skipped.to(total.device, torch.bool) if isinstance(skipped, Tensor) else bool(skipped)
            balancer.move_bias(requested, (non_finite > 0) | verdict)
            pairs = sums[: 2 * len(TERMS)].view(-1, 2)
            means = (pairs[:, 0] / pairs[:, 1].clamp(min=1e-30)).float()
            coefficients = {term: value_at(coeff, balancer.number) for term, coeff in balancer.coefficients.items()}
            losses = {term: means[TERMS.index(term)] for term in coefficients}
            reports[name] = LayerReport(requested, requested - dropped, losses, coefficients, non_finite)
            if balancer.observer:
                balancer.observer.ended(reports[name], sums[2 * len(TERMS) :])
            balancer.close_step()
        return reports

    def _summed(self, tensors: list[Tensor]) -> list[Tensor]:
        """A copy of each layer's tensor, summed over its token group by one collective for all layers."""
        members: dict[Group, list[int]] = {}
        for index, balancer in enumerate(self.balancers.values()):
            members.setdefault(balancer.groups.batch, []).append(index)
        totals = list(tensors)
        for group, indices in members.items():
            total = summed(torch.cat([tensors[index].flatten() for index in indices]), group)
            for index, part in zip(indices, total.split([tensors[index].numel() for index in indices]), strict=True):
                totals[index] = part.view_as(tensors[index])
        return totals
