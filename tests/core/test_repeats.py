"""The whole layer, step after step. The CPU cases rehearse those that only a GPU can fail."""

import contextlib

import pytest
import torch

from moe_plugin import MoE, MoEConfig, Step
from moe_plugin.diagnostics import Monitor

each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def problem(device):
    tokens, hidden = (4096, 512) if device == "cuda" else (32, 16)
    torch.manual_seed(0)
    capacity = {"policy": "expert", "factor": 1.0, "max_tokens": tokens}
    config = MoEConfig(hidden, 32, 32, 8, 32, balance={"coeff": 0.1}, bias={"rate": 0.01}, capacity=capacity)
    x = torch.randn(2, tokens // 2, hidden).to(device, torch.bfloat16).requires_grad_()
    return MoE(config).to(device, torch.bfloat16), x


@each_device
def test_fifty_passes_at_top_8_give_the_same_bits(device):
    layer, x = problem(device)
    Step(layer).begin(50)

    def run():
        y = layer(x)
        return y, *torch.autograd.grad(y, [x, *layer.parameters()], x.detach())

    first = run()
    assert all(tensor.any() for tensor in first)
    for _ in range(49):
        assert all(map(torch.equal, run(), first))


@contextlib.contextmanager
def no_host_wait(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@each_device
def test_three_monitored_steps_never_wait_for_the_device(device, tmp_path):
    layer, x = problem(device)
    step, monitor = Step(layer), Monitor(tmp_path, every=5)
    monitor.attach(layer)

    def train(number):
        step.begin()
        loss = layer(x).float().square().mean()
        loss.backward()
        step.end()
        return monitor.end_step(number, loss)

    train(1)  # Compiles the kernels and opens the files.
    with no_host_wait(device):
        assert [train(number) for number in (2, 3, 4)] == [None] * 3
    assert train(5).scalars()
