"""Which format a file is read as, and what its first bytes say if that fails."""

import sys
from pathlib import Path
from typing import NamedTuple

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
CODECS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": _ZSTD, ".zstd": _ZSTD}  # modules with an `open`
NAMES = {
    "text": "text",
    "jsonl": "JSONL",
    "parquet": "Parquet",
    "arrow": "Arrow",
    "megatron": "Megatron",
    "array": "token array",
    "uint16": "uint16 token",
    "uint32": "uint32 token",
}
_SUFFIXES = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),  # Megatron's own examples and C4 call their JSONL .json.
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather"), "arrow"),
    **dict.fromkeys((".bin", ".idx"), "megatron"),
    ".npy": "array",
}
_POINTER = b"version https://git-lfs.github.com/spec/"
# These only word an error. No file is read in another format because of its first bytes.
_FORMAT_SIGNATURES = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_CODEC_SIGNATURES = {b"\x1f\x8b": ".gz", b"BZh": ".bz2", b"\xfd7zXZ": ".xz", b"\x28\xb5\x2f\xfd": ".zst"}
_OTHER_SIGNATURES = {
    b"PK\x03\x04": "a ZIP archive",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"\x04\x22\x4d\x18": "an LZ4 archive",
    b"%PDF-": "a PDF document",
    b"\x89HDF": "an HDF5 file",
    b"SQLite format 3": "an SQLite database",
    b"Obj\x01": "an Avro file",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
}


class Layout(NamedTuple):
    """How a file is read."""

    compression: str | None  # a key of `CODECS`
    format: str  # a key of `NAMES`

    @property
    def is_tokens(self) -> bool:
        return self.format in ("megatron", "array", "uint16", "uint32")


def layout(file: Path, named: str = "auto") -> Layout:
    """`named` is the value of `data.format`. It overrides the file's name, except for a whole Megatron pair."""
    name = Path(file.name.lower())
    compression = name.suffix if name.suffix in CODECS else None
    by_name = _SUFFIXES.get(Path(name.stem).suffix if compression else name.suffix, "text")
    if compression and by_name not in ("text", "jsonl"):  # The other readers need to seek.
        by_name = "text"
    if named == "auto" or (by_name == "megatron" and all(file.with_suffix(x).exists() for x in (".bin", ".idx"))):
        return Layout(compression, by_name)
    return Layout(compression, named)


def is_pointer(file: Path) -> bool:
    """Whether it is the stub that a clone made without Git LFS has in place of a large file."""
    return _head(file).removeprefix(b"\xef\xbb\xbf").startswith(_POINTER)


def recognise(file: Path, read_as: Layout) -> str | None:
    """For a file that could not be read: what it is instead, and the fix. None if its first bytes do not tell."""
    head = _head(file)
    for signature, found in _FORMAT_SIGNATURES.items():
        if head.startswith(signature) and found != read_as.format:
            return f"is in {NAMES[found]} format. Set data.format={found}, or end its name with .{found}."
    for signature, suffix in _CODEC_SIGNATURES.items():
        if head.startswith(signature) and suffix != read_as.compression and read_as.compression != ".zstd":
            return f"is compressed as {suffix}. Decompress it or, for text or JSONL, end its name with {suffix}."
    if head.startswith(b"\x93NUMPY"):
        return "is a NumPy array. If it holds token ids, end its name with .npy."
    other = next((kind for signature, kind in _OTHER_SIGNATURES.items() if head.startswith(signature)), None)
    suffixes = [suffix.lower() for suffix in file.suffixes[-2:]]
    if head[257:262] == b"ustar" or ".tar" in suffixes or ".tgz" in suffixes:
        other = "a tar archive"
    elif read_as.compression and _SUFFIXES.get(suffixes[0], "jsonl") != "jsonl":
        other = f"a compressed {suffixes[0]} file"
    return (
        other and f"is {other}, which is not a supported format. Unpack or convert it, or leave it out with a pattern."
    )


def _head(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(512)
