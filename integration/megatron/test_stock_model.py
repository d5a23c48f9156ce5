"""A job that moves over keeps its gradients, its bias and what Megatron's trainer logs."""

import contextlib
import logging.handlers
import sys
from types import SimpleNamespace

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

from integration.megatron.models import (
    LENGTH,
    VOCABULARY,
    Norm,
    block_spec,
    case,
    gpt,
    gradients_by_stock_name,
    megatron_config,
    start,
)
from integration.megatron.parity import balanced
from integration.megatron.training import distributed, make_batch, run_schedule
from integration.ranks import run_ranks
from moe_plugin import ConfigError
from moe_plugin.megatron import config_from_megatron, install, run_on_cpu, with_prepass
from moe_plugin.megatron.compat.versions import HIDES_MTP, TRACKER_COUNTS_MTP, option
from moe_plugin.notices import logger
from tests.compare import assert_close

NAMES = ["load_balancing_loss", "seq_load_balancing_loss", "global_load_balancing_loss", "z_loss"]
LOSSES = {
    "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss", "global_aux_loss"],
    "moe_aux_loss_coeff": [0.3, 0.5, 0.7],
    "moe_z_loss_coeff": 0.05,
}
BIAS = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}


def logged(config, names=NAMES):
    """What the trainer's own call gives for a step of two microbatches."""
    totals = {}
    moe_utils.track_moe_metrics(
        1 / 2,
        0,
        total_loss_dict=totals,
        force_initialize=True,
        track_names=names,
        num_layers=config.num_layers,
        moe_layer_freq=config.moe_layer_freq,
        mtp_num_layers=config.mtp_num_layers,
    )
    forget_tracker()
    return totals


def forget_tracker():
    if hasattr(moe_utils, "get_moe_metrics_tracker"):
        moe_utils.get_moe_metrics_tracker().metrics.clear()
    else:
        moe_utils.get_moe_layer_wise_logging_tracker().clear()
    MTPLossLoggingHelper.tracker.clear()


def compare(settings, build=gpt):
    """Returns stock's log and ours."""
    config, own = megatron_config(**settings), megatron_config(**settings)
    (stock,), (ours,) = build(config), build(own, config_from_megatron(own))
    ours.load_state_dict(stock.state_dict())
    logs = []
    for model in (stock, ours):
        run_schedule(distributed([model]), make_batch(2))
        if model is stock and config.mtp_num_layers and not TRACKER_COUNTS_MTP and not all(config.moe_layer_freq):
            logs.append(forget_tracker())  # Here stock's stages disagree on the tracker's length, and it fails.
        else:
            logs.append(logged(config))
    expected, actual = gradients_by_stock_name(stock), gradients_by_stock_name(ours)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], name=name)
    for name, bias in stock.state_dict().items():
        if name.endswith("expert_bias"):
            assert bias.any() and torch.equal(ours.state_dict()[name], bias), name
    return logs


def assert_same_log(expected, actual):
    for name in NAMES:
        theirs = expected[name].clone()
        if name == "z_loss":  # Older versions log this rank's own.
            torch.distributed.all_reduce(theirs, group=parallel_state.get_tensor_and_data_parallel_group())
            theirs /= parallel_state.get_tensor_and_data_parallel_group().size()
        # Stock reduces over replicas only on stages with MoE layers, and the trainer prints the last rank's.
        torch.distributed.broadcast(theirs, torch.distributed.get_world_size() - 1)
        assert_close(actual[name], theirs, name=name)


def moved_job(layout, models):
    start(**layout)
    for model in models:
        with case(model):
            expected, actual = compare(LOSSES | BIAS | {"moe_layer_freq": [1, 1]} | model)
            if expected is None:
                assert all(0.9 < actual[name] < 2 for name in NAMES[:3]), actual
            else:
                assert_same_log(expected, actual)


def test_a_moved_job_keeps_its_step_and_its_log_under_tensor_and_data_parallelism():
    run_ranks(4, moved_job, {"tensor": 2, "expert": 2, "expert_tensor": 1}, [{}, {"mtp_num_layers": 1}])


def per_token_job():
    start(tensor=2, expert=2, expert_tensor=1)
    # On 0.16 the conversion takes the microbatch size from the trainer, which that wheel lacks.
    args = SimpleNamespace(micro_batch_size=2, optimizer="adam", save=None, load=None)
    sys.modules["megatron.training.global_vars"] = SimpleNamespace(_GLOBAL_ARGS=args)
    compare(LOSSES | {"calculate_per_token_loss": True})


