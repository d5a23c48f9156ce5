"""The kernel that holds multiprocessors while a product is timed."""

import os
import subprocess
import sys

import pytest
import torch

from moe_plugin_recipes.bench.held import can_hold, seconds_while_held

holds = pytest.mark.skipif(
    not (torch.cuda.is_available() and can_hold(torch.device("cuda"))), reason="needs a large GPU"
)

COMPILE = """
import sys, triton
from triton.backends.compiler import GPUTarget
from moe_plugin_recipes.bench.held import hold
signature = {"stop": "*i32", "places": "*i32", "never": "*fp16"}
source = triton.compiler.ASTSource(hold, signature)
kernel = triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32), {"num_warps": 16})
assert kernel.asm["ptx"].count("ld.volatile.global") >= 2 and kernel.asm["ptx"].count("globaltimer") >= 2
print(kernel.metadata.shared)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("card", "kibibytes"), [(80, 163), (90, 227), (100, 227)])
def test_it_takes_over_half_of_the_shared_memory(card, kibibytes):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    shared = int(subprocess.check_output([sys.executable, "-c", COMPILE, str(card)], env=environment))
    assert kibibytes / 2 < shared / 1024 <= kibibytes


@pytest.mark.gpu
@holds
def test_work_runs_while_sixteen_multiprocessors_are_held():
    total = torch.zeros(1024, device="cuda").add_(1)
    assert seconds_while_held(lambda: total.add_(1), 10, 16) is not None
    assert total.eq(11).all()


@pytest.mark.gpu
@holds
def test_work_that_waits_for_the_holder_ends_without_a_time():
    assert seconds_while_held(torch.cuda.synchronize, 1, 16) is None
