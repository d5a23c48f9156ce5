"""What a checkpoint's weights mean. They load under any score and merge, and then compute another function.

The record lies under `moe_plugin` in a distributed checkpoint's content metadata, which stock passes on unread.
Version 1 is a mapping of `version` and the fields of `Conventions`.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from moe_plugin.config import MoEConfig
from moe_plugin.config.fields import Options, build
from moe_plugin.errors import ConfigError
from moe_plugin.groups import gathered_objects, world_group
from moe_plugin.megatron.adoption.support import STOCK_EXPERTS
from moe_plugin.megatron.adoption.translate import has_our_quantile_rule, is_sinkhorn, selection_of
from moe_plugin.megatron.compat.versions import option, trainer_args

KEY, VERSION = "moe_plugin", 1
SELECTION: tuple[str, ...] = ("top_k", "num_groups", "group_top_k", "group_score_k", "activation")
SELECTION += ("activation_clamp", "activation_offset", "activation_cap", "activation_up_cap")
SELECTION += ("linear_bias", "latent_size", "latent_norm", "latent_norm_eps")
_MODEL_SPACE = (None, "fully_reshardable", "fully_sharded_model_space")
_live: dict["Conventions", dict[str, Any]] = {}  # Known by identity, which a record that was read back lacks.


@dataclasses.dataclass(frozen=True)
class Conventions(Options):
    score: str
    normalize: bool
    routed_scale: float
    shared_scale: float
    biased: bool
    stacked_experts: bool  # Only release 0.1 stacked a rank's experts into two parameters.
    # The options in `SELECTION`, for an export. Stock's are in its arguments, and the first release recorded none.
    selection: dict[str, Any] | None = dataclasses.field(default=None, hash=False)
    our_experts: bool = False  # whether our kernels ran them, so that a resumed job keeps those


@functools.cache
def of_options(options: MoEConfig) -> Conventions:
    scales, biased = options.scales, options.bias.in_use
    shared = scales.shared if options.shared_width else 1
    ours = options.experts not in STOCK_EXPERTS
    selection = {name: getattr(options, name) for name in SELECTION}
    return Conventions(options.score, options.normalize, scales.routed, shared, biased, False, selection, ours)


def of_stock(settings: Any) -> Conventions:
    """`settings` is a `TransformerConfig`, or the trainer's arguments as a checkpoint holds them."""
    if is_sinkhorn(settings):
        return Conventions(selection_of(settings)["score"], False, 1, 1, biased=False, stacked_experts=False)
    score = option(settings, "moe_router_score_function") or "softmax"
    before = bool(option(settings, "moe_router_pre_softmax"))
    return Conventions(
        score="topk_softmax" if score == "softmax" and not before else score,
        normalize=not before if score == "softmax" else settings.moe_router_topk > 1,
        routed_scale=option(settings, "moe_router_topk_scaling_factor") or 1,
        shared_scale=1,
        biased=bool(option(settings, "moe_router_enable_expert_bias")) or has_our_quantile_rule(settings),
        stacked_experts=False,
    )


def record(metadata: dict[str, Any], mine: Conventions) -> None:
    metadata[KEY] = _live.setdefault(mine, {"version": VERSION} | dataclasses.asdict(mine))


def recorded(metadata: dict[str, Any]) -> Conventions | None:
    """What a checkpoint's `metadata` records, if anything."""
    stored = metadata.get(KEY)
    if stored is None or any(stored is live for live in _live.values()):
        return None
    if (version := stored.get("version") if isinstance(stored, dict) else None) != VERSION:
        raise ConfigError(f"The checkpoint's {KEY} record has version {version}, not {VERSION}; upgrade moe-plugin.")
    return build(Conventions, {key: stored[key] for key in stored if key != "version"}, f"The checkpoint's {KEY}.")


def misdescribes(saved: Conventions | None, settings: Any) -> bool:
    """Release 0.1 left a sinkhorn job's layers stock, and recorded the score and scale flags that sinkhorn ignores."""
    return saved is not None and saved.selection is None and is_sinkhorn(settings)


