"""Reads single weights out of a Megatron distributed checkpoint, in one process and without Megatron."""

import io
import math
import pickle
from dataclasses import dataclass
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


class Checkpoint:
    """The model's tensors under our names, whatever layout saved them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shapes: dict[str, Shape] = {}
        self._pieces: dict[str, list[_Piece]] = {}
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
        for key, tensor in metadata["state_dict_metadata"].items():
            if key.startswith(("optimizer.", "chained_")) or "chunks" not in (tensor.state or {}):
                continue
            for chunk in tensor.state["chunks"]:
                name, offset = locate(key, chunk.state["offsets"])
                place, shape = places[key, chunk.state["offsets"]], chunk.state["sizes"][-len(offset) :]
                file = self.folder / Path(place["relative_path"]).name
                self.shapes[name] = tensor.state["size"][-len(offset) :]
                self._pieces.setdefault(name, []).append(_Piece(file, place["offset"], place["length"], offset, shape))
        for name, pieces in self._pieces.items():
            if sum(math.prod(piece.shape) for piece in pieces) != math.prod(self.shapes[name]):
                raise ValueError(f"parts of {name} are missing")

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
            with open(piece.file, "rb") as file:
                file.seek(piece.start)
                saved = io.BytesIO(file.read(piece.length))
            return torch.load(saved, map_location="cpu", weights_only=True).detach().reshape(piece.shape)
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


class _InertUnpickler(pickle.Unpickler):
    """PyTorch's own reader would run whatever the file names. This one imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        return tuple if (module, name) == ("torch", "Size") else type("Record", (_Record,), {})
