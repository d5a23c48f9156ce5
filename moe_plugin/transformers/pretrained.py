"""Between a sharded model and a transformers folder."""

import contextlib
import copy
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import GenerationConfig, PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from moe_plugin.compat import local_shard
from moe_plugin.errors import ConfigError
from moe_plugin.groups import failing_together, group_rank, world_group
from moe_plugin.notices import warn_once
from moe_plugin.transformers import adapters, compat


@torch.no_grad()
def load_pretrained(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Fill a sharded model, which may be on the meta device, from a folder of safetensors. Call it on all ranks.

    Each rank reads only its own slices, except of a weight that transformers rearranges as it loads it. As in
    `from_pretrained`, the model also takes the folder's generation config. In a PEFT model, LoRA starts afresh.
    """
    _reshard(model)
    adapted = adapters.is_peft_model(model)
    base = adapters.base_of(model) if adapted else model
    if not isinstance(base, PreTrainedModel):
        raise ConfigError(f"load_pretrained needs a transformers model, and not a {type(model).__name__}.")
    _fill(base, folder, adapted)
    if adapted:
        adapters.start_adapters(base.state_dict(keep_vars=True))


def _fill(model: PreTrainedModel, folder: str | os.PathLike[str], adapted: bool) -> None:
    with failing_together(ConfigError, OSError), contextlib.ExitStack() as files:
        stored = {}
        for path in _files_in(Path(folder)):
            file = files.enter_context(safe_open(path, "pt"))
            stored.update({key: file.get_slice(key) for key in file.keys()})  # noqa: SIM118
        if any(part.get_dtype().startswith(("F8", "U8")) for part in stored.values()):  # U8 packs 4 bits
            raise ConfigError(f"{folder} holds quantised weights; give a folder in bf16, fp16 or fp32.")
        _allocate(model)
        state, filled = model.state_dict(keep_vars=True), set()
        state = adapters.without_adapters(state) if adapted else state
        for key, values in _read(model, stored, state):
            local_shard(state[key])[0].copy_(values)
            filled.add(id(state[key]))  # Tied weights are stored once.
        if missing := [key for key, tensor in state.items() if id(tensor) not in filled]:
            raise ConfigError(f"{folder} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
        if model.can_generate() and (Path(folder) / "generation_config.json").exists():
            model.generation_config = GenerationConfig.from_pretrained(folder)


def save_pretrained(model: nn.Module, folder: str | os.PathLike[str], **options: Any) -> None:
    """`model.save_pretrained(folder, **options)` for a sharded model. Call it on all ranks.

    Rank 0 gathers the weights in its host memory, one at a time, and writes them. A PEFT model saves its adapters.
    """
    _reshard(model)
    writes, whole, state = group_rank(world_group()) == 0, {}, model.state_dict(keep_vars=True)
    if adapters.is_peft_model(model):  # The frozen experts are most of the model, and PEFT would not write them.
        state = {key: tensor for key, tensor in state.items() if not adapters.is_base_experts(key)}
    for tensor in state.values():
        if id(tensor) not in whole:
            values = tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]
            whole[id(tensor)] = values.cpu() if writes else None
    with failing_together(Exception):
        if writes:
            gathered = {key: whole[id(tensor)] for key, tensor in state.items()}
            compat.in_own_class(model).save_pretrained(folder, state_dict=gathered, **options)


def _reshard(model: nn.Module) -> None:
    """After a forward without a backward, FSDP leaves some parameters whole."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _files_in(folder: Path) -> list[Path]:
    index, single = folder / "model.safetensors.index.json", folder / "model.safetensors"
    if single.exists():
        return [single]
    if not index.exists():
        raise ConfigError(f"{folder} holds no model.safetensors, and no index; give a local transformers folder.")
    return [folder / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]


def _allocate(model: PreTrainedModel) -> None:
    if not any(parameter.is_meta for parameter in model.parameters()):
        return
    sharded = [parameter for parameter in model.parameters() if isinstance(parameter, DTensor)]
    if not sharded:
        raise ConfigError("This model is on the meta device and not sharded; call moe_plugin.shard on it first.")
    saved = model.state_dict().keys()
    computed = {name.rpartition(".")[0] for name, _ in model.named_buffers(remove_duplicate=False) if name not in saved}
    model.to_empty(device=sharded[0].device_mesh.device_type)
    for path in sorted(computed):
        compat.compute_buffers(_innermost_model(model, path), model.get_submodule(path))


def _innermost_model(model: PreTrainedModel, path: str) -> PreTrainedModel:
    """Only a model's own class can initialise its modules, and a vision tower may be of another family."""
    module = model
    for name in path.split("."):
        module = module.get_submodule(name)
        model = module if isinstance(module, PreTrainedModel) else model
    return model


def _read(model: PreTrainedModel, stored: dict[str, Any], state: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Each of the model's keys with this rank's part of it. transformers' own rules map the stored keys to them."""
    rules = get_model_conversion_mapping(compat.in_own_class(model))
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    sources: dict[str, dict[str, list[str]]] = {}  # the model's key → a converter's pattern → the stored keys
    unused = []
    for name in sorted(stored, key=loading.dot_natural_key):
        key, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if key not in state and name in state:
            key, pattern = name, None
        if key not in state:
            unused.append(name)
        elif pattern is None:
            _require_shape(key, stored[name].get_shape(), state[key].shape)
            yield key, stored[name][local_shard(state[key])[1]]
        else:
            sources.setdefault(key, {}).setdefault(pattern, []).append(name)
    if unused:
        warn_once(f"The model has no place for {len(unused)} of the folder's weights, such as {unused[0]}.")
    for key, patterns in sources.items():
        converter = copy.deepcopy(by_pattern[next(iter(patterns))])
        local, place = local_shard(state[key])
        parts = {pattern: [stored[name] for name in names] for pattern, names in patterns.items()}
        sliced = _only_stacks_experts(converter, parts, state[key].shape, local.shape)
        for pattern, names in patterns.items():
            for name in names[place[0]] if sliced else names:
                read = functools.partial(stored[name].__getitem__, (..., place[2]) if sliced else ...)
                converter.add_tensor(key, name, pattern, read)
        for target, values in converter.convert(key, model=model, config=model.config).items():
            values = values[0] if isinstance(values, list) else values
            _require_shape(target, values.shape, local.shape if sliced else state[target].shape)
            yield target, values if sliced else values[local_shard(state[target])[1]]


def _only_stacks_experts(converter: Any, parts: dict[str, list[Any]], whole: torch.Size, local: torch.Size) -> bool:
    """Whether converting some experts' columns gives the same as converting all, and then taking those."""
    steps = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
    stacks = steps in ([(loading.MergeModulelist, 0)], [(loading.MergeModulelist, 0), (loading.Concatenate, 1)])
    if not (stacks and len(whole) == 3 and local[1] == whole[1] and local.numel()):
        return False
    return all(len(experts) == whole[0] and experts[0].get_shape()[-1] == whole[2] for experts in parts.values())


def _require_shape(key: str, stored: Any, expected: torch.Size) -> None:
    if tuple(stored) != tuple(expected):
        raise ConfigError(
            f"The folder gives {key} the shape {tuple(stored)}, and the model has {tuple(expected)}; build the model "
            "from that folder's config."
        )
