"""Which files of a published dataset are data: not its card or metadata, and in training not its held-out splits.

A folder counts as a dataset if it has Parquet, Arrow or token arrays, a Hub card, or JSONL beside a README or beside
the Hub's metadata. In any other folder every file is data.
"""

import fnmatch
import glob
import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from moe_plugin_recipes.data.formats import layout

_log = logging.getLogger(__name__)

# The words by which the Hugging Face Hub finds a split in a file's or folder's name.
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_CARD_KEYS = frozenset({"configs", "dataset_info", "license", "pretty_name", "size_categories", "task_categories"})
_CARD_BYTES = 2**20
_HUB_METADATA = r"dataset_(infos?|dict)\.json"
_METADATA = re.compile(
    rf"{_HUB_METADATA}|(state|metadata|croissant|manifest)\.json|cache-[0-9a-f_of]+\.arrow|_(common_)?metadata|_success"
    r"|(readme|licen[cs]e|notice|citation|changelog|(md5|sha\d+)sums?)(\.(md|txt|rst|cff))?"
)
# Beside records, these are a loading script, its settings and the card's pictures.
_ACCESSORIES = re.compile(r"\.(md|py|ipynb|sh|ya?ml|toml|lock|png|jpe?g|gif|svg|pdf)")


class Selection(NamedTuple):
    files: list[Path]
    left_out: dict[str, int]  # each reason, and how many files it applies to


def select(path: str, files: Sequence[Path], named_format: str, validation: bool) -> Selection:
    """`files` are those under the folder or pattern `path`. For `validation`, a held-out split is preferred."""
    is_folder = Path(path).is_dir()
    root = Path(path) if is_folder else Path(*itertools.takewhile(_is_literal, Path(path).parts[:-1]))
    card = _card(root / "README.md") if (root / "README.md").is_file() else {}
    if not _is_dataset(root, files, named_format, card):
        splits = {file: _split(file.relative_to(root), {}) for file in files}
        held_out = [file for file in files if splits[file] in ("validation", "test")]
        if held_out and "train" in splits.values() and not validation:
            _log.warning("%s is named like a held-out split, and is trained on with the rest of %r.", held_out[0], path)
        return Selection(list(files), {})

    data = _without_metadata(files, named_format)
    patterns = _split_patterns(card)
    splits = {file: _split(file.relative_to(root), patterns) for file in data}
    wanted = ("validation", "test") if validation else ()
    chosen = next((found for split in wanted if (found := [x for x in data if splits[x] == split])), None)
    chosen = chosen or [file for file in data if splits[file] in ("train", None)]
    if not chosen and not is_folder:  # A pattern that matches only held-out files asks for them.
        chosen = data
    others = "of other splits" if validation else "of held-out splits"
    return Selection(chosen, {"metadata": len(files) - len(data), others: len(data) - len(chosen)})


def _is_literal(part: str) -> bool:
    return glob.escape(part) == part


def _is_dataset(root: Path, files: Sequence[Path], named_format: str, card: dict[str, Any]) -> bool:
    formats = {layout(file, named_format).format for file in files}
    if formats - {"text", "jsonl", "megatron"} or not _CARD_KEYS.isdisjoint(card):
        return True
    described = root / "README.md" in files or any(re.fullmatch(_HUB_METADATA, file.name) for file in files)
    return "jsonl" in formats and described


def _without_metadata(files: Sequence[Path], named_format: str) -> list[Path]:
    data = [file for file in files if not _METADATA.fullmatch(file.name.lower())]
    if any(layout(file, named_format).format != "text" for file in data):
        data = [file for file in data if not _ACCESSORIES.fullmatch(file.suffix.lower())]
    # Olmo lists the documents of each token array in a .csv.gz of the same name.
    indexes = {file.with_suffix(".csv.gz") for file in data if file.suffix == ".npy"}
    return [file for file in data if file not in indexes]


def _card(file: Path) -> dict[str, Any]:
    """The YAML at the top of a README, if there is any."""
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        front = re.match(r"\s*---\s*\n(.*?)\n---", stream.read(_CARD_BYTES), re.DOTALL)
    try:
        card = yaml.safe_load(front[1]) if front else None
    except (yaml.YAMLError, ValueError, RecursionError):
        card = None
    return card if isinstance(card, dict) else {}


def _split_patterns(card: dict[str, Any]) -> dict[str, str]:
    """Pattern → split, from the `data_files` of the card's `configs`."""
    patterns: dict[str, str] = {}
    for config in _listed(card.get("configs"), dict):
        for entry in _listed(config.get("data_files"), dict):
            if split := _split_in(str(entry.get("split"))):
                patterns |= dict.fromkeys(_listed(entry.get("path"), str), split)
    return patterns


def _listed(value: Any, kind: type) -> list[Any]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, kind)]


def _split(file: Path, patterns: dict[str, str]) -> str | None:
    """The card decides, and otherwise the outermost name that has a split's word."""
    declared = {split for pattern, split in patterns.items() if fnmatch.fnmatchcase(file.as_posix(), pattern)}
    if declared:  # A file that any configuration holds out is not trained on.
        return min(declared, key=["validation", "test", "train"].index)
    return _split_in(file.as_posix())


def _split_in(name: str) -> str | None:
    return next((_SPLITS[word] for word in re.split(r"[-._ /\d]+", name.lower()) if word in _SPLITS), None)
