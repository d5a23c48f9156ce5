import itertools

import pytest
import torch

from moe_plugin import route
from moe_plugin_recipes.study.batches import Batches
from moe_plugin_recipes.study.domains import read_domains
from moe_plugin_recipes.study.scopes import ARMS, arm_config, in_one_process, run
from moe_plugin_recipes.study.settings import Scopes
from moe_plugin_recipes.study.trainer import Trainer

SETTINGS = Scopes(hidden_size=16, expert_width=8, sequence_length=16, layers=1, ranks=3, batch=12, coeff=0.1)


def balance_by_equation(scope, routes):
    """Eq. 30, 32 and 34 as the mean over ranks and microbatches of the loss that each would hold."""
    shape = (SETTINGS.microbatches, SETTINGS.ranks, -1, SETTINGS.sequence_length, SETTINGS.num_experts)
    counts = torch.zeros_like(routes.scores).scatter(1, routes.experts, 1).view(shape).sum(3)
    pooled = {
        "instance": counts,
        "local": counts.sum(2, keepdim=True),
        "synchronized": counts.sum((1, 2), keepdim=True),
        "online_global": counts.sum((1, 2), keepdim=True).cumsum(0),
        "exact_global": counts.sum((0, 1, 2), keepdim=True),
    }[scope]
    hard = pooled / pooled.sum(-1, keepdim=True)
    return SETTINGS.num_experts * (hard * routes.scores.view(shape).mean(3)).sum(-1).mean()


def test_one_process_gives_each_scope_the_gradient_of_several_ranks():
    window = Batches(SETTINGS, read_domains(SETTINGS)).draw(0, 0, 6).unflatten(0, (2, 3))
    gradients = {}
    for arm in ARMS:
        trainer = Trainer(SETTINGS, arm_config(SETTINGS, arm), seed=0)
        trainer.train(in_one_process(window, arm))
        router = trainer.model.moe[0].router
        gradients[arm] = router.weight.grad
        assert bool(router.balancer.bias.any()) == (arm == "bias")

        model, inputs = Trainer(SETTINGS, SETTINGS.layer(), seed=0).model, []
        model.moe[0].register_forward_pre_hook(lambda _, given, inputs=inputs: inputs.extend(given))
        loss, weight = model(window.flatten(0, 2)), model.moe[0].router.weight
        if arm not in ("bias", "none"):
            routes = route(inputs[0].flatten(0, 1) @ weight.T, SETTINGS.top_k)
            loss = loss + SETTINGS.coeff * balance_by_equation(arm, routes)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert (gradients[arm] - weight.grad).norm() < 1e-4 * weight.grad.norm(), arm
    del gradients["bias"]  # It starts at zero.
    for first, second in itertools.combinations(gradients.values(), 2):
        assert (first - second).norm() > 0.01 * first.norm()


@pytest.mark.parametrize("groups", [2, 4, 6])
def test_each_group_holds_one_domain_and_no_held_out_text(groups, tmp_path):
    for index, letter in enumerate("abc"):
        (tmp_path / f"{index}.txt").write_text((letter * 90 + letter.upper() * 10) * 20)
    settings = Scopes(batch=12, sequence_length=8, domains=tuple(map(str, sorted(tmp_path.iterdir()))))
    batches = Batches(settings, read_domains(settings))
    assert [bytes(domain.unique().tolist()) for domain in batches.held_out] == [b"A", b"B", b"C"]
    steps = [[bytes(group.unique().tolist()) for group in batches.draw(0, step, groups)] for step in range(8)]
    for step in steps:
        turns = [step.count(letter) for letter in (b"a", b"b", b"c")]
        assert sum(turns) == groups and max(turns) - min(turns) <= 1
    assert len(set(map(tuple, steps))) > 1


def test_from_a_collapsed_router_the_quantile_rule_balances_before_a_slow_sign_rule():
    settings = Scopes(start="collapsed", steps=15, seeds=1, lr=1e-6)  # The router all but stands still.
    arms = run(settings, read_domains(settings)).values
    assert all(arm["first_imbalance"] > 3 for arm in arms.values())
    assert arms["quantile"]["steps"] <= 15 < arms["sign at 0.001"]["steps"]
