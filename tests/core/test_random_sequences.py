"""Seeded random sequences of forwards, backwards, recomputes, freezes and changes of mode, against the oracle."""

import random
from dataclasses import dataclass

import pytest
import torch

from moe_plugin import Step
from moe_plugin.balancing.step import summarize
from tests import oracle
from tests.compare import assert_close
from tests.core.reference import BIAS, RECOMPUTE, expected_layer, make_layer, randn, select, wide_weights

COEFF, Z, RATE = 0.3, 0.02, 0.05


@dataclass
class Forward:
    x: torch.Tensor
    loss: torch.Tensor
    kind: str
    training: bool
    counted: bool = False


class Expected:
    """What one step must leave behind, from the rules alone."""

    def __init__(self, layer, scope, microbatches):
        self.config, self.weights, self.scope, self.microbatches = (
            layer.config,
            wide_weights(layer),
            scope,
            microbatches,
        )
        self.frozen = not layer.router.weight.requires_grad
        self.routes, self.weighted = [], 0.0

    def backward(self, forward):
        x, valid = forward.x.detach().double().requires_grad_(), torch.ones(len(forward.x), dtype=torch.bool)
        objective = expected_layer(self.config, self.weights, [x], [valid]).outputs[0].square().sum()
        if not forward.counted and (forward.training or not self.frozen):
            forward.counted, routes = True, select(self.config, self.weights, x)
            self.routes.append(routes.experts)
            hard = torch.cat(self.routes) if self.scope == "online_global" else None
            balance = COEFF * oracle.balance_loss(routes.scores, routes.experts, hard) / self.microbatches
            objective = objective + balance + Z * oracle.z_loss(x @ self.weights["router.weight"].T) / self.microbatches
            self.weighted += balance.item()
        objective.backward()
        return x.grad


@pytest.mark.parametrize("seed", range(24))
def test_a_random_sequence(seed):
    draw = random.Random(seed)
    scope = draw.choice(["instance", "local", "microbatch", "synchronized", "online_global"])
    capacity = draw.choice([{}, {"policy": "expert", "factor": 0.7, "max_tokens": 9}])
    layer = make_layer(balance={"scope": scope, "coeff": COEFF}, z_loss_coeff=Z, bias={"rate": RATE}, capacity=capacity)
    step = Step(layer)
    for _ in range(3):
        layer.zero_grad()
        layer.router.requires_grad_(draw.random() < 0.7)
        microbatches = draw.randint(1, 3)
        step.begin(microbatches)
        expected, in_flight = Expected(layer, scope, microbatches), []
        for action in draw.choices(["forward", "backward", "evaluate", "switch", "saliency"], [5, 5, 1, 1, 1], k=12):
            x, kind = randn(draw.randint(3, 9), 12, seed=draw.getrandbits(30)), draw.choice(list(RECOMPUTE))
            if action == "forward":
                loss = RECOMPUTE[kind](layer, x.requires_grad_()).square().sum()
                in_flight.append(Forward(x, loss, kind, layer.training))
            elif action == "evaluate":
                with draw.choice([torch.no_grad, torch.inference_mode])():
                    layer(x)
            elif action == "switch":
                layer.train(not layer.training)
            elif in_flight:
                forward = draw.choice(in_flight)
                repeatable = forward.kind != "selective"  # PyTorch allows that kind one backward only.
                if action == "backward":
                    retain, forward.x.grad = repeatable and draw.random() < 0.4, None
                    forward.loss.backward(retain_graph=retain)
                    assert_close(forward.x.grad, expected.backward(forward), name="input")
                    in_flight = [other for other in in_flight if retain or other is not forward]
                elif repeatable and forward.kind != "reentrant":
                    torch.autograd.grad(forward.loss, forward.x, retain_graph=True)
        reports, weights = step.end(), expected.weights
        requested = sum((oracle.counts(routes, 8) for routes in expected.routes), torch.zeros(8, dtype=torch.int64))
        assert torch.equal(reports[""].requested, requested)
        assert_close(summarize(reports.values())["balance_loss_weighted"], expected.weighted, name="log")
        moved = oracle.bias_update(weights[BIAS].detach(), requested, 0 if expected.frozen else RATE)
        assert torch.allclose(layer.get_buffer(BIAS).double(), moved, rtol=0, atol=1e-7)
        for name, parameter in layer.named_parameters():
            assert (parameter.grad is None) == (weights[name].grad is None or not parameter.requires_grad)
            if parameter.grad is not None:
                assert_close(parameter.grad, weights[name].grad, name=name)
