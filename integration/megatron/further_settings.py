"""Cases for settings of Megatron's that take more than one forward to check. `test_stock_router.py` runs them."""

import dataclasses
import tempfile

import pytest
import torch
import torch.distributed as dist
from megatron.core.inference import utils as inference
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction

import tests.core.third_party_experts  # noqa: F401
from integration.megatron.models import EXPERTS, HIDDEN, LENGTH, TOP_K, megatron_config, moe_layer, seed, start
from integration.megatron.test_stock_layer import SIGMOID, results
from moe_plugin import ConfigError, Step
from moe_plugin.megatron import config_from_megatron, with_prepass
from moe_plugin.megatron.compat.versions import MOE_SEES_PACKING
from moe_plugin.megatron.monitor.monitor import MegatronMonitor
from tests.compare import assert_close


def stock_and_ours(config, router="ours", **parts):
    seed(dist.get_rank())
    stock, ours = moe_layer(config), moe_layer(config, config_from_megatron(config, **parts), router)
    ours.load_state_dict(stock.state_dict())
    return stock, ours, torch.randn(LENGTH, 2, HIDDEN)


def assert_same_results(stock, ours, x):
    expected, actual = results(stock, x), results(ours, x)
    for name in expected:
        assert_close(actual[name], expected[name], name=name)


def megatrons_replay_drives_our_router(dispatcher):
    start(expert=2)
    RouterReplay.clear_global_router_replay_instances()
    config = megatron_config(moe_enable_routing_replay=True, moe_z_loss_coeff=0.1)
    stock, ours, x = stock_and_ours(config, dispatcher=dispatcher)
    RouterReplay.set_global_router_replay_action(RouterReplayAction.RECORD)
    assert_same_results(stock, ours, x)
    theirs, mine = RouterReplay.get_recorded_data()
    assert mine.equal(theirs)
    routes = torch.rand(2 * LENGTH, EXPERTS).topk(TOP_K).indices
    RouterReplay.set_replay_data([routes, routes])
    for action in (RouterReplayAction.REPLAY_FORWARD, RouterReplayAction.REPLAY_BACKWARD):
        RouterReplay.set_global_router_replay_action(action)
        assert_same_results(stock, ours, x)
    assert not ours.router.router_replay.replay_backward_list
    RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
    RouterReplay.set_replay_data([routes[:5]] * 2)
    with pytest.raises(ConfigError, match="replayed routes are"):
        ours(x)


def replayed_requests_are_counted_before_megatrons_capacity():
    start(expert=2)
    RouterReplay.clear_global_router_replay_instances()
    config = megatron_config(moe_enable_routing_replay=True, moe_expert_capacity_factor=1.0)
    stock, ours, x = stock_and_ours(config, "megatron")
    RouterReplay.set_replay_data([torch.tensor([[1, 4]]).expand(2 * LENGTH, -1)] * 2)
    RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
    step = Step(ours)
    step.begin()
    assert_same_results(stock, ours, x)
    (report,) = step.end().values()
    chosen, tokens = torch.eye(EXPERTS, dtype=torch.int64)[[1, 4]].sum(0), 2 * 2 * LENGTH
    assert report.requested.equal(chosen * tokens) and report.kept.equal(chosen * tokens * TOP_K // EXPERTS)


def sinkhorn_evaluates_as_stock_and_leaves_padding_out():
    start(expert=2)
    unread = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    stock, ours, x = stock_and_ours(megatron_config(moe_router_load_balancing_type="sinkhorn", **unread))
    stock.router.expert_bias.normal_()
    ours.load_state_dict(stock.state_dict())
    assert ours.state_dict()["router.expert_bias"].equal(stock.router.expert_bias)
    padding = (torch.arange(LENGTH) >= 9).expand(2, -1)
    assert_close(ours(x, padding_mask=padding)[0][:9], stock(x[:9])[0])
    assert (ours.router(x, torch.ones(LENGTH, 2, dtype=torch.bool))[1] == -1).all()
    assert_close(ours.eval()(x)[0], stock.eval()(x)[0])


def sinkhorn_refuses_what_it_would_not_read():
    start(expert=2)
    unread = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    config = megatron_config(moe_router_load_balancing_type="sinkhorn", **unread)
    with pytest.raises(ConfigError, match=r"num_groups=4 .*sinkhorn"):
        stock_and_ours(config, num_groups=4)
    for router in ("ours", "megatron"):
        _, layer, x = stock_and_ours(config, router)
        Step(layer).configure(bias={"rate": 0.1})  # As a callback does.
        with pytest.raises(ConfigError, match="beside Megatron's sinkhorn"):
            layer(x)


def a_loss_beside_sinkhorn_is_the_same_on_either_router():
    start(expert=2)
    config, gradients = megatron_config(moe_router_load_balancing_type="sinkhorn", moe_router_topk=1), []
    for router in ("ours", "megatron"):
        _, layer, x = stock_and_ours(config, router, balance={"scope": "microbatch", "coeff": 1.0})
        step = Step(layer)
        step.begin()
        (0 * layer(x)[0].sum()).backward()
        step.end()
        gradients.append(layer.router.weight.grad)
    assert gradients[0].any()
    assert_close(*gradients)


def the_prepass_queues_no_routes_for_recomputes():
    start(expert=2)
    RouterReplay.clear_global_router_replay_instances()
    config = megatron_config(moe_enable_routing_replay=True)
    layer = moe_layer(config, config_from_megatron(config, balance={"scope": "exact_global", "coeff": 1.0}), "megatron")
    RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_FORWARD)

    def schedule(data_iterator, **_):
        for routes in data_iterator:
            RouterReplay.set_replay_data([routes])
            layer(torch.randn(LENGTH, 2, HIDDEN))

    routes = torch.rand(2, 2 * LENGTH, EXPERTS).topk(TOP_K).indices
    with_prepass(schedule)(data_iterator=iter(routes), model=layer, num_microbatches=2)
    assert torch.stack(layer.router.router_replay.replay_backward_list).equal(routes)


