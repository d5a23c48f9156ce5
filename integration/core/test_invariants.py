"""What must hold across ranks whatever the equations say."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from integration.ranks import run_ranks
from moe_plugin import Step
from tests import oracle
from tests.compare import assert_close
from tests.core.reference import BIAS, expected_layer, make_layer, randn, wide_weights


def gradients_on_one_sequence():
    """Every rank and microbatch gets the same sequence, so every balance batch has the same statistics."""
    x, gradients = randn(1, 24, 12), {}
    for scope in oracle.SCOPES:
        for microbatches in (1, 2, 4):
            layer = make_layer(balance={"scope": scope, "coeff": 1})
            model, step = DistributedDataParallel(layer), Step(layer)
            step.begin(microbatches)
            if step.needs_prepass:
                with step.prepass():
                    for _ in range(microbatches):
                        layer(x)
            for _ in range(microbatches):
                (0 * model(x).sum()).backward()
            step.end()
            gradients[scope, microbatches] = layer.router.weight.grad
    return gradients


def test_no_scope_changes_strength_with_replicas_or_accumulation():
    results = {world: run_ranks(world, gradients_on_one_sequence)[0] for world in (1, 2, 4)}
    expected = results[1]["local", 1]
    assert expected.norm() > 0.01
    for world, gradients in results.items():
        for case, gradient in gradients.items():
            assert_close(gradient, expected, name=f"{case} on {world} ranks")


def starve_an_expert():
    layer = make_layer()
    weights = wide_weights(layer)
    names = [name for name, _ in layer.named_parameters()]
    model = DistributedDataParallel(layer, find_unused_parameters=False)
    settings = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}
    ours = torch.optim.SGD(layer.parameters(), **settings)
    exact = torch.optim.SGD([weights[name] for name in names], **settings)
    for number in range(3):
        if number == 1:  # Expert 3 has momentum by now.
            layer.get_buffer(BIAS)[3] = weights[BIAS].data[3] = -9
        xs = [randn(24, 12, seed=10 * number + rank) for rank in range(2)]
        ours.zero_grad(), exact.zero_grad()
        model(xs[dist.get_rank()]).square().mean().backward()
        valid = [torch.ones(24, dtype=torch.bool)] * 2
        outputs = expected_layer(layer.config, weights, [x.double() for x in xs], valid).outputs
        torch.stack(outputs).square().mean().backward()
        assert layer.experts.w1.grad[3].any() == (number == 0)
        ours.step(), exact.step()
    for name in ("experts.w1", "experts.w2"):
        parameter, wide = layer.get_parameter(name), weights[name]
        assert_close(parameter[3], wide[3], name=name)
        assert_close(ours.state[parameter]["momentum_buffer"][3], exact.state[wide]["momentum_buffer"][3], name=name)


def test_an_idle_expert_keeps_its_decay_and_momentum_under_ddp():
    run_ranks(2, starve_an_expert)
