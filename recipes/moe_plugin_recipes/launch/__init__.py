"""`moe-plugin launch`: Megatron's own trainer with our layer, on a team's script or with `pretrain_gpt.py`'s flags."""

import argparse
import time
from typing import Any


def add_launch(commands: Any) -> None:
    # Every word after `launch` is Megatron's to parse, --help included, so here nothing counts as an option.
    parser = commands.add_parser(
        "launch",
        help="run a pretrain_gpt.py job with our layer",
        usage="%(prog)s [SCRIPT.py] MEGATRON_FLAGS [--plugin KEY=VALUE ...] [--import MODULE]",
        add_help=False,
        prefix_chars="\0",
    )
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the job's own, and ours after --plugin")
    parser.set_defaults(run=_launch)


def _launch(arguments: argparse.Namespace) -> None:
    started = time.time()
    from moe_plugin_recipes.launch.settings import read_settings

    flags = arguments.flags
    if flags and flags[0].endswith(".py"):
        from moe_plugin_recipes.launch.script import run_script

        run_script(flags[0], flags[1:])
        return
    settings = read_settings(flags)
    from moe_plugin.megatron.compat.versions import require_trainer

    require_trainer()
    from megatron.training import set_startup_timestamps

    from moe_plugin_recipes.launch.run import launch

    set_startup_timestamps(program_start=started)  # --exit-duration-in-mins counts the imports too.
    launch(flags, settings)
