"""Release 0.1 kept the option classes in other modules, which a checkpoint's hyperparameters name."""

import pytest
import torch

from moe_plugin import Balance, Bias, Capacity, MoE, MoEConfig, Scales


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_config_pickled_under_the_released_paths_loads(weights_only, tmp_path):
    config, path = MoEConfig(8, 4, 6, 2, merge=Scales(2.5), balance=Balance(coeff=0.1)), tmp_path / "saved.pt"
    with pytest.MonkeyPatch.context() as patch:
        for kind in (MoEConfig, Balance, Bias, Capacity):
            patch.setattr(kind, "__module__", "moe_plugin.config")
        patch.setattr(Scales, "__module__", "moe_plugin.merge")
        torch.save(config, path)
    assert MoE(torch.load(path, weights_only=weights_only)).config == config
