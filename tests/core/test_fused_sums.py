"""The shared expert's output and the input's three gradients are summed without passes of their own."""

import gc
import weakref

import pytest
import torch
from torch.distributed._composable import checkpoint
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from moe_plugin.diagnostics.stopwatch import Stopwatch
from moe_plugin.experts import Experts
from tests.compare import assert_close
from tests.core.reference import check_layer, expected_layer, make_layer, randn, wide_weights

X = randn(23, 12)
VALID = torch.ones(23, dtype=torch.bool)


class Adds(TorchDispatchMode):
    """Counts PyTorch's adds of tensors like `x`, autograd's own among them."""

    def __init__(self, x):
        super().__init__()
        self.size, self.count = (x.numel(), x.shape[-1]), 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.overloadpacket.__name__ in ("add", "add_") and arguments[0].dim():
            self.count += (arguments[0].numel(), arguments[0].shape[-1]) == self.size
        return function(*arguments, **options or {})


def adds_in_a_step(layer, x):
    with Adds(x) as adds:
        torch.autograd.grad(layer(x.requires_grad_()), x, torch.ones_like(x))
    return adds.count


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is on only without a GPU")
def test_a_step_has_no_add_of_the_inputs_size():
    layer = make_layer(shared_width=7, experts="triton")
    assert adds_in_a_step(layer, X.clone()) == 0
    layer.shared = torch.nn.Sequential(layer.shared)  # Autograd adds the gradient of any other module.
    assert adds_in_a_step(layer, X.clone()) == 1


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("shared_width", [0, 7])
def test_the_upstream_gradient_is_not_changed_and_backward_can_be_repeated(shared_width, autocast):
    layer, x, upstream = make_layer(shared_width=shared_width), X.clone().requires_grad_(), randn(23, 12, seed=1)
    with torch.autocast("cpu", enabled=autocast):
        y = layer(x) + x
    first, second = (torch.autograd.grad(y, x, upstream, retain_graph=True)[0] for _ in range(2))
    wide = X.double().requires_grad_()
    expected = expected_layer(layer.config, wide_weights(layer), [wide], [VALID]).outputs[0] + wide
    assert torch.equal(upstream, randn(23, 12, seed=1)) and torch.equal(first, second)
    assert_close(first, torch.autograd.grad(expected, wide, upstream.double())[0], 2**-6 if autocast else 1e-5)


@pytest.mark.parametrize("part", ["router", "shared"])
def test_a_loss_on_one_parts_result_alone(part):
    layer, x, seen = make_layer(shared_width=7), X.clone().requires_grad_(), []
    module = layer.get_submodule(part)
    module.register_forward_hook(lambda _, inputs, result: seen.append(getattr(result, "weights", result)))
    layer(x), module(x)
    in_the_layer, alone = (torch.autograd.grad(result.square().sum(), x)[0] for result in seen)
    assert_close(in_the_layer, alone)


@pytest.mark.parametrize("part", ["router", "shared"])
def test_a_hook_that_replaces_one_parts_input_changes_no_other_part(part):
    layer = make_layer(shared_width=7)
    weight = layer.router.weight if part == "router" else layer.shared.w1
    x, twin = X.clone().requires_grad_(), X.clone().requires_grad_()
    layer(twin).sum().backward()
    weight.data /= 2
    layer.get_submodule(part).register_forward_pre_hook(lambda _, inputs: (2 * inputs[0], *inputs[1:]))
    layer(x).sum().backward()
    assert_close(x.grad, twin.grad)


@pytest.mark.parametrize("frozen", ["router", "shared", "experts"])
def test_frozen_parts_pass_the_gradient_on(frozen):
    layer, x, twin = make_layer(shared_width=7), X.clone().requires_grad_(), X.clone().requires_grad_()
    layer(twin).sum().backward()
    layer.get_submodule(frozen).requires_grad_(False)
    layer(x).sum().backward()
    assert torch.equal(x.grad, twin.grad)


def test_a_checkpointed_shared_expert_is_right_and_keeps_no_graph_alive():
    layer = make_layer(shared_width=7)
    checkpoint(layer.shared)
    check_layer(layer, X)
    layer = make_layer(shared_width=7)
    checkpoint(layer.shared)
    x = X.clone().requires_grad_()
    layer(x)
    held = weakref.ref(x)
    del x
    gc.collect()
    assert held() is None


