"""Lightning's own habits and tools, around our layer and callbacks."""

import pickle

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger

from moe_plugin import MoE, MoEConfig, Scales, notices
from moe_plugin.diagnostics import read_routing
from moe_plugin.lightning import ExpertBiasUpdate, LoadBalancing, RoutingMonitor, WindowLoader
from tests.compare import assert_close
from tests.lightning.toy import COEFF, LR, RATE, Toy, batches, expected, loader, trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Manual(Toy):
    def __init__(self, habit):
        super().__init__()
        self.automatic_optimization, self.habit = False, habit

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        if self.habit == "two backwards":
            self.manual_backward(loss, retain_graph=True)
        self.manual_backward(loss)
        optimizers = self.trainer.optimizers if self.habit == "bare optimizers" else self.optimizers()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=LR) for part in (self.moe.router, self.moe.experts)]


@pytest.mark.parametrize("habit", ["two optimizers", "bare optimizers", "two backwards"])
def test_schedules_and_the_monitor_count_our_steps_across_a_resume(habit, tmp_path):
    def fit(epochs, **options):
        callbacks = (
            LoadBalancing("local", [(0, 0.0), (6, 1.0)]),
            ExpertBiasUpdate(RATE),
            RoutingMonitor(tmp_path, every=1),
        )
        run, module = trainer(*callbacks, max_epochs=epochs), Manual(habit)
        run.fit(module, loader(batches(3)), **options)
        run.save_checkpoint(tmp_path / "saved.ckpt")
        return module

    fit(1)
    change, bias = fit(2, ckpt_path=tmp_path / "saved.ckpt").outcome
    wanted = expected("local", batches(3).repeat(2, 1, 1, 1)[None], 1, coeff=lambda step: step / 6)
    assert_close(change, wanted[0])
    assert_close(bias, wanted[1])
    assert read_routing(tmp_path)["steps"].tolist() == [1, 2, 3, 4, 5, 6]


class Resumable:
    def __init__(self):
        self.state = {"place": 0}

    def __len__(self):
        return 12

    def __iter__(self):
        while self.state["place"] < 12:
            self.state["place"] += 1
            yield batches(12)[self.state["place"] - 1]

    def state_dict(self):
        return self.state  # Not a copy, as careless loaders do.

    def load_state_dict(self, state):
        self.state = state


def test_a_resumable_loader_resumes_inside_a_window_loader(tmp_path):
    def fit(steps, *callbacks, **options):
        balancing = LoadBalancing("exact_global", COEFF), ExpertBiasUpdate(RATE)
        run = trainer(
            *balancing, *callbacks, accumulate_grad_batches=2, max_steps=steps, enable_checkpointing=bool(callbacks)
        )
        run.fit(module := Toy(), WindowLoader(Resumable()), **options)
        return module

    fit(2, ModelCheckpoint(tmp_path, "at", every_n_train_steps=2))
    assert_close(
        fit(4, ckpt_path=tmp_path / "at.ckpt").outcome[0], expected("exact_global", batches(12)[None, :8], 2)[0]
    )


def test_a_window_loaders_state_leaves_out_what_it_has_read_ahead():
    window = WindowLoader(Resumable())
    next(iter(window))
    assert len(window.window(4)) == 4 and window.state_dict() == {"place": 1}
    assert not hasattr(WindowLoader([1, 2]), "state_dict")


