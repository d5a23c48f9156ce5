"""Options → targets → tunings → the report."""

import argparse
import json
import sys

import torch

from moe_plugin import ConfigError
from moe_plugin_recipes.recipe import Recipe
from moe_plugin_recipes.tune import report, target
from moe_plugin_recipes.tune.tuner import tune


def run(arguments: argparse.Namespace, recipe: Recipe | None) -> int:
    gpu = torch.cuda.is_available()
    if recipe and recipe.parallel.accelerator == "gpu" and not gpu:
        raise ConfigError("parallel.accelerator=gpu, but PyTorch finds no CUDA device; tune on the job's own GPU.")
    if arguments.shape:
        targets = target.of_shapes(arguments, gpu)
    else:
        targets = [target.of_recipe(recipe) if recipe else target.of_job(arguments.job)]
    if not gpu:
        print("There is no GPU, so this tunes for the CPU. A job on GPUs needs tuning on one of them.", file=sys.stderr)
    tunings = []
    for each in targets:
        tunings.append(tune(each, arguments.samples, arguments.timeout))
        print(report.text(tunings[-1]), file=sys.stderr if arguments.json else sys.stdout, flush=True)
    if arguments.json:
        print(json.dumps([row for tuning in tunings for row in report.rows(tuning)], indent=2, allow_nan=False))
    return int(not all(tuning.entry for tuning in tunings))
