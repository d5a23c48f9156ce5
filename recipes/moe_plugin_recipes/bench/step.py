"""What a worker does for `--step`: check, weigh and time whole training steps, with the monitor and without."""

import contextlib
import functools
import gc
import math
import statistics
import tempfile
from typing import TYPE_CHECKING

import numpy as np
import torch

from moe_plugin.diagnostics.files import read_routing
from moe_plugin_recipes.bench import measure, meters
from moe_plugin_recipes.bench.plan import STOCK, Job, StepCase
from moe_plugin_recipes.bench.workers import Outcome
from moe_plugin_recipes.data import open_corpus

if TYPE_CHECKING:
    from moe_plugin_recipes.bench.training import Training

Trace = list[dict[str, float]]  # each checked step's loss and gradient norms

# Rounding flips a near-tie sooner or later, and right runs then part. The second step shows the first one's update.
CHECKED_STEPS = 2
# Of the loss, and of a gradient's norm. In bf16, Megatron rounds its logits, and so selects some other routes.
TOLERANCES = {"fp32": (1e-4, 5e-3), "bf16": (1e-2, 1e-1)}

_traces: dict[StepCase, Trace] = {}


start = measure.start


def run(job: Job) -> Outcome:
    from moe_plugin_recipes.bench.training import Training

    case, device = job.case, measure.device_of(job.settings)
    assert isinstance(case, StepCase)
    recipe, stock = case.recipe, StepCase(case.source, case.recipe, STOCK)
    corpus = open_corpus(recipe.data, recipe.model.sequence_length)

    def traced(which: StepCase) -> Training:
        training = Training(recipe, corpus, device, stock=which == stock)
        _traces[which] = [training.traced_step() for _ in range(CHECKED_STEPS)]
        return training

    if case != stock and stock not in _traces:
        traced(stock)
    gc.collect()  # The last model has reference cycles.
    with meters.peak(device) as memory:
        plain = traced(case)
    error, fault = disagreement(_traces[case], _traces[stock], recipe.train.precision)
    if fault:
        return {"failed": f"wrong: {fault}"}
    outcome = {"variant": plain.variant, "error": None if case == stock else error, "vocabulary": corpus.vocab_size}
    return outcome | memory | _timed(plain, traced(case), case, job.settings.samples, device) | measure.platform_of()


def disagreement(found: Trace, expected: Trace, precision: str) -> tuple[float, str | None]:
    """The largest relative difference, and the first that is over its limit."""
    worst = 0.0
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True), 1):
        for name, value in ours.items():
            error = abs(value - theirs[name]) / theirs[name] if theirs[name] else math.inf
            if not error <= TOLERANCES[precision][name != "loss"]:  # NaN fails too.
                return error, f"step {number}'s {name} is {value:.5g}, and Megatron's {theirs[name]:.5g}"
            worst = max(worst, error)
    return worst, None


def _timed(plain: "Training", watched: "Training", case: StepCase, samples: int, device: torch.device) -> Outcome:
    """A sample is one logging interval. The twins take turns step by step, so that both meet the same machine."""
    from moe_plugin.megatron import RoutingWatch

    recipe, every = case.recipe, case.recipe.monitor.every
    seconds = np.zeros((samples + 1, every, 2))  # The first interval warms up.
    with tempfile.TemporaryDirectory() as folder:
        watch = RoutingWatch(folder, every=every, sampled_layers=recipe.monitor.sampled_layers)
        with contextlib.closing(watch):
            watch.attach(watched.model)
            gc.freeze()  # A full collection would walk both models, in the time of whichever is running.
            for number, spent in enumerate(seconds.reshape(-1, 2)):
                for twin in (number % 2, 1 - number % 2):
                    training = (plain, watched)[twin]
                    spent[twin] = meters.seconds(functools.partial(training.step, training.next_batch()), device)
        gc.unfreeze()
        imbalance = float(read_routing(folder)["imbalance"][1:].mean())
    times, first = 1000 * seconds[1:, :, 0].mean(1), CHECKED_STEPS + every + 1
    # A mean, since a median would leave out the steps that end an interval.
    shares = np.diff(seconds[1:]).ravel() / seconds[1:, :, 0].mean()
    tokens = recipe.train.global_batch * recipe.model.sequence_length
    return meters.spread("ms", times.tolist()) | {
        "monitor_share": float(shares.mean()),
        "monitor_share_error": float(shares.std(ddof=1) / math.sqrt(len(shares))) if len(shares) > 1 else None,
        "tokens": tokens,
        "tokens_per_s": 1000 * tokens / statistics.median(times),
        "routing": f"steps {first} to {first + samples * every - 1}",
        "imbalance": imbalance,
    }
