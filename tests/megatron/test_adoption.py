"""Each flag gets the furthest step that honours it. Only a part that was asked for by name is refused."""

import sys
from types import SimpleNamespace

import pytest

from moe_plugin import ConfigError
from moe_plugin.megatron import config_from_megatron
from moe_plugin.megatron.adoption.choice import adopt
from moe_plugin.megatron.adoption.support import resolve
from moe_plugin.megatron.adoption.verdict import describe
from tests.megatron.test_support import log, megatron  # noqa: F401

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
    ({"moe_permute_fusion": True, "moe_router_fusion": True}, ALL[1:], None),
    ({"moe_router_force_load_balancing": True}, ALL, None),
    (graphs("attn"), ALL, None),
    ({"load": "old", "ckpt_format": "torch"}, ALL, None),
    (FLEX, ["router", "experts"], "flex"),
    ({"fp8": "hybrid"}, ["router", "dispatcher"], "fp8"),
    ({"optimizer": "muon"}, ALL, None),
    ({"use_megatron_fsdp": True}, ALL, None),
    ({"save_tokens_per_expert_interval": 5}, ALL, None),
    (FLEX | OVERLAP | {"delay_wgrad_compute": True}, ["router", "experts"], "overlap_moe_expert_parallel_comm"),
    (OVERLAP | {"use_megatron_fsdp": True}, ROUTER, "use_megatron_fsdp with overlap_moe_expert_parallel_comm"),
    (FLEX | graphs("attn", "moe_router", "moe_preprocess"), ["experts"], "cuda_graph_impl"),
    ({"moe_router_load_balancing_type": "sinkhorn"}, ALL, None),
    ({"moe_enable_routing_replay": True}, ALL, None),
    ({"init_model_with_meta_device": True}, ALL, None),
    (BIAS | {"fp16": True}, ALL, None),
    ({"moe_shortcut_connection": True}, [], "moe_shortcut_connection"),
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
    step = "compute" if "experts" in ours else "route" if "router" in ours else "balance"
    assert (adoption.ours, adoption.step) == (ours, step)
    said = describe(adoption, config)
    assert reason in said.partition("held back by")[2] if reason else "held back" not in said
    for part, changes in [("dispatcher", {"dispatcher": "alltoall"}), ("experts", {"experts": "torch"})]:
        if part in ours:
            assert part in adopt(config, changes).ours
        else:
            with pytest.raises(ConfigError, match="cannot honour"):
                adopt(config, changes)
    if "router" in adoption.held_back:
        with pytest.raises(ConfigError, match="Our router cannot honour"):
            adopt(config, {"merge": "olmo"})
    else:
        assert "router" in adopt(config, {"merge": "olmo"}).ours
    assert adopt(config, {"capacity": {"policy": "rank"}}, max_tokens=8).options.capacity.policy == "rank"
    if not {"dispatcher", "experts"} & set(ours):
        with pytest.raises(ConfigError, match="step=compute"):
            adopt(config, step="compute")
    assert adopt(config, step="watch").ours == []


@pytest.fixture
def warned(monkeypatch):
    said = []
    monkeypatch.setattr("moe_plugin.megatron.adoption.warnings.warn_once", said.append)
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


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"transformer_impl": "inference_optimized"}, "inference_optimized"),
        ({"moe_router_score_function": "tanh"}, "moe_router_score_function=tanh"),
        ({"dynamic_context_parallel": True, "moe_aux_loss_coeff": 0.1}, "dynamic_context_parallel"),
    ],
)
def test_a_flag_that_rules_out_our_balancing_leaves_the_stock_layer(job, settings, reason):
    config = job(**settings)
    adoption = adopt(config)
    assert adoption.options is None and reason in describe(adoption, config).partition("held back by")[2]
    with pytest.raises(ConfigError, match=f"step=balance needs our layer.*{reason}"):
        adopt(config, step="balance")


def test_a_bias_under_softmax_gets_our_router_and_is_told(job):
    config, changes = job(moe_router_fusion=True), {"bias": {"rate": 0.01}}
    adoption = adopt(config, changes)
    assert adoption.router == "ours"
    assert "ours, since Megatron's cannot honour a selection bias under softmax" in describe(adoption, config)
    with pytest.raises(ConfigError, match="bias under softmax"):
        adopt(config, changes, router="megatron")


