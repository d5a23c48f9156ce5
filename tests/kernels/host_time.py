"""The host's time for a layer's forward and backward on Hopper's Triton path, with the launches stubbed.

    python tests/kernels/host_time.py

Each launch takes its usual way through Triton; only compiling and the driver are left out. The tensors are tiny, so
torch's operations cost little more than their dispatch. To compare commits, run it with each on PYTHONPATH.
"""

import time
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from moe_plugin import MoE, MoEConfig, Step
from moe_plugin.dispatch import Work
from moe_plugin_kernels import sort_slots
from moe_plugin_kernels.triton_ops import launch


def stub_kernel(run):
    kernel = object.__new__(CompiledKernel)
    vars(kernel).update(name="", src=None, module=0, _module_pid=None, function=0, packed_metadata=None, _run=run)
    return kernel


def stub_launches():
    def nothing(*arguments):
        return None

    kernel = stub_kernel(nothing)
    target, hopper = GPUTarget("cuda", 90, 32), launch.Hardware(hopper=True, multiprocessors=132)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=nothing, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    JITFunction._do_compile = lambda self, key, _, device, *rest: self.device_caches[device][0].setdefault(key, kernel)
    launch.hardware = lambda device: hopper
    triton.knobs.runtime.interpret = True  # Only so that CPU tensors are accepted: the kernels are already defined.


def least_microseconds(function):
    times = []
    for _ in range(1000):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return round(1e6 * min(times))


if __name__ == "__main__":
    torch.set_num_threads(1)
    stub_launches()
    balancing = {"balance": {"coeff": 0.01}, "z_loss_coeff": 0.001, "bias": {"rate": 0.001}}
    layer = MoE(MoEConfig(32, 16, 8, 4, 16, experts="triton", **balancing)).bfloat16()
    x = torch.zeros(8, 32, dtype=torch.bfloat16, requires_grad=True)
    work = Work(x, torch.ones(8, 4, requires_grad=True), sort_slots(torch.zeros(8, 4, dtype=torch.long), 8))
    Step(layer).begin(1000)
    print("layer", least_microseconds(lambda: layer(x).backward(x.detach())), "µs")
    print("experts", least_microseconds(lambda: layer.experts(work).backward(x.detach())), "µs")
