"""Reads the job's flags with Megatron's parser, decides what we take over, and calls Megatron's `pretrain`."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.training import argument_utils, inprocess_restart, pretrain
from megatron.training.arguments import parse_and_validate_args
from megatron.training.callbacks import Callback
from megatron.training.global_vars import set_run_config

from moe_plugin import ConfigError
from moe_plugin.megatron import run_on_cpu
from moe_plugin.megatron.compat.trainer import hooked_trainer
from moe_plugin.megatron.installation import foreign_parts
from moe_plugin.megatron.job import SECOND_INSTALL
from moe_plugin_recipes.launch import forward
from moe_plugin_recipes.launch.settings import Settings, add_flags
from moe_plugin_recipes.launch.takeover import Takeover, restore_megatrons_log

_SPECS = "moe_plugin.megatron.specs"
# Defaults of Megatron's that need a GPU. A flag that the job gives still wins, and a dry run keeps those that it can.
_TO_PARSE_ON_CPU = {"apply_rope_fusion": False}
_TO_TRAIN_ON_CPU = {
    "distributed_backend": "gloo",
    "transformer_impl": "local",
    "gradient_accumulation_fusion": False,
    "masked_softmax_fusion": False,
    "no_persist_layer_norm": True,
}


def launch(flags: Sequence[str], settings: Settings, callbacks: Sequence[Callback] = ()) -> None:
    restore_megatrons_log()
    if not torch.cuda.is_available():
        run_on_cpu()
    args, run = read_job(flags, settings.dry_run)
    takeover = Takeover(settings, foreign_parts(run.model.transformer_layer_spec, settings.router))
    takeover.plan(run.model.transformer)
    takeover.check_checkpoint()
    if settings.dry_run:
        takeover.print_verdict()
        return
    set_run_config(run)
    train, store = pretrain, None
    if args.inprocess_restart:
        train, store = inprocess_restart.maybe_wrap_for_inprocess_restart(pretrain)
    with hooked_trainer(takeover):
        train(
            run,
            forward.datasets,
            ModelType.encoder_or_decoder,
            forward.ForwardStep(takeover.has_prepass),
            get_embedding_ranks=forward.embedding_ranks,
            store=store,
            callbacks=list(callbacks),
        )


def read_job(flags: Sequence[str], dry_run: bool) -> tuple[Any, Any]:
    """Megatron's arguments and run config."""
    sys.argv = ["moe-plugin launch", *flags]  # Megatron's parser reads nothing else.

    def with_our_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        if not torch.cuda.is_available():
            parser.set_defaults(**_TO_PARSE_ON_CPU, **({} if dry_run else _TO_TRAIN_ON_CPU))
        return add_flags(parser)

    try:
        args = parse_and_validate_args(with_our_flags, args_defaults={"tokenizer_type": "GPT2BPETokenizer"})
        if args.hybrid_layer_pattern is not None:
            raise ConfigError("--hybrid-layer-pattern needs pretrain_hybrid.py; name it before the flags.")
        if args.spec and args.spec[0] == _SPECS:
            args.spec = None  # It would install our layer a second time. --use-checkpoint-args can bring it back.
        data = argument_utils.gpt_data_config_from_args(args)
        run = argument_utils.pretrain_cfg_container_from_args(args, data_cfg=data)
    except ConfigError:
        raise
    except (AssertionError, ValueError) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}:{place.lineno}"
        raise ConfigError(f"Megatron refuses the job's flags ({where}): {str(error) or place.line}") from None
    if getattr(run.model.transformer_layer_spec, "__module__", None) == _SPECS:
        raise ConfigError(SECOND_INSTALL)
    return args, run
