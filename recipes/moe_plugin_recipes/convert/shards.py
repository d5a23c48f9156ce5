"""A folder of safetensors files, laid out as transformers does."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from moe_plugin import ConfigError
from moe_plugin_recipes.convert.architectures import Architecture
from moe_plugin_recipes.convert.files import read_json, write_json
from moe_plugin_recipes.convert.weights import Shape

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
FP8_SCALE = "_scale_inv"  # after the name of the weight that it multiplies
_MIXTRAL_PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class Shards:
    """Gives each expert's projections the names that Qwen's files have, however they are stored.

    `fp8_block` is the shape of the blocks of an FP8 matrix that share a scale, if the model has such matrices.
    """

    def __init__(self, folder: Path, fp8_block: Shape | None = None) -> None:
        self.folder, self._fp8_block = folder, fp8_block
        self.shapes: dict[str, Shape] = {}
        self._places: dict[str, tuple[Path, str, tuple[int | slice, ...]]] = {}
        for file in _files(folder):
            for stored, shape in _header(file, fp8_block is not None).items():
                for name, part, index in _unstacked(stored, shape):
                    if name in self.shapes:
                        raise ConfigError(f"{str(folder)!r} has {name} twice; fetch the model again.")
                    self.shapes[name], self._places[name] = part, (file, stored, index)

    def read(self, name: str) -> Tensor:
        """A view of the file. The pages that it touches count as memory only while it lives."""
        values = self._stored(name)
        if self._fp8_block is None or values.dtype != torch.float8_e4m3fn:
            return values
        blocks = tuple(-(-size // step) for size, step in zip(values.shape, self._fp8_block, strict=False))
        if values.dim() != 2 or self.shapes.get(name + FP8_SCALE) != blocks:
            raise ConfigError(f"{name} in {str(self.folder)!r} is FP8, and lacks its {blocks} scales; fetch it again.")
        scales = self._stored(name + FP8_SCALE).float()
        for axis, step in enumerate(self._fp8_block):
            scales = scales.repeat_interleave(step, axis).narrow(axis, 0, values.shape[axis])
        return (values.float() * scales).bfloat16()

    def _stored(self, name: str) -> Tensor:
        file, stored, index = self._places[name]
        with safe_open(file, "pt") as tensors:
            return tensors.get_tensor(stored)[index]


def _files(folder: Path) -> list[Path]:
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if not (folder / _INDEX).exists():
        raise ConfigError(
            f"{str(folder)!r} has no {_SINGLE} or {_INDEX}. Pickled weights, such as pytorch_model.bin, can run code "
            "and are never read; save the model as safetensors."
        )
    places = read_json(folder / _INDEX).get("weight_map")
    if not (isinstance(places, dict) and all(isinstance(n, str) and Path(n).name == n for n in places.values())):
        raise ConfigError(f"{str(folder / _INDEX)!r} needs a weight_map that names files of its own folder.")
    return [folder / name for name in sorted(set(places.values()))]


def _header(file: Path, fp8: bool) -> dict[str, Shape]:
    try:
        with safe_open(file, "pt") as tensors:
            views = {name: tensors.get_slice(name) for name in tensors.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"{str(file)!r} cannot be read ({error}); fetch it again.") from None
    for name, view in views.items():
        if view.get_dtype() not in ("F32", "BF16", "F16", *["F8_E4M3"] * fp8):
            raise ConfigError(f"{name} in {str(file)!r} is {view.get_dtype()}; give weights in fp32, bf16 or fp16.")
    return {name: tuple(view.get_shape()) for name, view in views.items()}


def _unstacked(name: str, shape: Shape) -> Iterator[tuple[str, Shape, tuple[int | slice, ...]]]:
    """With `save_original_format=False`, transformers stacks a layer's experts, each with gate rows before up rows."""
    name = name.replace(".block_sparse_moe.", ".mlp.")
    name = re.sub(r"\.shared_experts\.(?=\w+_proj)", ".shared_expert.", name)  # An import's own names stay.
    for usual, mixtral in _MIXTRAL_PROJECTIONS.items():
        name = name.replace(f".{mixtral}.weight", f".{usual}.weight")
    stack = re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj", name)
    if not (stack and len(shape) == 3 and all(shape)):
        yield name, shape, ()
        return
    kinds = stack[2].split("_")
    rows, uneven = divmod(shape[1], len(kinds))
    for expert in range(shape[0]):
        for half, kind in enumerate(kinds):
            index = (expert, slice(half * rows, (half + 1) * rows))
            yield f"{stack[1]}.{expert}.{kind}_proj.weight", (rows + half * uneven, shape[2]), index


def stored_name(name: str, architecture: Architecture) -> str:
    """From the name that Qwen's files have."""
    if architecture.router == "sigmoid":
        return name.replace(".shared_expert.", ".shared_experts.")
    if architecture.name != "mixtral":
        return name
    for usual, mixtral in _MIXTRAL_PROJECTIONS.items():
        name = name.replace(f".{usual}.", f".{mixtral}.")
    return name.replace(".mlp.", ".block_sparse_moe.")


def write_shards(folder: Path, shards: Iterable[dict[str, Tensor]], count: int) -> None:
    """One file for each of the `count` items of `shards`, which is emptied before the next is made."""
    places: dict[str, str] = {}
    size = 0
    for number, tensors in enumerate(tqdm(shards, total=count, unit="file", leave=False, disable=None), 1):
        file = f"model-{number:05d}-of-{count:05d}.safetensors"
        try:
            save_file(tensors, folder / file, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        places |= dict.fromkeys(tensors, file)
        size += sum(tensor.nbytes for tensor in tensors.values())
        tensors.clear()
    write_json(folder / _INDEX, {"metadata": {"total_size": size}, "weight_map": places})