class Remembering(LightningModule):
    def __init__(self, config: MoEConfig):
        super().__init__()
        self.save_hyperparameters()
        self.moe = MoE(config)

    def training_step(self, batch):
        return self.moe(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("logger", [lambda _: True, CSVLogger], ids=["default", "csv"])
def test_a_config_among_the_hyperparameters_is_logged_and_loaded(logger, tmp_path):
    balance = {"coeff": [[0, 0.1], [9, 0]], "extra": [{"scope": "instance", "coeff": 0.1}]}
    module = Remembering(MoEConfig(8, 4, 6, 2, merge=Scales(2.5), balance=balance, bias={"rate": RATE}))
    run = trainer(LoadBalancing(), ExpertBiasUpdate(), logger=logger(tmp_path), default_root_dir=tmp_path)
    run.fit(module, loader(batches(2)))
    run.save_checkpoint(tmp_path / "saved.ckpt")
    loaded = Remembering.load_from_checkpoint(tmp_path / "saved.ckpt", weights_only=True)
    assert loaded.moe.config == module.moe.config
    assert torch.equal(loaded.moe(batches(1)), module.moe(batches(1)))


def test_lightning_cli_builds_the_config_and_the_callbacks(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    callbacks = {
        "RoutingMonitor": {"folder": str(tmp_path), "every": 3, "alarm": {"patience": 7}},
        "LoadBalancing": {"scope": "instance", "coeff": [[0, 0.1], [9, 0.0]]},
        "ExpertBiasUpdate": {"rate": 0.01},
    }
    listed = [{"class_path": f"moe_plugin.lightning.{name}", "init_args": given} for name, given in callbacks.items()]
    settings = {"callbacks": listed, "max_epochs": 1, "accelerator": "cpu", "default_root_dir": str(tmp_path)}
    config = {"hidden_size": 8, "expert_width": 4, "num_experts": 6, "top_k": 2}
    cli = LightningCLI(Remembering, args={"model": {"config": config}, "trainer": settings}, run=False)
    cli.trainer.fit(cli.model, loader(batches(6)))
    assert read_routing(tmp_path)["steps"].tolist() == [3, 6]
    assert cli.model.moe.config.balance.scope == "instance" and cli.model.moe.router.balancer.bias.any()


def test_a_monitored_module_can_be_pickled_in_the_middle_of_a_fit(tmp_path):
    class Saving(Toy):
        def on_train_batch_end(self, *_):
            copies.append(pickle.loads(pickle.dumps(self.moe)))

    copies, module = [], Saving()
    trainer(LoadBalancing("local", COEFF), RoutingMonitor(tmp_path, every=1)).fit(module, loader(batches(2)))
    assert torch.equal(copies[-1](batches(1)), module.moe(batches(1)))


def test_a_router_that_is_in_no_optimizer_is_told_that_its_bias_moves(caplog, monkeypatch):
    class ExpertsOnly(Toy):
        def configure_optimizers(self):
            return torch.optim.SGD(self.moe.experts.parameters(), lr=LR)

    notices.log_once.cache_clear()
    monkeypatch.setattr(notices.logger, "propagate", True)
    trainer(ExpertBiasUpdate(RATE)).fit(ExpertsOnly(), loader(batches(1)))
    assert "in no optimizer" in caplog.text


def test_a_resume_after_a_single_batch_counts_one_step(tmp_path):
    def fit(epochs, **options):
        callbacks = LoadBalancing("local", [(0, 0.0), (6, 1.0)]), ExpertBiasUpdate(RATE)
        run, module = trainer(*callbacks, max_epochs=epochs), Manual("two optimizers")
        run.fit(module, loader(batches(1)), **options)
        run.save_checkpoint(tmp_path / "saved.ckpt")
        return module

    fit(1)
    wanted = expected("local", batches(1).repeat(2, 1, 1, 1)[None], 1, coeff=lambda step: step / 6)
    assert_close(fit(2, ckpt_path=tmp_path / "saved.ckpt").outcome[0], wanted[0])


@pytest.mark.parametrize("habit", ["two optimizers", "bare optimizers"])
def test_the_monitor_goes_on_counting_in_a_trainers_second_fit(habit, tmp_path):
    run, module = trainer(RoutingMonitor(tmp_path, every=1)), Manual(habit)
    run.fit(module, loader(batches(2)))
    run.fit_loop.max_epochs = 2
    run.fit(module, loader(batches(2)))
    assert read_routing(tmp_path)["steps"].tolist() == [1, 2, 3, 4]


class Interrupted(Toy):
    interrupts = True

    def training_step(self, batch, index):
        if self.interrupts and index == 1:
            raise MemoryError
        return super().training_step(batch, index)


def test_a_fit_after_one_that_failed_inside_a_window_starts_clean():
    module, callbacks = Interrupted(), (LoadBalancing("exact_global", COEFF), ExpertBiasUpdate(RATE))
    with pytest.raises(MemoryError):
        trainer(*callbacks, accumulate_grad_batches=2).fit(module, WindowLoader(loader(batches(2, seed=1))))
    module.interrupts = False
    trainer(*callbacks).fit(module, loader(batches(2)))
    for ours, wanted in zip(module.outcome, expected("exact_global", batches(2)[None], 1), strict=False):
        assert_close(ours, wanted)


class CutShort(Toy):
    def on_train_batch_start(self, batch, index):
        return -1 if index == 3 else None


def test_a_window_that_an_epoch_abandons_is_not_counted():
    module, callbacks = CutShort(), (LoadBalancing("online_global", COEFF), ExpertBiasUpdate(RATE))
    trainer(*callbacks, accumulate_grad_batches=2, max_epochs=2).fit(module, loader(batches(6)))
    data = batches(6)[:2].repeat(2, 1, 1, 1)
    for ours, wanted in zip(module.outcome, expected("online_global", data[None], 2), strict=False):
        assert_close(ours, wanted)
