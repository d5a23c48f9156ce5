"""What the launcher does at each moment of Megatron's trainer, whichever script has called that."""

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import unwrap_model
from megatron.training import print_rank_0

from moe_plugin import ConfigError
from moe_plugin.megatron import with_prepass
from moe_plugin.megatron.adoption.translate import mathematics_of
from moe_plugin.megatron.adoption.verdict import describe
from moe_plugin.megatron.checkpoint import conventions
from moe_plugin.megatron.compat.latent_attention import allow_local_latent_attention
from moe_plugin.megatron.compat.trainer import (
    Schedule,
    edit_checkpoint_metadata,
    keeping_if_unsaved,
    trainer_config,
    use_compiled_helpers,
)
from moe_plugin.megatron.compat.versions import trainer_args, trainer_iteration
from moe_plugin.megatron.installation import foreign_parts, moe_class_of
from moe_plugin.megatron.job import SECOND_INSTALL, needs_prepass, plan_job
from moe_plugin.megatron.modules.layer import PluginMoELayer
from moe_plugin.megatron.training.loop import attach_to_schedule, end_of_step
from moe_plugin_recipes.launch.alarm import RoutingAlarm, monitor_folder
from moe_plugin_recipes.launch.settings import Settings


class Takeover:
    """The `TrainerHooks` of one job. `foreign` names the classes in its spec that our layer would discard."""

    def __init__(self, settings: Settings, foreign: tuple[str, ...] = ()) -> None:
        self.settings, self.has_model, self._foreign = settings, False, foreign
        self._planned: dict[str, Any] | None = None  # the settings from which the job was planned
        self._alarm: RoutingAlarm | None = None

    def plan(self, config: TransformerConfig) -> None:
        args, settings = trainer_args(), self.settings
        self.job = plan_job(
            args,
            config,
            settings.moe,
            settings.step,
            router=settings.router,
            check_checkpoint=False,
            against_router=self._foreign,
        )
        adoption = self.job.adoption
        self.has_prepass = needs_prepass(adoption.options, args, config)
        self._folder, monitor = monitor_folder(settings.monitor, args)
        self._verdict = describe(adoption, config, monitor, watched=self._folder is not None)
        if self._planned is None:
            self._by_flags = self.job.conventions
        self._planned = mathematics_of(config)

    def check_checkpoint(self) -> None:
        saved = self.job.saved.conventions
        # A stock checkpoint has only the flags of its job, and so says nothing of what the script made of them.
        if self.settings.check_checkpoint and saved is not None:
            mine = self._by_flags if saved.selection is None else self.job.conventions
            conventions.check(saved, mine, "check_checkpoint=false")

    def print_verdict(self) -> None:
        sys.stderr.flush()
        print_rank_0(self._verdict)

    def after_flags(self) -> None:
        config = trainer_config()
        if self._planned is None:
            self.plan(config)
        if self.settings.dry_run:
            self.check_checkpoint()
        self.print_verdict()
        if self.settings.dry_run:
            raise SystemExit(0)
        if not torch.cuda.is_available():
            print_rank_0("There is no GPU, so Megatron runs on the CPU over gloo, without its fused kernels.")
        if config.multi_latent_attention:
            allow_local_latent_attention()
        use_compiled_helpers()

    def layer_parts(self, config: TransformerConfig, submodules: Any) -> Any:
        """The specs stay stock, and so checkpoints describe the stock job."""
        if (module := moe_class_of(submodules.mlp)) is None:
            return submodules
        if module is PluginMoELayer:
            raise ConfigError(SECOND_INSTALL)
        foreign = foreign_parts(submodules, self.settings.router)
        if (foreign, mathematics_of(config)) != (self._foreign, self._planned):
            before, self._foreign = self._verdict, foreign
            self.plan(config)
            if self._verdict != before:
                print_rank_0(f"The script's layers are not what its flags describe, so instead:\n{self._verdict}")
        self.check_checkpoint()
        return self.job.installed(submodules)

    def during_setup(self) -> contextlib.AbstractContextManager[None]:
        saved = self.job.saved.conventions
        if not self.job.conventions.biased or saved is None or saved.biased:
            return contextlib.nullcontext()
        print_rank_0("The checkpoint has no selection bias, so it starts at zero.")
        return keeping_if_unsaved(re.compile(r"\.router\.(expert_bias$|balancer\.)").search)

    def after_setup(self, model: list[Any]) -> None:
        self.has_model = True
        for chunk in unwrap_model(model):  # Only the first rank's metadata is stored, and it may hold no MoE layer.
            edit_checkpoint_metadata(chunk, lambda metadata: conventions.record(metadata, self.job.conventions))
        self._step = attach_to_schedule(model)
        if self._folder is not None:
            self._alarm = RoutingAlarm(self._folder, self.settings.monitor, model)

    def schedule_for_step(self, model: list[Any], config: TransformerConfig, schedule: Schedule) -> Schedule:
        # Only now has the trainer assigned the `finalize_model_grads_func` that ours goes around.
        end = end_of_step(config, attached=True)
        self._step.go_to(trainer_iteration() or 0)

        def run(**keywords: Any) -> Any:
            end.microbatches = keywords["num_microbatches"]
            return (with_prepass(schedule) if self.has_prepass else schedule)(**keywords)

        return run

    def between_steps(self, iteration: int, save_to: Callable[[Path], None]) -> None:
        if self._alarm is not None:
            self._alarm.between_steps(iteration, save_to)

    def after_training(self) -> None:
        if self._alarm is not None:
            self._alarm.close()


def restore_megatrons_log() -> None:
    """The other commands quieten it. Here its warnings concern the job, such as that it has no data and mocks some."""
    logging.getLogger("megatron").setLevel(logging.NOTSET)
    if os.environ.get("RANK", "0") == "0" and not sys.warnoptions:
        for category in (UserWarning, FutureWarning):
            warnings.filterwarnings("default", category=category, module=r"megatron\.")
