"""Run folders with known contents, written by the monitor's own writer."""

import numpy as np

from moe_plugin.diagnostics.files import Layer, RoutingWriter, row_types
from moe_plugin.diagnostics.names import METRICS, TERMS

EVERY = 10
# A layer of Table 20's healthy branch.
HEALTHY = {"imbalance": 2.6, "imbalance_worst": 3.0, "centred_product": -0.001, "drop_rate": 0, "dead_experts": 0}


def layers(count=3, **changes):
    return [Layer(**{"name": f"layers.{i}", "num_experts": 8, "top_k": 2, "ranks": 2} | changes) for i in range(count)]


def interval(shape, step, **values):
    """Even load. Each of `values` is an array or a metric, and is broadcast."""
    row = {name: np.zeros(kind.shape, kind.base) for name, kind in row_types(shape).items()}
    row["samples"] = np.zeros(0, row["samples"].dtype)
    for name in ("metrics", "losses", "weighted_losses"):
        row[name][...] = np.nan
    row["weighted_losses"][:, TERMS.index("local")] = 0.01
    counts = {"requested": 1000, "traffic": 2000, "requested_by_place": 500, "soft_mass": 1 / 8}
    for name, value in (HEALTHY | counts | {"steps": step, "lengths": EVERY, "loss": 2.5} | values).items():
        if name == "samples":
            row[name] = np.array(value, row[name].dtype)
        elif name in row:
            row[name][...] = value
        else:
            row["metrics"][:, METRICS.index(name)] = value
    return row


def write(folder, values=lambda step: {}, steps=range(EVERY, 201, EVERY), shape=None, findings=()):
    shape = shape or layers()
    writer = RoutingWriter(folder, shape, steps[0] - EVERY)
    for step in steps:
        writer.append(interval(shape, step, **values(step)), [found for found in findings if found.step == step])
    return folder
