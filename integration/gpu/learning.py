"""Trains `olmo-small` on real text twice, side by side: with the Triton kernels and without. Both must learn alike."""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

PATHS = {"triton": ["moe.experts=triton"], "torch": ["moe.experts=torch", "moe.triton=false"]}
# Of the loss. Rounding flips a near-tie sooner or later, and right runs then drift apart.
FIRST_STEPS, FIRST_LIMITS, LATER_LIMIT = 4, {"bf16": 2**-7, "fp32": 1e-4}, 0.03


def faults(triton, torch, precision, least_gain):
    """Each curve holds the steps' losses, and then the held-out loss."""
    found = []
    for step, (ours, theirs) in enumerate(zip(triton, torch, strict=True), 1):
        limit = FIRST_LIMITS[precision] if step <= FIRST_STEPS else LATER_LIMIT
        if not math.isclose(ours, theirs, rel_tol=limit):
            found.append(f"the curves part at point {step}: {ours:.5f} and {theirs:.5f} (limit {limit:.1e})")
            break
    if not triton[0] - triton[-1] >= least_gain:
        found.append(f"the loss fell by {triton[0] - triton[-1]:.2f} nats, and should by at least {least_gain}")
    return found


def train(folder, overrides):
    common = [sys.executable, "-m", "moe_plugin_recipes", "train", "olmo-small", "log.progress=false", *overrides]
    runs = {name: subprocess.Popen([*common, *keys, f"run_dir={folder / name}"]) for name, keys in PATHS.items()}
    if failed := [name for name, run in runs.items() if run.wait()]:
        sys.exit(f"Training failed on {' and '.join(failed)}.")
    for name in PATHS:
        steps = [json.loads(line) for line in (folder / name / "metrics.jsonl").read_text().splitlines()]
        yield [step["loss"] for step in steps] + [steps[-1]["val_loss"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--least-gain", type=float, required=True, help="nats, from the first step to held-out text")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    overrides = [f"train.steps={arguments.steps}", "train.tune=false", "log.tensorboard=false", *arguments.overrides]
    with tempfile.TemporaryDirectory() as folder:
        triton, torch = train(Path(folder), overrides)
        print("Kernels:", json.loads(Path(folder, "triton/kernels.json").read_text())["kernels"])
    print(f"{'step':>8} {'triton':>8} {'torch':>8}")
    for step, losses in enumerate(zip(triton, torch, strict=True), 1):
        if step <= FIRST_STEPS or step % 5 == 0 or step >= arguments.steps:
            print(f"{step if step <= arguments.steps else 'held-out':>8}", *(f"{loss:8.4f}" for loss in losses))
    precision = "fp32" if "train.precision=fp32" in overrides else "bf16"
    sys.exit("; ".join(faults(triton, torch, precision, arguments.least_gain)) or None)


if __name__ == "__main__":
    main()
