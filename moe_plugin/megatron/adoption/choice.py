"""How far a job can go: Watch its layers, Balance its own router, Route with ours, or Compute with our experts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from megatron.core.transformer import TransformerConfig

from moe_plugin.config import MoEConfig
from moe_plugin.config.fields import build
from moe_plugin.errors import ConfigError
from moe_plugin.megatron.adoption import support
from moe_plugin.megatron.adoption.experts import has_engine_experts, reason_to_keep_engine
from moe_plugin.megatron.adoption.review import warn_of_unreviewed
from moe_plugin.megatron.adoption.router import RouterChoice, against_balancing, against_our_router, choose_router
from moe_plugin.megatron.adoption.translate import SCOPES, config_from_megatron

Step = Literal["auto", "watch", "balance", "route", "compute"]
PARTS = ("router", "dispatcher", "experts")


@dataclasses.dataclass(frozen=True)
class Adoption:
    options: MoEConfig | None  # None if the layers stay stock
    held_back: dict[str, list[str]]  # part → the settings that keep Megatron's, where nobody chose
    keeps_engine: str | None = None  # why Transformer Engine's grouped experts stay, though ours could run
    router: RouterChoice = "megatron"

    @property
    def step(self) -> str:
        if self.options is None:
            return "watch"
        return "compute" if "experts" in self.ours else "route" if self.router == "ours" else "balance"

    @property
    def ours(self) -> list[str]:
        if self.options is None:
            return []
        kinds = (self.router, self.options.dispatcher, self.options.experts)
        return [part for part, kind in zip(PARTS, kinds, strict=True) if kind not in support.STOCK_EXPERTS]


def adopt(
    config: TransformerConfig,
    changes: Mapping[str, Any] | None = None,
    step: Step = "auto",
    *,
    router: RouterChoice = "auto",
    max_tokens: int | None = None,
    against_router: Sequence[str] = (),
    keep_ours: bool = False,
) -> Adoption:
    """The furthest step that honours every setting of `config`. Only what `step` or `changes` name can be refused.

    `changes` are fields of `MoEConfig`, whose nested mappings may be partial. The caller may know further obstacles.
    `keep_ours` says that the job resumes a run on our experts, so that `auto` does not turn to Transformer Engine's.
    """
    if not config.num_moe_experts:
        raise ConfigError("The job has no MoE layer to take over; give it --num-experts.")
    warn_of_unreviewed(config)
    changes = dict(changes or {})
    named = [
        f"{key}={value}"
        for key, value in changes.items()
        if key not in PARTS or str(value).lower() not in ("auto", "megatron")
    ]
    named += [f"router={router}"] * (router != "auto")
    if step == "watch":
        if named:
            raise ConfigError(f"{named[0]} needs our layer, which step=watch leaves out; drop one of the two.")
        return Adoption(None, {})
    if step in ("balance", "route"):
        implied: RouterChoice = "ours" if step == "route" else "megatron"
        if router not in ("auto", implied):
            raise ConfigError(f"router={router} contradicts step={step}; drop one of the two.")
        router = implied
        for part in PARTS[1:]:
            if str(kind := changes.get(part, "auto")).lower() not in ("auto", "megatron"):
                raise ConfigError(f"{part}={kind} goes beyond step={step}; drop one of the two.")
            changes[part] = "megatron"

    obstacles = list(against_router)
    try:
        derived = config_from_megatron(config)
    except ConfigError as error:
        if error.key is None:
            raise
        obstacles.append(f"{error.key}={error.value}")
    else:
        values = _merged(dataclasses.asdict(derived), {"capacity": {"max_tokens": max_tokens}})
        if "balance" in changes and not derived.balance.losses:  # A coefficient alone turns on the job's own scope.
            values["balance"]["scope"] = SCOPES.get(str(config.moe_router_load_balancing_type), "microbatch")
        options = build(MoEConfig, _merged(values, changes))
        obstacles += against_balancing(options, config)
    if obstacles:
        if asked := [f"step={step}"] * (step != "auto") + named:
            raise ConfigError(f"{asked[0]} needs our layer, which cannot honour {obstacles[0]}; drop one of the two.")
        return Adoption(None, {"balancing": obstacles})

    if max_tokens and (options.capacity.max_tokens or max_tokens) < max_tokens:
        raise ConfigError(
            f"is below a rank's {max_tokens} tokens; leave it out.",
            "capacity.max_tokens",
            options.capacity.max_tokens,
            quoted=False,
        )
    against = {
        "dispatcher": support.against_dispatchers(config),
        "experts": support.against_experts(config),
    }
    held_back = {part: against[part] for part in against if against[part] and getattr(options, part) == "auto"}
    if options.capacity.overflow == "lend":
        held_back = {}  # It asks for both parts to be ours, so `resolve` refuses.
    options = dataclasses.replace(options, **dict.fromkeys(held_back, "megatron"))  # type: ignore[arg-type]
    support.give_way("experts", options.experts, against["experts"])
    keeps_engine = reason_to_keep_engine(options, config) if has_engine_experts(config) and not keep_ours else None
    if step == "compute" and options.dispatcher == "megatron":
        keeps_engine = None  # Only our experts can take the job to the step that was asked for.
    if keeps_engine:
        options = dataclasses.replace(options, experts="megatron")
    chosen = choose_router(options, config, router, keep_fusion=True)
    if router == "auto" and (obstacles := against_our_router(config)):
        held_back["router"] = obstacles
    adoption = Adoption(support.resolve(options, config, engine=False, router=chosen), held_back, keeps_engine, chosen)
    if step == "compute" and not set(adoption.ours) & {"dispatcher", "experts"}:
        reasons = [reason for part in held_back for reason in held_back[part]] or ["the choice of Megatron's parts"]
        raise ConfigError(f"step=compute is ruled out by {'; '.join(dict.fromkeys(reasons))}. Leave step out.")
    return adoption


def _merged(values: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    nested = {key for key in changes if isinstance(changes[key], Mapping) and isinstance(values.get(key), dict)}
    return values | {key: _merged(values[key], new) if key in nested else new for key, new in changes.items()}
