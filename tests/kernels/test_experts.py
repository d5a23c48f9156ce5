import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from moe_plugin_kernels import Kernels, activated_experts, routed_experts, shared_expert, sort_slots, swiglu_experts
from moe_plugin_kernels.products import Products
from tests.compare import assert_close
from tests.kernels.oracle import (
    AWKWARD,
    DEVICE,
    SPARSE,
    TOLERANCE,
    assert_solves,
    make_problem,
    solve,
    swiglu,
)

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def slots_of(problem, rows=None):
    slots = sort_slots(problem.experts, len(problem.w2), rows)
    slots.order[slots.offsets[-1] :] = 2**31 - 1  # following a spare entry would fault
    return slots


def check(problem, kernels, rows=None):
    kernels = Kernels.all(kernels, kernels) if isinstance(kernels, str) else kernels
    out = routed_experts(*problem.operands, slots_of(problem, rows), kernels=kernels)
    assert_solves(problem, out, torch.autograd.grad(out, problem.operands, problem.upstream))


@pytest.mark.parametrize(
    ("sizes", "per_row", "hidden", "width", "dtype"),
    [
        pytest.param(SPARSE, 2, 40, 24, FP32, id="idle-fp32"),
        pytest.param(SPARSE, 2, 40, 24, FP16, id="idle-fp16"),
        pytest.param(SPARSE, 1, 40, 24, BF16, id="idle-one-slot-bf16"),
        pytest.param(AWKWARD, 3, 24, 16, FP32, id="awkward-groups-fp32"),
        pytest.param(AWKWARD, 1, 64, 32, FP16, id="awkward-groups-one-slot-fp16"),
        pytest.param(AWKWARD, 4, 40, 24, BF16, id="awkward-groups-bf16"),
        pytest.param((70, 3), 2, 264, 136, FP16, id="several-column-tiles"),
        pytest.param((9,), 1, 264, 264, BF16, id="several-column-tiles-one-slot"),
        pytest.param((4, 0, 9), 2, 77, 67, FP32, id="odd-widths-fp32"),
        pytest.param((4, 0, 9), 1, 37, 16, FP16, id="odd-model-width"),
        pytest.param((4, 0, 9), 16, 32, 19, BF16, id="odd-expert-width-16-slots"),
    ],
)
def test_output_and_gradients_match_float64(path, sizes, per_row, hidden, width, dtype):
    check(make_problem(sizes, per_row, hidden, width, dtype), path)


def test_torch_path_computes_in_float64():
    check(make_problem(AWKWARD, 3, 13, 7, FP64), "torch")


@pytest.mark.parametrize("per_row", [1, 2])
@pytest.mark.parametrize("rows", [sum(SPARSE), 300], ids=["none-spare", "more-than-slots"])
def test_any_reserve_that_holds_the_used_slots(backend, per_row, rows):
    check(make_problem(SPARSE, per_row, 16, 8, FP16), backend, rows)


@pytest.mark.parametrize(("count", "rows"), [(0, 0), (0, 9), (6, 0), (6, 12)])
@pytest.mark.parametrize("per_row", [1, 2])
def test_no_used_slot_gives_zeros(path, count, rows, per_row):
    shapes = (count, 16), (count, per_row), (2, 16, 16), (2, 16, 8)
    operands = [
        torch.full(shape, torch.nan, dtype=dtype, device=DEVICE, requires_grad=True)
        for shape, dtype in zip(shapes, (FP16, FP32, FP16, FP16), strict=True)
    ]
    slots = sort_slots(torch.full((count, per_row), -1, device=DEVICE), 2, rows)
    out = routed_experts(*operands, slots, kernels=path)
    grads = torch.autograd.grad(out, operands, torch.full_like(out, torch.nan))
    for result, like in zip((out, *grads), (operands[0], *operands), strict=True):
        assert torch.equal(result, torch.zeros_like(like))


def test_strided_and_misaligned_operands(path):
    problem = make_problem((4, 9), 2, 16, 8, FP16)
    problem.x, problem.weights, problem.upstream = (
        t.T.contiguous().T for t in (problem.x, problem.weights, problem.upstream)
    )
    problem.w1 = F.pad(problem.w1.flatten(), (1, 0))[1:].view_as(problem.w1)
    problem.w2 = problem.w2.mT.contiguous().mT
    check(problem, path)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_saturated_gates_stay_finite(backend):
    problem = make_problem((20,), 2, 16, 8, FP32)
    problem.x = problem.x * 100  # exp(-gate) overflows fp32
    check(problem, backend)


@pytest.mark.parametrize("wanted", range(4))
def test_only_needed_gradients_are_computed(monkeypatch, wanted):
    problem = make_problem(SPARSE, 2, 16, 8, FP32)
    operands = [t.detach().requires_grad_(i == wanted) for i, t in enumerate(problem.operands)]
    out = swiglu_experts(*operands, slots_of(problem), backend="torch")
    ops, calls = Products, []
    for name in ("project", "weight_grad"):
        op = getattr(ops, name)
        monkeypatch.setattr(ops, name, lambda *a, op=op, **k: calls.append(op.__name__) or op(*a, **k))
    out.backward(problem.upstream)
    assert_close(operands[wanted].grad, solve(problem)[1 + wanted], TOLERANCE[FP32])
    assert calls == [["project"], [], ["weight_grad"], ["weight_grad"]][wanted]


