"""The command's options. The plotting library loads once the runs have been read.

`moe-plugin report --json` prints the `page`'s path and a list of `runs`. Each has its `name`, `label`, `settings`,
`held_out_loss`, `status`, `headline` and `problems`, the three answers (`admitted`, `bottlenecks`, `balance`), and the
summary figures as `early` and `late`. A folder with no whole logging interval gets exit status 2. A run that was
resumed under another layout or capacity is drawn as one.
"""

import argparse
import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

from moe_plugin import ConfigError
from moe_plugin.atomic import replacing
from moe_plugin_recipes.report.comparison import Entry, read_entries
from moe_plugin_recipes.report.verdict import judge

MOST_RUNS = 10  # One for each colour that can be told apart.


def add_report(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="draw what the routers of one or more runs did",
        description="Write one offline page about the routing of finished, live or killed runs.",
    )
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder, or one that a monitor wrote")
    parser.add_argument("--output", metavar="FILE", help="(default: report.html in the first run's folder)")
    parser.add_argument("--json", action="store_true", help="print the verdicts as one object, and nothing else")
    parser.set_defaults(run=_report)


def _report(arguments: argparse.Namespace) -> None:
    if len(arguments.runs) > MOST_RUNS:
        raise ConfigError(f"{len(arguments.runs)} runs are too many for one page; give at most {MOST_RUNS}.")
    runs = read_entries(arguments.runs)
    verdicts = [judge(run.routing) for run in runs]
    path = Path(arguments.output).expanduser() if arguments.output else runs[0].folder / "report.html"
    if path.is_dir() or not os.access(path.parent, os.W_OK):  # Before the slow part.
        raise ConfigError(f"{str(path)!r} cannot be written; name a file in a writable folder with --output.")
    from moe_plugin_recipes.report.page import page

    _write(path, page(runs, verdicts))
    if arguments.json:
        found = [_as_json(run) | dataclasses.asdict(v) for run, v in zip(runs, verdicts, strict=True)]
        print(json.dumps({"page": str(path), "runs": found}, indent=1, allow_nan=False))
        return
    for run, verdict in zip(runs, verdicts, strict=True):
        loss = " Held-out loss at step {:,}: {:.3f}.".format(*run.held_out) if run.held_out else ""
        print(_printable(f"{run.label}: {verdict.headline}{loss}"))
    print(_printable(f"Wrote {path}"))


def _as_json(run: Entry) -> dict[str, Any]:
    loss = run.held_out[1] if run.held_out and math.isfinite(run.held_out[1]) else None
    return {"name": run.name, "label": run.label, "settings": run.settings, "held_out_loss": loss}


def _write(path: Path, text: str) -> None:
    """Under another name first, so that a browser that reloads never meets half a page."""
    try:
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"{str(path)!r} cannot be written: {error.strerror}. Name a file with --output.") from None


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)
