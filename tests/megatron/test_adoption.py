"""Each flag gets the furthest step that honours it. Only a part that was asked for by name is refused."""

import sys
from types import SimpleNamespace

import pytest

from moe_plugin import ConfigError
from moe_plugin.megatron import config_from_megatron
from moe_plugin.megatron.adoption.choice import adopt
from moe_plugin.megatron.adoption.support import resolve
from moe_plugin.megatron.adoption.verdict import describe
from tests.megatron.test_support import FIELDS, REFUSED, megatron

TRAINER = {
    "optimizer": "adam",
    "save": "checkpoints",
    "load": None,
    "ckpt_format": "torch_dist",
    "use_distributed_optimizer": True,
    "dist_ckpt_optim_fully_reshardable": False,
    "overlap_grad_reduce": False,
    "data_parallel_size": 4,
}
ALL, ROUTER = ["router", "dispatcher", "experts"], ["router"]


def graphs(*parts):
    return {"cuda_graph_impl": "transformer_engine", "cuda_graph_scope": parts, "cuda_graph_modules": parts}


FLEX = {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "hybridep"}
OVERLAP = {"overlap_moe_expert_parallel_comm": True}
BIAS = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
# Settings, the parts that are then ours, and what is said to hold the others back.
FLAGS = [
    ({"overlap_grad_reduce": True, "overlap_param_gather": True}, ALL, None),
    ({"bf16": True, "accumulate_allreduce_grads_in_fp32": False}, ALL, None),
    ({"use_precision_aware_optimizer": True}, ALL, None),
    ({"moe_permute_fusion": True, "moe_router_fusion": True}, ALL, None),
    ({"moe_router_force_load_balancing": True}, ALL, None),
    (graphs("attn"), ALL, None),
    ({"load": "old", "ckpt_format": "torch"}, ALL, None),
    (FLEX, ["router", "experts"], "flex"),
    ({"fp8": "hybrid"}, ["router", "dispatcher"], "fp8"),
    ({"optimizer": "muon"}, ALL, None),
    ({"use_megatron_fsdp": True}, ALL, None),
    ({"save_tokens_per_expert_interval": 5}, ALL[:2], "save_tokens_per_expert_interval"),
    (FLEX | OVERLAP | {"delay_wgrad_compute": True}, ["router", "experts"], "overlap_moe_expert_parallel_comm"),
    (OVERLAP | {"use_megatron_fsdp": True}, ROUTER, "use_megatron_fsdp with overlap_moe_expert_parallel_comm"),
    (FLEX | graphs("attn", "moe_router", "moe_preprocess"), [], "cuda_graph_impl"),
    (BIAS | {"fp16": True}, [], "fp16"),
    ({"tensor_metrics": ["layer-router-health:10"]}, [], "layer-router-health"),
    *(({name: value, "moe_z_loss_coeff": 0.1}, [], name) for name, value in REFUSED.items() if name in FIELDS),
]


@pytest.fixture
def job(monkeypatch):
    """Most of these flags need a GPU library to pass Megatron's parser, so they are given as it would leave them."""

    def configured(**settings):
        variables = SimpleNamespace(_GLOBAL_ARGS=SimpleNamespace(**TRAINER | settings))
        monkeypatch.setitem(sys.modules, "megatron.training.global_vars", variables)
        return megatron(**settings)

    return configured


@pytest.mark.parametrize(("settings", "ours", "reason"), FLAGS)
def test_a_flag_takes_the_furthest_step_and_a_named_part_is_refused(job, settings, ours, reason):
    config = job(**settings)
    adoption = adopt(config)
    assert adoption.ours == ours and adoption.step == ["watch", "route", "compute", "compute"][len(ours)]
    said = describe(adoption, config)
    assert reason in said.partition("held back by")[2] if reason else "held back" not in said
    for part, changes in [
        ("router", {"merge": "olmo"}),
        ("dispatcher", {"dispatcher": "alltoall"}),
        ("dispatcher", {"capacity": {"policy": "rank"}}),
        ("experts", {"experts": "torch"}),
    ]:
        if part in ours:
            assert part in adopt(config, changes).ours
        else:
            with pytest.raises(ConfigError, match="cannot honour"):
                adopt(config, changes)
    if adoption.step != "compute":
        with pytest.raises(ConfigError, match="step=compute"):
            adopt(config, step="compute")
    assert adopt(config, step="watch").ours == []


@pytest.fixture
def warned(monkeypatch):
    said = []
    monkeypatch.setattr("moe_plugin.megatron.checkpoint.warnings.warn_once", said.append)
    return said


@pytest.mark.parametrize("reshardable", [False, True])
def test_a_job_whose_optimizer_state_would_not_load_again_is_warned(job, warned, reshardable):
    config = job(bf16=True, use_precision_aware_optimizer=True, dist_ckpt_optim_fully_reshardable=reshardable)
    resolve(config_from_megatron(config), config)
    assert ["Drop --dist-ckpt-optim-fully-reshardable" in text for text in warned] == [True] * reshardable


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_a_softmax_job_that_turns_the_bias_on_hears_that_it_cannot_go_back(job, warned, score):
    adopt(job(moe_router_score_function=score), {"bias": {"rate": 0.01}})
    assert ["cannot go back" in text for text in warned] == [True] * (score == "softmax")


def test_a_change_keeps_the_rest_of_the_converted_job(job):
    config = job(moe_router_load_balancing_type="global_aux_loss", moe_aux_loss_coeff=0.02)
    adoption = adopt(config, {"balance": {"scope": "synchronized"}}, "route", max_tokens=64)
    options = adoption.options
    assert (options.balance.scope, options.balance.coeff, options.scales.routed) == ("synchronized", 0.005, 1)
    assert adoption.ours == ROUTER and not adoption.held_back and options.capacity.max_tokens == 64
    said = describe(adoption, config)
    assert "balance.coeff=0.005 (stock applies 1/4" in said and "balance.scope=online_global  -> synchronized" in said


def test_a_loss_by_document_is_refused_where_context_ranks_cut_whole_samples(job):
    packed = {"dataloader_inter_document_masking": True, "context_parallel_size": 2, "moe_aux_loss_coeff": 0.1}
    assert adopt(job(**packed, moe_router_load_balancing_type="seq_aux_loss")).ours == ALL
    with pytest.raises(ConfigError, match="dataloader_inter_document_masking"):
        adopt(job(**packed), {"balance": {"scope": "instance"}})


def test_a_coefficient_alone_takes_the_jobs_scope(job):
    config = job(moe_router_load_balancing_type="seq_aux_loss", moe_aux_loss_coeff=0)
    assert adopt(config, {"balance": {"coeff": 0.1}}).options.balance.scope == "instance"


@pytest.mark.parametrize(
    ("changes", "step", "message"),
    [
        ({"merge": "olmo"}, "watch", "merge=olmo needs our router"),
        ({"experts": "torch"}, "route", "experts=torch goes beyond step=route"),
        ({"capacity": {"max_tokens": 8}}, "auto", "below a rank's 64 tokens"),
        ({"top_k": 1, "normalize": False}, "auto", "differs from Megatron's moe_router_topk"),
        ({"balance": {"coef": 1}}, "auto", "Did you mean balance.coeff"),
    ],
)
def test_contradictions_are_refused(job, changes, step, message):
    with pytest.raises(ConfigError, match=message):
        adopt(job(), changes, step, max_tokens=64)
