"""Megatron where Transformer Engine is not installed, and where it is installed but there is no GPU for it."""

import subprocess
import sys

import pytest
import torch
from megatron.core.transformer.moe import moe_utils

import moe_plugin.megatron  # noqa: F401  Importing it is enough.

# Stands for the one module of Transformer Engine that Megatron takes whatever the model's spec.
TRAIN_BESIDE_CUDA_ONLY_OPTIMIZERS = """
import sys, types

def needs_cuda(*args, **kwargs):
    raise RuntimeError("Found no NVIDIA driver on your system.")

module = sys.modules["transformer_engine.pytorch.optimizers"] = types.ModuleType("optimizers")
for name in ("FusedAdam", "FusedSGD"):
    setattr(module, name, type(name, (), {"__init__": needs_cuda}))
for name in ("applier", "l2norm", "scale", "scale_tensor"):
    setattr(module, f"multi_tensor_{name}", needs_cuda)

import megatron.core.optimizer
assert megatron.core.optimizer.Adam is module.FusedAdam
from moe_plugin_recipes.cli import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="the benchmark's own test covers a GPU")
def test_the_stock_router_runs_without_run_on_cpu():
    x, weight = torch.randn(3, 4), torch.randn(2, 4)
    assert torch.allclose(moe_utils.router_gating_linear(x, weight, None, torch.float32), x @ weight.T)


@pytest.mark.slow
@pytest.mark.parametrize("distributed", ["false", "true"])
def test_a_cpu_run_does_not_take_transformer_engines_optimizer(distributed, tmp_path):
    recipe = "olmo-tiny parallel.accelerator=cpu model.layers=1 train.steps=2 train.clip_grad=0.01 train.precision=bf16"
    arguments = [*recipe.split(), f"parallel.distributed_optimizer={distributed}", f"run_dir={tmp_path}"]
    subprocess.run([sys.executable, "-c", TRAIN_BESIDE_CUDA_ONLY_OPTIMIZERS, "train", *arguments], check=True)
    assert (tmp_path / "checkpoints/step-00000002").is_dir()
