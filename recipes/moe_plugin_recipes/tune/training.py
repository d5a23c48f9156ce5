"""Fixes the kernels of `moe-plugin train` before its first step, for all ranks and for every resume.

The run folder's `kernels.json` holds the choice, with the card and the options that it was made for.
"""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig

from moe_plugin import ConfigError, MoEConfig
from moe_plugin.atomic import write_text
from moe_plugin.backend import choose_kernels, kernels_for, summary
from moe_plugin.config.options import KernelChoice
from moe_plugin.groups import failing_together, gathered_objects, group_rank, world_group
from moe_plugin.megatron.adoption.support import STOCK_EXPERTS, resolve
from moe_plugin_kernels import table
from moe_plugin_kernels.candidates import PRODUCTS
from moe_plugin_recipes.recipe import Recipe
from moe_plugin_recipes.tune import report
from moe_plugin_recipes.tune.arguments import SAMPLES, TIMEOUT
from moe_plugin_recipes.tune.target import Target, of_recipe
from moe_plugin_recipes.tune.tuner import tune
from moe_plugin_recipes.tune.worker import tuning_device

FILE, VERSION = "kernels.json", 1

_log = logging.getLogger(__name__)


def with_fixed_kernels(recipe: Recipe, config: TransformerConfig, folder: Path, checkpoint: Path | None) -> Recipe:
    """Collective. `recipe` with its kernels named: those of the run that saved `checkpoint`, or else a new choice."""
    if recipe.moe.experts not in ("auto", "triton"):
        return recipe
    options = recipe.moe
    with failing_together(ConfigError, OSError):
        if group_rank(world_group()) == 0:
            options = _fixed_options(recipe, config, folder, checkpoint)
    experts, kernels = gathered_objects((options.experts, options.kernels), world_group())[0]
    return dataclasses.replace(recipe, moe=dataclasses.replace(recipe.moe, experts=experts, kernels=kernels))


def _fixed_options(recipe: Recipe, config: TransformerConfig, folder: Path, checkpoint: Path | None) -> MoEConfig:
    moe, target = recipe.moe, of_recipe(recipe)
    device = torch.device("cpu") if config.use_cpu_initialization else tuning_device()
    asked = {"experts": moe.experts, "triton": moe.triton, "kernels": moe.kernels.named}
    setting = {"card": table.key_of(target.shape, device)["card"], "asked": asked}
    options = checkpoint and _recorded(checkpoint.parents[1] / FILE, setting, moe, target, device)
    if options:
        _log.info(f"The experts keep this run's kernels: {summary(options.kernels.named) or options.experts}.")
    else:
        # A table made without Triton would keep it from later runs too.
        if device.type == "cuda" and recipe.train.tune and moe.triton and len(moe.kernels.named) < len(PRODUCTS):
            _tune_if_needed(target, device)
        # A checkpoint that has no record was saved with our experts.
        experts = moe.experts if checkpoint else resolve(moe, config).experts
        options = dataclasses.replace(moe, experts=experts)
        if experts not in STOCK_EXPERTS:  # The check at first use runs now, while `auto` can still fall back.
            rows = torch.empty(0, dtype=config.params_dtype, device=device)
            kernels = kernels_for(moe, target.shape, target.per_row, rows)
            options = dataclasses.replace(moe, kernels=KernelChoice(*kernels[: len(PRODUCTS)]))
    record = {"version": VERSION, **setting, "experts": options.experts, "kernels": options.kernels.named}
    write_text(folder / FILE, json.dumps(record, indent=1) + "\n")
    return options


def _recorded(
    path: Path, setting: dict[str, Any], moe: MoEConfig, target: Target, device: torch.device
) -> MoEConfig | None:
    """None if there is no record, or, with a warning, if it cannot be followed."""
    try:
        record = json.loads(path.read_bytes())
        newer = record["version"] > VERSION
        if not newer:
            for key, words in (("card", "on another device"), ("asked", "under other options")):
                if record[key] != setting[key]:
                    raise ValueError(f"they were chosen {words}, {record[key]}")
            options = dataclasses.replace(moe, experts=record["experts"], kernels=KernelChoice(**record["kernels"]))
            choose_kernels(options, target.shape, device)  # An upgrade may have removed a candidate.
            return options
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, ConfigError) as error:
        _log.warning(f"The kernels in {path} cannot be kept: {error}. Others will round differently from here on.")
        return None
    raise ConfigError(f"{path} has version {record['version']}, and this release reads {VERSION}; upgrade moe-plugin.")


def _tune_if_needed(target: Target, device: torch.device) -> None:
    """A run can train without a table, so a failure here is only a warning."""
    if table.lookup(target.shape, device):
        return
    _log.info(f"Tuning once for this GPU and {target}. Set train.tune=false to go without.")
    try:
        tuning = tune(target, SAMPLES, TIMEOUT)
    except (ConfigError, OSError) as error:
        _log.warning(f"This run goes on without tuning. {error}")
    else:
        for result in tuning.results:
            if result.failed:
                _log.warning(f"The tuner left out {result.candidate} for {result.product}: {result.failed}")
        _log.log(logging.INFO if tuning.entry else logging.WARNING, report.conclusion(tuning))
