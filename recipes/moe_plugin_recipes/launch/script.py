"""Runs a team's own training script unchanged, with our hooks in the trainer that it calls."""

import importlib.util
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from moe_plugin.errors import ConfigError
from moe_plugin_recipes.launch.settings import read_settings, split_flags


def run_script(name: str, flags: Sequence[str]) -> None:
    script = Path(name).expanduser()
    if not script.is_file():
        raise ConfigError(f"The script {name!r} does not exist; give its path before the job's flags.")
    # As `python script.py` would, and before Megatron is imported: the script may lie in a checkout of it.
    sys.path.insert(0, str(script.resolve().parent))
    settings = read_settings(flags)
    if importlib.util.find_spec("megatron") is None or importlib.util.find_spec("megatron.training") is None:
        raise ConfigError(f"megatron.training is neither installed nor beside {name}; put Megatron-LM on PYTHONPATH.")
    import megatron.training  # noqa: F401  (`run_on_cpu` adapts only what has been imported)
    import torch

    from moe_plugin.megatron import run_on_cpu
    from moe_plugin.megatron.compat.trainer import hooked_trainer
    from moe_plugin_recipes.launch.takeover import Takeover, restore_megatrons_log

    restore_megatrons_log()
    if not torch.cuda.is_available():
        run_on_cpu()
    sys.argv, takeover = [str(script), *split_flags(flags)[1]], Takeover(settings)
    with hooked_trainer(takeover):
        runpy.run_path(str(script), run_name="__main__")
    if not takeover.has_model:
        raise ConfigError(
            f"{name} did not train through megatron.training.pretrain, so it ran without the plugin; in a loop of your "
            "own, call moe_plugin.megatron.install."
        )