def test_a_moved_job_keeps_its_strength_under_per_token_loss():
    run_ranks(4, per_token_job)


def test_a_moved_job_keeps_its_step_and_its_log_with_mtp_and_a_dense_stage():
    dense, mtp = {"moe_layer_freq": [0, 1]}, {"mtp_num_layers": 2}
    off = {"moe_aux_loss_coeff": [0.0, 0.0, 0.0], "moe_z_loss_coeff": None}
    run_ranks(4, moved_job, {"pipeline": 2, "expert": 2}, [dense, mtp, dense | mtp, dense | off])


def notices():
    start()
    heard = logging.handlers.BufferingHandler(100)
    logger.addHandler(heard)
    logger.setLevel(logging.INFO)
    config = megatron_config(**LOSSES)
    run_schedule(distributed(gpt(config, config_from_megatron(config))), make_batch(1))
    return [(record.levelname, record.getMessage()) for record in heard.buffer]


def test_a_moved_job_gets_no_warning_and_hears_of_scopes_that_coincide():
    lines = run_ranks(2, notices)[-1]
    assert {level for level, _ in lines} == {"INFO"}
    assert lines.count(("INFO", "In this layout the online_global balance loss equals the synchronized one.")) == 1


def repeated_layer():
    start()
    if option(megatron_config(), "mtp_use_repeated_layer") is None:
        return False
    # Not the global loss, whose running counts take the depths in the order of backward.
    with pytest.raises(ConfigError, match="mtp_use_repeated_layer") if HIDES_MTP else contextlib.nullcontext():
        moved_job({}, [{"mtp_num_layers": 2, "mtp_use_repeated_layer": True, "moe_aux_loss_coeff": [0.3, 0.5, 0.0]}])
    return True


def test_a_repeated_mtp_layer_keeps_its_strength():
    if not run_ranks(1, repeated_layer)[0]:
        pytest.skip("this Megatron-Core cannot repeat an MTP layer")


def hybrid(config, options=None):
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    run_on_cpu()
    parts = block_spec(config).layer_specs[0].submodules
    layer = TransformerLayerSubmodules(pre_mlp_layernorm=Norm, mlp=parts.mlp, mlp_bda=parts.mlp_bda)
    spec = ModuleSpec(HybridStack, submodules=HybridStackSubmodules(moe_layer=ModuleSpec(TransformerLayer, {}, layer)))
    spec.params["post_layer_norm"] = False  # It is Transformer Engine's.
    spec = spec if options is None else install(spec, options)
    return [HybridModel(config, spec, VOCABULARY, LENGTH, hybrid_layer_pattern="EE")]


def hybrid_job():
    start(expert=2)
    assert_same_log(*compare(LOSSES | BIAS, hybrid))


def test_a_hybrid_model_whose_layers_copy_the_config_still_ends_its_steps():
    pytest.importorskip("megatron.core.models.hybrid")
    run_ranks(2, hybrid_job)


def other_scope():
    start(pipeline=2)
    config = megatron_config(moe_layer_freq=[0, 1], mtp_num_layers=1)
    model = distributed(gpt(config, config_from_megatron(config, balance=balanced("exact_global"), z_loss_coeff=0.1)))
    run_schedule(model, make_batch(2), forward_only=True)
    once = {name: value.clone() for name, value in MTPLossLoggingHelper.tracker.items() if torch.is_tensor(value)}
    forget_tracker()
    run_schedule(model, make_batch(2), with_prepass)
    for name, value in once.items():
        assert_close(MTPLossLoggingHelper.tracker[name], value, name=f"MTP's {name} after a prepass")
    reports = getattr(config.finalize_model_grads_func, "reports", {})
    return logged(config, NAMES[:1]), [report.losses["exact_global"] for report in reports.values()], len(once)


def test_a_scope_that_megatron_lacks_is_logged_under_the_jobs_name_on_every_stage():
    (first, _, _), (last, losses, mtp_entries) = run_ranks(2, other_scope)
    assert first.keys() == last.keys() == {"load_balancing_loss"} and mtp_entries
    for log in (first, last):
        assert_close(log["load_balancing_loss"], torch.stack(losses).mean())
