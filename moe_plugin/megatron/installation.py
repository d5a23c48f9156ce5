"""Puts our layer into a Megatron spec tree."""

import copy
import dataclasses
import functools
from typing import Any, get_args

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import BaseMoELayer, MoELayer
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.spec_utils import ModuleSpec

from moe_plugin.config import MoEConfig
from moe_plugin.errors import ConfigError
from moe_plugin.megatron.adoption.router import RouterChoice
from moe_plugin.megatron.adoption.translate import config_from_megatron
from moe_plugin.megatron.compat.versions import MOE_SEES_PACKING
from moe_plugin.megatron.modules.layer import PluginMoELayer
from moe_plugin.megatron.modules.tokens import PackingRelay, WatchedAttention


def install(
    spec: Any,
    config: MoEConfig | TransformerConfig,
    *,
    router: RouterChoice = "auto",
    pg_collection: Any = None,
    check_checkpoints: bool = True,
    **changes: Any,
) -> Any:
    """A copy of `spec` with our layer in place of each MoE layer. `spec` itself and dense layers stay as they are.

    Args:
        spec: a layer, block or model spec, or any callable that returns one.
        config: our options, or Megatron's own config to keep the job's mathematics (see `config_from_megatron`).
            For a callable `spec`, that is read at each call, so it may still change until the model is built.
        router: "ours", or "megatron" to balance the spec's own. "auto" takes ours, unless a CUDA graph holds the router
            or a setting needs Megatron's.
        pg_collection: custom process groups, for Megatron versions that do not hand theirs to a subclass.
        check_checkpoints: refuse a checkpoint that records another score or merge.
        **changes: fields of `MoEConfig` that replace those of `config`.
    """
    if not isinstance(config, MoEConfig | TransformerConfig):
        raise ConfigError(f"install needs a MoEConfig or Megatron's TransformerConfig, not {type(config).__name__}.")

    if router not in get_args(RouterChoice):
        raise ConfigError("must be auto, ours or megatron.", "router", router)

    def rewrite(tree: Any) -> Any:
        derive = dataclasses.replace if isinstance(config, MoEConfig) else config_from_megatron
        params = {"options": derive(config, **changes), "groups": pg_collection, "check_checkpoints": check_checkpoints}
        return _rewritten(tree, params | {"router": router})

    if callable(spec) and not isinstance(spec, ModuleSpec | type) and not _builds_module(spec):
        return functools.wraps(spec, updated=())(lambda *args, **kwargs: rewrite(spec(*args, **kwargs)))
    return rewrite(spec)


def install_adopted(spec: Any, options: MoEConfig, router: RouterChoice) -> Any:
    """For a job that `adopt` has planned, and whose checkpoint has been checked."""
    return _rewritten(spec, {"options": options, "check_checkpoints": False, "adopted": True, "router": router})


def foreign_parts(spec: Any, router: RouterChoice = "auto") -> tuple[str, ...]:
    """What `install` would have to discard. A callable's result cannot be known before the model is built."""
    try:
        _rewritten(spec, {"options": MoEConfig(1, 1, 2, 2), "router": router})
    except _Foreign as error:
        return (f"spec with its own {error.name}",)
    return ()


def moe_class_of(mlp: Any) -> type | None:
    """The class that a layer's `mlp` slot builds, if that is an MoE layer."""
    module = getattr(mlp, "func", None) or getattr(mlp, "module", None)  # A `partial` or a `ModuleSpec`.
    return module if _is_moe(module) else None


class _Foreign(ConfigError):
    name: str


def _builds_module(spec: Any) -> bool:
    """Newer versions write a module's spec as a `partial` of its class."""
    return isinstance(spec, functools.partial) and isinstance(spec.func, type)


def _rewritten(node: Any, params: dict[str, Any]) -> Any:
    """`node` itself if it holds no MoE layer. Specs are often module-level constants, so none is changed in place."""
    if isinstance(node, ModuleSpec) and _is_moe(node.module):
        return _ours(node.module, node.submodules, node.params | params, node.metainfo)
    if isinstance(node, functools.partial):
        if _is_moe(node.func):
            keywords = dict(node.keywords)
            return _ours(node.func, keywords.pop("submodules", None), keywords | params, {})
        keywords = _rewritten(node.keywords, params)
        return node if keywords is node.keywords else functools.partial(node.func, *node.args, **keywords)
    if isinstance(node, list | tuple):
        items = [_rewritten(item, params) for item in node]
        return node if all(new is old for new, old in zip(items, node, strict=True)) else type(node)(items)
    if isinstance(node, dict):
        values = {key: _rewritten(value, params) for key, value in node.items()}
        return node if all(values[key] is node[key] for key in node) else values
    if dataclasses.is_dataclass(node) and not isinstance(node, type | MoEConfig):
        fields = _rewritten(vars(node), params)
        if fields is not vars(node):
            node = copy.copy(node)
            vars(node).update(fields)
            _relay_packing(node, params["options"])
    return node


def _is_moe(module: Any) -> bool:
    return isinstance(module, type) and issubclass(module, BaseMoELayer)


def _ours(module: Any, submodules: Any, params: dict[str, Any], metainfo: dict[str, Any]) -> ModuleSpec:
    custom = module if module not in (MoELayer, PluginMoELayer) else getattr(submodules, "router", TopKRouter)
    stays = params["router"] == "megatron" and isinstance(custom, type) and issubclass(custom, TopKRouter)
    if custom is not TopKRouter and not stays:
        name = getattr(custom, "__name__", custom)
        error = _Foreign(
            f"The spec has its own {name}, whose behaviour install would discard; start from a stock spec."
        )
        error.name = str(name)
        raise error
    # A ModuleSpec of a class is the one form that every version builds.
    return ModuleSpec(PluginMoELayer, params=params, submodules=submodules, metainfo=metainfo)


def _relay_packing(layer: Any, options: MoEConfig) -> None:
    mlp, attention = getattr(layer, "mlp", None), getattr(layer, "self_attention", None)
    by_instance = any(loss.scope == "instance" for loss in options.balance.losses)
    if MOE_SEES_PACKING or not by_instance or attention is None or getattr(mlp, "module", None) is not PluginMoELayer:
        return
    if getattr(attention, "module", None) is WatchedAttention:
        attention = attention.params["attention"]
    relay = layer.mlp.params["relay"] = PackingRelay()
    params = getattr(attention, "params", {}) | {"attention": attention, "relay": relay}
    layer.self_attention = ModuleSpec(WatchedAttention, params=params)
