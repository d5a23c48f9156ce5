"""`make gpu`: checks, tunes and times the plugin on this machine's GPU, and writes one page about it.

Without a GPU it runs at toy size, with the Triton kernels in the interpreter.
"""

import argparse
import dataclasses
import datetime
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch

from integration.gpu.runner import PAGE, Runner, fenced
from integration.gpu.stages import rounds, toy_rounds


def main():
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(prog="make gpu ARGS=", description=__doc__)
    option = parser.add_argument
    option("--out", type=Path, default=Path("runs/gpu"), help="the folder for the page, the logs and the tuned tables")
    option("--full", action="store_true", help="then all GPU tests and benchmark shapes; up to an hour more")
    option("--toy", action="store_true", default=not gpu, help="at toy size, as without a GPU")
    option("--only", nargs="+", metavar="STAGE", default=[], help="run only these, and write a page of their own")
    option("--patience", type=float, default=1, help="multiplies each time limit, for a slower machine")
    arguments = parser.parse_args()
    if not arguments.patience > 0:
        parser.error("--patience must be above 0")
    if arguments.full and arguments.toy:
        parser.error("--full needs a GPU, and not --toy")
    every = toy_rounds() if arguments.toy else rounds(full=arguments.full or bool(arguments.only))
    if not set(arguments.only) <= set(names := [stage.name for stages in every for stage in stages]):
        parser.error(f"--only takes {', '.join(names)}")
    planned = [
        [
            dataclasses.replace(stage, seconds=stage.seconds * arguments.patience)
            for stage in stages
            if not arguments.only or stage.name in arguments.only
        ]
        for stages in every
    ]
    folder = arguments.out.absolute()
    # The tables stay with the page, so that a trial changes the kernels of no real job.
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if not gpu:
        os.environ["TRITON_INTERPRET"] = "1"
    for name in (signal.SIGTERM, signal.SIGHUP):  # The stages have sessions of their own, and would not hear these.
        signal.signal(name, signal.default_int_handler)
    # A stage that is run again must not cost the others' results.
    page = f"report-{'-'.join(arguments.only)}.md" if arguments.only else PAGE
    try:
        return int(not Runner(planned, folder, _heading(gpu, arguments.toy), lambda: _tables(folder), page).run())
    except KeyboardInterrupt:
        return 130
    finally:
        print(f"The report is {folder / page}")


def _heading(gpu, toy):
    device = (torch.cuda.get_device_name() if gpu else "a CPU") + ", at toy size" * toy
    commit = subprocess.getoutput("git describe --always --dirty 2>/dev/null") or "unknown"
    now = datetime.datetime.now(datetime.UTC)
    return f"# moe-plugin on {device}\n\n{now:%Y-%m-%d %H:%M} UTC, commit {commit}, PyTorch {torch.__version__}"


def _tables(folder):
    paths = sorted(folder.glob("cache/moe-plugin/kernels/*.json"))
    return "\n\n".join(f"## Table {path.name}\n\n{fenced(path.read_text().rstrip())}" for path in paths)


if __name__ == "__main__":
    sys.exit(main())
