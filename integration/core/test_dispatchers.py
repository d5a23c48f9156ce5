"""Each dispatcher and policy against the oracle, over gloo in fp32 and over NCCL in bf16."""

import itertools

import pytest
import torch
import torch.distributed as dist

from integration.core.parity import CAPACITIES, DISPATCHERS, TOKENS, case, check_step, device, shard, sources
from integration.ranks import run_ranks
from tests import oracle
from tests.compare import assert_close
from tests.core.reference import RECOMPUTE, expected_layer, make_layer, randn, select, wide_weights

SCENARIOS = ("mixed", "collapsed", "all padding", "no tokens", "unequal", "idle experts")
each_backend = pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])


def check_all(cases):
    dtype, errors = torch.float32 if device().type == "cpu" else torch.bfloat16, []
    for options in cases:
        with case(options):
            errors.append(check_step(**{"dtype": dtype} | options))
    return max(errors)


@each_backend
@pytest.mark.parametrize("world", [2, 4])
def test_every_dispatcher_and_policy_under_hard_loads(world, backend):
    # Two ranks take every combination, and four a third of them that still holds every pair of choices.
    cases = [
        {"dispatcher": dispatcher, "capacity": capacity, "scenario": scenario}
        for (i, dispatcher), (j, capacity), (k, scenario) in itertools.product(
            *map(enumerate, (DISPATCHERS, CAPACITIES.values(), SCENARIOS))
        )
        if world == 2 or (i + j + k) % 3 == 0
    ]
    run_ranks(world, check_all, cases, backend=backend)


@each_backend
@pytest.mark.parametrize(("world", "kinds"), [(2, list(RECOMPUTE)), (4, ["non-reentrant"])], ids=["2", "4"])
def test_microbatches_in_flight_under_recompute(world, kinds, backend):
    cases = [
        {"dispatcher": dispatcher, "capacity": CAPACITIES[capacity], "recompute": kind, "order": "FFBFBB"}
        for dispatcher in DISPATCHERS
        for kind, capacity in zip(kinds, ("rank/tail", "expert/tail", "rank/fair", "dropless"), strict=False)
    ]
    run_ranks(world, check_all, cases, backend=backend)


@each_backend
def test_other_shapes_and_settings(backend):
    variants = [
        {},  # Without max_tokens. Later variants make peer memory grow.
        {"num_experts": 2},
        {"num_experts": 6, "top_k": 5, "hidden_size": 13, "expert_width": 3},
        {"top_k": 1, "normalize": False},
        {"activation": "gelu", "scenario": "collapsed"},
        {"dtype": torch.bfloat16, "hidden_size": 33, "capacity": CAPACITIES["rank/tail"]},
        {"experts": "triton", "capacity": CAPACITIES["rank/tail"], "num_experts": 4},
    ]
    cases = [{"dispatcher": dispatcher} | variant for dispatcher in DISPATCHERS for variant in variants]
    cases += [{"dispatcher": "rowwise", "scenario": "collapsed"} | variants[-1]]
    cases += [{"scenario": "no tokens"}, {"capacity": CAPACITIES["rank/tail"]}]  # auto
    run_ranks(2, check_all, cases, backend=backend)


def validate_then_train():
    for dispatcher in DISPATCHERS:
        with case(dispatcher):
            layer = shard(make_layer(dispatcher=dispatcher, capacity=CAPACITIES["rank/tail"]))
            x = randn(TOKENS - 1, 12, seed=dist.get_rank()).to(device())
            with torch.inference_mode():
                expected = layer(x)
            y = layer(x)
            assert torch.equal(y, expected)
            y += x  # A residual connection, in place.
            y.sum().backward()


@each_backend
def test_training_may_follow_inference_mode_and_change_the_output_in_place(backend):
    run_ranks(2, validate_then_train, backend=backend)


def rowwise_rows():
    rank, world = dist.get_rank(), dist.get_world_size()
    whole = make_layer(dispatcher="rowwise", capacity=CAPACITIES["rank/tail"])
    layer, weights, (xs, valid), works = shard(whole), wide_weights(whole), sources("unequal", 0), []
    layer.experts.register_forward_pre_hook(lambda module, arguments: works.append(arguments[0]))
    layer(xs[rank], padding_mask=~valid[rank])
    expected = expected_layer(whole.config, weights, [x.double() for x in xs], valid)
    experts = [select(whole.config, weights, x.double().nan_to_num()).experts for x in xs]
    mine = torch.arange(8).chunk(world)[rank]
    rows = [
        x[((routes == expert) & ~lost).any(1) & mask]
        for expert in mine
        for x, routes, lost, mask in zip(xs, experts, expected.lost, valid, strict=True)
    ]
    (work,) = works
    assert work.slots.offsets.tolist() == [0, *expected.kept.sum(0)[mine].cumsum(0).tolist()]  # Eq. 26
    assert torch.equal(work.x[work.slots.order[: work.slots.offsets[-1]] // 2], torch.cat(rows))
    assert len(work.x) == oracle.rank_budget(0.7, TOKENS, 2)


def test_rowwise_sorts_routes_by_local_expert_then_source_then_token():
    run_ranks(4, rowwise_rows)


def order_of_events():
    whole = make_layer(dispatcher="allgather", shared_width=7)
    layer, x = shard(whole), randn(TOKENS, 12)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        y = layer(x)
    assert_close(y, whole(x))
    return [event.name for event in sorted(trace.events(), key=lambda event: event.time_range.start)]


def test_the_shared_expert_runs_after_the_rows_leave_and_before_they_are_awaited():
    for names in run_ranks(2, order_of_events):
        sent = max(place for place, name in enumerate(names) if name == "c10d::_allgather_base_")
        assert sent < names.index("_SharedExpert") < names.index("_LinearMap")
