"""Several kinds of real text, as bytes. Nothing here imports PyTorch."""

import importlib.util
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from moe_plugin import ConfigError
from moe_plugin_recipes.data import DataConfig
from moe_plugin_recipes.data.sources import Source, find_sources
from moe_plugin_recipes.data.text import read_pieces
from moe_plugin_recipes.study.settings import Training

MAX_BYTES = 2**24  # read from each domain
_STRETCHES = 20  # Each gives up its last tenth, so that held-out text comes from all over the domain.


@dataclass(frozen=True)
class Domain:
    name: str
    train: bytes
    held_out: bytes


def read_domains(settings: Training) -> list[Domain]:
    texts = _given(settings.domains) if settings.domains else _installed()
    domains = [_split(name, text) for name, text in texts.items()]
    for domain in domains:
        if len(domain.held_out) <= settings.sequence_length:
            raise ConfigError(
                f"Domain {domain.name!r} has {len(texts[domain.name])} bytes, too few to hold out a sequence; lower "
                f"sequence_length={settings.sequence_length}, or give longer texts as domains=[PATH,PATH]."
            )
    return domains


def _installed() -> dict[str, bytes]:
    """Python's reference manual and its library, and PyTorch's headers and operator schemas."""
    from pydoc_data.topics import topics

    spec = importlib.util.find_spec("torch")
    assert spec is not None and spec.origin is not None
    packages = Path(spec.origin).parents[1]
    # Slimmed installations drop PyTorch's headers; Python's own then stand in.
    headers = list(packages.glob("torch/include/c10/**/*.h")) or Path(sysconfig.get_path("include")).rglob("*.h")
    return {
        "English": "\n".join(dict.fromkeys(topics.values())).encode(),
        "Python": _read(find_sources([None], Path())[0].texts),
        "C++": _read(sorted(headers)),
        "YAML": _read(packages.glob("torchgen/packaged/ATen/native/native_functions.yaml")),
    }


def _given(paths: tuple[str, ...]) -> dict[str, bytes]:
    try:
        sources = find_sources(paths, Path(DataConfig().cache_root))
        for source in sources:
            if source.shards:
                raise source.refusal("holds token ids, and the studies read bytes. Give text files.")
        return {path: _text_of(source) for path, source in zip(paths, sources, strict=True)}
    except ConfigError as error:
        if error.key != "data.path":
            raise
        raise type(error)(error.fix, "domains", error.value) from None
    except OSError as error:
        raise ConfigError(f"domains: cannot read {error.filename} ({error.strerror}). Check its permissions.") from None


def _text_of(source: Source) -> bytes:
    """Plain files are taken as they are. Records and compressed files give their text, with a line end after each."""
    for file in source.texts:
        source.refuse_pointer(file)
    if all(source.layout(file) == (None, "text") for file in source.texts):
        return _read(source.texts)
    text = bytearray()
    for piece in read_pieces(source, DataConfig.text_key, lambda _: None):
        text += b"\n" if piece is None else piece.encode()
        if len(text) >= MAX_BYTES:
            break
    return bytes(text[:MAX_BYTES])


def _read(files: Iterable[Path]) -> bytes:
    text = bytearray()
    for path in files:
        with path.open("rb") as file:
            text += file.read(MAX_BYTES - len(text))
    return bytes(text)


def _split(name: str, text: bytes) -> Domain:
    size = max(10, len(text) // _STRETCHES)
    stretches, cut = [text[start : start + size] for start in range(0, len(text), size)], size - size // 10
    return Domain(name, b"".join(part[:cut] for part in stretches), b"".join(part[cut:] for part in stretches))
