"""A real run's expert loads, for the benchmark to replay. Nothing here imports PyTorch."""

from dataclasses import dataclass

import numpy as np

from moe_plugin import ConfigError
from moe_plugin.diagnostics.files import read_routing

_MOST_SAMPLES = 1000


@dataclass(frozen=True)
class Recorded:
    """One dispatch's requests for each expert, from all its sources."""

    counts: tuple[int, ...]
    source: str

    def label(self, experts: int) -> str:
        return self.source + f", resampled from {len(self.counts)} experts" * (experts != len(self.counts))

    def shares(self, experts: int, top_k: int) -> np.ndarray:
        """`[experts]`, summing to one. An expert gets a token at most once, so no share is above 1/`top_k`."""
        loads = np.array(self.counts, float)
        if experts != len(loads):  # The same distribution of load over mean, from the busiest expert down.
            ends = np.concatenate([[0], np.sort(loads)[::-1].cumsum()])
            loads = np.diff(np.interp(np.linspace(0, len(loads), experts + 1), np.arange(len(ends)), ends))
        loads += 1e-9 * loads.sum()  # If all others are full, idle experts take the rest.
        full = np.zeros(experts, bool)
        while not full.all():
            shares = np.where(full, 1 / top_k, loads * (1 - full.sum() / top_k) / loads[~full].sum())
            if not (over := shares > 1 / top_k).any():
                break
            full |= over
        return shares.clip(max=1 / top_k)


def read_recorded(folder: str) -> Recorded:
    """The dispatch of median imbalance among those sampled in the run's last tenth."""
    record = read_routing(folder)
    samples = record.samples
    if not len(samples):
        raise ConfigError(f"--run {folder} has sampled no dispatch yet; wait for its first logging interval.")
    late = samples[-max(len(samples) // 10, len(record.layers)) :][-_MOST_SAMPLES:]
    counts = late["requested"].sum(1, dtype=np.int64)
    experts = np.array([layer.num_experts for layer in record.layers])[late["layer"]]
    chosen = np.argsort(counts.max(1) * experts / counts.sum(1), kind="stable")[len(late) // 2]
    source = f"{folder}, step {late['step'][chosen]}, {record.layers[late['layer'][chosen]].name}"
    return Recorded(tuple(counts[chosen, : experts[chosen]].tolist()), source)
