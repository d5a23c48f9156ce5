"""What the compiler makes of the real launches. `compile_kernels.py` holds further cases, to run by hand."""

import json
import os
import subprocess
import sys
from pathlib import Path

from moe_plugin_kernels.triton_ops.launch import HOPPER

CASES = ["bf16", "fp16", "fp32"]
# A Hopper multiprocessor. Each program also pays 1 KiB of shared memory to the system.
SHARED_BYTES, REGISTERS = 228 * 1024, 65536


def compile_all():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")
    result = subprocess.run([sys.executable, script, *CASES], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_sm90_compile():
    """One test, so that parallel test workers do not each compile everything."""
    kernels = compile_all()
    movers = {"schedule", "gather_rows", "sum_rows", "pull_rows", "sum_partials", "zero_unused"}
    assert {k["kernel"] for k in kernels} == movers | set(HOPPER)
    for case in CASES:
        assert {k["kernel"] for k in kernels if k["case"] == case} >= set(HOPPER)

    for k in kernels:
        assert not k["recompiled"], k
        assert k["spilled"] == 0 and k["scratch"] == 0 and not k["atomics"], k
        if k["kernel"] in movers:
            assert k["wide_loads"] or k["kernel"] not in ("gather_rows", "sum_rows"), k
        elif k["case"] == "fp32":
            assert not k["tf32"] and k["shared"] <= 64 * 1024, k
        else:
            resident = HOPPER[k["kernel"]].resident
            assert resident * (k["shared"] + 1024) <= SHARED_BYTES, k
            assert resident * k["threads"] * k["registers"] <= REGISTERS, k
            assert k["wgmma"] and k["wgmma_overlaps"] and k["tma_loads"], k
            assert k["async_copies"] or k["kernel"] != "gate_up", k
    for case in CASES:
        assert any(k["wide_loads"] for k in kernels if (k["case"], k["kernel"]) == (case, "pull_rows"))