def the_monitor_takes_a_chunk_of_a_pack_for_one_sequence():
    start(expert=2)
    config = megatron_config(moe_router_load_balancing_type="seq_aux_loss", moe_aux_loss_coeff=1.0)
    config.mlp_chunks_for_training = 2
    layer, chunk, losses = moe_layer(config), torch.randn(LENGTH, 1, HIDDEN), []
    packing = PackedSeqParams(qkv_format="thd", cu_seqlens_q=torch.tensor([0, 3, 2 * LENGTH]))
    for keywords in ({}, {"packed_seq_params": packing}):
        with tempfile.TemporaryDirectory() as folder:
            monitor = MegatronMonitor(folder, every=1)
            monitor.attach(layer)
            layer(chunk, **keywords)[0].sum().backward()
            losses.append(torch.as_tensor(monitor.end_step(1)["weighted_losses"]).nan_to_num())
            monitor.detach()
    assert losses[0].any()
    assert_close(*losses)


def a_layer_from_the_meta_device_follows_stock(router, biased):
    start(expert=2)
    config = megatron_config(**SIGMOID, moe_router_enable_expert_bias=biased, moe_z_loss_coeff=0.1)
    stock, _, x = stock_and_ours(config)
    config = dataclasses.replace(config, init_model_with_meta_device=True, perform_initialization=False)
    with torch.device("meta"):
        ours = moe_layer(config, config_from_megatron(config), router, move=False)
    assert ours.experts.w1[0].is_meta and (ours.router.weight.is_meta == (router == "megatron"))
    # As Megatron's trainer does, but with NaN for uninitialised memory. Only parameters are then filled.
    for module in ours.modules():
        for kind in (module._parameters, module._buffers):
            for name, tensor in kind.items():
                if tensor is not None and tensor.is_meta:
                    filled = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else -1, device="cpu")
                    kind[name] = torch.nn.Parameter(filled) if kind is module._parameters else filled
    ours.load_state_dict(dict(stock.named_parameters()), strict=False)
    assert_same_results(stock, ours, x)


def registered_experts_are_initialised_in_a_job_on_the_meta_device():
    start(expert=2)
    config, weights = megatron_config(moe_shared_expert_intermediate_size=None), []
    for place in ("cpu", "meta"):
        config.init_model_with_meta_device = place == "meta"
        seed(0)
        with torch.device(place):
            layer = moe_layer(config, config_from_megatron(config, experts="linear"), move=False)
        weights.append(layer.experts.registered.weight)
    assert weights[1].equal(weights[0])


def latent_projections_are_initialised_in_a_job_on_the_meta_device():
    start(expert=2)
    config = megatron_config(moe_latent_size=8, init_model_with_meta_device=True, init_method=torch.nn.init.ones_)
    with torch.device("meta"):
        layer = moe_layer(config, config_from_megatron(config, latent_norm=True), move=False)
    assert (layer.fc1_latent_proj.weight == 1).all() and (layer.fc2_norm.weight == 1).all()


def padding_for_generation_changes_nothing(router):
    start(expert=2)
    config = megatron_config()
    config.moe_pad_experts_for_cuda_graph_inference = True  # 0.16 has it only in the config of its inference wrapper.
    stock, ours, x = stock_and_ours(config, router)
    assert ours.transport is not None
    assert_same_results(stock, ours, x)
    outputs = []
    for layer in (stock, ours):
        inference.moe_layer_cache = None
        inference.set_decode_expert_padding(layer, True, EXPERTS // TOP_K)
        with torch.no_grad():
            outputs.append(layer.eval()(x)[0])
    assert_close(*outputs)


def stocks_experts_pad_for_quantization_after_our_dispatcher():
    start(expert=2)
    stock, _, x = stock_and_ours(megatron_config())  # Its padding needs FP8, and adds only routes of zero weight.
    config = megatron_config()
    config.moe_router_padding_for_quantization = True
    ours = moe_layer(config, config_from_megatron(config, experts="megatron"))
    ours.load_state_dict(stock.state_dict())
    assert ours.transport is not None and not ours.experts.config.moe_router_padding_for_quantization
    assert_same_results(stock, ours, x)


CASES = [
    *((megatrons_replay_drives_our_router, dispatcher) for dispatcher in ("auto", "megatron")),
    (replayed_requests_are_counted_before_megatrons_capacity,),
    (sinkhorn_evaluates_as_stock_and_leaves_padding_out,),
    (latent_projections_are_initialised_in_a_job_on_the_meta_device,),
    (sinkhorn_refuses_what_it_would_not_read,),
    (a_loss_beside_sinkhorn_is_the_same_on_either_router,),
    (the_prepass_queues_no_routes_for_recomputes,),
    *[(the_monitor_takes_a_chunk_of_a_pack_for_one_sequence,)] * MOE_SEES_PACKING,
    (a_layer_from_the_meta_device_follows_stock, "ours", True),
    (a_layer_from_the_meta_device_follows_stock, "megatron", True),
    (a_layer_from_the_meta_device_follows_stock, "megatron", False),
    (registered_experts_are_initialised_in_a_job_on_the_meta_device,),
    *((padding_for_generation_changes_nothing, router) for router in ("ours", "megatron")),
    (stocks_experts_pad_for_quantization_after_our_dispatcher,),
]
