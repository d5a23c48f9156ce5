"""One optimizer step's life cycle: begin, prepass, microbatches, end."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_plugin.balancing.balancer import Balancer
from moe_plugin.balancing.losses import relative_load
from moe_plugin.balancing.report import LayerReport
from moe_plugin.balancing.scopes import narrowest_equal
from moe_plugin.errors import ConfigError
from moe_plugin.groups import Group, group_size, summed, world_group
from moe_plugin.notices import log_once, warn_once

Model = nn.Module | Sequence[nn.Module]


def modules_by_layer(model: Model, kind: type[nn.Module]) -> dict[str, Any]:
    """Layer name → its router or its balancer, whichever `kind` is. A balancer is a child of its router."""
    found: dict[str, nn.Module] = {}
    root = model if isinstance(model, nn.Module) else nn.ModuleList(model)
    for path, module in root.named_modules():
        if isinstance(module, kind):
            balancer, levels = (module, 2) if isinstance(module, Balancer) else (module.get_submodule("balancer"), 1)
            name: Any = balancer.name
            found[name if name and name not in found else ".".join(path.split(".")[:-levels])] = module
    return found


def refuse_no_routers(model: Model) -> None:
    """The model has no router of ours. That is an error, unless it may be one stage of a pipeline."""
    modules = list((model if isinstance(model, nn.Module) else nn.ModuleList(model)).modules())
    if any(hasattr(module, "experts") and _comes_from("transformers", module) for module in modules):
        raise ConfigError(
            "This transformers model's routers are not attached, so there is nothing to balance or record; call "
            "moe_plugin.transformers.attach on it first."
        )
    if any(_comes_from("megatron", module) for module in modules):
        return
    problem = "The model holds no moe_plugin MoE layer, so there is nothing to balance or record"
    if group_size(world_group()) == 1:
        raise ConfigError(f"{problem}; add one, or give a dense baseline Step({{}}).")
    warn_once(f"{problem} on this rank.")


def _comes_from(package: str, module: nn.Module) -> bool:
    return any(kind.__module__.startswith(f"{package}.") for kind in type(module).__mro__)


class Step:
    """Drives the load-balancing losses and the selection bias of every MoE layer in a model or a list of chunks.

    >>> step = Step(model)
    >>> step.begin(microbatches=len(window))
    >>> ...  # backward of each microbatch's loss / len(window), then the optimizer's step
    >>> reports = step.end()

    All ranks that hold a layer's tokens must make the same calls. The first `begin` compares their options; no other
    call waits for the device.
    """

    def __init__(self, model: Model | Mapping[str, Balancer]) -> None:
        self.balancers: dict[str, Balancer] = (
            dict(model) if isinstance(model, Mapping) else modules_by_layer(model, Balancer)
        )
        if not self.balancers and not isinstance(model, Mapping):
            refuse_no_routers(model)
        self._microbatches: int | None = None

    def configure(self, *, balance: Mapping[str, Any] | None = None, bias: Mapping[str, Any] | None = None) -> None:
        """Between steps, and on all ranks: replace some fields of every layer's `Balance` and `Bias`."""
        self._require_ended("Step.configure")
        for balancer in self.balancers.values():
            balancer.configure(
                balance=balancer.options.balance if balance is None else balancer.balance_with(balance),
                bias=dataclasses.replace(balancer.options.bias, **bias or {}),
            )

    def go_to(self, number: int) -> None:
        """Read schedules at step `number` from now on."""
        for balancer in self.balancers.values():
            balancer.go_to_step(number)

    def begin(self, microbatches: int = 1, *, loss_scale: Tensor | float = 1.0, number: int | None = None) -> None:
        """Open a step in which each microbatch's loss is multiplied by `loss_scale / microbatches`.

        Schedules are read at `number`, which otherwise counts calls of `end` from 0. Give it when resuming.
        """
        if microbatches < 1:
            raise ConfigError("must be at least 1.", "microbatches", microbatches)
        self._require_ended("Step.begin")
        self._microbatches = microbatches
        if number is not None:
            self.go_to(number)
        for balancer in self.balancers.values():
            balancer.require_agreement(balancer.host.groups.batch)
            balancer.begin_step(microbatches, loss_scale)
            note_equal_scopes(balancer, microbatches)

    @property
    def calls(self) -> int:
        """The calls of all layers that this step has counted so far."""
        return sum(balancer.calls for balancer in self.balancers.values())

    @property
    def needs_prepass(self) -> bool:
        """Whether `prepass` must run before this step's first microbatch."""
        return (self._microbatches or 1) > 1 and self.has_exact_global

    @property
    def has_exact_global(self) -> bool:
        return any("exact_global" in balancer.options.loss_terms for balancer in self.balancers.values())

    @contextlib.contextmanager
    def prepass(self) -> Iterator[None]:
        """Run the forward of each of the step's microbatches in here, in order and in training mode.

        Gradients are off, and PyTorch's random state is put back afterwards, so that dropout repeats.
        """
        balancers = self.balancers.values()
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        for balancer in balancers:
            balancer.begin_prepass()
        try:
            with torch.no_grad(), torch.random.fork_rng(devices):
                yield
        finally:
            seen = [balancer.end_prepass() for balancer in balancers]
            torch.clear_autocast_cache()  # Weights that were cast without gradients must not serve the real pass.
        totals = self._summed([sums for sums, _ in seen])
        for balancer, total, (_, forwards) in zip(balancers, totals, seen, strict=True):
            balancer.use_prepass(total, forwards)

    def restart(self) -> None:
        """Forget the microbatches that this step has counted, because the loop is about to run them again."""
        for balancer in self.balancers.values():
            balancer.restart_step()

    def discard(self) -> None:
        """Give up an open step whose gradients will never be applied. It moves no bias and advances no schedule."""
        self._microbatches = None
        for balancer in self.balancers.values():
            balancer.discard_step()

    @torch.no_grad()
    def end(self, skipped: Tensor | bool = False, *, microbatches: int | None = None) -> dict[str, LayerReport]:
        """Close the step after the optimizer's step: move each bias unless the step was `skipped`, and report.

        Args:
            microbatches: how many ran, if the data ended before the number that `begin` was given.
        """
        microbatches, self._microbatches = microbatches or self._microbatches, None
        counters = [balancer.counters for balancer in self.balancers.values()]
        integers, floats = self._summed([c.integers for c in counters]), self._summed([c.floats for c in counters])
        reports = {}
        for (name, balancer), *totals in zip(self.balancers.items(), integers, floats, strict=True):
            if microbatches is not None:
                _note_unexpected_calls(balancer, microbatches)
            reports[name] = balancer.end_step(balancer.counters.with_values(*totals), skipped, microbatches)
        return reports

    def _require_ended(self, method: str) -> None:
        if self.calls:
            raise ConfigError(f"{method} came before the last step ended; call Step.end after each optimizer step.")

    def _summed(self, tensors: list[Tensor]) -> list[Tensor]:
        """A copy of each layer's flat tensor, summed over its token group by one collective for all layers."""
        members: dict[Group, list[int]] = {}
        for index, balancer in enumerate(self.balancers.values()):
            members.setdefault(balancer.host.groups.batch, []).append(index)
        totals = list(tensors)
        for group, indices in members.items():
            total = summed(torch.cat([tensors[index] for index in indices]), group)
            for index, part in zip(indices, total.split([len(tensors[index]) for index in indices]), strict=True):
                totals[index] = part
        return totals


