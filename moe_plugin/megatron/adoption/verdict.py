"""An adoption in words: whose each part is, what held it back, and what each of the job's flags became."""

import dataclasses
from typing import Any

from megatron.core.transformer import TransformerConfig

from moe_plugin.config import MoEConfig
from moe_plugin.megatron.adoption import translate
from moe_plugin.megatron.adoption.choice import Adoption
from moe_plugin.megatron.adoption.dispatcher import describe_dispatcher
from moe_plugin.megatron.adoption.experts import describe_kernels
from moe_plugin.megatron.adoption.router import needs_our_router, reasons_to_keep
from moe_plugin.megatron.compat.versions import mlp_chunks, option, settings_on


def describe(adoption: Adoption, config: TransformerConfig, monitor: str | None = None, watched: bool = False) -> str:
    """`monitor` says what became of the monitor, and `watched` whether it runs. The verdict itself comes last."""
    lines: list[str] = []
    if adoption.options is not None:
        derived = translate.config_from_megatron(config)
        lines += ["The job's flags map to:", *_table(_mapped(derived, config), "-> ")]
        before, after = _flat(derived), _flat(adoption.options)
        unmathematical = ("dispatcher", "experts", "kernels.", "triton", "capacity.max_tokens")
        changed = [key for key in after if after[key] != before.get(key) and not key.startswith(unmathematical)]
        lines.append("Changed on request:" if changed else "The job's score, merge and balance strength stay.")
        lines += _table([(f"{key}={before.get(key)}", str(after[key])) for key in changed], "-> ")
        lines += _remaining_differences(adoption.options, adoption.router, config)
    rows = [("router", _router(adoption, config)), ("balancing", _balancing(adoption))]
    rows += [("capacity", _capacity(adoption, config)), ("dispatcher", _dispatcher(adoption, config))]
    rows += [("experts", _experts(adoption, config))] + ([("monitor", monitor)] if monitor else [])
    step = f"the {adoption.step.capitalize()} step" if adoption.options or watched else "no step: the job runs as stock"
    if "dispatcher" in adoption.ours and adoption.step != "compute":
        step += ", with our dispatcher"
    return "\n".join([*lines, f"moe-plugin takes {step}.", *_table(rows, "")])


def _remaining_differences(ours: MoEConfig, router: str, config: TransformerConfig) -> list[str]:
    notes = {
        "Our balance loss counts the routes that were requested; stock's ignores the bias and the group limit.": (
            ours.balance.losses and (ours.bias.moves or ours.bias.frozen or ours.num_groups > 1)
        ),
        "Our bias follows the routes that were requested; stock's follows those that capacity kept.": (
            ours.bias.moves and config.moe_expert_capacity_factor is not None
        ),
        "As in stock, the bias also moves in a step that fp16 skips.": ours.bias.moves and config.fp16,
        "As in stock, each of a layer's chunks adds a loss of its own, and counts as one sequence of each sample.": (
            ours.loss_terms and mlp_chunks(config) > 1
        ),
        "Our running counts take a layer's chunks last to first, and stock's first to last.": (
            "online_global" in ours.loss_terms and mlp_chunks(config) > 1
        ),
        "Our router computes in fp32, as stock's does with --moe-router-dtype fp32.": (
            router == "ours" and config.params_dtype.itemsize < 4 and config.moe_router_dtype is None
        ),
    }
    return [note for note, applies in notes.items() if applies]


def _router(adoption: Adoption, config: TransformerConfig) -> str:
    kept = reasons_to_keep(config, keep_fusion=True)
    if adoption.options is not None and adoption.router == "ours":
        needs = needs_our_router(adoption.options, config)
        return f"ours, since Megatron's cannot honour {needs[0]}" if needs else "ours"
    return "Megatron's" + (_held_back(adoption, "router") or f", which keeps its {' and its '.join(kept)}" * bool(kept))


def _balancing(adoption: Adoption) -> str:
    if adoption.options is None:
        return "Megatron's" + _held_back(adoption, "balancing")
    terms = [f"{term} loss" for term in adoption.options.loss_terms] + ["bias"] * adoption.options.bias.in_use
    return f"ours ({', '.join(terms) or 'no loss and no bias'})"


def _capacity(adoption: Adoption, config: TransformerConfig) -> str:
    if adoption.options is not None and (capacity := adoption.options.capacity).policy != "dropless":
        before = "" if "dispatcher" in adoption.ours else ", before Megatron's dispatcher"
        return f"ours ({capacity.policy}, factor {capacity.factor:g}){before}"
    theirs = settings_on(config, ("moe_expert_capacity_factor", "moe_expert_rank_capacity_factor"))
    return f"Megatron's ({', '.join(theirs)})" if theirs else "none"