def test_inference_writes_no_pre_activations_and_gives_the_same_bits(path, monkeypatch):
    problem = make_problem(SPARSE, 2, 16, 8, BF16)
    ops, results = Products, []
    gate_up = ops.gate_up
    monkeypatch.setattr(ops, "gate_up", lambda *a, **k: results.append(gate_up(*a, **k)) or results[-1])
    training = routed_experts(*problem.operands, slots_of(problem), kernels=path)
    with torch.no_grad():
        assert torch.equal(routed_experts(*problem.operands, slots_of(problem), kernels=path), training)
    assert [pre is None for pre, _ in results] == [False, True]


def test_backward_holds_only_its_inputs_and_the_pre_activations(backend, monkeypatch):
    problem = make_problem(SPARSE, 2, 16, 12, FP32)
    slots, saved, made = slots_of(problem), [], []
    ops = Products
    gate_up = ops.gate_up

    def watched(*arguments, **options):
        pre, hidden = gate_up(*arguments, **options)
        made.append(weakref.ref(hidden))
        return pre, hidden

    monkeypatch.setattr(ops, "gate_up", watched)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = swiglu_experts(*problem.operands, slots, backend=backend)
    gc.collect()
    assert made[0]() is None
    given = {t.data_ptr() for t in (*problem.operands, slots.order, slots.position, slots.offsets)}
    assert [t.shape for t in saved if t.data_ptr() not in given and t.is_floating_point()] == [(len(slots.order), 24)]

    # A second backward would differ if the first had overwritten anything.
    first, second = (torch.autograd.grad(out, problem.operands, problem.upstream, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, reentrant):
    problem = make_problem(SPARSE, 2, 16, 8, FP32)
    slots = slots_of(problem)
    out = checkpoint(lambda *t: swiglu_experts(*t, slots, backend=backend), *problem.operands, use_reentrant=reentrant)
    out.backward(problem.upstream)
    assert_solves(problem, out, [t.grad for t in problem.operands])


@pytest.mark.parametrize(("tokens", "width", "dtype"), [(70, 19, FP32), (5, 520, BF16), (0, 8, FP16)])
def test_the_shared_expert_matches_float64_and_holds_no_activations(backend, tokens, width, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes, saved = ((tokens, 12), (2 * width, 12), (12, width), (tokens, 12)), []
    *operands, upstream = (torch.randn(s, generator=generator).to(DEVICE, dtype).requires_grad_() for s in shapes)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = shared_expert(*operands, activation="swiglu", backend=backend)
    assert [t.shape for t in saved] == [(tokens, 2 * width), *shapes[:3]]
    wide = [t.detach().double().requires_grad_() for t in operands]
    want = swiglu(wide[0] @ wide[1].T) @ wide[2].T
    wants = want, *torch.autograd.grad(want, wide, upstream.double())
    for actual, expected in zip((out, *torch.autograd.grad(out, operands, upstream)), wants, strict=True):
        assert_close(actual, expected, TOLERANCE[dtype])


@pytest.mark.parametrize("shape", [(9, 5), (2, 8, 5)])
def test_the_shared_expert_refuses_what_its_kernel_would_misread(shape):
    with pytest.raises(ValueError, match=r"give \[T,H\], \[2I,H\]"):
        shared_expert(
            *(torch.ones(s, device=DEVICE) for s in ((3, 5), shape, (5, 4))), activation="swiglu", backend="triton"
        )


def test_autocast_changes_nothing():
    with torch.autocast(DEVICE.type, BF16):
        check(make_problem(SPARSE, 2, 16, 8, FP32), "torch")


@pytest.mark.parametrize("dtype", [FP64, FP32, BF16])
@pytest.mark.parametrize(("activation", "gated"), [(swiglu, True), (F.gelu, False), (lambda t: t.relu() ** 2, False)])
def test_other_activations(activation, gated, dtype):
    problem = make_problem(SPARSE, 3, 21, 10, dtype, gated=gated)
    out = activated_experts(*problem.operands, slots_of(problem, 200), activation=activation)
    assert_solves(problem, out, torch.autograd.grad(out, problem.operands, problem.upstream), activation)


def test_other_activations_with_no_used_slot():
    problem = make_problem((0, 0), 2, 5, 3, FP32)
    out = activated_experts(*problem.operands, slots_of(problem), activation=swiglu)
    assert_solves(problem, out, torch.autograd.grad(out, problem.operands, problem.upstream))


@pytest.mark.parametrize(
    ("field", "spoil", "message"),
    [
        ("x", lambda t: t[1:], "x has shape"),
        ("x", lambda t: t.half(), "share a floating dtype"),
        ("weights", lambda t: t[:, :1], "weights has shape"),
        ("weights", lambda t: t.half(), "weights must be torch.float32"),
        ("w1", lambda t: t[:, 2:], "w1 has shape"),
        ("w1", lambda t: t.to("meta"), "w1 is on meta"),
        ("w2", lambda t: t[0, 0], "must be 2-D or 3-D"),
    ],
)
def test_mismatched_operands_are_refused(field, spoil, message):
    problem = make_problem(SPARSE, 2, 16, 8, FP32)
    setattr(problem, field, spoil(getattr(problem, field)))
    with pytest.raises((TypeError, ValueError), match=message):
        swiglu_experts(*problem.operands, slots_of(problem), backend="triton")


def test_triton_refuses_float64():
    with pytest.raises(TypeError, match="backend='torch'"):
        check(make_problem(SPARSE, 2, 16, 8, FP64), "triton")