def test_a_bias_under_sigmoid_keeps_the_fused_router(job):
    config = job(moe_router_fusion=True, moe_router_score_function="sigmoid")
    assert adopt(config, {"bias": {"rate": 0.01}}).router == "megatron"


def test_exact_global_is_refused_under_a_graph(job):
    with pytest.raises(ConfigError, match="exact_global's prepass"):
        adopt(job(**graphs("moe_router")), {"balance": {"scope": "exact_global", "coeff": 0.1}})


def test_capacity_is_refused_before_a_graphed_alltoall(job):
    config = job(moe_token_dispatcher_type="alltoall", **graphs("moe_router", "moe_preprocess"))
    with pytest.raises(ConfigError, match="fixed number of routes"):
        adopt(config, {"capacity": {"policy": "rank"}}, max_tokens=8)


def test_the_verdict_comes_last_and_names_the_dispatcher(job):
    config = job(fp8="hybrid", expert_model_parallel_size=2)
    headline, *rows = describe(adopt(config), config).splitlines()[-6:]
    assert headline == "moe-plugin takes the Route step, with our dispatcher."
    assert rows[3].split() == ["dispatcher", "ours", "(alltoall)"]


def test_a_change_keeps_the_rest_of_the_converted_job(job):
    config = job(moe_router_load_balancing_type="global_aux_loss", moe_aux_loss_coeff=0.02)
    adoption = adopt(config, {"balance": {"scope": "synchronized"}}, "route", max_tokens=64)
    options = adoption.options
    assert (options.balance.scope, options.balance.coeff, options.scales.routed) == ("synchronized", 0.005, 1)
    assert adoption.ours == ROUTER and not adoption.held_back and options.capacity.max_tokens == 64
    said = describe(adoption, config)
    assert "balance.coeff=0.005 (stock applies 1/4" in said and "balance.scope=online_global  -> synchronized" in said


def test_offloading_keeps_transformer_engines_experts_unless_ours_are_named(job, log):  # noqa: F811
    offloads = {"fine_grained_activation_offloading": True, "offload_modules": ["expert_fc1"]}
    config = job(**offloads, moe_grouped_gemm=True, transformer_impl="transformer_engine")
    assert "offload" in adopt(config).keeps_engine
    assert adopt(config, {"experts": "torch"}).ours == ALL
    assert "Megatron's offload_modules=expert_fc1 has no effect on our experts." in log.messages


def test_a_sinkhorn_job_with_stocks_unread_bias_gets_no_bias_and_is_told(job, log):  # noqa: F811
    adoption = adopt(job(**BIAS, moe_router_load_balancing_type="sinkhorn"))
    assert adoption.ours == ALL and not adoption.options.bias.in_use and "no longer moved" in log.text


def test_a_capacity_says_how_much_looser_chunks_make_it(job, log):  # noqa: F811
    adopt(job(mlp_chunks_for_training=4), {"capacity": {"policy": "rank", "factor": 1.25}}, max_tokens=64)
    assert any("capacity.factor=1.25 acts as 5." in line for line in log.messages)


def test_a_coefficient_alone_takes_the_jobs_scope(job):
    config = job(moe_router_load_balancing_type="seq_aux_loss", moe_aux_loss_coeff=0)
    assert adopt(config, {"balance": {"coeff": 0.1}}).options.balance.scope == "instance"


@pytest.mark.parametrize(
    ("changes", "step", "message"),
    [
        ({"merge": "olmo"}, "watch", "merge=olmo needs our layer"),
        ({"experts": "torch"}, "route", "experts=torch goes beyond step=route"),
        ({"capacity": {"max_tokens": 8}}, "auto", "below a rank's 64 tokens"),
        ({"top_k": 1, "normalize": False}, "auto", "differs from Megatron's moe_router_topk"),
        ({"balance": {"coef": 1}}, "auto", "Did you mean balance.coeff"),
    ],
)
def test_contradictions_are_refused(job, changes, step, message):
    with pytest.raises(ConfigError, match=message):
        adopt(job(), changes, step, max_tokens=64)
