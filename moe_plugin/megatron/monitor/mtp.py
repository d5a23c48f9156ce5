"""Reads the multi-token prediction loss, which a model adds to its gradient and shows only to Megatron's tracker."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from torch import Tensor

from moe_plugin.megatron.compat.graphs import hook_overlapped_losses


def predicts_further_tokens(module: Any) -> bool:
    """Whether `module` is a model's last chunk, and computes those losses."""
    return hasattr(module, "output_layer") and bool(getattr(getattr(module, "config", None), "mtp_num_layers", None))


class PredictionLoss:
    """Calls `report(weighted loss, whether it counts)` in each training forward. The tracker's sums are kept."""

    def __init__(self, model: Any, report: Callable[[Tensor, Tensor], None]) -> None:
        self._report = report
        self._earlier: Tensor | None = None
        self._hooks: list[Any] = []
        if model.config.overlap_moe_expert_parallel_comm:
            self._hooks.append(hook_overlapped_losses(model, self._before, self._after))
        else:
            self._hooks.append(model.register_forward_pre_hook(self._before))
            self._hooks.append(model.register_forward_hook(self._after, always_call=True))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _before(self, *_: Any) -> None:
        # A difference of its fp32 sums would lose the loss's digits in a loop that never clears them.
        if (losses := _tracked()) is not None:
            self._earlier = losses.clone()
            losses.zero_()

    def _after(self, model: Any, *_: Any) -> None:
        if (losses := _tracked()) is None:
            return
        if model.training and torch.is_grad_enabled():
            loss = model.config.mtp_loss_scaling_factor * losses.mean()
            self._report(loss.nan_to_num(0, torch.inf), ~loss.isnan())  # A wholly masked microbatch reads 0/0.
        if self._earlier is not None:
            losses += self._earlier
            self._earlier = None


def _tracked() -> Tensor | None:
    """Each depth's loss, summed over forwards. Newer versions have renamed it."""
    return MTPLossLoggingHelper.tracker.get("loss_values", MTPLossLoggingHelper.tracker.get("values"))
