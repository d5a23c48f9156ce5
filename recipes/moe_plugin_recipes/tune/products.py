"""Compiles the candidates side by side, then checks them and times them in turn, each in a process that may die."""

import contextlib
import os
import queue
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tqdm import tqdm

from moe_plugin_kernels.candidates import LIBRARY, PRODUCTS, candidates
from moe_plugin_recipes.bench.workers import Outcome, Team, Workers
from moe_plugin_recipes.tune.target import Target
from moe_plugin_recipes.tune.worker import Task, tuning_device

WORKER = "moe_plugin_recipes.tune.worker"
_MOST_COMPILERS = 16  # Each takes a CUDA context's share of the GPU's memory.
_HOPELESS = 3  # A candidate that takes this many times as long as the best gets no further turns.


@dataclass
class Result:
    """Of one candidate for one product, or of one whole layer."""

    product: str
    candidate: str
    error: float | None = None  # relative to a wider dtype
    failed: str | None = None
    times: list[float] = field(default_factory=list)
    held_times: list[float] = field(default_factory=list)
    chosen: bool = False

    def add(self, outcome: Outcome) -> None:
        self.error, self.failed = outcome.get("error", self.error), outcome.get("failed")
        for key, times in (("ms", self.times), ("held_ms", self.held_times)):
            times += [outcome[key]] if key in outcome else []

    @property
    def ms(self) -> float | None:
        return statistics.median(self.times) if self.times and not self.failed else None

    @property
    def held_ms(self) -> float | None:
        return statistics.median(self.held_times) if self.held_times and not self.failed else None


def untried(target: Target) -> list[Result]:
    shape, device = target.shape, tuning_device()
    return [Result(product, name) for product in PRODUCTS for name in candidates(product, shape, device, target.triton)]


def compile_all(target: Target, results: list[Result], timeout: float, bar: tqdm) -> None:
    """Fills Triton's cache on disk. Only a hang counts here: another failure may come from the crowded GPU."""
    pending = [result for result in results if result.candidate not in LIBRARY]
    bar.update(len(results) - len(pending))
    if not pending:
        return
    count = min(len(pending), len(os.sched_getaffinity(0)), _MOST_COMPILERS)
    idle = queue.SimpleQueue[Workers]()

    def compile_one(result: Result) -> None:
        workers = idle.get()
        try:
            if "hung" in (outcome := workers.run(Task("compile", target, result.product, result.candidate))):
                result.add(outcome)
        finally:
            idle.put(workers)

    with contextlib.ExitStack() as stack:
        for _ in range(count):
            idle.put(stack.enter_context(Workers(WORKER, Team.of(1), timeout)))
        threads = ThreadPoolExecutor(count)
        stack.callback(threads.shutdown, cancel_futures=True)
        for _ in threads.map(compile_one, pending):
            bar.update()


def measure_all(target: Target, results: list[Result], samples: int, timeout: float, bar: tqdm) -> None:
    """A product's candidates take turns, so that a drift of the GPU's clock touches them all alike."""
    with Workers(WORKER, Team.of(1), timeout) as workers:
        for product in PRODUCTS:
            bar.set_description_str(product)
            rivals = [result for result in results if result.product == product]
            for turn in range(samples + 1):
                # After two turns, since the first may have met a GPU that was still waking up.
                best = min((min(result.times) for result in rivals if result.ms and turn > 2), default=None)
                for result in rivals:
                    if not (result.failed or (best and min(result.times) > _HOPELESS * best)):
                        result.add(workers.run(Task("time" if turn else "check", target, product, result.candidate)))
                    bar.update()


def choose(results: list[Result], beside_nccl: bool) -> dict[str, str]:
    """The fastest sound candidate of each product that has one. Beside NCCL, the idle and the held time count alike."""
    choice = {}
    for product in PRODUCTS:
        sound = [result for result in results if result.product == product and result.ms]
        held = beside_nccl and any(result.held_ms for result in sound)
        # A candidate without a held time is taken to need a second wave of tiles.
        costs = {r.candidate: r.ms + held * (r.held_ms or 2 * r.ms) for r in sound if r.ms}
        if costs:
            choice[product] = min(costs, key=costs.__getitem__)
    return choice
