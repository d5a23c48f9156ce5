"""The prepass, the bias, replay and hand-written loops."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

from integration.megatron.models import EXPERTS, HIDDEN, TOP_K, case, gpt, megatron_config, start
from integration.megatron.parity import RECOMPUTE, Trial, balanced, capacity, plugin_config
from integration.megatron.training import LOSS_DIVISOR, distributed, make_batch, microbatches_of, run_schedule
from integration.ranks import run_ranks
from moe_plugin import ConfigError, Step, record_routes, replay_routes
from moe_plugin.megatron import config_from_megatron, with_prepass
from tests import oracle
from tests.compare import assert_close, relative_error


def prepass_under_dropout():
    start(pipeline=2, expert=2)
    options = plugin_config(balance=balanced("exact_global"), capacity=capacity("rank"))
    trial = Trial(options, hidden_dropout=0.3, attention_dropout=0.3)
    ((index, router),) = trial.routers.items()
    inputs = []
    router.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach().reshape(-1, HIDDEN)))
    run_schedule(trial.model, make_batch(3), with_prepass, task=0.0)

    assert torch.equal(torch.cat(inputs[:3]), torch.cat(inputs[3:])), "the prepass drew other dropout masks"
    everyone = [None, None]
    dist.all_gather_object(everyone, torch.cat(inputs[3:]), parallel_state.get_data_parallel_group())
    weight = router.weight.detach().double().requires_grad_()
    routes = oracle.select(torch.cat(everyone).double() @ weight.T, TOP_K, bias=trial.biases[index])
    loss = oracle.balance_loss(routes.scores, routes.experts)
    report = trial.config.finalize_model_grads_func.reports[f"layers.{index}"]
    assert report.kept.sum() < report.requested.sum()
    assert_close(report.losses["exact_global"], loss, name="loss")
    if parallel_state.is_pipeline_last_stage():  # An earlier router also moves the later one's loss.
        assert_close(router.weight.main_grad, torch.autograd.grad(options.balance.coeff * loss, weight)[0])


def test_the_prepass_is_exact_under_dropout_pipelining_and_capacity():
    run_ranks(4, prepass_under_dropout)


def without_prepass():
    start()
    trial = Trial(plugin_config(balance=balanced("exact_global")))
    forwards = []
    trial.routers[0].register_forward_hook(lambda *_: forwards.append(1))
    trial.check_step(make_batch(1))
    assert len(forwards) == 1, "one microbatch needs no prepass"
    with pytest.raises(ConfigError, match="with_prepass"):
        run_schedule(trial.model, make_batch(2))


def test_exact_global_is_refused_without_a_prepass():
    run_ranks(1, without_prepass)


def bias_over_steps():
    start(expert=2)
    options = plugin_config(score="sigmoid", bias={"rate": 0.02}, capacity=capacity("expert", padded=True))
    # Megatron's own update must not move the bias a second time.
    stock = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    trial = Trial(options, **stock | RECOMPUTE["uniform"])
    for step in range(3):
        trial.check_step(make_batch(2, padded=True, seed=step))
        for mode in (False, True):  # Validation, and a stray forward in training mode.
            trial.model[0].train(mode)
            run_schedule(trial.model, make_batch(3, seed=9), forward_only=True)
        trial.config.finalize_model_grads_func = finalize_model_grads  # A trainer may assign it again.
    return [router.balancer.bias for router in trial.routers.values()]


def test_the_bias_follows_requested_routes_once_a_step_on_every_replica():
    first, second = run_ranks(2, bias_over_steps)
    assert torch.equal(torch.stack(first), torch.stack(second))


def half_precision():
    start()
    stock = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid", "num_layers": 1}
    config = megatron_config(bf16=True, params_dtype=torch.bfloat16, **stock)
    (model,) = gpt(config, config_from_megatron(config))
    before = 1.003 + torch.arange(EXPERTS) / 1000
    model.load_state_dict({"decoder.layers.0.mlp.router.expert_bias": before}, strict=False)
    model.load_state_dict({}, strict=False)  # A partial load, as of an adapter, leaves the bias alone.
    run_schedule(distributed([Float16Module(config, model)]), make_batch(2))
    requested = config.finalize_model_grads_func.reports["layers.0"].requested.cpu()
    bias = model.state_dict()["decoder.layers.0.mlp.router.expert_bias"]
    assert (requested.dtype, bias.dtype) == (torch.int64, torch.float32)
    assert_close(bias, oracle.bias_update(before, requested, 1e-3), 1e-7)

    config = megatron_config(fp16=True, params_dtype=torch.float16, **stock)
    model = distributed([Float16Module(config, *gpt(config, config_from_megatron(config)))])
    with pytest.raises(ConfigError, match="cannot be used with fp16"):
        run_schedule(model, make_batch(1))
    step = Step(model)
    step.begin()
    run_schedule(model, make_batch(1))
    assert step.end(skipped=True)["layers.0"].requested.any()
    assert not step.balancers["layers.0"].bias.any()


def test_the_bias_stays_fp32_in_bf16_and_needs_a_step_in_fp16():
    run_ranks(1, half_precision)


def resumed_schedule():
    start()
    trial = Trial(plugin_config(balance={"coeff": [[0, 0.0], [100, 1.0]]}))
    arguments = SimpleNamespace(curr_iteration=30)
    try:
        from megatron.training import global_vars
    except ModuleNotFoundError:  # Older wheels leave the trainer out, and it counts in its arguments.
        sys.modules["megatron.training.global_vars"] = SimpleNamespace(_GLOBAL_ARGS=arguments)
    else:
        global_vars.set_args(arguments)
        if hasattr(global_vars, "get_train_state"):
            arguments.curr_iteration = 0
            global_vars._set_train_state()
            global_vars.get_train_state().iteration = 30
    run_schedule(trial.model, make_batch(1))
    return trial.config.finalize_model_grads_func.reports["layers.0"].coefficients


def test_schedules_follow_the_trainers_iteration():
    assert run_ranks(1, resumed_schedule) == [{"local": pytest.approx(0.3)}]


def replayed():
    start(pipeline=2)
    for recompute in ("uniform", "moe"):
        with case(recompute):
            trial, batch = Trial(plugin_config(balance=balanced("exact_global")), **RECOMPUTE[recompute]), make_batch(3)
            with record_routes(trial.model) as routes:
                expected = trial.check_step(batch)
            ((index, router),) = trial.routers.items()
            assert len(routes[f"layers.{index}"]) == 3
            router.balancer.bias.copy_(torch.arange(EXPERTS))
            with replay_routes(trial.model, routes):
                run_schedule(trial.model, batch, with_prepass)
            trial.check_gradients(expected)
            run_schedule(trial.model, batch, with_prepass)
            free = expected.gradients[f"decoder.layers.{index}.mlp.router"]
            assert relative_error(router.weight.main_grad, free) > 0.1, "the bias did not change the routes"


def test_replayed_routes_survive_recompute_and_pipelining():
    run_ranks(2, replayed)


def hand_written():
    start(context=2)
    for per_token, stale in ((False, False), (False, True), (True, True)):
        with case(f"per token {per_token}, stale scale {stale}"):
            options = plugin_config(balance=balanced(*oracle.SCOPES), bias={"rate": 0.01})
            trial, batch = Trial(options, calculate_per_token_loss=per_token), make_batch(3, padded=True)
            (model,), step, expected = trial.model, Step(trial.model), trial.expect(batch)
            if stale:  # Megatron's start-up does this, and so does any evaluation through its schedule.
                MoEAuxLossAutoScaler.set_loss_scale(torch.ones(1))
            step.begin(3, loss_scale=3 if per_token else 1)
            with step.prepass():
                for inputs in microbatches_of(batch):
                    model(**inputs)
            for inputs in microbatches_of(batch):
                total = (model(**inputs) * inputs["loss_mask"]).sum()
                (total if per_token else total * 2 / LOSS_DIVISOR / 3).backward()
            tokens = sum(inputs["loss_mask"].sum() for inputs in microbatches_of(batch))
            finalize_model_grads(trial.model, tokens.int() if per_token else None)
            trial.check_gradients(expected)
            trial.check_reports(expected, step.end(), batch)

    # Around Megatron's schedule, a Step takes the loss scale from it and ends the step itself.
    trial = Trial(options, loss_scale=8.0)
    step, expected = Step(trial.model), trial.expect(batch)
    step.begin(3)
    run_schedule(trial.model, batch, with_prepass)
    trial.check_gradients(expected)
    trial.check_reports(expected, step.end(), batch)


def test_a_hand_written_loop_with_a_step_equals_the_oracle():
    run_ranks(2, hand_written)
