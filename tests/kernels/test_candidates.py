"""Each named candidate alone, as the tuner and the check at first use run it."""

import dataclasses
import math

import pytest
import torch

from moe_plugin_kernels import triton_ops, twins
from moe_plugin_kernels.candidates import LIBRARY, PRODUCTS, Shape, candidates, triton_candidates
from moe_plugin_kernels.rule import Rule
from moe_plugin_kernels.trial import Trial, uneven_routing
from moe_plugin_kernels.triton_ops import launch
from tests.kernels.oracle import DEVICE

SHAPE = Shape(72, 40, 3, main_grad=True)


@pytest.fixture
def hopper(monkeypatch):
    """The interpreter runs Hopper's tilings too. A real GPU runs those that it has."""
    if DEVICE.type == "cpu":
        hardware = dataclasses.replace(launch.hardware(DEVICE), hopper=True)
        monkeypatch.setattr(launch, "hardware", lambda device: hardware)


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize(
    "shape",
    [
        SHAPE,
        pytest.param(Shape(264, 264, 3, "gelu", "float16", "separate"), marks=pytest.mark.slow),
        pytest.param(Shape(264, 264, 3, layout="separate", main_grad=True), marks=pytest.mark.slow),
        pytest.param(Shape(264, 264, 3, main_grad=True, transposed=True), marks=pytest.mark.slow),
        pytest.param(
            Shape(264, 264, 3, "geglu interleaved", layout="separate", transposed=True), marks=pytest.mark.slow
        ),
    ],
    ids=["small", "several-tiles-ungated", "several-tiles", "transposed", "transposed-interleaved"],
)
def test_every_candidate_is_right(hopper, product, shape):
    trial = Trial(shape, DEVICE, uneven_routing(shape.experts, 40 if shape is SHAPE else 200, 2))
    errors = {name: trial.error(product, name) for name in (*LIBRARY, *triton_candidates(product))}
    assert max(errors.values()) <= trial.tolerance, errors


def test_the_routing_has_an_idle_expert_unused_slots_and_uneven_loads():
    unused, *loads = (uneven_routing(8, 1000, 4).flatten() + 1).bincount().tolist()
    assert unused > 0 and loads.count(0) == 1 and max(loads) > 1.3 * sum(loads) / 7


def test_a_cpu_is_offered_the_library_candidates():
    cpu = torch.device("cpu")
    assert candidates("down", SHAPE, cpu) == ["torch", "grouped_mm"]
    assert candidates("down", SHAPE._replace(dtype="float64"), cpu) == ["torch"]


@pytest.mark.parametrize(("spoil", "least"), [(1.02, 0.015), (math.nan, math.inf)])
def test_a_wrong_candidate_shows(monkeypatch, spoil, least):
    project = triton_ops.project
    monkeypatch.setattr(triton_ops, "project", lambda *arguments: project(*arguments) * spoil)
    assert Trial(SHAPE, DEVICE, uneven_routing(3, 20, 2)).error("down", "triton") >= least


@pytest.mark.parametrize("score", ["softmax", "topk_softmax", "sigmoid", "sqrtsoftplus"])
def test_the_row_kernels_pass_their_check(score):
    assert twins.check_rows(24, 8, Rule(2, score, mass=True, z=True), torch.bfloat16, DEVICE) is None
