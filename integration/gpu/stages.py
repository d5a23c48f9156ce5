"""What `make gpu` runs. To add a check, add a line to `GPU_TESTS`, or a `Stage` to `rounds`."""

import os
import shlex
import sys
from dataclasses import dataclass

# The most telling tests, as arguments of pytest. Of them, those marked `gpu` run.
GPU_TESTS = (
    "integration/megatron/test_stock_layer.py",
    "integration/megatron/test_balancing.py",
    "integration/megatron/test_checkpoints.py",
    "integration/megatron/test_transformer_engine.py",
    "integration/launch/test_flags.py",
    "integration/core/test_costs.py",
    "integration/core/test_dispatchers.py::test_other_shapes_and_settings",
    "integration/megatron/test_lending.py",
    "integration/bench/test_held.py",
    "tests/core/test_cuda_graph.py",
    "tests/core/test_repeats.py",
)
# On a GPU, most of a kernel test's time is compiling, so only `--full` runs them all.
KERNEL_TESTS = (
    "tests/kernels/test_candidates.py",
    "tests/kernels/test_at_scale.py",
    "tests/kernels/test_pieces.py",
    "tests/kernels/test_rows.py",
    "tests/kernels/test_add_loss.py",
    "tests/kernels/test_route.py::test_a_full_microbatch_is_right_and_repeats_bitwise",
)
# `olmo-small` at a size that Triton's interpreter can train.
TOY = (
    "model.layers=1 model.hidden_size=32 model.heads=2 model.sequence_length=32 moe.num_experts=6 moe.top_k=2 "
    "moe.expert_width=16 moe.shared_width=16 train.global_batch=2 train.micro_batch=2 "
    "train.precision=fp32 train.lr=0.02 train.validation_batches=1"
)


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float  # its time limit
    command: str  # the words after `python -m`

    @property
    def arguments(self):
        return [sys.executable, "-m", *shlex.split(self.command)]


PLUGIN, PYTEST = "moe_plugin_recipes", "pytest -q -rfE --tb=short"
_HUGE = "2_to_the_31"  # These tests need the whole GPU.
_BENCH = f"{PLUGIN} bench --main-grad --peers moe-plugin-grouped_mm megatron-cutlass"


def toy_rounds():
    """The same commands, so small that their times mean nothing and they can share the machine."""
    return [
        [
            Stage("doctor", 300, f"{PLUGIN} doctor"),
            Stage("kernel-tests", 300, f"{PYTEST} tests/kernels/test_at_scale.py -k small"),
            Stage("tune-olmo-small", 300, f"{PLUGIN} tune olmo-small {TOY} --samples 1"),
        ],
        [
            Stage("learning", 300, f"integration.gpu.learning --steps 8 --least-gain 1 {TOY}"),
            Stage("bench", 300, f"{_BENCH} --shape 32,16,16,6,2 --tokens 64 --routing skewed --dtype fp32 --samples 1"),
        ],
    ]


def rounds(full):
    """The stages of one round run side by side. One that takes times has a round, and so the GPU, to itself."""
    workers = max(1, min(len(os.sched_getaffinity(0)), 16) // 2)
    small = f"{PYTEST} -n {workers} -k 'not {_HUGE}'"
    # The longest limits of the rounds add up to under ten minutes.
    quick = [
        [
            Stage("doctor", 140, f"{PLUGIN} doctor"),
            Stage("kernel-tests", 140, f"{small} -m 'not slow' {' '.join(KERNEL_TESTS)}"),
            Stage("gpu-tests", 140, f"{PYTEST} -n {workers} -m gpu {' '.join(GPU_TESTS)}"),
        ],
        [Stage("tune-olmo-small", 120, f"{PLUGIN} tune olmo-small")],
        [Stage("learning", 110, "integration.gpu.learning --steps 60 --least-gain 2")],
        [Stage("tune-fine", 120, f"{PLUGIN} tune --shape fine")],
        [Stage("bench", 95, f"{_BENCH} --shape fine --samples 5 --time-limit 80")],
    ]
    further = [
        [
            Stage("all-kernel-tests", 900, f"{small} tests/kernels --ignore tests/kernels/test_compile.py"),
            Stage("all-gpu-tests", 900, f"{small} -m gpu --ignore tests/kernels"),
        ],
        [Stage("large-tensors", 300, f"{PYTEST} tests/kernels -k {_HUGE}")],
        [Stage("tune-all-shapes", 1200, f"{PLUGIN} tune --shape olmo fine finest --main-grad both")],
        [Stage("bench-suite", 1300, f"{PLUGIN} bench --suite --time-limit 1200")],
    ]
    return quick + further * full
