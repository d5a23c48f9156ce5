"""Expert-tensor parallelism: two expert ranks, each a pair that splits every expert's width."""

import itertools

import pytest
import torch
import torch.distributed as dist

from integration.core.parity import CAPACITIES, DISPATCHERS, TOKENS, case, sources
from integration.ranks import run_ranks
from moe_plugin import ConfigError, Step
from moe_plugin.dispatch.transport import Transport
from moe_plugin.experts import Experts
from tests.compare import assert_close
from tests.core.reference import dirty_memory, expected_layer, make_layer, randn, watch_admission, wide_weights


def groups():
    return [dist.new_subgroups_by_enumeration(ranks)[0] for ranks in ([[0, 2], [1, 3]], [[0, 1], [2, 3]])]


def own(w1, w2):
    owner, half = divmod(dist.get_rank(), 2)
    gate_up = torch.cat([part.chunk(2, 1)[half] for part in w1.chunk(2)[owner].chunk(2, 1)], 1)
    return gate_up, w2.chunk(2)[owner].chunk(2, 2)[half].contiguous()


def check(expert_group, width_group, dispatcher, capacity, scenario):
    rank, whole = dist.get_rank(), make_layer(dispatcher=dispatcher, capacity=capacity)
    weights, router, step = wide_weights(whole), whole.router, Step(whole)
    transport, experts = Transport(whole.config, expert_group, width_group), Experts(whole.config, 4, 5)
    experts.w1.data, experts.w2.data = own(whole.experts.w1.data, whole.experts.w2.data)
    seen, (xs, valid) = watch_admission(transport), sources(scenario, 0)
    x, upstreams = xs[rank].clone().requires_grad_(), [randn(*x.shape, seed=50 + r) for r, x in enumerate(xs)]
    step.begin()
    with dirty_memory():
        transfer = transport.start(x, router(x, ~valid[rank]))
        y = transfer.combine(experts(transfer.wait()))
        y.backward(upstreams[rank])
    dist.all_reduce(router.weight.grad)

    xs = [each.double().requires_grad_() for each in xs]
    pooled = make_layer(capacity=capacity and capacity | {"max_tokens": 2 * TOKENS}).config
    pools = ([torch.cat(each[:2]), torch.cat(each[2:])] for each in (xs, valid))
    expected = expected_layer(pooled, weights, *pools, seen[0].kept)
    outputs = torch.cat(expected.outputs)
    outputs.backward(torch.cat(upstreams).double())
    assert_close(y, outputs.split([len(each) for each in xs])[rank], name="output")
    assert_close(x.grad, xs[rank].grad, name="input")
    assert_close(router.weight.grad, weights["router.weight"].grad, name="router")
    gradients = own(weights["experts.w1"].grad, weights["experts.w2"].grad)
    for parameter, gradient in zip(experts.parameters(), gradients, strict=True):
        assert_close(parameter.grad, gradient, name="experts")
    report = step.end()[""]
    assert torch.equal(report.requested, expected.requested.sum(0)) and torch.equal(report.kept, expected.kept.sum(0))


def check_all():
    pair = groups()
    loads = [({}, "mixed"), *zip(CAPACITIES.values(), itertools.cycle(["unequal", "no tokens", "all padding"]))]
    for dispatcher, (capacity, scenario) in itertools.product(DISPATCHERS, loads):
        with case(dispatcher, capacity, scenario):
            check(*pair, dispatcher, capacity, scenario)


def test_a_width_group_acts_as_one_source():
    run_ranks(4, check_all)


def one_rank_too_long():
    pair, x = groups(), randn(TOKENS + (dist.get_rank() == 0), 12)
    for capacity in ({"max_tokens": TOKENS}, {}):
        layer = make_layer(capacity=capacity)
        with case(capacity), pytest.raises(ConfigError, match="max_tokens"):
            Transport(layer.config, *pair).start(x, layer.router(x))


def test_too_many_tokens_in_one_width_group_stop_the_other_too():
    run_ranks(4, one_rank_too_long, timeout=60)
