"""The balancing callbacks in a stock Trainer."""

import runpy
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision

from moe_plugin import ConfigError
from moe_plugin.lightning import ExpertBiasUpdate, LoadBalancing, WindowLoader
from tests import oracle
from tests.compare import assert_close
from tests.lightning.toy import COEFF, RATE, Toy, batches, expected, loader, trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def both(scope, **options):
    return LoadBalancing(scope, COEFF, **options), ExpertBiasUpdate(RATE)


def assert_outcome(module, wanted, tolerance=1e-5):
    change, bias = module.outcome
    assert_close(change, wanted[0], tolerance, "router")
    assert bias.dtype == torch.float32
    assert_close(bias, wanted[1], name="bias")


@pytest.mark.parametrize("accumulate", [1, 2, 4])
@pytest.mark.parametrize("scope", oracle.SCOPES)
def test_every_scope_with_an_incomplete_last_window_and_validation(scope, accumulate):
    data, module = batches(7), Toy()
    fit = trainer(*both(scope), accumulate_grad_batches=accumulate, val_check_interval=1)
    fit.fit(module, WindowLoader(loader(data)), loader(batches(2, seed=1)))
    wanted = expected(scope, data[None], accumulate)
    assert_outcome(module, wanted)
    assert fit.callback_metrics["balance_loss"].item() == pytest.approx(wanted[2], rel=1e-5)
    assert fit.callback_metrics["balance_loss_weighted"].item() == pytest.approx(COEFF * wanted[2], rel=1e-5)


def test_the_layers_own_options_serve_in_either_order_of_callbacks():
    data, module = batches(4), Toy(balance={"scope": "instance", "coeff": COEFF}, bias={"rate": RATE})
    trainer(ExpertBiasUpdate(), LoadBalancing(), accumulate_grad_batches=2).fit(module, loader(data))
    assert_outcome(module, expected("instance", data[None], 2))


@pytest.mark.parametrize("limit", [None, 5])
def test_the_window_follows_a_loader_of_unknown_length_over_epochs(limit):
    class Stream:
        def __iter__(self):
            return iter(batches(6))

    module = Toy()
    fit = trainer(
        *both("exact_global"), accumulate_grad_batches=3, max_epochs=1 if limit else 2, limit_train_batches=limit
    )
    fit.fit(module, WindowLoader(Stream()))
    data = batches(6)[:limit] if limit else torch.cat([batches(6), batches(6)])
    assert_outcome(module, expected("exact_global", data[None], 3))


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 1e-5), ("bf16-true", 2**-6)])
def test_bf16(precision, tolerance):
    """Under autocast the router stays in fp32. True bf16 rounds the stepped weight, but never the bias."""
    data, module = batches(2), Toy()
    trainer(*both("exact_global"), accumulate_grad_batches=2, precision=precision).fit(
        module, WindowLoader(loader(data))
    )
    assert_outcome(module, expected("exact_global", data[None], 2), tolerance)


def test_fp16_scales_the_loss_and_a_skipped_step_leaves_the_bias():
    data, module = batches(8), Toy(overflow_at=[3])
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=1)
    fit = trainer(*both("online_global"), accumulate_grad_batches=2, plugins=MixedPrecision("16-mixed", "cpu", scaler))
    fit.fit(module, loader(data))
    assert scaler.get_scale() == 1024 * 2**3 / 2
    assert_outcome(module, expected("online_global", data[None], 2, skipped=[1]))


class Manual(Toy):
    def __init__(self, accumulate, wrapped=True):
        super().__init__()
        self.automatic_optimization, self.accumulate, self.wrapped = False, accumulate, wrapped

    def training_step(self, batch, index):
        loss = super().training_step(batch, index) / self.accumulate
        self.manual_backward(loss) if self.wrapped else loss.backward()
        if (index + 1) % self.accumulate == 0:
            optimizer = self.optimizers(use_pl_optimizer=self.wrapped)
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_manual_optimization(accumulate, wrapped):
    data, module = batches(6), Manual(accumulate, wrapped)
    callbacks = both("exact_global", microbatches=accumulate if accumulate > 1 else None)
    trainer(*callbacks).fit(module, WindowLoader(loader(data)))
    assert_outcome(module, expected("exact_global", data[None], accumulate))


def test_a_schedule_and_the_bias_go_on_after_a_resume(tmp_path):
    def callbacks():
        return LoadBalancing("local", [(0, 0.0), (4, 1.0)]), ExpertBiasUpdate(RATE)

    data, saver, module = batches(4), ModelCheckpoint(tmp_path), Toy()
    trainer(*callbacks(), saver, enable_checkpointing=True).fit(Toy(), loader(data))
    trainer(*callbacks(), max_epochs=2).fit(module, loader(data), ckpt_path=saver.best_model_path)
    assert_outcome(module, expected("local", data.repeat(2, 1, 1, 1)[None], 1, coeff=lambda step: min(step / 4, 1)))


def test_predicting_between_two_fits_leaves_no_trace():
    data, module = batches(4), Toy()
    trainer(*both("online_global")).fit(module, loader(data[:2]))
    trainer(*both("online_global")).predict(module, loader(batches(3, seed=1)))
    trainer(*both("online_global")).fit(module.train(), loader(data[2:]))
    assert_outcome(module, expected("online_global", data[None], 1))


def test_a_frozen_bias_stays():
    module = Toy(bias={"rate": RATE})
    module.moe.router.balancer.bias[0] = 0.25
    trainer(ExpertBiasUpdate(frozen=True)).fit(module, loader(batches(2)))
    assert module.outcome[1].tolist() == [0.25, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("module", "callbacks", "fix"),
    [
        (lambda: Toy(bias={"rate": RATE}), list, "ExpertBiasUpdate"),
        (lambda: Toy(balance={"coeff": COEFF}), list, "LoadBalancing"),
        (lambda: Toy(bias={"rate": RATE}), lambda: [LoadBalancing(coeff=1)], "add the ExpertBiasUpdate"),
        (lambda: Toy(z_loss_coeff=1), lambda: [ExpertBiasUpdate(RATE)], "add the LoadBalancing"),
        (Toy, lambda: both("exact_global"), "WindowLoader"),
        (Toy, lambda: both("local", microbatches=2), "manual optimization"),
        (lambda: Manual(2), lambda: both("local"), "microbatches="),
        (lambda: Manual(2, wrapped=False), lambda: both("local"), "microbatches="),
    ],
)
def test_a_set_up_that_would_be_wrong_is_refused_before_any_update(module, callbacks, fix):
    module = module()
    with pytest.raises(ConfigError, match=fix):
        trainer(*callbacks(), accumulate_grad_batches=1 + module.automatic_optimization).fit(module, loader(batches(4)))
    assert not any(part.any() for part in module.outcome)


def test_a_bad_argument_fails_at_once():
    with pytest.raises(ConfigError, match="scope='global'"):
        LoadBalancing("global")
    with pytest.raises(ConfigError, match="rate=-1"):
        ExpertBiasUpdate(-1)


def test_the_manuals_example_learns():
    metrics = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/lightning_module.py"))["main"]()
    assert metrics["loss"] < 2.5
    assert metrics["balance_loss"] == pytest.approx(1, abs=0.2)
