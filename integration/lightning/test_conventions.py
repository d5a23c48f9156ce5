"""Without a recipe's own checks, the strategy still refuses what would silently train another model."""

import pytest

from integration.lightning.test_strategy import prepare
from integration.ranks import run_ranks
from moe_plugin import ConfigError


def another_merge(path):
    # The first stage, whose rank writes the checkpoint's metadata, has no MoE layer.
    job = "parallel.devices=2 parallel.pipeline=2 model.layers=2 model.dense_layers=1 train.steps=1"
    fit, module, data = prepare(job)
    fit.fit(module, data)
    fit.save_checkpoint(path)
    fit, module, data = prepare(f"{job} moe.merge=routed_unit_sum")
    with pytest.raises(ConfigError, match=r"trained with routed_scale=2\.0 and this job has routed_scale=1\.0"):
        fit.fit(module, data, ckpt_path=path)


def test_another_merge_is_refused_on_every_rank(tmp_path):
    run_ranks(2, another_merge, tmp_path / "saved")
