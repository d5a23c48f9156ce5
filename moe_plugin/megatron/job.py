"""A job of Megatron's own trainer: its flags, its checkpoint and its spec → what we take over.

This needs no process group: every rank comes to the same answer, or stops, before training.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec

from moe_plugin.agreement import first_answer
from moe_plugin.config import MoEConfig
from moe_plugin.errors import ConfigError
from moe_plugin.megatron.adoption.choice import Adoption, Step, adopt
from moe_plugin.megatron.adoption.router import RouterChoice
from moe_plugin.megatron.adoption.warnings import warn_of_unloadable_optimizer
from moe_plugin.megatron.checkpoint import conventions
from moe_plugin.megatron.checkpoint.conventions import Conventions
from moe_plugin.megatron.compat.trainer import checkpoint_to_load, stock_layer_spec
from moe_plugin.megatron.compat.versions import accepts, graphed_modules, option
from moe_plugin.megatron.installation import install_adopted
from moe_plugin.megatron.modules.layer import PluginMoELayer

SECOND_INSTALL = (
    "The job's --spec already has our layer, whose options would be lost; name a stock spec and give the options "
    "under --plugin, or run this spec with pretrain_gpt.py."
)


@dataclasses.dataclass(frozen=True)
class Saved:
    """The checkpoint that the job will load."""

    conventions: Conventions | None = None  # None without a checkpoint, or if it does not say


@dataclasses.dataclass(frozen=True)
class Job:
    adoption: Adoption
    conventions: Conventions
    saved: Saved

    def installed(self, spec: Any) -> Any:
        options = self.adoption.options
        if options is None:
            return spec
        # The job was planned before its ranks could talk, each from the table of tuned kernels on its own node.
        by_table = options.experts == "auto" or self.adoption.keeps_engine
        if by_table and (first := first_answer("experts", options.experts)) != options.experts:
            raise ConfigError(
                f"takes {options.experts} on this rank and {first} on another, since their tables of "
                "tuned kernels differ; give every node the same table, or set experts by name.",
                "experts",
                "auto",
                quoted=False,
            )
        return install_adopted(spec, options, self.adoption.router)

    def gpt_spec(self, model: Any, stock: Any, vp_stage: int | None) -> Any:
        """One chunk's spec, from the job's `stock` one or else Megatron's default. Megatron reuses it for MTP."""
        from megatron.training.models import gpt  # Only 0.21 has it, and only 0.21 calls this.

        if stock is None:
            stock = gpt.default_layer_spec(model, vp_stage)
        elif not isinstance(stock, ModuleSpec) and callable(stock):
            stock = stock(model, vp_stage=vp_stage) if accepts(stock, "vp_stage") else stock(model)
        mlps = [option(option(layer, "submodules"), "mlp") for layer in option(stock, "layer_specs") or [stock]]
        if any(option(mlp, "module") is PluginMoELayer for mlp in mlps):
            raise ConfigError(SECOND_INSTALL)
        if isinstance(model.mtp_layer_spec, _EmptyStage | None):
            # Without a decoder layer to copy, Megatron would build MTP's from a stock spec.
            empty = getattr(stock, "layer_specs", None) == []
            model.mtp_layer_spec = _EmptyStage(self.installed, vp_stage) if empty else None
        if self.add_recorders not in model.pre_wrap_hooks:
            model.pre_wrap_hooks.append(self.add_recorders)
        return self.installed(stock)

    def add_recorders(self, chunks: list[Any]) -> list[Any]:
        for chunk in chunks:
            chunk.moe_plugin_recorder = conventions.Recorder(self.conventions)
        return chunks


class _EmptyStage:
    def __init__(self, installed: Callable[[Any], Any], vp_stage: int | None) -> None:
        self.installed, self.vp_stage = installed, vp_stage

    def __call__(self, model: Any) -> Any:
        return self.installed(stock_layer_spec(model, self.vp_stage))


def plan_job(
    args: Any,
    config: TransformerConfig,
    changes: Mapping[str, Any] | None = None,
    step: Step = "auto",
    *,
    router: RouterChoice = "auto",
    check_checkpoint: bool = True,
    against_router: tuple[str, ...] = (),
) -> Job:
    saved = _saved(args)
    was = saved.conventions
    warn_of_unloadable_optimizer()
    adoption = adopt(
        config,
        changes,
        step,
        router=router,
        max_tokens=_max_tokens(args, config),
        against_router=against_router,
        keep_ours=was is not None and (was.our_experts or was.stacked_experts),
    )
    mine = conventions.of_stock(config) if adoption.options is None else conventions.of_options(adoption.options)
    if check_checkpoint and saved.conventions:
        conventions.check(saved.conventions, mine, "check_checkpoint=false")
    return Job(adoption, mine, saved)


def needs_prepass(options: MoEConfig | None, args: Any, config: TransformerConfig) -> bool:
    if options is None or "exact_global" not in options.loss_terms:
        return False
    # Each of these would take the prepass for a real forward.
    obstacles = {
        "CUDA graphs": graphed_modules(config),
        "offline distillation": option(args, "logits_load_directory") or option(args, "logits_save_directory"),
    }
    if names := [name for name, applies in obstacles.items() if applies]:
        raise ConfigError(
            f"runs each forward twice, which cannot be done with {names[0]}; turn that off, or choose online_global.",
            "balance.scope",
            "exact_global",
            quoted=False,
        )
    return True


def _saved(args: Any) -> Saved:
    found = None if args.moe_use_upcycling else checkpoint_to_load(args)
    if found is None:
        return Saved()
    state = found.common
    metadata, theirs = dist_checkpointing.load_content_metadata(preloaded_state_dict=state) or {}, state.get("args")
    was = conventions.recorded(metadata)
    if (was is None or conventions.misdescribes(was, theirs)) and option(theirs, "num_experts"):
        was = conventions.of_stock(theirs)
    if was and not found.weights_only:
        conventions.check_optimizer_order(metadata, was, "--no-load-optim")
    return Saved(was)


def _max_tokens(args: Any, config: TransformerConfig) -> int | None:
    """The most tokens that a rank's router sees in one forward, if the flags bound them."""
    if option(config, "sequence_packing_scheduler") is not None:
        return None
    sequences = max(args.micro_batch_size, option(args, "eval_micro_batch_size") or 0)
    shards = config.context_parallel_size * (config.tensor_model_parallel_size if config.sequence_parallel else 1)
    return sequences * math.ceil((option(config, "max_seq_length_per_sample") or args.seq_length) / shards)
