"""What `experts=auto` takes in a Megatron job. Transformer Engine's experts stay unless ours measured faster."""

import torch
from megatron.core.transformer import TransformerConfig

from moe_plugin.backend import HOW_TO_MEASURE, choose_kernels, measurement, shape_of, summary
from moe_plugin.config import MoEConfig
from moe_plugin.megatron.compat.versions import option, trainer_args
from moe_plugin_kernels.candidates import Shape


def tuning_shape(options: MoEConfig, config: TransformerConfig) -> Shape:
    """The key of the tuned table for one rank of this job."""
    count = options.num_experts // config.expert_model_parallel_size
    width = options.expert_width // (config.expert_tensor_parallel_size or config.tensor_model_parallel_size)
    return shape_of(options, count, width, config.params_dtype, "separate", main_grad=True)


def has_engine_experts(config: TransformerConfig) -> bool:
    """Whether Megatron's default spec for these flags has Transformer Engine's grouped experts."""
    flags = trainer_args() or config
    grouped = option(flags, "moe_grouped_gemm") and not option(flags, "moe_use_legacy_grouped_gemm")
    return bool(grouped) and option(flags, "transformer_impl") == "transformer_engine"


def offloaded_parts(config: TransformerConfig) -> list[str]:
    """The activations that Transformer Engine's grouped experts move to the host. No other experts do."""
    parts = config.offload_modules if config.fine_grained_activation_offloading else ()
    return [part for part in parts if part in ("expert_fc1", "fused_group_mlp", "moe_act")]


def reason_to_keep_engine(options: MoEConfig, config: TransformerConfig) -> str | None:
    """For a job that has Transformer Engine's grouped experts: why they stay, or None if ours replace them."""
    if options.experts != "auto" or options.kernels.named or options.capacity.overflow == "lend":
        return None
    if offloaded_parts(config):
        return "they offload their activations, and ours would keep theirs on the GPU"
    entry = measurement(tuning_shape(options, config), _device()) if torch.cuda.is_available() else None
    if entry is None or "transformer_engine" not in entry.layer_ms:
        return f"ours have not been timed beside them on this GPU and shape; {HOW_TO_MEASURE}"
    if not options.triton and "triton" in summary(entry.choice):
        return "triton=false rules out the kernels that were timed beside them"
    return None if entry.beats("transformer_engine") else "they measured faster than ours on this GPU and shape"


def describe_kernels(options: MoEConfig, config: TransformerConfig) -> str:
    """What our experts will run on. A dry run may describe a GPU job on a machine without one, so names are trusted."""
    if options.experts != "auto" or options.kernels.named:
        return f"({summary(options.kernels.named) if options.kernels.named else options.experts})"
    choice, reason = choose_kernels(options, tuning_shape(options, config), _device())
    return f"({summary(choice)}), since {reason}"


def _device() -> torch.device:
    # Before the trainer has given a rank its GPU, asking for the current one would open a context on the first.
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if torch.distributed.is_initialized() else 0)