def _dispatcher(adoption: Adoption, config: TransformerConfig) -> str:
    if adoption.options is not None and "dispatcher" in adoption.ours:
        return f"ours ({describe_dispatcher(adoption.options, config)})"
    kind = config.moe_token_dispatcher_type
    backend = f" on {config.moe_flex_dispatcher_backend}" if kind == "flex" else ""
    return f"Megatron's ({kind}{backend}){_held_back(adoption, 'dispatcher')}"


def _experts(adoption: Adoption, config: TransformerConfig) -> str:
    if adoption.keeps_engine:
        return f"Transformer Engine's, since {adoption.keeps_engine}"
    if adoption.options is not None and "experts" in adoption.ours:
        return f"ours {describe_kernels(adoption.options, config)}"
    by_name = adoption.options is not None and adoption.options.experts == "transformer_engine"
    return "Transformer Engine's" if by_name else "Megatron's" + _held_back(adoption, "experts")


def _held_back(adoption: Adoption, part: str) -> str:
    return ", held back by " + "; ".join(adoption.held_back[part]) if part in adoption.held_back else ""


def _mapped(ours: MoEConfig, config: TransformerConfig) -> list[tuple[str, str]]:
    def flags(*names: str) -> str:
        values = {name: option(config, name) for name in names}
        words = (
            f"--{name.replace('_', '-')}{'' if value is True else f' {value}'}"
            for name, value in values.items()
            if value
        )
        return " ".join(words)

    def fields(*names: str) -> str:
        return " ".join(f"{name}={_flat(ours)[name]}" for name in names)

    rows = [
        (f"--num-experts {ours.num_experts} {flags('moe_router_topk')}", fields("num_experts", "top_k")),
        (flags("moe_ffn_hidden_size"), fields("expert_width")),
        (flags("moe_shared_expert_intermediate_size", "moe_shared_expert_gate"), fields("shared_width", "shared_gate")),
        (flags("moe_router_score_function", "moe_router_pre_softmax"), fields("score", "normalize")),
        (flags("moe_router_num_groups", "moe_router_group_topk"), fields("num_groups", "group_top_k")),
        (flags("moe_router_topk_scaling_factor") or "no scaling factor", fields("merge.routed", "merge.shared")),
    ]
    for key, setting in translate.ACTIVATION_SETTINGS.items():
        if getattr(ours, key):
            rows.append((flags(setting), fields("activation", key)))
    if ours.latent_size:
        rows.append((flags("moe_latent_size", "moe_use_norm_before_up_proj"), fields("latent_size", "latent_norm")))
    if ours.linear_bias:
        rows.append(("no --disable-bias-linear", fields("linear_bias")))
    if translate.is_sinkhorn(config):
        rows.append((flags("moe_router_load_balancing_type"), "Megatron's sinkhorn selection, which sets the score"))
    rows.append((flags("moe_num_hash_layers"), "hash layers, which get no balance loss and no bias"))
    if translate.has_our_quantile_rule(config):
        rows.append((flags("moe_router_quantile_balancing_estimation_scope"), fields("bias.controller")))
    if config.moe_router_enable_expert_bias and ours.bias.in_use:
        rows.append((flags("moe_router_bias_update_rate"), fields("bias.rate")))
    for (kind, coeff), loss in zip(translate.stock_losses(config).items(), ours.balance.losses, strict=True):
        ours_is = f"balance.scope={loss.scope} balance.coeff={loss.coeff:g}{_why(config, kind)}"
        rows.append((f"{kind} at --moe-aux-loss-coeff {coeff:g}", ours_is))
    if config.moe_z_loss_coeff:
        rows.append((flags("moe_z_loss_coeff"), fields("z_loss_coeff") + _why(config, "z_loss")))
    return [row for row in rows if row[0]]


def _why(config: TransformerConfig, kind: str) -> str:
    factor = translate.weakening(config, kind)
    return f" (stock applies 1/{factor} of this loss's gradient)" if factor > 1 else ""


def _flat(options: MoEConfig) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in dataclasses.asdict(dataclasses.replace(options, merge=options.scales)).items():
        flat |= {f"{key}.{inner}": value[inner] for inner in value} if isinstance(value, dict) else {key: value}
    return flat


def _table(rows: list[tuple[str, str]], between: str) -> list[str]:
    width = max((len(left) for left, _ in rows), default=0)
    return [f"  {left:{width}}  {between}{right}" for left, right in rows]
