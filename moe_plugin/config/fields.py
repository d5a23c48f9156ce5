"""Frozen option classes that check their own types and can be built from nested mappings."""

import dataclasses
import difflib
import math
import numbers
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from moe_plugin.errors import ConfigError

T = TypeVar("T")
FROZEN_CLASSES: list[type] = []

_NOUNS = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text", type(None): "null"}


class _Mismatch(Exception):
    """A value is not of the annotated type."""


class _UnknownKey(ConfigError):
    """A key that no option class has."""


def _unknown(key: str, known: list[str]) -> _UnknownKey:
    namesakes = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
    closest = difflib.get_close_matches(key, namesakes or known, n=1, cutoff=0)[0]
    return _UnknownKey(f"is not a setting. Did you mean {closest}?", key)


class Options:
    """Base of frozen dataclasses. Each field is converted to its annotation, then `check` runs.

    An error's `key` is the field's name, to which `build` prefixes the path.
    """

    def __post_init__(self) -> None:
        for name, hint in typing.get_type_hints(type(self)).items():
            object.__setattr__(self, name, _field(name, getattr(self, name), hint))
        self.check()

    def check(self) -> None:
        """Raise `ConfigError` for values that have the right type and still cannot work."""

    def require(self, name: str, holds: bool, fix: str) -> None:
        if not holds:
            raise ConfigError(fix, name, getattr(self, name))

    def require_range(self, name: str, least: float, most: float = math.inf) -> None:
        value = getattr(self, name)
        bounds = f"at least {least}" if most == math.inf else f"between {least} and {most}"
        self.require(name, value is None or least <= value <= most, f"is out of range; it must be {bounds}.")


@typing.dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(cls: type[T]) -> type[T]:
    """`dataclass(frozen=True)` for options that may be among a Lightning module's hyperparameters.

    Assigning a field its own value is allowed, since Lightning does that when it logs them.
    """
    cls = dataclasses.dataclass(frozen=True)(cls)
    refuse = cls.__setattr__

    def assign(self: Any, name: str, value: Any) -> None:
        if not hasattr(self, name) or getattr(self, name) != value:
            refuse(self, name, value)

    def restore(self: Any, state: dict[str, Any]) -> None:
        """Unpickling goes through the checks, and gives fields that an older release lacked their defaults."""
        self.__init__(**{field.name: state[field.name] for field in dataclasses.fields(self) if field.name in state})

    cls.__setattr__ = assign  # type: ignore[method-assign]
    cls.__setstate__ = restore  # type: ignore[attr-defined]
    FROZEN_CLASSES.append(cls)
    return cls


def build(cls: type[T], values: Mapping[Any, Any], path: str = "") -> T:
    """An instance of the dataclass `cls` from `values`, with errors that give each key's whole `path`."""
    hints = typing.get_type_hints(cls)
    for key in values:
        if key not in hints:
            raise _unknown(f"{path}{key}", _keys(cls, path))
    for field in dataclasses.fields(typing.cast(Any, cls)):
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise ConfigError("has no default; set it.", path + field.name)
    try:
        fields = {key: _field(path + key, value, hints[key]) for key, value in values.items()}
    except _UnknownKey as error:  # The right key may lie in another section.
        raise _unknown(str(error.key), _keys(cls, path)) from None
    try:
        return cls(**fields)
    except ConfigError as error:
        # An error without a key begins with the name of the field.
        raise (error.within(path) if error.key else ConfigError(path + error.fix)) from None


def _keys(cls: Any, path: str) -> list[str]:
    keys = []
    for name, hint in typing.get_type_hints(cls).items():
        keys.append(path + name)
        for part in filter(dataclasses.is_dataclass, (hint, *typing.get_args(hint))):
            keys += _keys(part, f"{path}{name}[0]." if typing.get_origin(hint) is tuple else f"{path}{name}.")
    return keys


def _field(key: str, value: Any, hint: Any) -> Any:
    try:
        return _convert(key, value, hint)
    except _Mismatch:
        raise ConfigError(f"must be {describe_type(hint)}.", key, value) from None


def _convert(key: str, value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        for alternative in arguments:
            try:
                return _convert(key, value, alternative)
            except _Mismatch:
                continue
    elif origin is Literal:
        if isinstance(value, str) and value.lower() in arguments:
            return value.lower()
    elif origin is tuple:
        if isinstance(value, Sequence) and not isinstance(value, str):
            hints = arguments[:1] * len(value) if arguments[-1] is ... else arguments
            if len(hints) == len(value):
                return tuple(_convert(f"{key}[{i}]", item, hints[i]) for i, item in enumerate(value))
    elif origin is dict:
        if isinstance(value, Mapping):
            return dict(value)
    elif isinstance(value, Mapping):
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            return build(hint, value, key + ".")
    elif hint in (int, float):
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if real and abs(value) < 1e300 and (hint is float or value == int(value)):
            return hint(value)
    elif isinstance(value, hint):
        return value
    raise _Mismatch


def describe_type(hint: Any) -> str:
    """An annotation in words, for errors and for the manual."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(describe_type, arguments))
    if origin is Literal:
        return "one of " + ", ".join(arguments)
    if origin is tuple:
        return "[" + ", ".join("..." if item is ... else describe_type(item) for item in arguments) + "]"
    if dataclasses.is_dataclass(hint):
        return "a mapping of " + ", ".join(field.name for field in dataclasses.fields(hint))
    return _NOUNS.get(hint, "a mapping")
