"""Reads the job's flags with Megatron's parser, decides what we take over, and calls Megatron's `pretrain`."""

import argparse
import importlib.util
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.datasets import utils as dataset_utils
from megatron.core.enums import ModelType
from megatron.core.utils import get_model_config
from megatron.training import argument_utils, inprocess_restart, pretrain, print_rank_0
from megatron.training.arguments import parse_and_validate_args
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import set_run_config

from moe_plugin import ConfigError
from moe_plugin.megatron import run_on_cpu
from moe_plugin.megatron.adoption.verdict import describe
from moe_plugin.megatron.compat.latent_attention import allow_local_latent_attention
from moe_plugin.megatron.installation import foreign_parts
from moe_plugin.megatron.job import SECOND_INSTALL, Job, plan_job
from moe_plugin.megatron.training.loop import attach_to_schedule, end_of_step
from moe_plugin_recipes.launch import forward
from moe_plugin_recipes.launch.alarm import RoutingAlarm, monitor_folder
from moe_plugin_recipes.launch.prepass import Prepass, needs_prepass
from moe_plugin_recipes.launch.settings import Settings, add_flags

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
    _restore_megatrons_log()
    if not torch.cuda.is_available():
        run_on_cpu()
    args, run = read_job(flags, settings.dry_run)
    config = run.model.transformer
    job = plan_job(
        args,
        config,
        settings.moe,
        settings.step,
        check_checkpoint=settings.check_checkpoint,
        against_router=foreign_parts(run.model.transformer_layer_spec),
    )
    prepass = needs_prepass(job.adoption.options, run)
    folder, monitor = monitor_folder(settings.monitor, args, config, job.adoption.options is None)
    print_rank_0(describe(job.adoption, config, monitor, watched=folder is not None))
    if settings.dry_run:
        return
    if not torch.cuda.is_available():
        print_rank_0("There is no GPU, so Megatron runs on the CPU over gloo, without its fused kernels.")
    if job.conventions.biased and job.saved.conventions and not job.saved.conventions.biased:
        print_rank_0("The checkpoint has no selection bias, so it starts at zero, and missing keys are only logged.")
        run.checkpoint.dist_ckpt_strictness = "log_unexpected"
    if config.multi_latent_attention:
        allow_local_latent_attention()
    set_run_config(run)
    _use_compiled_helpers()
    train, store = pretrain, None
    if args.inprocess_restart:
        train, store = inprocess_restart.maybe_wrap_for_inprocess_restart(pretrain)
    elif args.world_size == 1 and "MASTER_ADDR" not in os.environ:
        store = dist.HashStore()  # Without torchrun.
    alarm = [RoutingAlarm(folder, settings.monitor)] if folder else []
    train(
        run,
        forward.datasets,
        ModelType.encoder_or_decoder,
        forward.ForwardStep(prepass),
        get_embedding_ranks=forward.embedding_ranks,
        store=store,
        callbacks=[_Install(job, run.model), *[Prepass()] * prepass, *alarm, *callbacks],
    )


def _restore_megatrons_log() -> None:
    """The other commands quieten it. Here its warnings concern the job, such as that it has no data and mocks some."""
    logging.getLogger("megatron").setLevel(logging.NOTSET)
    if os.environ.get("RANK", "0") == "0" and not sys.warnoptions:
        for category in (UserWarning, FutureWarning):
            warnings.filterwarnings("default", category=category, module=r"megatron\.")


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
            raise ConfigError(f"--hybrid-layer-pattern needs pretrain_hybrid.py; run that with --spec {_SPECS} hybrid.")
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


def _use_compiled_helpers() -> None:
    """The trainer runs `make` for its dataset helpers. The wheel has them compiled, and no Makefile, so that fails."""
    compiled = importlib.util.find_spec("megatron.core.datasets.helpers_cpp")
    if compiled and not Path(dataset_utils.__file__).with_name("Makefile").exists():
        dataset_utils.compile_helpers = lambda: None


class _Install(Callback):
    """The model's config holds our spec only while the model is built, so checkpoints describe the stock job."""

    def __init__(self, job: Job, model: Any) -> None:
        self.job, self.model = job, model
        self.stock = model.transformer_layer_spec, model.mtp_layer_spec

    def on_setup_start(self, context: CallbackContext) -> None:
        self.model.transformer_layer_spec = lambda model, vp_stage: self.job.gpt_spec(model, self.stock[0], vp_stage)

    def on_data_init_start(self, context: CallbackContext) -> None:
        self.model.transformer_layer_spec, self.model.mtp_layer_spec = self.stock

    def on_train_start(self, context: CallbackContext) -> None:
        self._step = attach_to_schedule(context.model)

    def on_train_step_start(self, context: CallbackContext) -> None:
        """Only now has the trainer assigned the `finalize_model_grads_func` that ours goes around."""
        end_of_step(get_model_config(context.model[0]), attached=True)
        self._step.go_to(context.train_state.iteration)
