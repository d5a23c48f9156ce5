"""What a user's own Trainer, or own loop, gets on a bad day."""

import dataclasses
import os
import signal

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from integration.lightning.test_strategy import prepare
from integration.ranks import run_ranks
from integration.recipes.runs import as_torchrun
from moe_plugin import ConfigError, MoE, MoEConfig, Step
from moe_plugin.lightning import ExpertBiasUpdate, LoadBalancing
from moe_plugin.lightning.checkpoint import read_trainer_state
from tests.lightning.toy import COEFF, RATE, Toy, batches, loader, trainer


class BeforeStep(Callback):
    def __init__(self, number, rank, action):
        self.number, self.rank, self.action = number, rank, action

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step + 1 == self.number:
            self.state = {name: value.clone() for name, value in module.state_dict().items() if value is not None}
            if trainer.global_rank == self.rank:
                self.action(module)


def terminated(folder):
    saver = ModelCheckpoint(folder, "stop", save_on_exception=True)
    fault = BeforeStep(2, 1, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    fit, module, data = prepare("parallel.expert=2", fault, saver, enable_checkpointing=True)
    with pytest.raises(SIGTERMException):
        fit.fit(module, data)
    assert read_trainer_state(folder / "stop.ckpt")["global_step"] == fit.global_step == 2


def poison(module):
    last = module.chunks[0].decoder.layers[-1].mlp.router
    last.register_forward_pre_hook(lambda _, arguments: (arguments[0] * torch.inf, *arguments[1:]))


def poisoned(folder):
    """The first pipeline stage's input is sound, and its gradients are not."""
    fault = BeforeStep(2, 1, poison)
    fit, module, data = prepare("parallel.pipeline=2 moe.bias.rate=0.01", fault)
    with pytest.raises(FloatingPointError, match=r"Step 2 is not finite. The router of layers.1 .* 256 tokens\."):
        fit.fit(module, data)
    assert any("expert_bias" in name and value.any() for name, value in fault.state.items())
    for name, value in fault.state.items():
        assert torch.equal(module.state_dict()[name], value), name
    fit.save_checkpoint(folder / "sound.ckpt")
    if dist.get_rank() == 1:
        next(module.parameters()).data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="is infinite or NaN on rank 1"):
        fit.save_checkpoint(folder / "sound.ckpt")


def damaged(folder):
    """A kill between the two renames of an overwrite is no loss, and a cut file is named."""

    def validate():
        fit, module, data = prepare("moe.bias.rate=0.01", limit_val_batches=1)
        fit.validate(module, data, ckpt_path=folder / "sound.ckpt", verbose=False)

    if dist.get_rank() == 0:
        (folder / "sound.ckpt").rename(folder / ".sound.replaced.ckpt")
    dist.barrier()
    validate()
    dist.barrier()
    if dist.get_rank() == 0:
        os.truncate(folder / ".sound.replaced.ckpt" / ".metadata", 10)
    dist.barrier()
    with pytest.raises(ConfigError, match=r"is damaged: \.metadata does not match"):
        validate()


def disagreeing():
    other = dist.get_rank() == 1
    for change, key in (
        ("parallel.pipeline=2", "pipeline_model_parallel_size=2"),
        ("train.lr=0.5", "lr=0.5"),
        ("moe.top_k=4", "top_k=4"),
    ):
        fit, module, data = prepare(change if other else "")
        with pytest.raises(ConfigError, match=f"^{key} on rank 1 differs from the .* on rank 0"):
            fit.fit(module, data)


def under_the_strategy(folder):
    terminated(folder)
    poisoned(folder)
    damaged(folder)
    disagreeing()


def test_under_the_megatron_strategy(tmp_path):
    run_ranks(2, under_the_strategy, tmp_path)


def without_megatron(folder):
    as_torchrun()
    rank, config = dist.get_rank(), MoEConfig(8, 4, 4, 2)
    mine = dataclasses.replace(config, dispatcher=("alltoall", "allgather")[rank])
    with pytest.raises(ConfigError, match="dispatcher='allgather' on rank 1 differs from the 'alltoall' on rank 0"):
        MoE(mine, expert_group=dist.group.WORLD)(torch.randn(3, 8))
    with pytest.raises(ConfigError, match=r"balance\.coeff=0\.2 on rank 1"):
        Step(MoE(dataclasses.replace(config, balance={"coeff": (0.1, 0.2)[rank]}))).begin()
    with pytest.raises(ConfigError, match=r"bias\.rate=0\.2 on rank 1"):
        trainer(ExpertBiasUpdate((0.1, 0.2)[rank]), devices=2, strategy="ddp").fit(Toy(), loader(batches(1)))

    data = batches(4, rank)
    if rank == 1:
        data[1, 0, 0] = torch.nan
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    callbacks = LoadBalancing("local", COEFF), ExpertBiasUpdate(RATE), saver
    with pytest.raises(FloatingPointError, match=r"Step 2 is not finite\. The router of moe "):
        trainer(*callbacks, devices=2, strategy="ddp", enable_checkpointing=True, use_distributed_sampler=False).fit(
            Toy(), loader(data)
        )


def test_under_ddp_and_in_a_plain_loop(tmp_path):
    run_ranks(2, without_megatron, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["step=1.ckpt"]
