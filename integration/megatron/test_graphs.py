"""Balancing and the monitor under CUDA graphs and reruns, in Megatron's own schedule."""

import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from megatron.core.full_cuda_graph import FullCudaGraphWrapper, StaticBufferLoader
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

from integration.cases import case_name, faults_fixture
from integration.megatron.captures import graph_route, taped_graphs
from integration.megatron.models import HIDDEN, LENGTH, TOP_K, gpt, megatron_config, seed, start
from integration.megatron.parity import STOCK_SIGMOID, Trial, balanced, capacity, plugin_config
from integration.megatron.training import distributed, make_batch, run_schedule
from moe_plugin.diagnostics import read_routing
from moe_plugin.megatron import RoutingWatch
from moe_plugin.megatron.compat import versions
from tests.compare import assert_close
from tests.oracle import SCOPES

STOCK_PARTS = {"dispatcher": "megatron", "experts": "megatron"}
GRAPHED_SCOPES = [scope for scope in SCOPES if scope != "exact_global"]
ROUTES = 2 * 2 * LENGTH * TOP_K  # in one layer's step: microbatches × sequences × length × K


def options(**changes):
    balancing = {"balance": balanced(*GRAPHED_SCOPES), "z_loss_coeff": 0.05, "bias": {"rate": 0.01}}
    return plugin_config(score="sigmoid", **balancing | STOCK_PARTS | changes)


def graphs_over(*modules):
    """Megatron's config refuses these without Transformer Engine, so only our own code is told of them."""
    return mock.patch.object(versions, "graphed_modules", lambda config: list(modules))


def graph_routes(chunks):
    for layer in chunks[0].decoder.layers:
        graph_route(layer.mlp, torch.randn(LENGTH, 2, HIDDEN))


def partial_graphs(router, policy, eager_steps):
    start()
    with graphs_over("moe_router"), tempfile.TemporaryDirectory() as folder:
        trial = Trial(options(capacity=capacity(policy)), False, router=router, **STOCK_SIGMOID)
        watch, requested = RoutingWatch(folder, every=2), 0
        watch.attach(trial.model)
        for number in range(4):
            if number == eager_steps:
                graph_routes(trial.chunks)
            expected = trial.check_step(make_batch(2, seed=number))
            requested += torch.stack([layer[0] for layer in expected.layers.values()])
        watch.close()
        assert read_routing(folder)["requested"].sum(0).tolist() == requested.tolist()


def watched_stock_model():
    seed(0)
    config = megatron_config(moe_aux_loss_coeff=0.1)
    MoEAuxLossAutoScaler.set_loss_scale(torch.ones(1))  # As Megatron's trainer does, before stock's loss warms up.
    return gpt(config, attention=False)


def the_monitor_alone_counts_replays():
    start()
    counts = []
    for graphed in (False, True):
        with graphs_over("moe_router"), tempfile.TemporaryDirectory() as folder:
            chunks = watched_stock_model()
            model, watch = distributed(chunks), RoutingWatch(folder, every=1)
            watch.attach(model)
            for number in range(3):
                if graphed and number == 1:
                    graph_routes(chunks)
                run_schedule(model, make_batch(2, seed=number))
            watch.close()
            counts.append(read_routing(folder)["requested"].tolist())
    assert counts[0] == counts[1] and torch.tensor(counts[0]).sum() == 3 * 2 * ROUTES


def a_monitor_attached_after_the_capture_is_refused():
    start()
    with graphs_over("moe_router"), tempfile.TemporaryDirectory() as folder:
        chunks = watched_stock_model()
        model = distributed(chunks)
        graph_routes(chunks)
        RoutingWatch(folder).attach(model)
        with pytest.raises(RuntimeError, match=r"layers.0 counted 0 tokens in 0 microbatches"):
            run_schedule(model, make_batch(2))


