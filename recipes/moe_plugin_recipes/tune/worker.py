"""What a worker does: compile, check or time one candidate of one product."""

import functools
import math
from dataclasses import dataclass
from typing import Literal

import torch

from moe_plugin_kernels.trial import Trial, uneven_routing
from moe_plugin_recipes.bench import meters
from moe_plugin_recipes.bench.held import can_hold, seconds_while_held
from moe_plugin_recipes.bench.workers import Outcome, Seat
from moe_plugin_recipes.tune.target import Target

HELD = 16  # multiprocessors, about what NCCL takes for one collective


@dataclass(frozen=True)
class Task:
    action: Literal["compile", "check", "time"]
    target: Target
    product: str
    candidate: str


def start(seat: Seat) -> None:
    torch.set_num_threads(1)  # A CPU is timed by its CPU time, in which idle threads' spinning would count.


def run(task: Task) -> Outcome:
    trial = _trial(task.target, small=task.action == "compile")
    step = functools.partial(trial.run, task.product, task.candidate)
    if task.action == "check":
        error = trial.error(task.product, task.candidate)
        if error <= trial.tolerance:
            return {"error": error}
        wrong = {"failed": f"wrong: off by {error:.1e} (limit {trial.tolerance:.0e})"}
        return wrong | ({"error": error} if math.isfinite(error) else {})
    meters.seconds(step, trial.device)  # After a restart, this makes the operands and loads the kernel.
    if task.action == "compile":
        return {}
    steps = meters.steps_in_a_sample(meters.seconds(step, trial.device), trial.device)
    outcome = {"ms": 1000 * meters.seconds(step, trial.device, steps) / steps}
    if can_hold(trial.device) and (seconds := seconds_while_held(step, steps, HELD)):
        outcome["held_ms"] = 1000 * seconds / steps
    return outcome


@functools.lru_cache(maxsize=1)
def _trial(target: Target, small: bool) -> Trial:
    """A compiled product depends on neither the rows nor the number of experts, so a `small` trial fills the cache."""
    shape, tokens = (target.shape._replace(experts=2), 256) if small else (target.shape, target.tokens)
    routes = uneven_routing(shape.experts, tokens, target.per_row)
    return Trial(shape, tuning_device(), routes, rows=None if target.triton else "torch")


def tuning_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
