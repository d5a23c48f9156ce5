"""The table of tuned choices: one small JSON file for each card, set of library versions and shape."""

import functools
import hashlib
import json
import logging
import math
import os
import platform
import re
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from .candidates import LIBRARY, OPERATIONS, PRODUCTS, Shape, triton_candidates

VERSION = 1
_PACKAGE = Path(__file__).parent
SHIPPED = _PACKAGE / "tables"
# The files that decide a candidate's speed, besides a Triton operation's own.
_TRITON_SOURCES = "activation.py", "triton_ops/activation.py", "triton_ops/blocks.py", "triton_ops/schedule.py"
_LIBRARY_SOURCES = ("torch_ops/grouped.py",)

logger = logging.getLogger("moe_plugin")


@dataclass(frozen=True)
class Entry:
    choice: dict[str, str]  # product → candidate
    layer_ms: dict[str, float]  # the whole layer on this choice ("ours"), and on each stock contender that ran
    tokens: int  # at which they were timed

    def beats(self, contender: str) -> bool:
        """Whether the two were both timed, and ours was the faster."""
        return self.layer_ms.get("ours", math.inf) < self.layer_ms.get(contender, -math.inf)


def user_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "moe-plugin", "kernels")


def key_of(shape: Shape, device: torch.device) -> dict[str, Any]:
    import triton

    # Patch releases and vendors' builds share a table.
    versions = {module.__name__: ".".join(module.__version__.split(".")[:2]) for module in (torch, triton)}
    return {"card": _card(device), **versions, **shape._asdict()}


def store(shape: Shape, device: torch.device, entry: Entry, folder: Path | None = None) -> Path:
    """Write the entry in one step, so that a reader sees the old file or the new."""
    key, folder = key_of(shape, device), folder or user_folder()
    sources = {product: source_of(product, entry.choice[product]) for product in PRODUCTS}
    text = json.dumps({"version": VERSION, "key": key, **asdict(entry), "sources": sources}, indent=1)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        draft = Path(drafts, "draft")
        draft.write_text(text + "\n")
        return draft.replace(folder / _file_name(shape, device))


def lookup(shape: Shape, device: torch.device) -> Entry | None:
    """The user's own entry, or else a shipped one. One that is damaged or stale is passed over with a warning."""
    for folder in (user_folder(), SHIPPED):
        path = folder / _file_name(shape, device)
        try:
            return _parse(json.loads(path.read_bytes()), key_of(shape, device))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            reason = error if isinstance(error, _Stale) else f"it is damaged ({type(error).__name__}: {error})"
            logger.warning(f"The tuned kernels in {path} are ignored, since {reason}. Run `moe-plugin tune` again.")
    return None


@functools.cache
def source_of(product: str, candidate: str) -> str:
    """A digest of the code that the candidate runs. A change to one product leaves the others' digests alone."""
    operation, digest = OPERATIONS[product], hashlib.sha256()
    if candidate not in LIBRARY:
        from .triton_ops.tilings import HOPPER, TILINGS

        if candidate not in triton_candidates(product):
            raise _Stale(f"{product} has no candidate {candidate} in this release")
        digest.update(repr(TILINGS[operation].get(candidate, HOPPER[operation])).encode())
    for name in _LIBRARY_SOURCES if candidate in LIBRARY else (*_TRITON_SOURCES, f"triton_ops/{operation}.py"):
        digest.update((_PACKAGE / name).read_text(encoding="utf-8").encode())
    return digest.hexdigest()[:16]


class _Stale(ValueError):
    """An entry was measured with other code."""


def _parse(stored: Any, key: dict[str, Any]) -> Entry:
    if stored["version"] != VERSION:
        raise _Stale(f"they have format {stored['version']}, and this release reads {VERSION}")
    for name, value in key.items():
        if stored["key"][name] != value:
            raise _Stale(f"they were measured with {name} {stored['key'][name]}, not {value}")
    choice = {product: stored["choice"][product] for product in PRODUCTS}
    for product, candidate in choice.items():
        if stored["sources"][product] != source_of(product, candidate):
            raise _Stale(f"the code of {product} has changed")
    return Entry(choice, {name: float(ms) for name, ms in stored["layer_ms"].items()}, int(stored["tokens"]))


def _file_name(shape: Shape, device: torch.device) -> str:
    """Library versions are no part of it, so that after an upgrade the entry is found to be stale, with a warning."""
    card, digest = re.sub(r"\W+", "-", _card(device).lower()), hashlib.sha256(json.dumps(shape).encode()).hexdigest()
    return f"{card}-{shape.hidden}x{shape.width}x{shape.experts}-{digest[:8]}.json"


def _card(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"
