"""Options that several commands have. Nothing here imports PyTorch."""

import argparse
import contextlib
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from moe_plugin import ConfigError

_FIGURE_FORMATS = (".png", ".svg", ".pdf")


def add_import(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="modules",
        metavar="MODULE",
        action="append",
        default=[],
        help="import this first, so that the recipe can name its loggers, dispatchers and other parts",
    )


def import_modules(arguments: argparse.Namespace) -> None:
    for module in arguments.modules:
        if not all(part.isidentifier() for part in module.split(".")):
            raise ConfigError(f"--import {module!r} is not a module's name; write it as after Python's import.")
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ConfigError(f"--import {module} failed: {error}. Install it, or put it on PYTHONPATH.") from None


class FigureFile:
    """Where `option` asks for a figure. A bad path is refused now, rather than after minutes of work."""

    def __init__(self, option: str, name: str) -> None:
        path = Path(name).expanduser()
        self._path, self._given = path, f"{option} {name}"
        if path.suffix.lower() not in _FIGURE_FORMATS:
            raise ConfigError(f"{self._given} names no format; end it with one of {', '.join(_FIGURE_FORMATS)}.")
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
        writable = os.access(path if os.path.exists(path) else path.parent, os.W_OK)
        if os.path.isdir(path) or not (os.path.isdir(path.parent) and writable):
            raise ConfigError(f"{self._given} cannot be written; give a file in a folder that you can write to.")

    def save(self, figure: Any) -> None:
        try:
            figure.savefig(self._path)
        except OSError as error:
            raise ConfigError(f"{self._given} cannot be written: {error.strerror}. Give another path.") from None
        print(f"Saved {self._path}", file=sys.stderr)
