"""What the Triton path launches, and what it holds for backward. Kernels are noted and not run."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

from moe_plugin import MoE, MoEConfig, Step
from moe_plugin.balancing.counters import TERMS
from tests.core.tape import Tape

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is on only without a GPU")
SHAPES = {"olmo": (2560, 2560, 48, 4, 1280), "fine": (2048, 1024, 64, 8, 1024), "finest": (2048, 512, 256, 8, 512)}
BALANCING = {"balance": {"coeff": 0.01}, "z_loss_coeff": 0.001, "bias": {"rate": 0.001}}


@pytest.fixture(autouse=True)
def idle_kernels():
    with mock.patch.object(GridExecutor, "__call__", lambda *arguments, **options: None):
        yield


def held_over_least(shape, tokens=16):
    """Both are proportional to the tokens. The weights' memory is never touched, and so never really allocated."""
    hidden, width, _, top_k, shared = shape
    balancing = BALANCING | {"balance": {"coeff": 0.01, "extra": [{"scope": "instance", "coeff": 0.01}]}}
    with torch.device("meta"):
        layer = MoE(MoEConfig(*shape, score="sigmoid", experts="triton", **balancing)).bfloat16()
    layer.to_empty(device="cpu")
    x, saved = torch.zeros(tokens, hidden, dtype=torch.bfloat16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x, padding_mask=torch.arange(tokens) > 9)
    weights = {parameter.data_ptr() for parameter in layer.parameters()}
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
    held = sum(size for address, size in storages.items() if address not in weights)
    return held / (2 * tokens * (hidden + 2 * (top_k * width + shared)))


@pytest.mark.parametrize("name", SHAPES)
def test_backward_holds_little_more_than_the_input_and_the_pre_activations(name):
    assert 1 < held_over_least(SHAPES[name]) <= 1.10


def launches():
    layer = MoE(MoEConfig(32, 16, 8, 4, 16, experts="triton", **BALANCING))
    x, step = torch.zeros(9, 32, requires_grad=True), Step(layer)
    step.begin()
    tape = Tape().record(lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], x))
    return [name for name, _ in tape.launches]


def test_routing_and_sorting_are_left_to_the_kernels():
    names = launches()
    assert names.count("_route") == names.count("_route_backward") == names.count("_place_slots") == 1
    assert not {"sort", "topk", "_softmax", "scatter_add_", "gather"} & set(names)
    assert len(names) <= 45


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        results = function(*arguments, **options or {})
        tensors = [leaf for leaf in tree_leaves((arguments, options, results)) if isinstance(leaf, torch.Tensor)]
        assert len({tensor.device for tensor in tensors}) <= 1, function
        return results


@pytest.mark.parametrize(("policy", "order"), [("rank", "tail"), ("expert", "fair")])
def test_a_step_moves_nothing_between_the_host_and_the_device(monkeypatch, policy, order):
    """The meta device stands for a GPU: it has no values, so any read by the host raises. It also has no autocast."""
    monkeypatch.setattr(torch, "autocast", lambda *arguments, **options: contextlib.nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: False)
    first, *extra = ({"scope": scope, "coeff": 0.1} for scope in TERMS if scope != "z")
    capacity = {"policy": policy, "order": order, "factor": 0.5, "max_tokens": 18}
    options = BALANCING | {"balance": first | {"extra": extra}, "capacity": capacity}
    layer = MoE(MoEConfig(32, 16, 8, 4, 16, experts="triton", **options)).to("meta")
    step, x = Step(layer), torch.zeros(2, 9, 32, device="meta", requires_grad=True)
    marks = {"padding_mask": x[..., 0] > 0, "document_ids": x[..., 0].long()}
    with OneDevice():
        step.begin(2, loss_scale=x.new_ones(1))
        with step.prepass():
            layer(x, **marks), layer(x, **marks)
        for _ in range(2):
            layer(x, **marks).sum().backward()
        assert set(step.end(skipped=x.new_zeros((), dtype=torch.bool))[""].losses) == set(TERMS)
