"""Checks that a direct launch hands the driver what Triton's own way would, and prints how many of all were direct.

It runs without the interpreter, and so in a process of its own. Each of Triton's cache keys stands for a kernel.
"""

import itertools
import sys

import torch
import triton
from triton.runtime.jit import JITFunction

from moe_plugin import MoE, MoEConfig, Step
from moe_plugin_kernels.triton_ops import launch
from tests.kernels.host_time import stub_kernel, stub_launches

launched, compared, hooked = [], [], []


def compile_nothing(function, key, _, device, *rest):
    def run(*arguments):
        launched.append((function.fn, key, arguments[:6], arguments[9:]))
        hooked.append(arguments[7] is triton.knobs.runtime.launch_enter_hook)

    return function.device_caches[device][0].setdefault(key, stub_kernel(run))


def launch_both_ways(frame, event, _):
    """After each of our launches, repeat it through Triton."""
    if event == "return" and frame.f_code is launch.Launcher.__call__.__code__:
        given = frame.f_locals
        launcher = given["self"]
        launcher.kernel[given["grid"]](*given["arguments"], **launcher.constants)
        (*ours, our_arguments), (*theirs, their_arguments) = launched[-2:]
        assert ours == theirs
        assert all(a is b or a == b for a, b in zip(our_arguments, their_arguments, strict=True))
        compared.append("stream" in given)


if __name__ == "__main__":
    stub_launches()
    JITFunction._do_compile = compile_nothing
    sys.setprofile(launch_both_ways)
    for dtype, hidden in ((torch.bfloat16, 32), (torch.float16, 32), (torch.float32, 32), (torch.bfloat16, 20)):
        layer = MoE(MoEConfig(hidden, 16, 8, 4, 16, experts="triton", balance={"coeff": 0.01}, z_loss_coeff=0.1)).to(
            dtype
        )
        Step(layer).begin()
        for tokens, shift in itertools.product((1, 16, 17), (0, 1)):
            x = torch.zeros(tokens * hidden + shift, dtype=dtype)[shift:].view(tokens, hidden).requires_grad_()
            layer(x).backward(x.detach())
    sys.setprofile(None)
    # A profiler's hook is handed to every launch.
    triton.knobs.runtime.launch_enter_hook.add(print)
    launched.clear(), hooked.clear()
    layer(x).backward(x.detach())
    assert launched and all(hooked)
    print(sum(compared), len(compared))
