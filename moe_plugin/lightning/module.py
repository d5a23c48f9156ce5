"""A Megatron language model as a `LightningModule`."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
from lightning.pytorch import LightningModule
from megatron.core import parallel_state
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from typing_extensions import override

from moe_plugin.errors import ConfigError
from moe_plugin.lightning.microbatches import Batch

if TYPE_CHECKING:
    from moe_plugin.lightning.strategy import MegatronStrategy


class GPTModule(LightningModule):
    """Trains under `MegatronStrategy`. One Lightning batch is one data replica's share of an optimizer step.

    A batch has `tokens` and `labels`, and optionally `loss_mask` and `padding_mask`, all `[batch, sequence]`.

    Args:
        config: Megatron's config, which also gives the parallel layout and the precision.
        build: `build(pre_process=, post_process=, vp_stage=)` → this rank's part of the model, built on `config`.
        optimizer: Megatron's optimizer config, which also gives the peak and final learning rate and the clipping.
        warmup_steps: steps of linear warm-up.
        decay_steps: the step at which the rate reaches `optimizer.min_lr`; by default the Trainer's `max_steps`.
        decay_style: `cosine`, `linear`, `constant` or `inverse-square-root`.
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
    ) -> None:
        super().__init__()
        if decay_style not in ("cosine", "linear", "constant", "inverse-square-root"):
            raise ConfigError(f"decay_style={decay_style!r} must be cosine, linear, constant or inverse-square-root.")
        self.config, self.build, self.optimizer_config = config, build, optimizer
        self.warmup_steps, self.decay_steps, self.decay_style = warmup_steps, decay_steps, decay_style
        self.chunks = nn.ModuleList()  # one for each virtual pipeline stage
        self._tokens = 0.0  # in the current step, on all ranks

    @property
    def _strategy(self) -> "MegatronStrategy":
        if not hasattr(self.trainer.strategy, "run_schedule"):
            raise ConfigError(
                "GPTModule needs Trainer(strategy=MegatronStrategy(...)); other strategies mix up experts."
            )
        return cast("MegatronStrategy", self.trainer.strategy)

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

    def token_losses(self, chunk: nn.Module, microbatch: Batch) -> Tensor:
        """Cross-entropies `[batch, sequence]` on the last stage, and hidden states before. Override at will."""
        padding = {"padding_mask": microbatch["padding_mask"]} if "padding_mask" in microbatch else {}
        return chunk(microbatch["tokens"], microbatch["position_ids"], None, labels=microbatch["labels"], **padding)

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
