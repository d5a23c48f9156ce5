"""Reads single weights out of a Megatron distributed checkpoint, in one process and without Megatron."""

import functools
import io
import itertools
import math
import pickle
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe_plugin import ConfigError
from moe_plugin_recipes.convert.weights import Shape, locate


@dataclass(frozen=True)
class _Piece:
    file: Path
    start: int  # This and the next are in bytes.
    length: int
    offset: Shape  # within the weight
    shape: Shape
    row: int | None = None  # its place among the layers or experts that were saved together

    def saved(self) -> io.BytesIO:
        with open(self.file, "rb") as file:
            file.seek(self.start)
            return io.BytesIO(file.read(self.length))

    def tensors(self) -> Tensor:
        return torch.load(self.saved(), map_location="cpu", weights_only=True).detach().reshape(-1, *self.shape)


class Checkpoint:
    """The model's tensors under our names, whatever layout saved them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shapes: dict[str, Shape] = {}
        self._pieces: dict[str, list[_Piece]] = {}
        self._recent = functools.lru_cache(16)(_Piece.tensors)  # Only small weights are saved together.
        self._common: _Piece | None = None
        try:
            with open(folder / ".metadata", "rb") as file:
                self._index(_InertUnpickler(file).load().state)
        except Exception as error:  # A damaged pickle raises almost anything.
            raise self._damaged(".metadata", error) from None

    def _index(self, metadata: dict[str, Any]) -> None:
        """`metadata` has the fields of PyTorch's `Metadata`, which are part of its stored format."""
        places = {
            (index.state["fqn"], index.state.get("offset")): place.state
            for index, place in metadata["storage_data"].items()
        }
        for (key, _), place in places.items():
            if key.startswith("common_state/"):
                self._common = self._piece(place, (), ())
        for key, tensor in metadata["state_dict_metadata"].items():
            if key.startswith(("optimizer.", "chained_")) or "chunks" not in (tensor.state or {}):
                continue
            for chunk in tensor.state["chunks"]:
                offsets, sizes = chunk.state["offsets"], chunk.state["sizes"]
                lead = len(offsets) - len(locate(key, offsets)[1])
                piece = self._piece(places[key, offsets], offsets[lead:], sizes[lead:])
                held = list(itertools.product(*(range(offsets[i], offsets[i] + sizes[i]) for i in range(lead))))
                for row, leading in enumerate(held):
                    name, _ = locate(key, (*leading, *piece.offset))
                    self.shapes[name] = tensor.state["size"][lead:]
                    self._pieces.setdefault(name, []).append(replace(piece, row=row) if len(held) > 1 else piece)
        for name, pieces in self._pieces.items():
            if sum(math.prod(piece.shape) for piece in pieces) != math.prod(self.shapes[name]):
                raise ValueError(f"parts of {name} are missing")

    def _piece(self, place: dict[str, Any], offset: Shape, shape: Shape) -> _Piece:
        return _Piece(self.folder / Path(place["relative_path"]).name, place["offset"], place["length"], offset, shape)

    def common_state(self) -> dict[str, Any]:
        """What the ranks saved in common. The trainer's `args` become a mapping, and only plain values have meaning.

        Megatron 0.16 keeps it in a file of its own, and 0.21 among the shards.
        """
        file = self._common.file if self._common else self.folder / "common.pt"
        try:
            with zipfile.ZipFile(self._common.saved() if self._common else file) as archive:
                (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
                state = _InertUnpickler(io.BytesIO(archive.read(name))).load()
            state = dict(state[0] if self._common else state)
            return state | {"args": getattr(state.get("args"), "state", None)}
        except Exception as error:
            raise self._damaged(file.name, error) from None

    def read(self, name: str) -> Tensor:
        first, *others = self._pieces[name]
        values = self._load(first)
        if not others:
            return values
        whole = values.new_empty(self.shapes[name])
        for piece in (first, *others):
            place = tuple(slice(start, start + size) for start, size in zip(piece.offset, piece.shape, strict=True))
            whole[place] = values if piece is first else self._load(piece)
        return whole

    def _load(self, piece: _Piece) -> Tensor:
        try:
            if piece.row is None:
                return piece.tensors()[0]
            return self._recent(replace(piece, row=None))[piece.row].clone()
        except Exception as error:
            raise self._damaged(piece.file.name, error) from None

    def _damaged(self, file: str, error: Exception) -> ConfigError:
        cause = str(error).strip().partition("\n")[0]
        return ConfigError(f"{str(self.folder / file)!r} cannot be read ({cause:.120}); export another checkpoint.")


class _Record:
    """Stands for an object of any class, or for the result of any call, and only keeps the state that it is given."""

    state: Any = None

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, *_: Any) -> None: ...  # This and the next take the items of a mapping or a list.

    def extend(self, _: Any) -> None: ...


class _InertUnpickler(pickle.Unpickler):
    """PyTorch's own reader would run whatever the file names. This one imports nothing."""

    def persistent_load(self, _: Any) -> None:
        """Stands for a tensor's data."""

    def find_class(self, module: str, name: str) -> Any:
        return tuple if (module, name) == ("torch", "Size") else type("Record", (_Record,), {})
