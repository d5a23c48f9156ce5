"""Writes docs/reference/ from the docstrings, the option classes and the command's parser.

With --check it writes nothing, and fails if a page is out of date. Either way it fails if a public name or a key has
no description, or if a public call takes or returns a class that is not public.
"""

import argparse
import dataclasses
import json
import os
import pkgutil
import re
import sys
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

from moe_plugin.config.fields import describe_type
from moe_plugin.config.presets import PRESETS
from moe_plugin.config.schedules import Schedule
from moe_plugin.diagnostics import names
from moe_plugin_recipes.cli import _parser
from moe_plugin_recipes.launch.settings import Settings
from moe_plugin_recipes.recipe import Recipe

ROOT = Path(__file__).parents[1]
PUBLIC = ("", ".lightning", ".transformers", ".megatron", ".megatron.specs", ".diagnostics", ".dispatch")
PARTLY_PUBLIC = {
    "moe_plugin.registry": ["Registry"],
    "moe_plugin_kernels": ["SlotOrder", "gather_rows", "sort_slots", "sum_rows"],
    "moe_plugin_recipes.data": ["Corpus", "DataConfig", "open_corpus"],
}
# `Step` also takes the balancers themselves, but only from this package's own adapters.
INTERNAL_ARGUMENTS = {"moe_plugin.balancing.balancer.Balancer"}
# Only this package calls these, so the reference does not promise them.
INTERNAL_MEMBERS = {
    *("ConfigError.within", "MoE.spread_experts", "Step.calls", "WindowLoader.advance", "WindowLoader.window"),
    *("MegatronStrategy.require_finite", "MegatronStrategy.run_schedule", "LoanPlan.deal", "LoanPlan.of"),
}
OPAQUE = {"Corpus"}  # `open_corpus` is public for filling the cache, not for reading it.
OUTPUTS = {
    "Routing files": ["moe_plugin.diagnostics.files"],
    "A report": ["moe_plugin_recipes.report.arguments"],
    "An evaluation": ["moe_plugin_recipes.evaluation.results"],
    "A plan": ["moe_plugin_recipes.plan.forecast"],
    "A benchmark": ["moe_plugin_recipes.bench.options", "moe_plugin_recipes.bench.report"],
    "A tuning": ["moe_plugin_recipes.tune.report"],
    "The token cache": ["moe_plugin_recipes.data.token_file"],
}
KEY_COLUMNS = ["Key", "Type", "Default", "Meaning"]
NOTICE = "*`make docs` generates this page from the source.*"

_loader = griffe.GriffeLoader(search_paths=[ROOT, ROOT / "kernels", ROOT / "recipes"], docstring_parser="google")
for _package in ("moe_plugin", "moe_plugin_kernels", "moe_plugin_recipes"):
    _loader.load(_package)
_missing: list[str] = []
_mentioned: set[str] = set()  # Our own types that the signatures name.


def _find(path: str) -> Any:
    found = _loader.modules_collection[path]
    return found.final_target if found.is_alias else found


def _type(annotation: Any) -> str:
    for part in () if isinstance(annotation, str) else annotation.iterate(flat=True):
        if isinstance(part, griffe.ExprName) and part.canonical_path.startswith("moe_plugin"):
            _mentioned.add(_find(part.canonical_path).path)
    return str(annotation)


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(map(_cell, row))} |" for row in [header, ["---"] * len(header), *rows])


def _signature(name: str, function: Any) -> str:
    words, starred = [], False
    for parameter in function.parameters:
        kind = parameter.kind.name
        if kind == "keyword_only" and not starred:
            words.append("*")
        starred |= kind in ("keyword_only", "var_positional")
        word = {"var_positional": "*", "var_keyword": "**"}.get(kind, "") + parameter.name
        word += f": {_type(parameter.annotation)}" if parameter.annotation else ""
        word += f" = {parameter.default}" if parameter.default and not kind.startswith("var_") else ""
        words += [word] * (parameter.name != "self")
    returns = f" -> {_type(function.returns)}" if function.returns and function.name != "__init__" else ""
    line = f"{name}({', '.join(words)}){returns}"
    if len(line) > 100:
        line = f"{name}(\n" + "".join(f"    {word},\n" for word in words) + f"){returns}"
    return f"```text\n{line}\n```"


