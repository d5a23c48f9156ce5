"""What the compiler makes of the real launches."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from moe_plugin_kernels.triton_ops.tilings import HOPPER

ROUTER = {"route", "add_partials", "route_backward", "add_loss", "count_slots", "scan_counts", "place_slots"}
MOVERS = {"schedule", "gather_rows", "sum_rows", "pull_rows", "sum_partials", "zero_unused", "activate"}
LENDING = {"plan_loans", "move_matrices", "clear_matrices"}
ROUTER_ALONE = {"route", "add_partials", "route_backward", "count_needed_biases"}
# A Hopper multiprocessor. Each program also pays 1 KiB of shared memory to the system.
SHARED_BYTES, REGISTERS = 228 * 1024, 65536


def compile_case(case):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")
    result = subprocess.run([sys.executable, script, case], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    needed = {"lending": LENDING, "router": ROUTER_ALONE}.get(case.partition("-")[0], ROUTER | set(HOPPER))
    assert needed <= {k["kernel"] for k in kernels} <= needed | MOVERS
    for k in kernels:
        assert not k["recompiled"], k
        assert k["scratch"] == 0 and k["atomics"] == (k["kernel"] == "count_needed_biases"), k
        assert k["spilled"] == 0, k
        assert k["tma_loads"] or k["shared"] <= 64 * 1024, k
    return kernels


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(
    "case",
    [
        "bf16",
        *slow("bf16-fine", "bf16-finest", "fp16", "bf16-ragged-edges", "bf16-widest"),
        *slow("bf16-paired", "bf16-wide", "bf16-separate"),
        *slow("bf16-geglu", "bf16-squared-relu", "bf16-clamped", "bf16-situ", "bf16-gpt-oss"),
        *slow("bf16-gpt-oss-as-stored", "bf16-gpt-oss-lent", "bf16-interleaved"),
        *slow("bf16-transposed", "bf16-transposed-biases"),
    ],
)
def test_hopper(case):
    kernels = compile_case(case)
    for k in kernels:
        if k["kernel"] in HOPPER:
            resident = 256 // k["threads"]  # Tilings of four warps count on two programs a multiprocessor.
            assert resident * (k["shared"] + 1024) <= SHARED_BYTES, k
            assert resident * k["threads"] * k["registers"] <= REGISTERS, k
            assert k["wgmma"] and k["wgmma_overlaps"] and k["tma_loads"], k
            assert k["async_copies"] or k["kernel"] != "gate_up", k
            assert k["prefetches"] == (k["kernel"] == "down_backward" and case != "fp16"), k
    if case != "bf16-ragged-edges":
        assert all(k["wide_loads"] for k in kernels if k["kernel"] in ("gather_rows", "sum_rows", "activate"))
        assert any(k["wide_loads"] for k in kernels if k["kernel"] == "pull_rows")


@pytest.mark.parametrize(
    "case",
    [
        *slow("fp32", "tf32", "bf16-unaligned", "bf16-ampere", "bf16-ampere-large", "bf16-ada", "bf16-blackwell"),
        *slow("fp32-gpt-oss", "bf16-gpt-oss-ampere", "bf16-gpt-oss-blackwell", "bf16-geglu-blackwell"),
    ],
)
def test_portable(case):
    for k in compile_case(case):
        assert not k["tma_loads"], k
        if k["kernel"] in HOPPER:
            assert k["tensor_cores"] == (not case.startswith("fp32")) and k["tf32"] == (case == "tf32"), k


@pytest.mark.parametrize("case", slow("router", "router-groups", "router-widest", "router-narrow", "router-sigmoid"))
def test_router(case):
    assert sum(k["kernel"] == "count_needed_biases" for k in compile_case(case)) == 2


@pytest.mark.parametrize("case", slow("lending", "lending-widest"))
def test_lending(case):
    moves = [k for k in compile_case(case) if k["kernel"] == "move_matrices"]
    assert len(moves) == 2 and (case != "lending" or all(k["wide_loads"] for k in moves))
