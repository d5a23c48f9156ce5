"""Drives a `Step` from the hooks of a stock Lightning loop."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import RandomSampler, SequentialSampler

from moe_plugin.balancing.finite import FiniteWatch
from moe_plugin.balancing.step import Step, summarize
from moe_plugin.errors import ConfigError
from moe_plugin.lightning.window import WindowLoader
from moe_plugin.notices import warn_once
from moe_plugin.routing.router import routers_in


def has_trained(trainer: Trainer) -> bool:
    """False for a fit that starts afresh, which must ignore the step counts that callbacks hold from another one."""
    return trainer.fit_loop.total_batch_idx >= 0


class LoopDriver:
    """`microbatches` is what a manual-optimization loop divides its loss by, and `steps` how many it has taken."""

    def __init__(self, trainer: Trainer, module: LightningModule, microbatches: int | None, steps: int) -> None:
        self.trainer, self.module, self.step = trainer, module, Step(module)
        self._manual_microbatches = microbatches or 1
        self._manual_steps = steps
        # This step's microbatches, counted in two ways, since Lightning does not see a bare `backward()`.
        self._batches = self._backwards = 0
        self._calls_before_backward = 0
        _note_routers_without_optimizer(trainer, module)
        # A manual loop may step the bare optimizer, which Lightning does not see.
        self._hooks = [optimizer.register_step_post_hook(lambda *_: self.end()) for optimizer in trainer.optimizers]
        self._watch = FiniteWatch()
        # Every kind of checkpoint asks for the state dict, whereas one of weights alone calls no callback.
        self._hooks.append(module.register_state_dict_pre_hook(self._watch.check))
        self._hooks.append(module.register_load_state_dict_post_hook(self._watch.clear))

    def close(self) -> None:
        self._watch.check()
        for hook in self._hooks:
            hook.remove()

    @property
    def _microbatches(self) -> int:
        """Lightning divides by the full count even in an incomplete last window, so the balance losses do too."""
        return self.trainer.accumulate_grad_batches if self.module.automatic_optimization else self._manual_microbatches

    @property
    def number(self) -> int:
        """The steps taken. Under manual optimization, `global_step` counts each optimizer's, and no bare one's."""
        return self.trainer.global_step if self.module.automatic_optimization else self._manual_steps

    def start_batch(self, index: int) -> None:
        loader = self.trainer.train_dataloader
        if self.module.automatic_optimization and index % self._microbatches == 0 and self.step.calls:
            self.step.discard()  # The last epoch was cut short inside a window, whose gradients Lightning now zeroes.
        if not self.step.calls:
            self._batches = self._backwards = 0
            self._begin()
            if self.step.needs_prepass:
                self._prepass(loader, index)
        self._batches += 1
        self._check_microbatches()
        if isinstance(loader, WindowLoader):
            loader.advance()

    def start_backward(self) -> None:
        if not self.step.calls:
            self._backwards = 0
            self._begin()  # The loss scale may have changed since the batch began.
        self._calls_before_backward = self.step.calls

    def end_backward(self) -> None:
        # A second backward through a retained graph brings no new calls, and is no microbatch.
        self._backwards += self.step.calls > self._calls_before_backward
        self._check_microbatches()

    def _check_microbatches(self) -> None:
        too_many = max(self._batches, self._backwards) > self._microbatches
        if too_many and any(balancer.options.loss_terms for balancer in self.step.balancers.values()):
            raise ConfigError(
                f"This loop ran over {self._microbatches} microbatches in one optimizer step; pass the number that "
                "it divides its loss by, as LoadBalancing(microbatches=...)."
            )

    def end(self) -> None:
        if self.step.calls:
            ran = self._batches if self.module.automatic_optimization else None  # An epoch's last window may be short.
            reports, number = self.step.end(skipped=self._overflowed(), microbatches=ran), self.number + 1
            self._manual_steps += 1
            self._batches = self._backwards = 0
            self._watch.note(number, reports)
            every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
            if number % max(every, 1) == 0:  # Lightning then waits for the device too.
                self._watch.check()
            self.module.log_dict(summarize(reports.values()))

    def _begin(self) -> None:
        scaler = self._scaler()
        scale = 1.0 if scaler is None else scaler.scale(torch.ones((), device=self.module.device))
        self.step.begin(self._microbatches, loss_scale=scale, number=self.number)

    def _scaler(self) -> Any:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def _overflowed(self) -> Tensor | bool:
        """Whether the gradient scaler will skip this step. It is worked out on the device, without synchronising."""
        if self._scaler() is None:
            return False
        gradients = [parameter.grad for parameter in self.module.parameters() if parameter.grad is not None]
        return ~torch.nn.utils.get_total_norm(gradients, torch.inf).isfinite()

    def _prepass(self, loader: Any, index: int) -> None:
        trainer, module = self.trainer, self.module
        hook = getattr(module, "routing_prepass", None)
        if hook is None or not isinstance(loader, WindowLoader):
            raise ConfigError(
                "with accumulation needs the window ahead; wrap the training loader in WindowLoader "
                "and give the module a routing_prepass(batch) that runs its forward, or use online_global.",
                "balance.scope",
                "exact_global",
                quoted=False,
            )
        if trainer.world_size > 1 and isinstance(loader.sampler, RandomSampler | SequentialSampler):
            raise ConfigError(
                "Every rank would read all of the WindowLoader's data; give its loader a DistributedSampler."
            )
        size = min(self._microbatches - index % self._microbatches, trainer.num_training_batches - index)
        window = loader.window(int(size))
        with self.step.prepass():
            for batch in window:
                batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
                batch = trainer.strategy.batch_to_device(batch)
                with trainer.precision_plugin.train_step_context():
                    hook(batch)


def _note_routers_without_optimizer(trainer: Trainer, module: LightningModule) -> None:
    """Leaving a weight out of the optimizer also freezes it, but a layer cannot see that."""
    trained = {id(p) for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]}
    untrained = {id(p) for p in module.parameters() if p.requires_grad and id(p) not in trained}
    routers: list[Any] = [*routers_in(module).values(), *Step(module).balancers.values()]
    for router in routers:  # The balancer of an attached router has its `weight`.
        bias = router.options.bias
        if bias.moves and not bias.with_frozen_router and id(getattr(router, "weight", None)) in untrained:
            warn_once(
                "A router's weight is in no optimizer, but it requires a gradient, so its selection bias still moves. "
                "To freeze both, call requires_grad_(False) on it."
            )