def _paragraph(text: str) -> str:
    return f"```text\n{textwrap.dedent(text)}\n```" if text.startswith((">>>", "    ")) else text


def _description(item: Any) -> Iterator[str]:
    if not item.docstring:
        _missing.append(item.path)
        return
    for section in item.docstring.parse("google", warnings=False):
        if section.kind.value == "text":
            for paragraph in section.value.split("\n\n"):
                yield _paragraph(paragraph)
        elif section.kind.value in ("parameters", "attributes"):
            rows = [[", ".join(f"`{name}`" for name in _names(entry)), entry.description] for entry in section.value]
            yield _table([section.kind.value.capitalize().removesuffix("s"), "Meaning"], rows)
        elif section.kind.value in ("returns", "yields", "raises"):
            yield f"**{section.kind.value.capitalize()}:** " + " ".join(entry.description for entry in section.value)


def _names(entry: Any) -> list[str]:
    """One entry may describe several names. griffe takes those after the first for its type."""
    return re.findall(r"[*\w]+", f"{entry.name} {entry.annotation}" if entry.name.endswith(",") else entry.name)


def _entry(name: str, item: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if name in OPAQUE:
        yield from _description(item)
        return
    if item.is_class and any(base.name == "Options" for base in item.mro()):
        yield item.docstring.parse("google", warnings=False)[0].value
        yield _table(KEY_COLUMNS, [*_key_rows(pkgutil.resolve_name(item.path), "", nested=False)])
        return
    if constructor := item if item.is_function else item.members.get("__init__"):
        yield _signature(name, constructor)
    yield from _description(item)
    for member in item.members.values() if item.is_class else ():
        if member.is_alias or member.name.startswith("_") or not member.docstring:
            continue
        if f"{name}.{member.name}" in INTERNAL_MEMBERS:
            continue
        if member.is_function and not any("override" in str(each.value) for each in member.decorators):
            yield from (_signature(f"{name}.{member.name}", member), *_description(member))
        elif "property" in member.labels:
            yield f"`{name}.{member.name}`: {member.docstring.value}"


def api() -> Iterator[str]:
    yield f"# Python API\n\n{NOTICE} [Concepts](../concepts.md#sizes) defines the letters in shapes."
    modules = {f"moe_plugin{suffix}": _find(f"moe_plugin{suffix}").exports for suffix in PUBLIC} | PARTLY_PUBLIC
    public = set()
    for module, exports in modules.items():
        yield f"## `{module}`"
        for name in exports:
            item = _find(f"{module}.{name}")
            public.add(item.path)
            yield from _entry(name, item)
    others = [_find(path) for path in sorted(_mentioned - public - INTERNAL_ARGUMENTS)]
    _missing.extend(f"{item.path} (not public)" for item in others if item.is_class)
    aliases = [item for item in others if item.is_attribute and not str(item.value).startswith("TypeVar")]
    yield "## Abbreviations in the signatures"
    yield "```text\n" + "\n".join(sorted(f"{item.name} = {item.value}" for item in aliases)) + "\n```"


def outputs() -> Iterator[str]:
    yield f"# Files and printed figures\n\n{NOTICE}"
    for title, modules in OUTPUTS.items():
        yield f"## {title}"
        for module in modules:  # The first paragraph is for readers of the source.
            yield from map(_paragraph, _find(module).docstring.value.split("\n\n")[1:])


def metrics() -> Iterator[str]:
    yield f"# Metrics\n\n{NOTICE} Each value is one layer's, in one logging interval."
    described = {f"{name}_worst" for name in names.EXTREMES}
    groups = re.findall(r"((?:^# .*\n)+)\w+ = \(\n((?:    .*\n)+)\)", Path(names.__file__).read_text(), re.MULTILINE)
    for comment, body in groups:
        meanings = dict(re.findall(r'"(\w+)",  # (.*)', body))
        described |= meanings.keys()
        yield comment.replace("# ", "").strip()
        rows = [[f"`{name}`" + " †" * (name in names.EXTREMES), meaning] for name, meaning in meanings.items()]
        yield _table(["Metric", "Definition"], rows)
    yield "† also has a `NAME_worst` over all batches and ranks: the highest, or the lowest centred product."
    _missing.extend(set(names.METRICS) - described)


def _field_descriptions(cls: type) -> dict[str, str]:
    """From the `Attributes` of the class and of its bases."""
    found = {}
    for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        docstring = _find(f"{base.__module__}.{base.__name__}").docstring
        for section in docstring.parse("google", warnings=False) if docstring else ():
            for entry in section.value if section.kind.value == "attributes" else ():
                found |= dict.fromkeys(_names(entry), entry.description)
    return found


def _key_rows(cls: Any, path: str, nested: bool = True) -> Iterator[list[str]]:
    hints, descriptions = typing.get_type_hints(cls), _field_descriptions(cls)
    for field in dataclasses.fields(cls):
        key, hint = path + field.name, hints[field.name]
        if not (nested and dataclasses.is_dataclass(hint)):
            if field.name not in descriptions:
                _missing.append(key)
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            plain = default is not dataclasses.MISSING and not dataclasses.is_dataclass(default)
            shown = "`" + json.dumps(default).strip('"') + "`" if plain else ""
            kind = re.sub(r"a mapping of \w+(, \w+)*", "a mapping", describe_type(hint))  # Its keys get rows.
            kind = f"`{hint.__name__}`" if dataclasses.is_dataclass(hint) else kind
            yield [f"`{key}`", "a schedule" if hint == Schedule else kind, shown, descriptions.get(field.name, "")]
        for part in filter(dataclasses.is_dataclass, (hint, *typing.get_args(hint)) if nested else ()):
            yield from _key_rows(part, f"{key}[i]." if typing.get_origin(hint) is tuple else f"{key}.")


def recipe_keys() -> Iterator[str]:
    yield f"# Recipe keys\n\n{NOTICE} A key without a default has to be set, unless its meaning gives one."
    meaning = (
        "A published model's scores, groups, merge and bias. Other `moe` keys win over it, except that a preset on the "
        "command line replaces the file's values for those."
    )
    rows = [*_key_rows(Recipe, "")]
    rows.insert(1, ["`moe.preset`", "one of " + ", ".join(PRESETS), "`null`", meaning])
    sections: dict[str, list[list[str]]] = {}
    for row in rows:
        sections.setdefault(row[0].partition(".")[0] + "`" if "." in row[0] else "The run", []).append(row)
    for section, rows in sections.items():
        yield f"## {section}\n\n{_table(KEY_COLUMNS, rows)}"


def launcher_keys() -> Iterator[str]:
    yield f"# Launcher keys\n\n{NOTICE} They follow `moe-plugin launch ... --plugin` as `key=value`."
    yield _table(KEY_COLUMNS, [*_key_rows(Settings, "")])


def _help(parser: argparse.ArgumentParser) -> Iterator[str]:
    yield f"## `{parser.prog}`\n\n```text\n{parser.format_help().strip()}\n```"
    for action in parser._actions:
        for command in action.choices.values() if isinstance(action.choices, dict) else ():
            yield from _help(command) if isinstance(command, argparse.ArgumentParser) else ()


def commands() -> Iterator[str]:
    os.environ["COLUMNS"] = "110"
    yield f"# The command\n\n{NOTICE}"
    yield from _help(_parser())


def main(check: bool) -> None:
    pages = {
        "api.md": api,
        "recipe-keys.md": recipe_keys,
        "commands.md": commands,
        "launcher-keys.md": launcher_keys,
        "metrics.md": metrics,
        "outputs.md": outputs,
    }
    texts = {ROOT / "docs/reference" / name: "\n\n".join(parts()) + "\n" for name, parts in pages.items()}
    if _missing:
        sys.exit(f"These have no description: {', '.join(_missing)}")
    for path, text in texts.items():
        if not check:
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{path.name} is out of date; run `make docs`.")


if __name__ == "__main__":
    main("--check" in sys.argv)
