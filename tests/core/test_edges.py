"""Boundaries of routing, balancing and capacity that ordinary steps do not reach."""

from types import SimpleNamespace

import pytest
import torch

from moe_plugin import ConfigError, Step, balance_loss, rank_keep, route
from moe_plugin.balancing.quantile import Quantile
from moe_plugin.balancing.scopes import narrowest_equal
from moe_plugin.balancing.step import summarize
from moe_plugin.diagnostics import Monitor
from tests import oracle
from tests.compare import assert_close
from tests.core.reference import make_layer, randn, select, wide_weights
from tests.core.window import Window


@pytest.mark.parametrize(
    ("scope", "replicas", "shards", "microbatches", "equal"),
    [
        ("exact_global", 2, 1, 1, "synchronized"),
        ("online_global", 1, 1, 2, "online_global"),
        ("online_global", 1, 1, 1, "local"),
        ("synchronized", 2, 1, 2, "synchronized"),
        ("synchronized", 1, 2, 2, "microbatch"),
        ("microbatch", 2, 1, 2, "local"),
        ("instance", 1, 1, 1, "instance"),
    ],
)
def test_the_narrowest_scope_with_the_same_loss(scope, replicas, shards, microbatches, equal):
    assert narrowest_equal(scope, SimpleNamespace(replicas=replicas, shards=shards), microbatches) == equal


def test_the_loss_of_one_token():
    assert_close(balance_loss(torch.tensor([[0.75, 0.25]]), torch.tensor([[0]])), 1.5)


def test_a_budget_of_zero_keeps_nothing():
    assert not rank_keep(torch.ones(2, 4, dtype=torch.int64), 0).any()


@pytest.mark.parametrize(("num_groups", "group_top_k"), [(8, 2), (2, 3)])
def test_groups_that_cannot_give_top_k_experts_are_refused(num_groups, group_top_k):
    with pytest.raises(ConfigError) as refusal:
        route(randn(3, 8), 4, num_groups=num_groups, group_top_k=group_top_k)
    assert (refusal.value.key, refusal.value.value) == ("group_top_k", group_top_k)


def test_margins_beyond_the_quantile_histogram_fall_into_its_end_bins():
    histogram = Quantile(3, 1).statistic(torch.tensor([[9.0, 0.0, -9.0]]), torch.zeros(3), torch.tensor([[0]]))
    assert histogram.nonzero().tolist() == [[0, 0], [1, 500], [2, 999]]


def test_a_step_of_padding_alone_logs_zeros():
    layer = make_layer(balance={"coeff": 0.3})
    step = Step(layer)
    step.begin()
    layer(randn(5, 12), padding_mask=torch.ones(5, dtype=torch.bool)).sum().backward()
    report = step.end()[""]
    assert report.calls == 0 and not any(summarize([report]).values())


def test_a_layer_that_several_depths_share_sums_its_z_loss():
    layer = make_layer(balance={"coeff": 0.3}, z_loss_coeff=0.1)
    layer.router.balancer.host.calls_per_microbatch = 3
    assert layer.router.balancer.coefficients == pytest.approx({"local": 0.3, "z": 0.3})


def test_hooks_that_copy_saved_tensors_leave_balancing_as_it_is():
    layer, window = make_layer(balance={"coeff": 0.3}), Window()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        window.drive(Step(layer), layer)
    assert_close(layer.router.weight.grad, window.expected(layer, {"local": 0.3})[0])


def test_the_monitors_centred_product_under_exact_global_is_the_whole_steps(tmp_path):
    layer, window = make_layer(balance={"scope": "exact_global", "coeff": 0.3}), Window(microbatches=2)
    monitor, step = Monitor(tmp_path, every=1), Step(layer)
    monitor.attach(layer)
    window.drive(step, layer)
    step.end()
    routes = select(layer.config, wide_weights(layer), window.x[~window.padding].double())
    assert_close(
        monitor.end_step(1)["centred_product"][0], oracle.balance_loss(routes.scores, routes.experts) - 1, 1e-4
    )
