"""Refuses a shape that the operating system would kill the study for."""

import psutil

from moe_plugin import ConfigError


def require_memory(floats: float, keys: str) -> None:
    """`floats` is a rough count of the fp32 values held at once, and `keys` the settings that it grows with."""
    needed, available = 4 * floats / 2**30, psutil.virtual_memory().available / 2**30
    if needed > available:
        raise ConfigError(f"This shape needs about {needed:,.0f} GiB and {available:.0f} are free; lower {keys}.")
