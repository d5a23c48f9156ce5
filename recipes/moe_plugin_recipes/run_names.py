"""The folder of a run whose recipe names none. Commands that mean the same get the same one, and so resume it."""

import hashlib
import itertools
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_MOST_ORDERS = math.factorial(7)


def default_run_dir(name: str, shipped: Sequence[str], overrides: Sequence[str], values: Mapping[str, Any]) -> str:
    """`runs/NAME` belongs to the shipped NAME, or else to `./NAME.yaml`. Any other file adds its path to the hash.

    `values` has each override's value as it was read.
    """
    file, place = Path(name).expanduser(), []
    if name.lower() not in shipped:
        file = file.parent.resolve() / file.name
        if file.is_relative_to(Path.cwd()):  # As `runs/` is, so that a project can move with its runs.
            file = file.relative_to(Path.cwd())
        if str(file) != f"{file.stem}.yaml" or file.stem.lower() in shipped:
            place = [str(file)]

    def folder(words: Sequence[str]) -> str:
        hashed = [*words, *place]
        return file.stem + ("-" + hashlib.sha256(json.dumps(hashed).encode()).hexdigest()[:8] if hashed else "")

    ordered = _in_order(overrides)
    existing = set(os.listdir("runs")) if os.access("runs", os.R_OK) and os.path.isdir("runs") else set()
    # Release 0.1 hashed the overrides as they were typed. The typed order comes first here.
    for typed in itertools.islice(itertools.permutations(overrides), _MOST_ORDERS if existing else 0):
        if folder(typed) in existing and _in_order(typed) == ordered:
            return f"runs/{folder(typed)}"
    return "runs/" + folder([f"{_key(word)}={_spelling(values[word])}" for word in ordered])


def _key(override: str) -> str:
    return override.partition("=")[0]


def _in_order(overrides: Sequence[str]) -> list[str]:
    """Sorted by key. Overrides of one key, or of a key and its parts, keep their order, since the later one wins."""
    keys = set(map(_key, overrides))

    def outermost(override: str) -> str:
        own = _key(override)
        return min((key for key in keys if own == key or own.startswith((f"{key}.", f"{key}["))), key=len)

    return sorted(overrides, key=outermost)


def _spelling(value: Any) -> str:
    """One way of writing each value, so that 1e3 is 1000."""
    if isinstance(value, list):
        return f"[{','.join(map(_spelling, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{key}:{_spelling(item)}" for key, item in value.items())) + "}"
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, default=repr)
