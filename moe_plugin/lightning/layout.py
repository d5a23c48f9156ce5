"""What must hold of a Trainer and of its ranks before Megatron can train under it."""

import datetime
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig

from moe_plugin.agreement import require_same
from moe_plugin.errors import ConfigError
from moe_plugin.groups import world_group
from moe_plugin.lightning.module import GPTModule

_OPTIMIZER_KEYS = ("optimizer", "lr", "min_lr", "weight_decay", "clip_grad", "use_distributed_optimizer")


def check_trainer(module: GPTModule) -> None:
    """Megatron does these things itself, so Lightning must not do them as well."""
    trainer = module.trainer
    if trainer.accumulate_grad_batches != 1:
        raise ConfigError("accumulate_grad_batches must be 1; put all of a step's microbatches into one batch.")
    if trainer.gradient_clip_val:
        raise ConfigError("gradient_clip_val would clip each rank by its own norm; set OptimizerConfig.clip_grad.")
    if trainer.precision != "32-true":
        raise ConfigError(
            f"precision={trainer.precision} is not Lightning's to set; set bf16 or fp16 in Megatron's config."
        )
    if not module.automatic_optimization:
        raise ConfigError("MegatronStrategy steps the optimizer itself; leave automatic_optimization on.")
    options = module.optimizer_config
    if options.optimizer not in ("adam", "sgd") or options.optimizer_cpu_offload:
        raise ConfigError(
            "MegatronStrategy checkpoints adam and sgd only, without optimizer_cpu_offload; use one of those."
        )
    if options.lr is None:
        raise ConfigError("OptimizerConfig.lr is not set; give the peak learning rate.")


def check_agreement(module: GPTModule, **strategy: int) -> None:
    """Collective. The MoE layers compare their own options, since only some ranks hold each."""
    schedule = {key: getattr(module, key) for key in ("warmup_steps", "decay_steps", "decay_style", "wsd_decay_steps")}
    options = {key: getattr(module.optimizer_config, key) for key in _OPTIMIZER_KEYS}
    steps = {"max_steps": module.trainer.max_steps}
    require_same(_layout(module.config) | strategy | steps | schedule | options, world_group())


def _layout(config: TransformerConfig) -> dict[str, Any]:
    return {
        "tensor_model_parallel_size": config.tensor_model_parallel_size,
        "pipeline_model_parallel_size": config.pipeline_model_parallel_size,
        "virtual_pipeline_model_parallel_size": config.virtual_pipeline_model_parallel_size,
        "context_parallel_size": config.context_parallel_size,
        "expert_model_parallel_size": config.expert_model_parallel_size,
        "expert_tensor_parallel_size": config.expert_tensor_parallel_size,
    }


def join_groups(config: TransformerConfig, timeout: datetime.timedelta | None) -> None:
    """Create Megatron's process groups, unless an earlier call of the Trainer has made the same ones."""
    layout = _layout(config)
    tensor, pipeline, _, context, expert, expert_tensor = layout.values()
    for name, ranks in (
        ("tensor × context × pipeline", tensor * context * pipeline),
        ("expert × expert-tensor × pipeline", expert * expert_tensor * pipeline),
    ):
        if dist.get_world_size() % ranks:
            raise ConfigError(f"The Trainer has {dist.get_world_size()} ranks; give it a multiple of {name} = {ranks}.")
    if parallel_state.model_parallel_is_initialized():
        if list(layout.values()) == _current_layout():
            return
        parallel_state.destroy_model_parallel()
    minutes = {} if timeout is None else {"distributed_timeout_minutes": timeout.total_seconds() / 60}
    parallel_state.initialize_model_parallel(**layout, **minutes)


def _current_layout() -> list[int | None]:
    return [
        parallel_state.get_tensor_model_parallel_world_size(),
        parallel_state.get_pipeline_model_parallel_world_size(),
        parallel_state.get_virtual_pipeline_model_parallel_world_size(),
        parallel_state.get_context_parallel_world_size(),
        parallel_state.get_expert_model_parallel_world_size(),
        parallel_state.get_expert_tensor_parallel_world_size(),
    ]