def note_equal_scopes(balancer: Balancer, microbatches: int) -> None:
    for loss in balancer.options.balance.losses:
        if (equal := narrowest_equal(loss.scope, balancer.host.groups, microbatches)) != loss.scope:
            log_once(f"In this layout the {loss.scope} balance loss equals the {equal} one.")


def _note_unexpected_calls(balancer: Balancer, microbatches: int) -> None:
    expected, terms = microbatches * balancer.host.calls_per_microbatch, balancer.options.loss_terms
    if terms and balancer.calls not in (0, expected):
        exact = " Without a prepass, exact_global balances each call alone." * ("exact_global" in terms)
        warn_once(
            f"An MoE layer was called {'more' if balancer.calls > expected else 'less'} often than once for each of "
            "the microbatches that Step.begin was given. Each call adds its balance loss, and the logged *_weighted "
            f"losses show the sum. If the calls are microbatches, give their number as microbatches=.{exact}"
        )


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
        losses = torch.stack([layer.losses[term] for layer in having])
        calls = torch.stack([layer.calls for layer in having])
        metrics[name] = losses.sum() / (calls > 0).sum().clamp(min=1)  # A layer that did not run has a loss of zero.
        weighted = torch.stack([layer.coefficients[term] * layer.losses[term] for layer in having])
        metrics[f"{name}_weighted"] = (weighted * calls).sum()
    return metrics
