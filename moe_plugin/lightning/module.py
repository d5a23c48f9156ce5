"""A Megatron language model as a `LightningModule`."""

import time
from collections.abc import Callable
from typing import Any, Protocol, cast

import torch
from lightning.pytorch import LightningModule
from megatron.core import parallel_state
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from typing_extensions import override

from moe_plugin.errors import ConfigError
from moe_plugin.lightning.batches import Batch, hidden_pairs
from moe_plugin.megatron.compat.losses import allow_masked_mtp_labels, applies_attention_mask
from moe_plugin.notices import warn_once

_USED = {"tokens", "input_ids", "labels", "position_ids", "loss_mask", "padding_mask", "attention_mask"}


class _Strategy(Protocol):
    """What the module needs of `MegatronStrategy`."""

    optimizer: Any
    step_metrics: dict[str, float]

    def run_schedule(self, batch: Batch, training: bool) -> tuple[float, float]: ...

    def require_finite(self) -> None: ...


class GPTModule(LightningModule):
    """Trains under `MegatronStrategy`. One Lightning batch is one data replica's share of an optimizer step.

    A batch has `tokens` and their next-token `labels`, or transformers' `input_ids`, and optionally `loss_mask`,
    `padding_mask`, `attention_mask` and `position_ids`, all `[batch, sequence]`. A negative label is skipped.

    Args:
        config: Megatron's config, which also gives the parallel layout and the precision.
        build: `build(pre_process=, post_process=, vp_stage=)` → this rank's part of the model, built on `config`.
        optimizer: Megatron's optimizer config, which also gives the peak and final learning rate and the clipping.
        warmup_steps: steps of linear warm-up.
        decay_steps: the step at which the rate reaches `optimizer.min_lr`; by default the Trainer's `max_steps`.
        decay_style: `cosine`, `linear`, `constant`, `inverse-square-root` or `wsd` (warm-up, stable, decay).
        wsd_decay_steps: under `wsd`, the rate stays at its peak and then falls linearly over this many last steps.
    """

    def __init__(
        self,
        config: TransformerConfig,
        build: Callable[..., nn.Module],
        optimizer: OptimizerConfig,
        *,
        warmup_steps: int = 0,
        decay_steps: int | None = None,
        decay_style: str = "cosine",
        wsd_decay_steps: int | None = None,
    ) -> None:
        super().__init__()
        if decay_style not in ("cosine", "linear", "constant", "inverse-square-root", "wsd"):
            raise ConfigError(
                f"decay_style={decay_style!r} must be cosine, linear, constant, inverse-square-root or wsd."
            )
        if (decay_style == "wsd") != (wsd_decay_steps is not None) or (wsd_decay_steps or 0) < 0:
            raise ConfigError(f"wsd_decay_steps={wsd_decay_steps} must be 0 or more for decay_style=wsd, or else None.")
        self.wsd_decay_steps = wsd_decay_steps
        self.config, self.build, self.optimizer_config = config, build, optimizer
        self.warmup_steps, self.decay_steps, self.decay_style = warmup_steps, decay_steps, decay_style
        self.chunks = nn.ModuleList()  # one for each virtual pipeline stage
        self._tokens = 0.0  # in the current step, on all ranks

    @property
    def _strategy(self) -> _Strategy:
        if not hasattr(self.trainer.strategy, "run_schedule"):
            raise ConfigError(
                "GPTModule needs Trainer(strategy=MegatronStrategy(...)); other strategies mix up experts."
            )
        return cast(_Strategy, self.trainer.strategy)

    @override
    def setup(self, stage: str) -> None:
        _ = self._strategy

    @override
    def configure_model(self) -> None:
        if self.chunks:
            return
        stages = self.config.virtual_pipeline_model_parallel_size
        for stage in range(stages) if stages else (None,):
            first = parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage)
            last = parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage)
            # Lightning makes the GPU the default device here. Megatron names its devices, and means the CPU otherwise.
            with torch.device("cpu"):
                self.chunks.append(self.build(pre_process=first, post_process=last, vp_stage=stage))
            allow_masked_mtp_labels(self.chunks[-1])

    def token_losses(self, chunk: nn.Module, microbatch: Batch) -> Tensor:
        """Cross-entropies `[batch, sequence]` on the last stage, and hidden states before. Override at will."""
        for name in sorted(microbatch.keys() - _USED):
            if name.startswith(("cu_seq", "packed_seq")):
                raise ConfigError(
                    f"{name} would be ignored, and documents would see each other; override token_losses."
                )
            warn_once(f"GPTModule does not use the batch's {name}. To use it, override token_losses.")
        # The model itself adds the losses of multi-token prediction, and so needs the loss mask for those.
        names = ["labels", "padding_mask"] + ["loss_mask"] * bool(self.config.mtp_num_layers)
        given = {name: microbatch[name] for name in names if name in microbatch}
        return chunk(microbatch["tokens"], microbatch["position_ids"], self._attention_mask(chunk, microbatch), **given)

    def _attention_mask(self, chunk: nn.Module, microbatch: Batch) -> Tensor | None:
        """None for causal attention. A `[batch, sequence]` mask needs no more, as its padding has been moved last."""
        mask = microbatch.get("attention_mask")
        if mask is None or mask.ndim == 2 or (hidden := hidden_pairs(mask)) is None:
            return None
        if not applies_attention_mask(chunk):
            raise ConfigError(
                "attention_mask hides more than the future, which this model's causal attention would ignore; give "
                "the spec attn_mask_type=arbitrary, or for padding alone give a [batch, sequence] mask."
            )
        return hidden

    @override
    def configure_optimizers(self) -> Any:
        return self._strategy.optimizer

    @override
    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss, self._tokens = self._strategy.run_schedule(batch, training=True)
        self.log("loss", loss, prog_bar=True, on_epoch=False)
        return torch.tensor(loss)

    @override
    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        start = time.perf_counter()
        super().optimizer_step(*args, **kwargs)
        speed = {"tokens_per_s": self._tokens / (time.perf_counter() - start)}
        for name, value in (self._strategy.step_metrics | speed).items():
            self.log(name, value, prog_bar=name in ("tokens_per_s", "imbalance"), on_epoch=False)

    @override
    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        self._strategy.require_finite()

    @override
    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate("val_loss", batch)

    @override
    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate("test_loss", batch)

    def _evaluate(self, name: str, batch: Batch) -> None:
        loss, tokens = self._strategy.run_schedule(batch, training=False)
        self.log(name, loss, prog_bar=True, batch_size=int(tokens), sync_dist=True)
