"""`install` on every form of spec."""

import dataclasses
import functools
import inspect
import sys

import pytest
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.multi_token_prediction import (
    MultiTokenPredictionBlockSubmodules,
    get_mtp_layer_spec_for_backend,
)

from moe_plugin import ConfigError, MoEConfig
from moe_plugin.megatron import config_from_megatron, install
from moe_plugin.megatron.modules.layer import PluginMoELayer

OPTIONS = MoEConfig(16, 8, 4, 2, balance={"scope": "instance", "coeff": 0.1})
CONFIG = TransformerConfig(
    num_layers=3,
    hidden_size=16,
    num_attention_heads=2,
    num_moe_experts=4,
    moe_ffn_hidden_size=8,
    moe_layer_freq=[0, 1, 1],
    moe_grouped_gemm=False,
)


def block(config=CONFIG, use_transformer_engine=False, vp_stage=None):
    return get_gpt_decoder_block_spec(config, use_transformer_engine, vp_stage=vp_stage, pp_rank=0)


def leaves(node):
    """Everything in a spec tree, in order."""
    if isinstance(node, functools.partial):
        children = [node.func, *node.keywords.values()]
    elif isinstance(node, dict):
        children = node.values()
    elif dataclasses.is_dataclass(node) and not isinstance(node, type | MoEConfig):
        children = vars(node).values()
    elif isinstance(node, list | tuple):
        children = node
    else:
        return [node]
    return [leaf for child in children for leaf in leaves(child)]


def moe_classes(spec):
    return [leaf for leaf in leaves(spec) if isinstance(leaf, type) and issubclass(leaf, MoELayer)]


def layer():
    return get_gpt_layer_local_spec(num_experts=4, moe_grouped_gemm=False)


def mtp():
    return MultiTokenPredictionBlockSubmodules([get_mtp_layer_spec_for_backend(layer(), LocalSpecProvider())])


def hybrid():
    return pytest.importorskip("megatron.core.models.hybrid.hybrid_layer_specs").hybrid_stack_spec


@pytest.mark.parametrize("make", [layer, block, mtp, hybrid])
def test_each_moe_layer_is_replaced_in_a_copy(make):
    spec = make()
    before = leaves(spec)
    ours = install(spec, OPTIONS)
    assert set(moe_classes(spec)) == {MoELayer}
    assert moe_classes(ours) == [PluginMoELayer] * len(moe_classes(spec))
    assert all(now is then for now, then in zip(leaves(spec), before, strict=True))


def test_dense_layers_stay_the_same_objects():
    spec = block()
    assert install(spec, OPTIONS).layer_specs[0] is spec.layer_specs[0]


def test_megatrons_modules_and_classes_stay_unchanged():
    def snapshot():
        modules = [module for name, module in sys.modules.items() if name.startswith("megatron.core")]
        return [(name, id(value)) for owner in (*modules, MoELayer, TopKRouter) for name, value in vars(owner).items()]

    spec = block()
    before = snapshot()
    install(spec, OPTIONS)
    assert snapshot() == before


def test_installing_again_replaces_the_options():
    other = dataclasses.replace(OPTIONS, merge="routed_unit_sum")
    once, twice = install(block(), other), install(install(block(), OPTIONS), other)
    assert [leaf for leaf in leaves(twice) if isinstance(leaf, MoEConfig)] == [other, other]
    assert len(leaves(twice)) == len(leaves(once))


class Provider:
    def __call__(self, config, vp_stage=None):
        return block(config)


@pytest.mark.parametrize(
    "make", [block, functools.partial(block, use_transformer_engine=False), Provider(), Provider().__call__]
)
def test_a_callable_gives_our_spec_and_keeps_its_signature(make):
    ours = install(make, OPTIONS)
    assert moe_classes(ours(CONFIG, vp_stage=None)) == [PluginMoELayer] * 2
    assert inspect.signature(ours) == inspect.signature(make)  # Megatron looks for `vp_stage` there.


def test_a_provider_is_read_when_it_builds_its_model():
    provider = dataclasses.replace(CONFIG)  # Megatron-Bridge's is a TransformerConfig that calls its spec on itself.
    spec = install(functools.partial(block, use_transformer_engine=False), provider, experts="megatron")
    provider.moe_aux_loss_coeff = 0.25
    options = config_from_megatron(provider, experts="megatron")
    assert options.balance.coeff == 0.25 and options in leaves(spec(provider, vp_stage=None))


def test_megatrons_config_is_translated():
    assert config_from_megatron(CONFIG) in leaves(install(layer(), CONFIG))


@pytest.mark.parametrize(
    "spec",
    [
        ModuleSpec(type("Custom", (MoELayer,), {})),
        ModuleSpec(MoELayer, submodules=MoESubmodules(None, router=type("Custom", (TopKRouter,), {}))),
    ],
)
def test_a_custom_layer_or_router_is_refused(spec):
    with pytest.raises(ConfigError, match="its own Custom"):
        install(spec, OPTIONS)


def test_other_configs_are_refused():
    with pytest.raises(ConfigError, match="not dict"):
        install(layer(), {})
