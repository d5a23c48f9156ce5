"""A job's own module for `--spec`."""

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import MoETransformerLayer, TransformerLayerSubmodules

from integration.megatron.models import Norm, block_spec
from moe_plugin.megatron import install
from moe_plugin.megatron.specs import gpt_with, hybrid_with

olmo = gpt_with(merge="olmo")
exact = gpt_with(step="route", balance={"scope": "exact_global"})


def with_norm(model):
    return block_spec(model.transformer)


def by_install(model):
    return install(with_norm(model), model.transformer)


def without_attention(model):
    return block_spec(model.transformer, attention=False)


# Megatron's default one needs Transformer Engine.
_moe = get_moe_module_spec(use_te=False, num_experts=4, moe_grouped_gemm=False)
_layer = TransformerLayerSubmodules(pre_mlp_layernorm=Norm, mlp=_moe, mlp_bda=get_bias_dropout_add)
stock_hybrid = ModuleSpec(
    HybridStack,
    params={"post_layer_norm": False},
    submodules=HybridStackSubmodules(moe_layer=ModuleSpec(MoETransformerLayer, submodules=_layer)),
)


def __getattr__(name):
    if name == "hybrid":
        return hybrid_with(stock_hybrid)  # The process runs several jobs, and this one reads the current flags.
    raise AttributeError(name)
