"""`RoutingMonitor` in a stock Trainer."""

import csv

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import CSVLogger

from moe_plugin import ConfigError
from moe_plugin.diagnostics import read_routing
from moe_plugin.lightning import LoadBalancing, RoutingMonitor
from tests.diagnostics.constructions import scripted, six_tokens
from tests.lightning import toy


class Gerrymandered(LightningModule):
    def __init__(self):
        super().__init__()
        self.moe = scripted(2, 1)

    def training_step(self, batch):
        self.log("lm_z", 0.5)
        return 0 * self.moe(batch).sum() + 3.5

    def validation_step(self, batch):
        self.moe(-batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def fit(*callbacks, ckpt_path=None, **options):
    data = toy.loader(six_tokens().clamp(min=1e-30).log().expand(10, 6, 2))
    trainer = toy.trainer(*callbacks, accumulate_grad_batches=2, val_check_interval=3, limit_val_batches=1, **options)
    trainer.fit(Gerrymandered(), data, data, ckpt_path=ckpt_path)
    return trainer


def test_metrics_reach_the_logger_and_the_files(tmp_path):
    logger = CSVLogger(tmp_path)
    fit(RoutingMonitor(every=2, other_terms=["lm_z"], log_layers=True), LoadBalancing(coeff=0.3), logger=logger)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    expected = {"routing/imbalance_worst": 4 / 3, "routing/moe/centred_product": -1 / 15, "objective/task": 3}
    expected |= {"objective/other": 0.5, "objective/local": 0.28, "objective/total": 3.78}
    assert [row["step"] for row in rows] == ["1", "3", "4"]
    for row in rows:
        assert {name: float(row[name]) for name in expected} == pytest.approx(expected)
    assert read_routing(logger.log_dir)["requested"][:, 0].tolist() == [[8, 16], [8, 16], [4, 8]]


def test_an_alarm_saves_a_checkpoint_and_stops(tmp_path):
    monitor = RoutingMonitor(tmp_path, checkpoint=True, stop=True, every=1, alarm={"patience": 3})
    assert fit(monitor).global_step == 3
    assert [finding.kind for finding in monitor.findings] == ["gerrymandering"]
    branch = RoutingMonitor(tmp_path / "branch", every=1)
    fit(branch, ckpt_path=tmp_path / "alarm-step-00000003.ckpt", max_epochs=2, max_steps=5)
    assert read_routing(tmp_path / "branch")["steps"].tolist() == [4, 5]


def test_a_failed_fit_leaves_the_model_unwatched(tmp_path):
    module, trainer = Gerrymandered(), toy.trainer(RoutingMonitor(tmp_path, other_terms=["absent"]))
    with pytest.raises(ConfigError, match="did not log"):
        trainer.fit(module, toy.loader(torch.zeros(1, 6, 2)))
    assert module.moe.router.balancer.observer is None
