"""Where Megatron expects new parameters, which it has no function to tell."""

import torch
from megatron.core.transformer import TransformerConfig


def parameter_device(config: TransformerConfig) -> torch.device:
    """In a job that starts on the meta device, ours start in their final place: Megatron's FSDP moves no buffer."""
    from_meta = config.init_model_with_meta_device
    if torch.cuda.is_available() and (from_meta or not config.use_cpu_initialization):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if from_meta else torch.get_default_device()
