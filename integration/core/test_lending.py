"""Lending against the dropless float64 oracle. `check_step` also holds each rank to its budget, under NaN."""

import functools
import itertools
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from integration.cases import case_name, run_cases
from integration.core.parity import CAPACITIES, LEND, TOKENS, TOLERANCE, check_step, device, shard
from integration.core.test_send_once import on_nodes
from moe_plugin import Step
from moe_plugin.dispatch.lending import loan, slots
from tests.compare import assert_close
from tests.core.reference import BIAS, RECOMPUTE, make_layer, randn, watch_admission

BOTH = ("alltoall", "rowwise")
LOADS = ("uniform", "skewed", "collapsed", "idle experts", "no tokens", "all padding", "unequal")
VARIANTS = {
    "factor 1.25": {"capacity": LEND | {"factor": 1.25}},
    "one expert a rank": {"num_experts": 2, "top_k": 1, "normalize": False},
    "odd shape": {"num_experts": 6, "top_k": 3, "hidden_size": 13, "expert_width": 3},
    "gelu": {"activation": "gelu"},
    "bf16": {"dtype": torch.bfloat16},
    "grouped_mm": {"experts": "grouped_mm", "hidden_size": 16, "expert_width": 8},
    "moving bias": {"bias": {"rate": 0.1}},
    "triton": {"experts": "triton", "num_experts": 4},
}


def dtype():
    return torch.float32 if device().type == "cpu" else torch.bfloat16


def collapsed(dispatcher, capacity=LEND, seed=0, **options):
    whole = make_layer(dispatcher=dispatcher, capacity=capacity, **options).to(dtype())
    whole.get_buffer(BIAS)[4 * seed : 4 * seed + 2] = 9
    return shard(whole)


def tokens(seed=0):
    return randn(TOKENS, 12, seed=seed + dist.get_rank()).to(device(), dtype()).requires_grad_()


def results(run, *layers):
    """The output, and the gradients of the input and of each parameter that has one."""
    x = tokens()
    y = run(x)
    y.square().sum().backward()
    return [y, x.grad, *(p.grad for layer in layers for p in layer.parameters() if p.requires_grad)]


def assert_all_close(found, expected, tolerance=None):
    for ours, right in zip(found, expected, strict=True):
        assert_close(ours, right, tolerance or TOLERANCE[dtype()])


def equals_the_oracle(dispatcher, load):
    check_step(load, dtype=dtype(), dispatcher=dispatcher, capacity=LEND)


def across_nodes(layout):
    with on_nodes(layout):
        for load in ("skewed", "collapsed"):
            check_step(load, dtype=dtype(), dispatcher="alltoall", capacity=LEND, num_experts=16, top_k=3)


def in_flight_under_recompute(dispatcher, kind):
    check_step("skewed", "FFBFBB", kind, dtype(), dispatcher=dispatcher, capacity=LEND)


def other_settings(dispatcher, name):
    check_step("collapsed", **{"dtype": dtype(), "dispatcher": dispatcher, "capacity": LEND} | VARIANTS[name])


def layers_share_the_slots(dispatcher, recompute):
    """The first and third layer lend from one rank, and the second from the other. One checkpoint holds all three."""
    found = []
    for capacity in ({"max_tokens": TOKENS}, LEND):
        slots._slots.clear()
        model = torch.nn.Sequential(*(collapsed(dispatcher, capacity, seed % 2) for seed in range(3)))
        model[2].experts.w1.data.neg_()
        found.append(results(partial(RECOMPUTE[recompute], model), model))
    assert len(slots._slots) == 1
    assert_all_close(*found)


def partly_frozen(dispatcher):
    """The borrower trains none of its own experts, and the lender only w2."""
    found = []
    for capacity in ({}, LEND):
        layer = collapsed(dispatcher, capacity)
        layer.experts.w1.requires_grad_(False)
        layer.experts.w2.requires_grad_(dist.get_rank() == 0)
        found.append(results(layer, layer))
    assert_all_close(*found)


def under_autocast(dispatcher):
    found = []
    for layer in (collapsed(dispatcher, capacity).float() for capacity in ({}, LEND)):
        found.append(results(torch.autocast(device().type, torch.bfloat16)(layer), layer))
    assert_all_close(*found, TOLERANCE[torch.bfloat16])


def main_grad_is_whole_when_the_hook_runs(dispatcher):
    """In bf16, two fp32 sums agree only if no part of either was rounded to bf16 on its way."""
    found = []
    for capacity in ({}, LEND):
        layer, at_hook = collapsed(dispatcher, capacity, experts="torch").bfloat16(), []
        layer.experts.forward = partial(layer.experts.forward, main_grad=True)
        for weight in layer.experts.parameters():
            weight.main_grad = torch.ones_like(weight, dtype=torch.float32)
            weight.register_post_accumulate_grad_hook(lambda w, at_hook=at_hook: at_hook.append(w.main_grad.clone()))
        layer(tokens().bfloat16()).backward(tokens(9).detach().bfloat16())
        found.append(sorted(at_hook, key=torch.numel))
    assert len(found[0]) == 2
    assert_all_close(*found, 1e-5)


def a_captured_backward_fills_the_slots_again():
    """Replaying another layer's CUDA graph overwrites the slots, and the host does not learn of it."""
    layer, dropless = collapsed("rowwise"), collapsed("rowwise", {})

    def run(x):
        with mock.patch.object(loan, "_is_captured", lambda _: True):
            y = layer(x)
        for spare in slots._slots.values():
            for stack in spare.weights:
                stack.fill_(torch.nan)
        return y

    assert_all_close(results(run, layer), results(dropless, dropless))


