"""Measures what the monitor adds to a layer's step, as a ratio within one run: `make monitor-cost`."""

import argparse
import copy
import statistics
import tempfile
import time

import torch

from moe_plugin import MoE, MoEConfig, Step
from moe_plugin.diagnostics import Monitor

EVERY = 10
# hidden size, expert width, experts, top-K, shared width; tokens in a microbatch; microbatches in a step
SHAPES = {
    "tiny": ((96, 96, 8, 2, 48), 512, 4),
    "small": ((256, 256, 32, 4, 256), 1024, 1),
    "large": ((2560, 2560, 48, 4, 1280), 8192, 4),  # for a GPU
}


def step_seconds(moe, window, monitor, number):
    # On a CPU, this thread's own time is the measure that other jobs disturb least.
    clock = time.perf_counter if window.is_cuda else time.thread_time
    start, step = clock(), Step(moe)
    step.begin(len(window))
    for x in window:
        moe(x.requires_grad_()).float().square().mean().backward()
    step.end()
    if monitor:
        monitor.end_step(number)
    if window.is_cuda:
        torch.cuda.synchronize()
    return clock() - start


def ratios(shape, rounds):
    """Watched over plain, for each of `rounds` whole logging intervals. The two take turns step by step."""
    sizes, tokens, microbatches = SHAPES[shape]
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    plain = MoE(MoEConfig(*sizes, balance={"coeff": 0.01})).to(device, dtype)
    watched, window = copy.deepcopy(plain), torch.randn(microbatches, tokens, sizes[0], device=device, dtype=dtype)
    with tempfile.TemporaryDirectory() as folder:
        monitor = Monitor(folder, every=EVERY)
        monitor.attach(watched)
        for interval in range(rounds + 1):
            spent = [0.0, 0.0]
            for number in range(interval * EVERY + 1, (interval + 1) * EVERY + 1):
                for which in (number % 2, 1 - number % 2):
                    spent[which] += step_seconds(*((plain, window, None), (watched, window, monitor))[which], number)
            if interval:  # The first warms up.
                yield spent[1] / spent[0], spent[0] / EVERY


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["tiny", "small"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for shape in arguments.shapes:
        each, seconds = zip(*ratios(shape, arguments.rounds), strict=True)
        spread, step = f"{min(each):.3f} to {max(each):.3f}", 1000 * statistics.median(seconds)
        print(f"{shape}: {statistics.median(each):.3f} ({spread}) times a plain step of {step:.0f} ms", flush=True)


if __name__ == "__main__":
    main()
