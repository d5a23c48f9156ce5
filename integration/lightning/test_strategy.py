"""`MegatronStrategy` and `GPTModule` as a user's own script drives them."""

import contextlib
import fractions

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from megatron.core import parallel_state

from integration.ranks import run_ranks
from integration.recipes.runs import SMALL, as_torchrun, assert_same_curve
from moe_plugin import ConfigError, record_routes, replay_routes
from moe_plugin.lightning import ExpertBiasUpdate, LoadBalancing, MegatronStrategy
from moe_plugin_recipes.data import open_corpus
from moe_plugin_recipes.loading import load_recipe
from moe_plugin_recipes.training.batches import CorpusBatches
from moe_plugin_recipes.training.model import gpt_module
from tests.lightning.toy import Toy, batches, loader, trainer

EXACT = "moe.balance.scope=exact_global moe.balance.coeff=0.1 moe.bias.rate=0.01"
# At the recipe's own rate so small a batch spikes at step 47, which magnifies rounding a thousandfold.
FIFTY = "train.steps=50 train.lr=0.001"


class Curve(Callback):
    def __init__(self):
        self.rows = []

    def on_train_batch_end(self, trainer, *_):
        self.rows.append({"step": trainer.global_step} | {k: float(v) for k, v in trainer.callback_metrics.items()})


def prepare(overrides, *callbacks, **options):
    as_torchrun()
    recipe = load_recipe("olmo-tiny", f"{SMALL} {overrides}".split())
    corpus = open_corpus(recipe.data, recipe.model.sequence_length)
    options = {"max_steps": recipe.train.steps, "limit_val_batches": 0, "use_distributed_sampler": False} | options
    strategy = MegatronStrategy(recipe.train.micro_batch)
    fit = trainer(*callbacks, strategy=strategy, devices=recipe.parallel.ranks_per_node, **options)
    return fit, gpt_module(recipe, corpus.vocab_size, on_gpu=False), CorpusBatches(corpus, recipe.train, 0)


def curve(overrides, *callbacks):
    rows = Curve()
    fit, module, data = prepare(overrides, rows, *callbacks)
    fit.fit(module, data)
    return rows.rows


def by_flags_and_by_callbacks():
    return curve(EXACT), curve("", LoadBalancing("exact_global", 0.1), ExpertBiasUpdate(0.01)), curve("")


def test_the_callbacks_give_what_the_flags_give():
    ((flags, callbacks, neither),) = run_ranks(1, by_flags_and_by_callbacks)
    assert_same_curve(callbacks, flags, 0, ("loss", "grad_norm", "balance_loss", "imbalance"))
    assert neither[-1]["loss"] != flags[-1]["loss"]


class Routes(Callback):
    """Records each step's routes as `[sequence,global batch,K]`, or replays this rank's part of them."""

    def __init__(self, steps=None):
        self.replaying, self.steps, self.block = steps is not None, steps or [], contextlib.ExitStack()

    def on_train_batch_start(self, trainer, module, *_):
        if not self.replaying:
            self.steps.append(self.block.enter_context(record_routes(module)))
            return
        size, replicas = trainer.strategy.micro_batch_size, parallel_state.get_data_parallel_world_size()
        routes = {}
        for layer, (whole,) in self.steps[trainer.global_step].items():
            microbatches = whole.view(32, 8, -1).split(size, 1)[parallel_state.get_data_parallel_rank() :: replicas]
            routes[layer] = [microbatch.flatten(0, 1) for microbatch in microbatches]
        self.block.enter_context(replay_routes(module, routes))

    def on_train_batch_end(self, *_):
        self.block.close()


def recorded():
    routes = Routes()
    return curve(f"{EXACT} {FIFTY} train.micro_batch=8", routes), routes.steps


def replayed(layout, steps):
    return curve(f"{EXACT} {FIFTY} {layout}", Routes(steps))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "layout"),
    [
        (2, "parallel.expert=2 train.micro_batch=4"),
        (4, "parallel.expert=2 parallel.pipeline=2 train.micro_batch=2"),
    ],
)
def test_fifty_replayed_steps_are_the_same_at_another_layout(world, layout):
    ((reference, steps),) = run_ranks(1, recorded)
    rows = run_ranks(world, replayed, layout, steps)[0]
    assert len(rows) == 50
    assert_same_curve(rows, reference, keys=("loss", "grad_norm", "balance_loss", "imbalance"))


def with_stock_callbacks(folder):
    saver = ModelCheckpoint(folder, every_n_train_steps=1)
    options = {"enable_checkpointing": True, "logger": CSVLogger(folder, "log"), "log_every_n_steps": 1}
    fit, module, data = prepare("parallel.expert=2", saver, LearningRateMonitor(), limit_val_batches=1, **options)
    before = fit.validate(module, data, verbose=False)
    fit.fit(module, data)
    after = fit.validate(module, data, verbose=False)
    fit, module, data = prepare("parallel.pipeline=2", limit_val_batches=1)
    loaded = fit.validate(module, data, ckpt_path=saver.best_model_path, verbose=False)
    return [result[0]["val_loss"] for result in (before, after, loaded)]


def test_validate_fit_and_lightnings_own_checkpoint_callback(tmp_path):
    before, after, loaded = run_ranks(2, with_stock_callbacks, tmp_path)[0]
    assert after < before - 0.1
    assert loaded == pytest.approx(after, rel=1e-5)
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["epoch=0-step=4.ckpt"]
    assert "lr-" in next(tmp_path.glob("log/*/metrics.csv")).read_text()


def refusals(folder):
    for options, fix in (
        ({"accumulate_grad_batches": 2}, "accumulate_grad_batches must be 1"),
        ({"gradient_clip_val": 1.0}, "clip_grad"),
        ({"precision": "bf16-mixed"}, "Megatron's config"),
    ):
        fit, module, data = prepare("", **options)
        with pytest.raises(ConfigError, match=fix):
            fit.fit(module, data)
    fit, module, data = prepare("")
    tokens = torch.zeros(3, 32, dtype=torch.int64)
    with pytest.raises(ConfigError, match="micro_batch_size=2"):
        fit.fit(module, iter([{"tokens": tokens, "labels": tokens}]))
    with pytest.raises(ConfigError, match="is not a checkpoint"):
        fit.save_checkpoint(folder)
    fit.save_checkpoint(folder.with_name("narrow"))
    wider, other, _ = prepare("moe.expert_width=32")
    with pytest.raises(ConfigError, match=r"linear_fc1.weight is \(2, 8, 64, 32\) here"):
        wider.fit(other, data, ckpt_path=folder.with_name("narrow"))
    module.hparams["share"] = fractions.Fraction(1, 2)
    with pytest.raises(ConfigError, match="Fraction, which a checkpoint could not load safely"):
        fit.save_checkpoint(folder / "new")
    # As on a GPU, where Lightning builds the model under another default device.
    other = prepare("")[1]
    with torch.device("meta"):
        other.configure_model()
    assert {parameter.device.type for parameter in other.parameters()} == {"cpu"}
    with pytest.raises(ConfigError, match="MegatronStrategy"):
        trainer().fit(prepare("")[1], data)
    with pytest.raises(ConfigError, match="GPTModule"):
        prepare("")[0].fit(Toy(), loader(batches(1)))


def test_what_would_go_wrong_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    run_ranks(1, refusals, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
