"""Balancing as `Trainer` callbacks, around any model that holds our MoE layers."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from moe_plugin.balancing.step import Step
from moe_plugin.config import Balance, BalanceLoss, Bias, Scope
from moe_plugin.config.schedules import Schedule
from moe_plugin.errors import ConfigError
from moe_plugin.lightning.driver import LoopDriver, has_trained
from moe_plugin.notices import warn_once


class _BalancingCallback(Callback):
    """The first of these in a `Trainer` drives the one step that they share, unless the strategy does."""

    def __init__(self, **changes: Any) -> None:
        self._changes = {name: value for name, value in changes.items() if value is not None}
        self._driver: LoopDriver | None = None
        self._steps: int | None = None  # taken before this fit, if this callback drove them

    def _configure(self, step: Step) -> list[bool]:
        """Apply this callback's arguments to every layer. Returns whether it then has any work in each."""
        raise NotImplementedError

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._driver.number if self._driver else self._steps}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._steps = state_dict["steps"]

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step = Step(pl_module)
        step.discard()  # An earlier fit may have been interrupted between a backward and its optimizer step.
        working = self._configure(step)
        if working and not any(working):
            warn_once(
                f"{type(self).__name__} has no effect: neither it nor any MoE layer sets a coefficient or a rate."
            )

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        peers = [callback for callback in trainer.callbacks if isinstance(callback, _BalancingCallback)]  # type: ignore[attr-defined]
        if self is not peers[0] or getattr(trainer.strategy, "drives_balancing", False):
            return
        losses = next((peer for peer in peers if isinstance(peer, LoadBalancing)), None)
        _check_loop(trainer, pl_module, losses, any(isinstance(peer, ExpertBiasUpdate) for peer in peers))
        known = [peer._steps for peer in peers if peer._steps is not None]
        steps = max(known) if known and has_trained(trainer) else trainer.global_step
        self._driver = LoopDriver(trainer, pl_module, losses.microbatches if losses else None, steps)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._driver:
            self._driver.start_batch(batch_idx)

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._driver:
            self._driver.start_backward()

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._driver:
            self._driver.end_backward()

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._driver:
            self._driver.end()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._driver:
            self._driver.close()
            self._steps, self._driver = self._driver.number, None


class LoadBalancing(_BalancingCallback):
    """Applies the layers' balance losses and z-loss at the right strength, and logs them.

    Args:
        scope, coeff, extra, loss: replace those of every layer's `Balance`.
        microbatches: under manual optimization, the number that the loop divides each loss by.
    """

    def __init__(
        self,
        scope: Scope | None = None,
        coeff: Schedule | None = None,
        extra: Sequence[BalanceLoss] | None = None,
        *,
        loss: str | None = None,
        microbatches: int | None = None,
    ) -> None:
        super().__init__(scope=scope, coeff=coeff, extra=extra, loss=loss)
        Balance(**self._changes)  # A bad value fails here, not when the fit starts.
        self.microbatches = microbatches

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.microbatches is not None and pl_module.automatic_optimization:
            raise ConfigError(
                "LoadBalancing(microbatches=...) is for manual optimization; this Trainer counts its own."
            )
        super().on_fit_start(trainer, pl_module)

    @override
    def _configure(self, step: Step) -> list[bool]:
        step.configure(balance=self._changes)
        return [bool(balancer.options.loss_terms) for balancer in step.balancers.values()]


class ExpertBiasUpdate(_BalancingCallback):
    """Moves each layer's selection bias once a step, unless the step is skipped for overflow.

    Args:
        rate, controller, frozen, with_frozen_router: replace those of every layer's `Bias`.
    """

    def __init__(
        self,
        rate: Schedule | None = None,
        *,
        controller: str | None = None,
        frozen: bool | None = None,
        with_frozen_router: bool | None = None,
    ) -> None:
        super().__init__(rate=rate, controller=controller, frozen=frozen, with_frozen_router=with_frozen_router)
        Bias(**self._changes)  # A bad value fails here, not when the fit starts.

    @override
    def _configure(self, step: Step) -> list[bool]:
        step.configure(bias=self._changes)
        return [balancer.options.bias.in_use for balancer in step.balancers.values()]


def _check_loop(trainer: Trainer, module: LightningModule, losses: LoadBalancing | None, updates_bias: bool) -> None:
    balancers = Step(module).balancers.values()
    if not balancers:
        raise ConfigError("The module holds no moe_plugin MoE layer; add one, or remove the balancing callbacks.")
    if losses is None and any(balancer.options.loss_terms for balancer in balancers):
        raise ConfigError("An MoE layer has a balance loss or a z-loss; add the LoadBalancing callback.")
    if not updates_bias and any(balancer.options.bias.moves for balancer in balancers):
        raise ConfigError("An MoE layer has a bias.rate and nothing to update it; add the ExpertBiasUpdate callback.")
    # These keep their loss scale and their overflow verdict to themselves, or hold only a shard of the gradients.
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if isinstance(trainer.strategy, DeepSpeedStrategy) or type(scaler).__name__ == "ShardedGradScaler":
        raise ConfigError("The balancing callbacks cannot follow DeepSpeed, or FSDP in fp16; use DDP, or FSDP in bf16.")
