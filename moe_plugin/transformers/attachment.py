"""`attach` and `detach`."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from moe_plugin.config import Balance, MoEConfig
from moe_plugin.config.fields import build
from moe_plugin.errors import ConfigError, nearest
from moe_plugin.notices import warn_once
from moe_plugin.transformers import compat, tokens
from moe_plugin.transformers.layer import AttachedLayer
from moe_plugin.transformers.recognition import Block, RouterRule, activation_options, blocks_in, obstacle_in, rule_of
from moe_plugin.transformers.router import RouterBalancer

_Model = TypeVar("_Model", bound=nn.Module)
_OPTIONS = ("balance", "bias", "z_loss_coeff", "capacity", "dispatcher", "experts", "kernels", "triton")
_COEFFICIENT = "router_aux_loss_coef"


def attach(model: _Model, **options: Any) -> _Model:
    """Give a transformers MoE model our experts, and let `Step` and the monitor reach its routers. Returns `model`.

    The model keeps its class, its parameters, its state dict and its results. It may be wrapped, as by PEFT.

    Args:
        **options: the fields of `MoEConfig` that leave the architecture alone: `balance`, `bias`, `z_loss_coeff`,
            `capacity`, `dispatcher`, `experts`, `kernels` and `triton`. `experts="transformers"` keeps the model's own.
    """
    for key in options.keys() - _OPTIONS:
        fixed = key in {field.name for field in dataclasses.fields(MoEConfig)}
        raise ConfigError(
            "is the model's to decide; leave it out." if fixed else f"is unknown. {nearest(key, _OPTIONS)}", key
        )
    if any(isinstance(module, AttachedLayer) for module in model.modules()):
        raise ConfigError("This model is already attached; call moe_plugin.transformers.detach(model) first.")
    blocks = list(blocks_in(model))
    owners = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if not owners:
        raise ConfigError(f"{type(model).__name__} holds no transformers model; give attach a PreTrainedModel.")
    if not blocks:
        raise ConfigError(
            f"{type(owners[0]).__name__} has no MoE block with transformers' experts interface, so it cannot be "
            "attached to. Dense models have none, and nor do a few MoE families and quantised formats."
        )
    own_loss, rules = _OwnLoss(owners), [rule_of(block) for block in blocks]
    parts: list[Any] = []
    for block, rule in zip(blocks, rules, strict=True):
        config, obstacle = _options_for(block, rule, options)
        if rule.by_token_id:
            config = dataclasses.replace(config, hash_vocab_size=owners[0].config.get_text_config().vocab_size)
        # transformers' loss pools all layers, and its shares of the routes add up to top_k. Ours is a sum over layers.
        balancer = RouterBalancer(block, rule, config, own_loss.coeff * rule.top_k / len(blocks), _depth(model, block))
        if changes := _balance_changes(options.get("balance"), config.balance):
            balancer.configure(balance=balancer.balance_with(changes))
        parts += [balancer, AttachedLayer(block, config, obstacle)]
    # Nothing has changed so far, so a refusal leaves the model as it was.
    for part in parts:
        part.install()
    own_loss.layers = parts[1::2]
    for owner in owners:
        if any(isinstance(module, AttachedLayer) for module in owner.modules()):
            vars(owner)["moe_plugin_hooks"] = (
                own_loss,
                [
                    owner.register_forward_pre_hook(own_loss.update),
                    owner.register_forward_pre_hook(tokens.enter_model, with_kwargs=True),
                    owner.register_forward_hook(tokens.leave_model, always_call=True),
                ],
            )
    own_loss.update()
    return model


def detach(model: _Model) -> _Model:
    """Undo `attach`. Returns `model`, whose weights and selection biases stay as they have been trained."""
    layers = [module for module in model.modules() if isinstance(module, AttachedLayer)]
    if not layers:
        raise ConfigError(f"This {type(model).__name__} is not attached.")
    if any(layer.expert_group is not None for layer in layers):
        raise ConfigError("Only our dispatchers can reach sharded experts; call save_pretrained, and load the folder.")
    for module in list(model.modules()):
        if isinstance(module, AttachedLayer | RouterBalancer):
            module.remove()
        if "moe_plugin_hooks" in vars(module):
            own_loss, hooks = vars(module).pop("moe_plugin_hooks")
            own_loss.layers = []
            own_loss.update()
            for hook in hooks:
                hook.remove()
    return model


def _options_for(block: Block, rule: RouterRule, given: Mapping[str, Any]) -> tuple[MoEConfig, str | None]:
    """The block's options, and why its own code has to compute the experts, if it does."""
    own, name = block.experts, type(block.experts).__name__
    if isinstance(own.down_proj, DTensor) or compat.is_spread_by_transformers(own):
        raise ConfigError("This model is already sharded; call attach first, and then moe_plugin.shard.")
    quantised = own.down_proj.itemsize < 2
    obstacle, activation = "their weights are quantised" if quantised else obstacle_in(own), None
    if obstacle is None and (activation := activation_options(own)) is None:
        obstacle = "our kernels lack their activation"
    kept = given.get("experts") == "transformers"
    described = {"top_k": rule.top_k, "score": rule.score, "normalize": False, "merge": "routed_unit_sum"}
    config = build(
        MoEConfig, {**block.shape, **described, **(activation or {}), **given, **({"experts": "auto"} if kept else {})}
    )
    ours = config.experts in ("auto", "triton", "grouped_mm", "torch")
    config.require("experts", ours, "cannot run on this model's parameters; set <section>experts=auto.")
    config.require(
        "dispatcher", config.dispatcher != "megatron", "exists only in Megatron; set <section>dispatcher=auto."
    )
    if obstacle and (config.experts != "auto" or config.kernels.named):
        raise ConfigError(f"Our kernels cannot compute {name}, since {obstacle}; leave out experts and kernels.")
    if (obstacle or kept) and config.capacity.overflow == "lend":
        raise ConfigError(f"needs our experts, and {name} keeps its own; set it to drop.", "capacity.overflow", "lend")
    if quantised and config.capacity.policy != "dropless":
        raise ConfigError("cannot be used with quantised experts; leave it out.", "capacity.policy")
    if obstacle and not kept:
        warn_once(
            f"{name} keeps transformers' own code, since {obstacle}. Balancing and the monitor work all the same."
        )
    return config, "you asked for it" if kept else obstacle


