"""Where Megatron's language model mishandles a mask."""

import functools
from typing import Any

from megatron.core.transformer.attention import Attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from moe_plugin.megatron.compat.versions import MTP_ALLOWS_NO_LABELS


def applies_attention_mask(model: nn.Module) -> bool:
    """Under the causal mask type, Transformer Engine and the fused softmax ignore the mask that they are given."""
    return all(
        module.attn_mask_type == AttnMaskType.arbitrary
        or (isinstance(module.core_attention, DotProductAttention) and not module.config.masked_softmax_fusion)
        for module in model.modules()
        if isinstance(module, Attention)
    )


def allow_masked_mtp_labels(model: Any) -> None:
    """0.16 divides a multi-token prediction loss by its count of labels. With none, each label's gradient is 0/0."""
    if not MTP_ALLOWS_NO_LABELS and getattr(model, "mtp_process", False):
        model.compute_language_model_loss = functools.partial(_guarded, model.compute_language_model_loss)


def _guarded(compute: Any, *args: Any, **kwargs: Any) -> Tensor:
    losses = compute(*args, **kwargs)
    if losses.requires_grad:
        losses.register_hook(lambda grad: grad.masked_fill(grad.isnan(), 0))
    return losses
