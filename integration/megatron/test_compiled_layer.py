"""Compiled MoE layers under Megatron's own schedule and DDP, which gives the experts a `main_grad`."""

import warnings

import pytest
import torch

from integration.megatron.models import start
from integration.megatron.parity import Trial, balanced, plugin_config
from integration.megatron.training import make_batch
from integration.ranks import run_ranks


def two_steps(compiler, expert, fullgraph):
    start(expert=expert)
    torch.compiler.set_stance("default")
    if fullgraph:  # Megatron's shared expert warns at each call, which would break the graph.
        warnings.warn = lambda *arguments, **options: None
    options = plugin_config(balance=balanced("online_global", "instance"), z_loss_coeff=0.05, bias={"rate": 0.01})
    trial = Trial(options, attention=False, overlap=True, loss_scale=8.0)
    for layer in trial.chunks[0].decoder.layers:
        layer.mlp.compile(backend=compiler, fullgraph=fullgraph)
    trial.check_step(make_batch(2, padded=True))
    with torch.compiler.set_stance("fail_on_recompile"):
        trial.check_step(make_batch(3, padded=True, seed=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "ranks", "fullgraph"),
    [("aot_eager", 1, True), ("aot_eager", 2, True), ("aot_eager", 1, False), ("inductor", 1, True)],
)
def test_compiled_layers_equal_the_oracle(compiler, ranks, fullgraph):
    run_ranks(ranks, two_steps, compiler, ranks, fullgraph)