def _balance_changes(given: Any, balance: Balance) -> dict[str, Any]:
    """The fields of `balance` that the user has set."""
    if isinstance(given, Mapping):
        return {key: getattr(balance, key) for key in given}
    return {key: value for key, value in vars(balance).items() if value != getattr(Balance(), key)}


def _depth(model: nn.Module, block: Block) -> tuple[int, int] | None:
    parts = block.path.split(".")
    place = next((place for place in reversed(range(len(parts))) if parts[place].isdigit()), None)
    if place is None:
        return None
    return int(parts[place]), len(list(model.get_submodule(".".join(parts[:place])).children()))


class _TurnedOff(float):
    """Zero where a model reads its config, but `coeff` in a deep copy, from which transformers saves the config."""

    coeff: float

    def __deepcopy__(self, memo: object) -> float:
        return self.coeff


class _OwnLoss:
    """Keeps the model's own balance loss off while ours is on. A callback may turn ours on or off at any step."""

    def __init__(self, models: list[PreTrainedModel]) -> None:
        # Most models copy the coefficient from their config. The config is changed only where they read it there.
        holders: list[Any] = [model for model in models if _COEFFICIENT in vars(model)]
        self._holders = holders or [c for model in models if _COEFFICIENT in vars(c := model.config.get_text_config())]
        self.coeff: float = copy.deepcopy(next((getattr(h, _COEFFICIENT) for h in self._holders), None)) or 0.0
        self.layers: list[AttachedLayer] = []
        self._off = False

    @torch.compiler.disable
    def update(self, *_: object) -> None:
        off = any(layer.router.options.balance.losses for layer in self.layers)
        if off or self._off:
            self._off, zero = off, _TurnedOff()
            zero.coeff = self.coeff
            for holder in self._holders:
                if not off:
                    setattr(holder, _COEFFICIENT, self.coeff)
                elif getattr(holder, _COEFFICIENT):
                    setattr(holder, _COEFFICIENT, 0.0 if isinstance(holder, nn.Module) else zero)