def a_counted_warm_up_stops_the_step():
    start()
    with graphs_over("moe_router"):
        trial = Trial(options(), False, router="megatron", **STOCK_SIGMOID)
        trial.check_step(make_batch(2))
        with mock.patch("moe_plugin.megatron.training.loop.is_building_graphs", lambda: False):
            graph_routes(trial.chunks)
        with pytest.raises(RuntimeError, match="counted 160 tokens in 5 microbatches, and was given 64 in 2"):
            run_schedule(trial.model, make_batch(2))


def history(router, wrap, steps=4, **settings):
    """The gradients and biases after each step, and the monitor's rows. A graph needs experts of a fixed size."""
    fixed = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
    schedule = {"scope": "online_global", "coeff": [[0, 0.1], [4, 1]]}
    config = megatron_config(**STOCK_SIGMOID, **fixed, moe_router_enable_expert_bias=True)
    vars(config).update(settings)
    seed(0)
    chunks = gpt(config, router and options(balance=schedule), attention=False, router=router)
    model, states = distributed(chunks), []
    wrapped = wrap(get_forward_backward_func(), model)
    with tempfile.TemporaryDirectory() as folder:
        watch = RoutingWatch(folder, every=2)
        watch.attach(model)
        for number in range(steps):
            run_schedule(model, make_batch(2, seed=number), lambda _: wrapped)
            states += [parameter.main_grad.clone() for parameter in chunks[0].parameters()]
            states += [value.clone() for key, value in chunks[0].state_dict().items() if key.endswith("expert_bias")]
        watch.close()
        rows = read_routing(folder)
    assert rows["requested"].sum() == steps * 2 * ROUTES
    return states + [torch.tensor(rows[name].copy()).double() for name in ("requested", "dropped", "soft_mass")]


def assert_same(ours, theirs):
    for mine, expected in zip(ours, theirs, strict=True):
        assert_close(mine, expected)


def whole_iteration_graph(router):
    start()
    FullCudaGraphWrapper.cuda_graph["training"], FullCudaGraphWrapper.curr_iteration["training"] = None, 0
    StaticBufferLoader.static_buffers["training"].clear()
    eager = history(router, lambda schedule, _: schedule)
    with graphs_over("full_iteration"), taped_graphs():
        replayed = history(router, lambda schedule, _: FullCudaGraphWrapper(schedule, cuda_graph_warmup_steps=1))
    assert FullCudaGraphWrapper.cuda_graph["training"] is not None
    assert_same(replayed, eager)


def a_step_that_overflows_and_runs_again_counts_once():
    from megatron.core.transformer.moe import paged_stash

    def runner(schedule, model):
        """Only HybridEP can overflow, so the runner is told that the first attempts of steps 1, 2 and 4 did."""
        overflows, config = iter([1, 0, 1, 0, 0, 1, 0]), model[0].config
        made = paged_stash.PagedStashRunner(config, False, model, None, schedule)
        made.moe_layers, made.check_moe_overflow = [], lambda: (next(overflows), 0, 0)
        made.stash_manager = SimpleNamespace(overflow=None, host_spill=None, release_stash_buffers=lambda: None)
        made._required_recv_capacity = None
        return made

    start()
    once = history("megatron", lambda schedule, _: schedule)
    assert_same(history("megatron", runner, moe_expert_rank_capacity_factor=1.0), once)


CASES = [
    (partial_graphs, "megatron", "rank", 1),
    (partial_graphs, "megatron", "dropless", 0),
    (partial_graphs, "ours", "rank", 1),
    (the_monitor_alone_counts_replays,),
    (a_monitor_attached_after_the_capture_is_refused,),
    (a_counted_warm_up_stops_the_step,),
    *((whole_iteration_graph, router) for router in ("megatron", "ours", None)),
]
if versions.has_trainer():
    CASES.append((a_step_that_overflows_and_runs_again_counts_once,))

faults = faults_fixture(1, CASES)


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_recorded_replays(faults, case):
    assert faults[case] is None, faults[case]
