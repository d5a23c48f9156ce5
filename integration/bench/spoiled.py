"""The tuner's worker, with some candidates spoiled as a bad kernel would be."""

import os
import time

import torch

from moe_plugin_kernels.trial import Trial
from moe_plugin_recipes.tune.worker import run, start  # noqa: F401

_sound = Trial.run


def _spoiled(self, product, candidate):
    if candidate == "hangs":
        time.sleep(600)
    results = _sound(self, product, candidate)
    if (product, candidate) == ("gate_up", "grouped_mm"):
        os._exit(7)
    if (product, candidate) == ("down", "torch"):
        results = [1.001 * result for result in results]
    if (product, candidate) == ("w1_grad", "grouped_mm"):
        results[0].view(-1)[0] = torch.nan
    if (product, candidate) == ("w2_grad", "torch"):
        torch.randn(1000, 1000)  # right, but slow
    return results


Trial.run = _spoiled
