"""Lightning's `Trainer` and transformers' own, on an attached model."""

import functools

import lightning as L
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, default_collate

from moe_plugin.diagnostics import Monitor, read_routing
from moe_plugin.lightning import ExpertBiasUpdate, LoadBalancing, RoutingMonitor, WindowLoader
from moe_plugin.transformers import BalancingCallback, attach
from tests.transformers.families import relative_error, tiny_model
from tests.transformers.loops import QUIET, Tuned, rows
from tests.transformers.test_attach import oracle_gradients

ROUTER, COEFF = "model.layers.1.mlp.gate.weight", 0.5


@functools.cache
def expected_step():
    """The task's gradient over all 8 rows, and what one balance batch of them adds to it."""
    task, both = (oracle_gradients("qwen3_moe", default_collate(rows(8)), [slice(None)], c)[ROUTER] for c in (0, COEFF))
    return task, both - task


def assert_balanced_over_the_whole_step(model):
    task, balance = expected_step()
    gradient = tiny_model().get_parameter(ROUTER) - model.get_parameter(ROUTER)  # One step of SGD at a rate of 1.
    assert relative_error(gradient - task, balance) < 1e-4


def their_trainer(model, folder, count=8, **changes):
    settings = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {"use_cpu": True, "report_to": [], "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, **settings | {"num_train_epochs": 1} | changes)
    return transformers.Trainer(model, arguments, train_dataset=rows(count), eval_dataset=rows(count))


@pytest.mark.parametrize("accumulation", [1, 2, 8])
def test_exact_global_does_not_depend_on_accumulation_in_lightning(accumulation):
    model = attach(tiny_model(output_router_logits=True).eval())  # In eval mode, as `from_pretrained` leaves it.
    callbacks = [LoadBalancing("exact_global", COEFF)]
    trainer = L.Trainer(
        accelerator="cpu", max_steps=1, accumulate_grad_batches=accumulation, callbacks=callbacks, **QUIET
    )
    trainer.fit(Tuned(model), WindowLoader(DataLoader(rows(8), 8 // accumulation)))
    assert_balanced_over_the_whole_step(model)


# In the last case the data end before the window is full.
@pytest.mark.parametrize(("size", "accumulation"), [(8, 1), (4, 2), (1, 8), (2, 6)])
def test_exact_global_does_not_depend_on_accumulation_in_their_trainer(size, accumulation, tmp_path):
    model = attach(tiny_model(output_router_logits=True), balance={"scope": "exact_global", "coeff": COEFF})
    trainer = their_trainer(model, tmp_path, per_device_train_batch_size=size, gradient_accumulation_steps=accumulation)
    trainer.add_callback(BalancingCallback(trainer))
    trainer.train()
    assert_balanced_over_the_whole_step(model)
    assert trainer.state.log_history[0]["balance_loss"] > 1


def test_their_trainer_resumes_the_bias_and_the_routing_record(tmp_path):
    def train(name, **options):
        model = attach(tiny_model("deepseek_v3"), bias={"rate": 0.01})
        settings = {"per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 2, "learning_rate": 0.1}
        trainer = their_trainer(model, tmp_path / name, **settings)
        trainer.add_callback(BalancingCallback(trainer, monitor=Monitor(tmp_path / "routing", every=1)))
        trainer.train(**options)
        return model.model.layers[0].mlp.gate.e_score_correction_bias, read_routing(tmp_path / "routing")[
            "requested"
        ].tolist()

    bias, counts = train("whole")
    assert not torch.equal(bias, tiny_model("deepseek_v3").model.layers[0].mlp.gate.e_score_correction_bias)
    resumed_bias, resumed_counts = train("resumed", resume_from_checkpoint=str(tmp_path / "whole/checkpoint-2"))
    assert torch.equal(resumed_bias, bias) and resumed_counts == counts and len(counts) == 4


def test_their_trainer_starts_again_after_an_interrupt_within_a_step(tmp_path):
    class Interrupt(transformers.TrainerCallback):
        def on_substep_end(self, *args, **kwargs):
            raise KeyboardInterrupt

    model = attach(tiny_model(), balance={"scope": "exact_global", "coeff": COEFF})
    trainer = their_trainer(model, tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=2)
    trainer.add_callback(BalancingCallback(trainer))
    trainer.add_callback(Interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.remove_callback(Interrupt)
    trainer.train()
    assert_balanced_over_the_whole_step(model)


def test_their_trainer_goes_back_to_the_best_checkpoints_experts(tmp_path):
    model = attach(tiny_model())
    settings = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "greater_is_better": True}
    trainer = their_trainer(model, tmp_path, per_device_train_batch_size=4, load_best_model_at_end=True, **settings)
    trainer.add_callback(BalancingCallback(trainer))
    trainer.train()
    best = type(model).from_pretrained(tmp_path / "checkpoint-1")  # The loss falls, and the highest counts as best.
    torch.testing.assert_close(model.state_dict(), best.state_dict(), rtol=0, atol=0)


def test_lightnings_three_callbacks_drive_it_with_the_models_own_coefficient(tmp_path):
    model = attach(tiny_model("minimax_m2", router_aux_loss_coef=0.25))
    before = model.model.layers[0].mlp.e_score_correction_bias.clone()
    callbacks = [LoadBalancing("online_global"), ExpertBiasUpdate(0.01), RoutingMonitor(tmp_path, every=1)]
    trainer = L.Trainer(accelerator="cpu", max_steps=1, callbacks=callbacks, **QUIET)
    trainer.fit(Tuned(model), DataLoader(rows(8), 8))
    counts, logged = torch.tensor(read_routing(tmp_path)["requested"][0, 0]).float(), trainer.callback_metrics
    torch.testing.assert_close(
        model.model.layers[0].mlp.e_score_correction_bias - before, 0.01 * (counts.mean() - counts).sign()
    )
    torch.testing.assert_close(logged["balance_loss_weighted"], 0.25 * 2 * logged["balance_loss"])  # top_k is 2.