def weights_that_move_before_backward_are_refused(dispatcher):
    layer = collapsed(dispatcher)
    loss = layer(tokens()).sum()
    layer.experts.w2.data = layer.experts.w2.data.clone()
    with pytest.raises(RuntimeError, match="moved to other memory"):
        loss.backward()


def repeats_to_the_bit(dispatcher):
    first, second = (results(layer, layer) for layer in (collapsed(dispatcher), collapsed(dispatcher)))
    assert all(map(torch.equal, first, second))


def two_backwards_of_one_forward(dispatcher):
    layer, x = collapsed(dispatcher), tokens()
    loss = layer(x).square().sum()
    torch.autograd.grad(loss, x, retain_graph=True)
    first, second = (torch.autograd.grad(loss, [*layer.experts.parameters()], retain_graph=True) for _ in range(2))
    dropless = collapsed(dispatcher, {})
    assert_all_close([*first, *second], 2 * results(dropless, dropless.experts)[2:])


def a_second_derivative_is_refused(dispatcher):
    layer, x = collapsed(dispatcher), tokens()
    inputs = [x, layer.experts.w2]
    gradients = torch.autograd.grad(layer(x).sum(), inputs, create_graph=True)
    for gradient in gradients:
        with pytest.raises(NotImplementedError, match="no second derivative"):
            torch.autograd.grad(gradient.sum(), inputs, retain_graph=True)


def training_may_follow_inference_mode(dispatcher):
    slots._slots.clear()
    layer = collapsed(dispatcher)
    with torch.inference_mode():
        expected = layer(tokens())
    assert torch.equal(results(layer, layer)[0], expected)


class Messages(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.namespace == "c10d" and func.overloadpacket.__name__ in ("send", "recv_")
        return func(*args, **kwargs or {})


def no_overflow_moves_no_weights():
    for factor, moves in ((1, True), (2, False)):
        layer = collapsed("alltoall", LEND | {"factor": factor})
        with Messages() as messages:
            results(layer, layer)
        assert (messages.count > 0) == moves


def a_backward_of_the_shared_expert_alone_moves_no_weights():
    layer = collapsed("alltoall", shared_width=7).requires_grad_(False).eval()
    layer.shared.requires_grad_()
    first, _ = (layer(tokens(seed).detach()) for seed in range(2))  # The second takes the slots.
    with Messages() as messages:
        first.sum().backward()
    assert messages.count == 0 and layer.shared.w1.grad.any()


def compiled(dispatcher):
    eager, layer = collapsed(dispatcher), collapsed(dispatcher)
    Step(layer).begin()
    assert_all_close(results(torch.compile(layer, backend="aot_eager"), layer), results(eager, eager))


def validation_may_keep_every_route(dispatcher):
    outputs = {}
    for drops in (True, False):
        layer = collapsed(dispatcher, CAPACITIES["rank/tail"] | {"drop_in_validation": drops})
        seen = watch_admission(layer.transport)
        outputs[drops] = [layer.train(training)(tokens()) for training in (True, False, True)]
        assert [bool(kept.kept.sum() < kept.requested.sum()) for kept in seen] == [True, drops, True]
    assert_all_close(outputs[False], [outputs[True][0], collapsed(dispatcher, {})(tokens()), outputs[True][0]])


def on_both(function, *choices):
    return [(function, dispatcher, *rest) for dispatcher in BOTH for rest in itertools.product(*choices)]


# For each batch of cases, its number of ranks. By default, test_send_once.py and `integration/hosts` lend on four.
BATCHES = {
    "usual": (
        2,
        [
            *on_both(equals_the_oracle, LOADS[:5]),
            *on_both(in_flight_under_recompute, ["none", "reentrant"]),
            *on_both(layers_share_the_slots, ["none", "non-reentrant"]),
            *on_both(other_settings, ["bf16", "odd shape"]),
            *on_both(partly_frozen),
            *on_both(main_grad_is_whole_when_the_hook_runs),
            *on_both(a_second_derivative_is_refused),
            *on_both(validation_may_keep_every_route),
            (no_overflow_moves_no_weights,),
            (a_backward_of_the_shared_expert_alone_moves_no_weights,),
            (a_captured_backward_fills_the_slots_again,),
            *on_both(weights_that_move_before_backward_are_refused),
        ],
    ),
    "further": (
        2,
        [
            *on_both(equals_the_oracle, LOADS[5:]),
            (equals_the_oracle, "allgather", "collapsed"),
            *on_both(in_flight_under_recompute, ["non-reentrant", "selective"]),
            *on_both(layers_share_the_slots, ["reentrant"]),
            *on_both(other_settings, sorted(VARIANTS.keys() - {"bf16", "odd shape"})),
            *on_both(under_autocast),
            *on_both(two_backwards_of_one_forward),
            *on_both(training_may_follow_inference_mode),
            *on_both(compiled),
        ],
    ),
    "further on four": (
        4,
        [
            *on_both(equals_the_oracle, LOADS[:5]),
            *on_both(repeats_to_the_bit),
            *on_both(in_flight_under_recompute, ["reentrant"]),
            *((across_nodes, layout) for layout in ("two nodes", "uneven")),
        ],
    ),
}


@functools.cache
def faults(batch, backend):
    return run_cases(*BATCHES[batch], backend=backend)


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("batch", "index"),
    [
        pytest.param(batch, index, id=f"{world}-{case_name(case)}", marks=[pytest.mark.slow] * ("further" in batch))
        for batch, (world, cases) in BATCHES.items()
        for index, case in enumerate(cases)
    ],
)
def test_lending(batch, index, backend):
    assert (fault := faults(batch, backend)[index]) is None, fault
