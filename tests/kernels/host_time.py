"""The host's time for a layer's forward and backward on Hopper's Triton path, with the launches stubbed.

    python tests/kernels/host_time.py [OTHER_CHECKOUT]

Each launch takes its usual way through Triton; only compiling and the driver are left out. The tensors are tiny, so
torch's operations cost little more than their dispatch. Each checkout has a process of its own, and they take turns.
"""

import logging
import os
import sys
import timeit
from pathlib import Path
from subprocess import PIPE, Popen
from types import SimpleNamespace

import torch
import torch.distributed as dist
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from moe_plugin import MoE, MoEConfig, Step
from moe_plugin.dispatch import Work
from moe_plugin_kernels import sort_slots
from moe_plugin_kernels.triton_ops import launch

BALANCING = {"balance": {"coeff": 0.01}, "z_loss_coeff": 0.001, "bias": {"rate": 0.001}}
ROUNDS, STEPS = 50, 20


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


def plain_layer():
    layer = MoE(MoEConfig(32, 16, 8, 4, 16, experts="triton", **BALANCING)).bfloat16()
    x = torch.zeros(8, 32, dtype=torch.bfloat16, requires_grad=True)
    Step(layer).begin(1000)
    return lambda: layer(x).backward(x.detach())


def experts_alone():
    experts = MoE(MoEConfig(32, 16, 8, 4, 16, experts="triton")).bfloat16().experts
    x = torch.zeros(8, 32, dtype=torch.bfloat16, requires_grad=True)
    work = Work(x, torch.ones(8, 4, requires_grad=True), sort_slots(torch.zeros(8, 4, dtype=torch.long), 8))
    return lambda: experts(work).backward(x.detach())


def megatron_layer(experts):
    """Under Megatron's DDP, which has a hook for each parameter."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    from integration.megatron import models

    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        models.start()
    sizes = {"hidden_size": 32, "moe_ffn_hidden_size": 16, "moe_shared_expert_intermediate_size": 16}
    routing = {"num_moe_experts": experts, "moe_router_topk": 4}
    config = models.megatron_config(**sizes, **routing, bf16=True, params_dtype=torch.bfloat16)
    layer = models.moe_layer(config, MoEConfig(32, 16, experts, 4, 16, experts="triton", **BALANCING))
    wrapped = DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), layer)
    x = torch.zeros(8, 1, 32, dtype=torch.bfloat16, requires_grad=True)
    Step(layer).begin(1000)
    return lambda: wrapped(x)[0].backward(x.detach())


CASES = {
    "MoE": plain_layer,
    "its routed experts": experts_alone,
    "Megatron, 8 local experts": lambda: megatron_layer(8),
    "Megatron, 64 local experts": lambda: megatron_layer(64),
}


def serve():
    """Answers each case's name with the least time of some steps."""
    torch.set_num_threads(1)
    logging.disable()
    stub_launches()
    steps = {name: build() for name, build in CASES.items()}
    for line in sys.stdin:
        print(min(timeit.repeat(steps[line.strip()], number=1, repeat=STEPS)), flush=True)


def compare(checkouts):
    command, pipes = (
        [sys.executable, "-W", "ignore", __file__, "--serve"],
        {"stdin": PIPE, "stdout": PIPE, "text": True},
    )
    paths = [f"{checkout}{os.pathsep}{checkout / 'kernels'}" for checkout in checkouts]
    workers = [Popen(command, env=os.environ | {"PYTHONPATH": path}, **pipes) for path in paths]

    def ask(worker, name):
        print(name, file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    for name in CASES:
        rounds = [[ask(worker, name) for worker in workers] for _ in range(ROUNDS)]
        ours, *others = (1e6 * min(times) for times in zip(*rounds, strict=True))
        print(f"{name}: {ours:.0f} µs", *(f"{ours / other:.2f} of {other:.0f} µs" for other in others), sep=", ")
    for worker in workers:
        worker.communicate()


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        serve()
    else:
        compare([Path(__file__).resolve().parents[2], *(Path(name).resolve(strict=True) for name in sys.argv[1:])])
