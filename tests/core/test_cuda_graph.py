"""Balancing under a captured forward and backward. On a CPU, a `Tape` of the Triton path stands for the graph."""

import copy
from unittest import mock

import pytest
import torch

from moe_plugin import ConfigError, MoE, MoEConfig, Step
from moe_plugin.balancing import balancer
from moe_plugin.diagnostics import Monitor
from tests.core.tape import Tape

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is on only without a GPU")
each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def captured(run, x):
    if not x.is_cuda:
        with mock.patch.object(balancer, "capturing", lambda state: True):
            return Tape().record(run).replay
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def history(layer, windows, capture):
    """Each step has its own number, coefficients, loss scale and number of microbatches."""
    step, x = Step(layer), windows[0][0].clone()
    gradient = torch.zeros_like(layer.router.weight)

    def run():
        gradient.add_(torch.autograd.grad(layer(x).float().square().mean(), layer.router.weight)[0])

    def begin(window, **options):
        step.begin(len(window), **options)
        if step.needs_prepass:
            with step.prepass():
                for batch in window:
                    layer(batch)

    begin(windows[0])
    microbatch = captured(run, x) if capture else run
    step.end(skipped=True)
    gradient.zero_()
    states = []
    for number, window in enumerate(windows[1:], 1):
        begin(window, number=2 * number, loss_scale=torch.full((1,), 4.0, device=x.device) if number % 2 else 0.5)
        for batch in window:
            x.copy_(batch)
            microbatch()
        report = step.end()[""]
        states += [report.requested, *report.losses.values(), layer.router.balancer.bias.clone(), gradient.clone()]
    return states


def make(device, **options):
    torch.manual_seed(0)
    balance = {"scope": "online_global", "coeff": [[0, 0], [9, 1]], "extra": [{"scope": "exact_global", "coeff": 0.3}]}
    schedules = {"balance": balance, "z_loss_coeff": [[0, 0.1], [9, 0]], "bias": {"rate": [[0, 0.1], [9, 0]]}}
    layer = MoE(MoEConfig(32, 16, 4, 2, 16, experts="triton", **schedules | options))
    return layer.to(device, torch.float32 if device == "cpu" else torch.bfloat16)


@each_device
@pytest.mark.parametrize(
    "options", [{}, pytest.param({"score": "sqrtsoftplus", "bias": {"controller": "quantile"}}, marks=pytest.mark.slow)]
)
def test_replay_leaves_the_counts_losses_bias_and_gradient_of_eager_steps(device, options):
    layer = make(device, **options)
    windows = [torch.randn(microbatches, 2, 8, 32).to(layer.router.weight) for microbatches in (2, 2, 1)]
    eager, replayed = history(copy.deepcopy(layer), windows, False), history(layer, windows, True)
    assert eager[0].sum() == 2 * 2 * 8 * 2
    for ours, theirs in zip(replayed, eager, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@each_device
def test_a_monitor_counts_replays_as_it_counts_eager_steps(device, tmp_path):
    def metrics(capture):
        layer = make(device)
        x = torch.randn(2, 8, 32).to(layer.router.weight)
        step, monitor = Step(layer), Monitor(tmp_path / str(capture), every=1)
        monitor.attach(layer)

        def run():
            torch.autograd.grad(layer(x).float().square().mean(), layer.router.weight)

        step.begin()
        run()
        microbatch = captured(run, x) if capture else run
        step.end(skipped=True)
        monitor.end_step(1)
        step.begin()
        x.neg_()
        microbatch()
        step.end()
        interval = monitor.end_step(2)
        names = ("requested", "soft_mass", "requested_by_place", "imbalance", "centred_product", "margin", "losses")
        return [torch.tensor(interval[name]) for name in names] + [torch.tensor(interval["samples"]["kept"].copy())]

    eager, replayed = metrics(False), metrics(True)
    assert eager[0].sum() == 2 * 8 * 2
    torch.testing.assert_close(replayed, eager, equal_nan=True)


def test_a_capture_without_a_warm_up_is_refused():
    layer = MoE(MoEConfig(8, 4, 4, 2))
    with mock.patch.object(balancer, "capturing", lambda state: True), pytest.raises(ConfigError, match="warm it up"):
        layer(torch.ones(3, 8)).sum().backward()
