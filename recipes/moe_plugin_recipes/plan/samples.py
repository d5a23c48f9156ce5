"""A run's sampled dispatches, and what a capacity setting keeps of them."""

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moe_plugin import ConfigError, registry
from moe_plugin.diagnostics.files import Layer, RoutingRecord
from moe_plugin.dispatch.capacity import Budget, CapacityPolicy

BUILT_IN = ("rank", "expert")
_CHUNK_COUNTS = 2**18  # Small enough to stay in cache.


@dataclass(frozen=True)
class Setting:
    policy: str
    order: str = "tail"
    factor: float | None = None

    @staticmethod
    def of(layer: Layer) -> "Setting":
        keeps_all = layer.policy == "dropless" or layer.overflow == "lend"
        return Setting("dropless") if keeps_all else Setting(layer.policy, layer.order, layer.factor)


@dataclass(frozen=True)
class LayerSamples:
    index: int
    layer: Layer
    max_tokens: int
    requested: np.ndarray  # [dispatches,R,N] int32
    kept: np.ndarray  # likewise, as logged

    def rows(self, setting: Setting) -> int:
        """The most routes that one destination keeps."""
        layer = self.layer
        local = layer.num_experts // layer.ranks
        collapsed = layer.ranks * self.max_tokens * min(layer.top_k, local)
        if setting.policy == "dropless":
            return collapsed
        if setting.policy == "megatron":
            return min(collapsed, layer.num_experts * self._stock_limit(setting))
        return min(collapsed, self._policy(setting).rows)

    def replayed(self, setting: Setting) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Requested and kept counts, some dispatches at a time."""
        keep = self._keeper(setting)
        for requested in torch.from_numpy(self.requested).split(max(1, _CHUNK_COUNTS // self.requested[0].size)):
            requested = requested.long()
            yield requested.numpy(), keep(requested).numpy()

    def _keeper(self, setting: Setting) -> Callable[[Tensor], Tensor]:
        if setting.policy == "dropless":
            return lambda requested: requested
        if setting.policy == "megatron":
            return lambda requested: requested.clamp(max=self._stock_limit(setting))
        keep = self._policy(setting).keep
        if setting.policy in BUILT_IN:
            return torch.vmap(keep)
        return lambda requested: torch.stack([keep(one) for one in requested])  # It may not survive vmap.

    def _policy(self, setting: Setting) -> CapacityPolicy:
        assert setting.factor is not None
        layer, fair = self.layer, setting.order == "fair"
        budget = Budget(
            setting.factor, layer.top_k * self.max_tokens, layer.ranks, layer.num_experts // layer.ranks, fair
        )
        try:
            name = registry.capacity_policies.canonical("The capacity policy", setting.policy)
        except ConfigError:
            raise ConfigError(
                f"The run's capacity policy {setting.policy!r} is not registered; load it with --import MODULE."
            ) from None
        return registry.capacity_policies[name](budget)

    def _stock_limit(self, setting: Setting) -> int:
        """Megatron's, for each source and expert, with its rounding."""
        assert setting.factor is not None
        return math.ceil(self.max_tokens * self.layer.top_k / self.layer.num_experts * setting.factor)


def draw_samples(record: RoutingRecord, from_step: int, most: int) -> tuple[list[LayerSamples], int]:
    """Up to `most` dispatches, by layer, and how many there were to draw from."""
    steps = record.samples["step"]
    if not len(steps):
        raise ConfigError("The run has sampled no dispatch yet; wait for its first logging interval.")
    first = bisect.bisect_left(steps, from_step)  # Unlike NumPy's search, this does not copy a mapped column.
    if first == len(steps):
        raise ConfigError(f"--from-step {from_step} is after the last sampled step, {steps[-1]}; lower it.")
    count = len(steps) - first
    # At random, since the monitor takes layers in turn and a stride could meet only a few of them.
    chosen = first + np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))
    owners, found = record.samples["layer"][chosen], []
    for index in np.unique(owners).tolist():
        layer, rows = record.layers[index], record.samples[chosen[owners == index]]
        requested, kept = (np.array(rows[key][:, : layer.ranks, : layer.num_experts]) for key in ("requested", "kept"))
        tokens = layer.max_tokens or max(1, -(-int(requested.sum(2).max()) // layer.top_k))
        found.append(LayerSamples(index, layer, tokens, requested, kept))
    return found, count
