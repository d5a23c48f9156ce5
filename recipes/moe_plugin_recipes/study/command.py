"""The arguments of `moe-plugin study`. PyTorch loads only once they have been checked."""

import argparse
import contextlib
import dataclasses
import importlib
import json
import sys
from collections.abc import Sequence
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from moe_plugin import ConfigError
from moe_plugin.config.fields import build
from moe_plugin_recipes.arguments import FigureFile
from moe_plugin_recipes.study.domains import read_domains
from moe_plugin_recipes.study.settings import STUDIES, Settings, Training


def add_arguments(parser: argparse.ArgumentParser) -> None:
    studies = parser.add_subparsers(required=True, metavar="NAME")
    for name, settings in STUDIES.items():
        defaults = " ".join(f"{field.name}={json.dumps(field.default)}" for field in dataclasses.fields(settings))
        study = studies.add_parser(name, help=settings.__doc__, description=settings.__doc__)
        study.add_argument("overrides", metavar="key=value", nargs="*", default=[], help=f"by default {defaults}")
        study.add_argument("--json", action="store_true", help="print every figure as JSON instead of the table")
        study.add_argument("--figure", metavar="FILE", default=f"runs/studies/{name}.png", help="default: %(default)s")
        study.set_defaults(run=_run, study=name)


def _run(arguments: argparse.Namespace) -> None:
    inputs: list[Any] = [settings := _settings(arguments.study, arguments.overrides)]
    if isinstance(settings, Training):
        inputs.append(read_domains(settings))
    file = FigureFile("--figure", arguments.figure)
    with contextlib.redirect_stdout(sys.stderr):  # The layer's notices must not land among the results.
        result = importlib.import_module(f"{__package__}.{arguments.study}").run(*inputs)
    print(json.dumps(result.values, indent=1, allow_nan=False) if arguments.json else result.text)
    file.save(result.figure)


def _settings(name: str, overrides: Sequence[str]) -> Settings:
    values = {}
    for override in overrides:
        key, _, text = override.partition("=")
        if not (key and text):
            raise ConfigError(f"{override!r} is not a setting; write key=value, such as seeds=5.")
        try:
            parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
        except (yaml.YAMLError, OmegaConfBaseException):
            raise ConfigError(
                f"{key}={text!r} cannot be read; give a number, a name or a list such as [a,b]."
            ) from None
        values[key] = parsed["value"]
    try:
        return build(STUDIES[name], values)
    except ConfigError as error:  # A message that began with a layer's option would be taken for a recipe's `moe.` key.
        raise ConfigError(f"study {name}: {error}") from None
