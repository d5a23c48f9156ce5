"""Balancing under a captured forward and backward."""

import copy

import pytest
import torch

from moe_plugin import MoE, MoEConfig, Step


def captured(run, x):
    """On a CPU, the same warm-up and then the call itself, which rehearses the rest of the test."""
    if not x.is_cuda:
        run()
        return run
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def history(layer, windows, capture):
    step, x = Step(layer), windows[0, 0].clone()
    gradient = torch.zeros_like(layer.router.weight)

    def run():
        gradient.add_(torch.autograd.grad(layer(x).float().square().mean(), layer.router.weight)[0])

    step.begin(2)
    microbatch = captured(run, x) if capture else run
    step.end(skipped=True)
    gradient.zero_()
    states = []
    for window in windows:
        step.begin(2)
        for batch in window:
            x.copy_(batch)
            microbatch()
        states += [step.end()[""].requested, layer.router.balancer.bias.clone(), gradient.clone()]
    return states


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_warm_up_and_replay_leave_the_counts_bias_and_gradient_of_eager_steps(device):
    torch.manual_seed(0)
    config = MoEConfig(64, 32, 8, 2, 32, balance={"scope": "online_global", "coeff": 0.1}, bias={"rate": 0.01})
    layer = MoE(config).to(device, torch.bfloat16)
    windows = torch.randn(3, 2, 2, 32, 64).to(device, torch.bfloat16)
    eager, replayed = history(copy.deepcopy(layer), windows, False), history(layer, windows, True)
    assert eager[0].sum() == 2 * 2 * 32 * 2
    assert all(map(torch.equal, eager, replayed))
