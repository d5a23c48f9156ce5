"""Every causal MoE family of the installed transformers, against the same model before `attach`."""

import copy
import functools
import re
from pathlib import Path

import pytest
import torch

from moe_plugin import ConfigError, Step, record_routes, replay_routes
from moe_plugin.transformers import attach
from tests.transformers.families import (
    EXPERTS,
    batch,
    gradients,
    moe_families,
    relative_error,
    routers_of,
    tiny_model,
)

QUICK = ("deepseek_v3", "gpt_oss", "granitemoe", "llama4", "qwen3_moe")
MANUAL = (Path(__file__).parents[2] / "docs/transformers.md").read_text()
# The manual's table: a row's first words, and the families in its last cell.
ROWS = {
    row[1]: re.findall(r"`(\w+)`", row[2]) for row in re.finditer(r"^\| (Ours|Theirs|Refused).*\|(.*)\|$", MANUAL, re.M)
}
REQUIRED = "qwen3_moe qwen3_next qwen3_5_moe deepseek_v3 glm4_moe gpt_oss mixtral olmoe granitemoe"


def each(families):
    cases = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in families]
    return pytest.mark.parametrize("family", cases)


ATTACHED = [family for family in moe_families() if family not in ROWS["Refused"]]


def inputs():
    mask = torch.ones(2, 12, dtype=torch.long)
    mask[1, 9:] = 0
    return batch() | {"attention_mask": mask, "use_cache": False}


def trained(model):
    torch.manual_seed(0)  # Some routers draw random numbers.
    output = model(**inputs())
    output.loss.backward()
    return output.logits.detach(), gradients(model)


@functools.cache
def untouched(family):
    model, selections = tiny_model(family), {}
    for name, router in routers_of(model).items():
        router.register_forward_hook(lambda _, __, output, name=name: selections.update({name: output[2]}))
    return *trained(model), selections


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    whole = [torch.cat([tensor.flatten() for tensor in found.values()]) for found in (actual, expected)]
    assert relative_error(*whole) < 1e-5
    # Elsewhere some gradients nearly cancel, so that rounding alone changes them by more.
    for name in filter(re.compile(r"experts\.|\.(gate|router)\.").search, expected):
        assert relative_error(actual[name], expected[name]) < 1e-5, name


@each(ATTACHED)
def test_logits_gradients_and_counts_are_the_untouched_models(family):
    expected_logits, expected_gradients, selections = untouched(family)
    model = tiny_model(family)
    keys = list(model.state_dict())
    step = Step(attach(model))
    step.begin()
    logits, found = trained(model)
    reports = step.end()
    assert list(model.state_dict()) == keys
    assert relative_error(logits, expected_logits) < 1e-5
    assert_same_gradients(found, expected_gradients)
    assert list(reports) == list(selections) != []
    for name, experts in selections.items():
        valid = experts[inputs()["attention_mask"].flatten() == 1]
        assert torch.equal(reports[name].requested, valid.flatten().bincount(minlength=EXPERTS))


@each(family for family in ATTACHED if family != "phimoe")
def test_a_replay_with_recompute_gives_the_gradients_of_the_forward_that_selected_so(family):
    """Then other routes are forced, also outside the groups that the router would have kept."""
    expected_logits, expected_gradients, selections = untouched(family)
    model = attach(tiny_model(family))
    with record_routes(model) as routes, torch.no_grad():
        model(**inputs())
    assert all(torch.equal(routes[name][0], experts) for name, experts in selections.items())
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable()
    with replay_routes(model, routes):
        logits, found = trained(model)
    assert relative_error(logits, expected_logits) < 1e-5
    assert_same_gradients(found, expected_gradients)
    name, other = list(routes)[-1], copy.deepcopy(routes)
    other[name][0] = (other[name][0] + 3) % EXPERTS
    seen = []
    routers_of(model)[name].register_forward_hook(lambda _, __, output: seen.append(output))
    with replay_routes(model, other), torch.no_grad():
        model(**batch(), use_cache=False)
    assert torch.equal(seen[0][2], other[name][0]) and (seen[0][1] != 0).all()


@each(ROWS["Refused"])
def test_the_rest_are_refused_by_name_and_left_alone(family):
    model = tiny_model(family)
    modules = list(model.modules())
    with pytest.raises(ConfigError, match=re.match(r"[A-Z][a-z]+", type(model).__name__)[0]):
        attach(model)
    assert list(model.modules()) == modules


@pytest.mark.slow
def test_the_manuals_table_is_what_attach_does():
    found = {"Ours": [], "Theirs": [], "Refused": ROWS["Refused"]}
    for family in ATTACHED:
        experts = [module for module in attach(tiny_model(family)).modules() if hasattr(module, "is_concatenated")]
        found["Ours" if experts[-1].config._experts_implementation == "moe_plugin" else "Theirs"].append(family)
    assert found == ROWS, "\n".join(
        f"{row}: {', '.join(f'`{name}`' for name in names)}" for row, names in found.items()
    )
    assert len(ATTACHED) >= 40 and set(REQUIRED.split()) <= set(ATTACHED)
