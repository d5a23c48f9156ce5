"""Release 0.1 kept its classes in other modules, which a pickle names."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from moe_plugin import Balance, Bias, Capacity, MoE, MoEConfig, Scales, Step
from tests.compare import assert_close


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_config_pickled_under_the_released_paths_loads(weights_only, tmp_path):
    config, path = MoEConfig(8, 4, 6, 2, merge=Scales(2.5), balance=Balance(coeff=0.1)), tmp_path / "saved.pt"
    with pytest.MonkeyPatch.context() as patch:
        for kind in (MoEConfig, Balance, Bias, Capacity):
            patch.setattr(kind, "__module__", "moe_plugin.config")
        patch.setattr(Scales, "__module__", "moe_plugin.merge")
        torch.save(config, path)
    assert MoE(torch.load(path, weights_only=weights_only)).config == config


def test_a_model_that_was_pickled_whole_goes_on_training():
    """Release 0.1 saved a `Sequential` of one `MoE` after a step, with an input and its output."""
    saved = torch.load(Path(__file__).with_name("released_layer.pt"), weights_only=False)
    model, x = saved["layer"], saved["x"]
    balancer = model[0].router.balancer
    assert_close(model(x), saved["y"])
    assert (balancer.number, model[0].config.balance.coeff) == (1, 0.1) and balancer.bias.any()
    step, before = Step(model), balancer.bias.clone()
    step.begin()
    model(x).sum().backward()
    assert step.end()["0"].requested.sum() == 2 * len(x) and not balancer.bias.equal(before)
    assert all(parameter.grad.any() for parameter in model.parameters())


def halve_input(module, inputs):
    return inputs[0] / 2, *inputs[1:]


class Customised(MoE):
    """It adds a module, wraps one, hooks the router and holds its own `Step`."""

    def __init__(self, config):
        super().__init__(config)
        self.norm, self.shared = nn.LayerNorm(config.hidden_size), nn.Sequential(self.shared, nn.Softplus())
        self.router.register_forward_pre_hook(halve_input)
        self.step = Step(self)

    def one_step(self, x):
        self.step.begin()
        (y := self(self.norm(x))).square().sum().backward()
        self.step.end()
        return [y.detach(), self.router.balancer.bias.clone(), *(parameter.grad for parameter in self.parameters())]


def test_a_customised_layer_takes_the_step_that_the_release_took():
    """Release 0.1 saved a `Customised` after a step, with an input and the results of the next step."""
    saved = torch.load(Path(__file__).with_name("released_subclass.pt"), weights_only=False)
    for layer in (copy.deepcopy(saved["layer"]), saved["layer"]):
        for actual, expected in zip(layer.one_step(saved["x"]), saved["results"], strict=True):
            assert_close(actual, expected)