def check(saved: Conventions, mine: Conventions, override: str) -> None:
    """Refuse weights that would compute something else here. `override` is the setting that accepts them."""
    # Without a bias to tell them apart, a renormalised softmax is a softmax over the selected logits.
    one_softmax = {saved.score, mine.score} == {"softmax", "topk_softmax"} and saved.normalize and not saved.biased
    differs = {
        "score": saved.score != mine.score and not one_softmax,
        "normalize": saved.normalize != mine.normalize,
        "routed_scale": not math.isclose(saved.routed_scale, mine.routed_scale),
        "shared_scale": not math.isclose(saved.shared_scale, mine.shared_scale),
        "biased": saved.biased and not mine.biased,  # A new bias starts at zero, and so changes nothing.
    }
    if names := [name for name in differs if differs[name]]:
        theirs, ours = (", ".join(f"{name}={getattr(side, name)}" for name in names) for side in (saved, mine))
        raise ConfigError(
            f"The checkpoint was trained with {theirs} and this job has {ours}, so its weights would compute "
            f"something else; restore the job's score, merge and bias, or give {override} to change them."
        )
    # A load passes over the weights that the model has no place for.
    for name in ("linear_bias", "latent_norm"):
        if saved.selection and mine.selection and saved.selection.get(name) and not mine.selection[name]:
            raise ConfigError(
                f"The checkpoint was trained with {name}=true, whose weights this job would leave out; set that "
                f"again, or give {override} to drop them."
            )


def check_optimizer_order(metadata: dict[str, Any], saved: Conventions, way_out: str) -> None:
    """Megatron's default format stores optimizer state in the order of its buffers, which stacking had changed.

    Release 0.1 never let Megatron's trainer save that. Other loops could, with a warning.
    """
    if saved.stacked_experts and (kind := metadata.get("distrib_optim_sharding_type")) not in _MODEL_SPACE:
        raise ConfigError(
            f"The checkpoint's {kind} optimizer state is in the order of stacked experts; save it once more with "
            f"moe-plugin 0.1 in the fully_reshardable format, or load only the weights, with {way_out}."
        )


def check_metadata(metadata: dict[str, Any], mine: Conventions) -> None:
    """From inside a layer, which is told neither whether this is a load, nor whether the optimizer is part of it."""
    if saved := recorded(metadata):
        check(saved, mine, "check_checkpoints=False")
        if (args := trainer_args()) is None:
            check_optimizer_order(metadata, saved, "check_checkpoints=False")
        elif not (args.finetune or option(args, "no_load_optim") or args.pretrained_checkpoint):
            check_optimizer_order(metadata, saved, "--no-load-optim")


def metadata_of(chunks: Sequence[nn.Module]) -> dict[str, Any]:
    """Collective. The record for a trainer that writes content metadata of its own; empty for a stock model."""
    metadata: dict[str, Any] = {}
    for found in gathered_objects([of_options(layer.options) for layer in _layers(chunks)[:1]], world_group()):
        if found:
            record(metadata, found[0])
    return metadata


def check_model(chunks: Sequence[nn.Module], metadata: dict[str, Any]) -> None:
    """For such a trainer. Its callbacks can add a bias, so it has to look for a lost one itself."""
    for layer in _layers(chunks):
        if layer.check_checkpoints and (saved := recorded(metadata)):
            check(saved, dataclasses.replace(of_options(layer.options), biased=True), "check_checkpoints=False")


def _layers(chunks: Sequence[nn.Module]) -> list[Any]:
    return [module for chunk in chunks for module in chunk.modules() if hasattr(module, "check_checkpoints")]


class Recorder(nn.Module):
    """Writes the record from a model chunk without MoE layers. Only the first rank's metadata is stored."""

    def __init__(self, conventions: Conventions) -> None:
        super().__init__()
        self.conventions = conventions

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        if metadata is not None:
            record(metadata, self.conventions)
        return {}