def test_a_shared_expert_of_another_dtype_is_added_as_pytorch_would():
    layer = make_layer(shared_width=7)
    expected = layer(X)
    layer.shared.register_forward_hook(lambda _, inputs, result: result.double())
    assert layer(X).dtype == torch.float64
    assert_close(layer(X), expected)


def input_gradient(layer):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(layer(x), x, randn(23, 12, seed=1))[0]


@pytest.mark.parametrize("part", ["router", "shared"])
def test_a_part_that_runs_without_gradients_loses_only_its_own(part):
    layer, twin = make_layer(shared_width=7), make_layer(shared_width=7)
    module = layer.get_submodule(part)
    module.forward = torch.no_grad()(module.forward)
    twin.get_submodule(part).register_forward_pre_hook(lambda _, inputs: (inputs[0].detach(), *inputs[1:]))
    assert_close(input_gradient(layer), input_gradient(twin))


def test_a_shared_expert_whose_forward_was_put_under_a_reentrant_checkpoint():
    layer = make_layer(shared_width=7)
    forward = layer.shared.forward
    layer.shared.forward = lambda x: torch.utils.checkpoint.checkpoint(forward, x, use_reentrant=True)
    check_layer(layer, X)


@pytest.mark.slow
def test_a_shared_expert_that_is_compiled_alone():
    layer = make_layer(shared_width=7)
    layer.shared.compile(backend="aot_eager")
    check_layer(layer, X)


class Halved(Experts):
    def forward(self, work):
        return super().forward(work) / 2


@pytest.mark.parametrize("by_hook", [False, True])
def test_code_around_the_experts_gets_their_result_without_the_shared_experts(by_hook):
    layer, twin = make_layer(shared_width=7), make_layer(shared_width=7)
    twin.experts.w2.data /= 2
    if by_hook:
        layer.experts.register_forward_hook(lambda _, inputs, result: result / 2)
    else:
        layer.experts.__class__ = Halved
    assert_close(layer(X), twin(X))


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("kind", ["backward", "global"])
def test_other_hooks_on_the_experts_leave_the_shared_expert_alone(kind):
    layer, twin = make_layer(shared_width=7), make_layer(shared_width=7)
    if kind == "backward":
        hook = layer.experts.register_full_backward_pre_hook(lambda _, grads: (0 * grads[0],))
    else:
        hook = register_module_forward_hook(lambda module, _, y: 0 * y if module is layer.experts else None)
    with hook:
        layer(X.clone().requires_grad_()).sum().backward()
    twin(X).sum().backward()
    assert_close(layer.shared.w1.grad, twin.shared.w1.grad)


def test_a_subclass_of_the_router_with_the_released_signature():
    layer, twin = make_layer(), make_layer()

    class Cooler(type(layer.router)):
        def logits(self, x):
            return super().logits(x) / 2

    layer.router.__class__ = Cooler
    twin.router.weight.data /= 2
    assert_close(input_gradient(layer), input_gradient(twin))


def test_pytorchs_counter_sees_all_six_products_of_the_shared_expert():
    """It has no formula for `addmm_`."""
    flops = []
    for width in (0, 7):
        with FlopCounterMode(display=False) as counter:
            make_layer(shared_width=width)(X.clone().requires_grad_()).sum().backward()
        flops.append(counter.get_total_flops())
    assert flops[1] - flops[0] == 18 * 23 * 12 * 7


def test_the_upstream_gradient_is_not_changed_when_a_hook_passes_it_around_the_experts():
    layer, upstream = make_layer(), randn(23, 12, seed=1)
    layer.experts.register_forward_hook(lambda _, inputs, result: inputs[0].x + inputs[0].weights[:, :1])
    layer(X.clone().requires_grad_()).backward(upstream)
    assert torch.equal(upstream, randn(23, 12, seed=1))


def test_the_monitors_timing_changes_no_bit():
    layer, twin = (make_layer(shared_width=7).bfloat16() for _ in range(2))
    Stopwatch(layer, layer.shared, lambda: True).armed = True
    x = X.bfloat16().requires_grad_()
    y, twins = layer(x), twin(x)
    assert torch.equal(y, twins) and torch.equal(*(torch.autograd.grad(result, x, x)[0] for result in (y, twins)))


def test_the_shared_expert_gives_its_shape_on_the_meta_device():
    assert make_layer(shared_width=7).shared.to("meta")(X.to("meta")).shape == X.shape
