"""Megatron's process groups, DDP, schedule, optimizer and checkpoints, under Lightning's loop."""

import dataclasses
import functools
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from torch import Tensor, nn
from typing_extensions import override

from moe_plugin import storage
from moe_plugin.balancing.finite import describe_non_finite, non_finite_step
from moe_plugin.balancing.step import summarize
from moe_plugin.errors import ConfigError
from moe_plugin.groups import gathered_objects
from moe_plugin.lightning import checkpoint as folder
from moe_plugin.lightning import microbatches
from moe_plugin.lightning.layout import check_agreement, check_trainer, join_groups
from moe_plugin.lightning.module import Batch, GPTModule
from moe_plugin.lightning.optimizer import OptimizerAdapter, rate_schedule
from moe_plugin.lightning.termination import Termination
from moe_plugin.megatron import run_on_cpu, with_prepass
from moe_plugin.megatron.training.loop import attach_to_schedule


class MegatronStrategy(DDPStrategy):
    """Trains a `GPTModule` in the layout that its Megatron config gives, and drives its MoE layers' balancing.

    Args:
        micro_batch_size: sequences in a microbatch. A Lightning batch holds any whole number of microbatches.
        ddp: Megatron's DDP options, such as overlapped reduction. By default gradients are reduced in fp32.
        seed: seeds the model's initialisation and, together with the step, its dropout.
        **kwargs: for `DDPStrategy`: `timeout`, `start_method`, `cluster_environment` and so on.
    """

    strategy_name = "megatron"
    drives_balancing = True

    def __init__(
        self,
        micro_batch_size: int = 1,
        *,
        ddp: DistributedDataParallelConfig | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if self._ddp_kwargs:
            raise ConfigError(f"{next(iter(self._ddp_kwargs))} is not an option of MegatronStrategy; see its ddp=.")
        if micro_batch_size < 1:
            raise ConfigError(f"micro_batch_size={micro_batch_size} must be at least 1.")
        self.micro_batch_size, self.seed = micro_batch_size, seed
        self.ddp_config = ddp or DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        self.optimizer: OptimizerAdapter | None = None
        self.step_metrics: dict[str, float] = {}  # of the last optimizer step, the same on all ranks
        self.non_finite: str | None = None  # where the last step's router input was not finite, likewise
        self.termination = Termination()
        self.before_publish: Callable[[], None] | None = None  # called on rank 0 before a checkpoint gets its name
        self._wrapped: list[Any] = []  # the module's chunks as Megatron's schedule takes them
        self._wrapped_for: GPTModule | None = None

    @property
    def _module(self) -> GPTModule:
        if not isinstance(self.lightning_module, GPTModule):
            raise ConfigError("MegatronStrategy trains a GPTModule; for other modules use DDP and our callbacks.")
        return self.lightning_module

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """Tensor, context and pipeline peers read the same sequences."""
        replicas, replica = parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
        return {"num_replicas": replicas, "rank": replica}

    @override
    def setup_distributed(self) -> None:
        check_trainer(self._module)
        super().setup_distributed()
        if self.root_device.type == "cpu":
            run_on_cpu()
        check_agreement(self._module, micro_batch_size=self.micro_batch_size, seed=self.seed)
        join_groups(self._module.config, self._timeout)
        seed = self.seed + 100 * parallel_state.get_pipeline_model_parallel_rank()
        torch.manual_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        module, config = self._module, self._module.config
        if self._wrapped_for is not module:
            self.model_to_device()
            for parameter in module.parameters():
                tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
            self._wrapped = [Float16Module(config, c) if config.bf16 or config.fp16 else c for c in module.chunks]
            self._wrapped_for, self.optimizer = module, None
        self._schedule = with_prepass(get_forward_backward_func())
        self.non_finite = None
        if trainer.state.fn != TrainerFn.PREDICTING:
            self.termination.listen(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            self.optimizer = self.optimizer or self._wrap_for_training()
            self._rates = rate_schedule(self.optimizer, module)
            self._step = attach_to_schedule(module)
            self.setup_optimizers(trainer)

    def _wrap_for_training(self) -> OptimizerAdapter:
        config, options = self._module.config, self._module.optimizer_config
        ddp = dataclasses.replace(self.ddp_config, use_distributed_optimizer=options.use_distributed_optimizer)
        options = dataclasses.replace(
            options,
            bf16=config.bf16,
            fp16=config.fp16,
            params_dtype=config.params_dtype,
            overlap_param_gather=ddp.overlap_param_gather,
        )
        if ddp.overlap_param_gather and not (ddp.use_distributed_optimizer and ddp.overlap_grad_reduce):
            raise ConfigError("overlap_param_gather needs use_distributed_optimizer and overlap_grad_reduce; set both.")
        # Later chunks' gradients are reduced inside pipeline bubbles, where buckets gain nothing.
        chunks = [DistributedDataParallel(config, ddp, c, disable_bucketing=i > 0) for i, c in enumerate(self._wrapped)]
        for chunk in chunks:
            chunk.broadcast_params()
        self._wrapped, optimizer = chunks, get_megatron_optimizer(options, chunks)
        config.grad_scale_func, config.finalize_model_grads_func = optimizer.scale_loss, finalize_model_grads
        if ddp.overlap_grad_reduce:
            config.no_sync_func = chunks[0].no_sync if len(chunks) == 1 else [chunk.no_sync for chunk in chunks]
        return OptimizerAdapter(optimizer)

    def run_schedule(self, batch: Batch, training: bool) -> tuple[float, float]:
        """Forward, and backward if `training`, over a batch. Returns all ranks' mean loss and their token count."""
        module = self._module
        vocab_size = getattr(module.chunks[0], "vocab_size", None)
        parts = microbatches.split(batch, self.micro_batch_size, module.config, vocab_size, self.root_device)
        if training:
            self._begin_step(len(parts))
        # Megatron caches tensors across calls, so none may be made in inference mode.
        with torch.inference_mode(False), torch.set_grad_enabled(training):
            sums = self._schedule(
                forward_step_func=functools.partial(microbatches.forward_step, module.token_losses),
                data_iterator=[iter(parts) for _ in self._wrapped],
                model=self._wrapped,
                num_microbatches=len(parts),
                seq_length=parts[0].entries["tokens"].shape[1] * module.config.context_parallel_size,
                micro_batch_size=self.micro_batch_size,
                forward_only=not training,
            )
        # Only the last stage has losses, once on each tensor rank. All else that the ranks must agree on goes along.
        total = sum(sums, torch.zeros(3, dtype=torch.float64, device=self.root_device))
        counted = [balancer.counters.non_finite for balancer in self._step.balancers.values()] if training else []
        broken = torch.stack(counted).sum() if counted else total.new_zeros(())
        total = torch.stack([*total, broken.double(), total.new_full((), self.termination.signalled)])
        dist.all_reduce(total)
        loss, weight, tokens, non_finite, signals = total.tolist()
        if training and self.optimizer is not None:
            self.optimizer.withheld = non_finite > 0
        self.termination.agreed = signals > 0
        # A validation within a fit runs to its end, so that the step's log is whole.
        self.termination.tell(module.trainer, now=training or module.trainer.state.fn != TrainerFn.FITTING)
        return loss / (weight or 1), tokens / module.config.tensor_model_parallel_size

    def require_finite(self) -> None:
        """The step has changed nothing, and its callbacks have had their turn to record it."""
        if self.non_finite:
            raise non_finite_step(self._module.global_step, self.non_finite)

    @override
    def on_validation_end(self) -> None:
        self.termination.tell(self._module.trainer)

    def _begin_step(self, count: int) -> None:
        """The rate and the random state follow from the step's number, so a checkpoint need not hold them."""
        assert self.optimizer is not None
        self.require_finite()  # In case a subclass of the module has replaced the hook that asks.
        number = self._module.global_step
        place = parallel_state.get_pipeline_model_parallel_rank(), parallel_state.get_data_parallel_rank(True)
        tensor_parallel.model_parallel_cuda_manual_seed(random.Random(f"{self.seed} {number} {place}").getrandbits(62))
        self._rates.step(number + 1 - self._rates.num_steps)
        for chunk in self._wrapped:
            chunk.zero_grad_buffer()
        self.optimizer.inner.zero_grad()
        self._step.begin(count, number=number)

    @override
    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Megatron's schedule has already run it."""
        return closure_loss

    @override
    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        assert self.optimizer is not None
        loss = super().optimizer_step(optimizer, closure, model, **kwargs)
        mine = {name: report.cpu() for name, report in self._step.end(skipped=self.optimizer.skipped).items()}
        stages = gathered_objects(mine, parallel_state.get_pipeline_model_parallel_group())
        reports = [report for stage in stages for report in stage.values()]
        self.non_finite = describe_non_finite({n: int(r.non_finite) for stage in stages for n, r in stage.items()})
        self.step_metrics = {"grad_norm": self.optimizer.grad_norm, "lr": self._rates.get_lr({})}
        self.step_metrics |= {name: value.item() for name, value in summarize(reports).items()}
        number, trainer = self._module.global_step + 1, self._module.trainer
        last_batch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        self.optimizer.require_progress(number, last=number == trainer.max_steps or last_batch)
        return loss

    @property
    @override
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    @property
    @override
    def lightning_restore_optimizer(self) -> bool:
        return False

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    @override
    def optimizer_state(self, optimizer: Any) -> dict[str, Tensor]:
        return {}

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """`load_checkpoint` has loaded it."""

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise ConfigError("MegatronStrategy takes no storage_options; it writes a folder on a shared file system.")
        self._gather_parameters()
        optimizer = self.optimizer if checkpoint.get("optimizer_states") else None
        folder.save(Path(self.broadcast(str(filepath))), checkpoint, self._chunks, optimizer, self.before_publish)

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        path = storage.latest(Path(checkpoint_path))
        folder.require_intact(path)
        state = folder.read_trainer_state(path)
        saved = state["moe_plugin"]["optimizer"]
        if self._module.trainer.state.fn != TrainerFn.FITTING:
            saved = None
        elif saved is None:
            raise ConfigError(f"{str(checkpoint_path)!r} has no optimizer state to resume; use load_weights instead.")
        folder.load(path, self._chunks, self.optimizer, saved)
        return state

    def load_weights(self, path: str | Path) -> None:
        """Start from the weights of any Megatron distributed checkpoint. Call it on all ranks, in `on_fit_start`."""
        folder.require_intact(Path(path))
        folder.load(Path(path), self._chunks, self.optimizer, None)

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            storage.remove(Path(filepath))

    @override
    def teardown(self) -> None:
        """The model stays where it is: its parameters are views of Megatron's buffers."""
        if not self._module.trainer.interrupted:
            self._gather_parameters()

    @property
    def _chunks(self) -> list[nn.Module]:
        return list(self._module.chunks)

    def _gather_parameters(self) -> None:
        """With overlapped gathering, a step's new weights otherwise arrive only in the next forward."""
        if self.optimizer is not None and self.ddp_config.overlap_param_gather:
            for chunk in self._wrapped:
                chunk.start_param_sync(force_sync=True)
