"""Ranks with different options would hang in different collectives, or silently train different models."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist

from moe_plugin.errors import ConfigError
from moe_plugin.groups import Group, gathered_objects, group_rank, group_size, world_group


def require_same(options: Mapping[str, Any], group: Group) -> None:
    """Collective. Every rank of `group` names the first key that differs. Values may be nested options."""
    if group_size(group) == 1:
        return
    # As text, so that a value of a class that one rank lacks can still be compared.
    mine = {key: repr(value) for key, value in _leaves(options)}
    (first, expected), *others = gathered_objects((group_rank(world_group()), mine), group)
    for rank, found in others:
        for key in expected | found:
            if found.get(key) != expected.get(key):
                raise ConfigError(
                    f"{key}={found.get(key, 'unset')} on rank {rank} differs from the {expected.get(key, 'unset')} on "
                    f"rank {first}; give every rank the same options."
                )


def first_answer(question: str, answer: str) -> str:
    """The `answer` of whichever rank asked this `question` first.

    It goes through the job's key-value store and waits for nobody, so it suits code that only some ranks may reach.
    """
    world = world_group()
    if world is None or world.size() == 1 or dist.get_backend() == "fake":
        return answer
    try:
        return world.get_group_store().compare_set(f"moe_plugin {question}", "", answer).decode()
    except dist.DistNetworkError:  # The rank that served the store has finished, and so has the job's common work.
        return answer


def _leaves(options: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(options):
        options = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    if not isinstance(options, Mapping):
        yield prefix.removesuffix("."), options
        return
    for key, value in options.items():
        yield from _leaves(value, f"{prefix}{key}.")
