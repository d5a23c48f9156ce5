import pytest
import torch
import torch._dynamo  # It notes which function `torch.empty` is, which a fixture then replaces.
from torch.utils.checkpoint import checkpoint

from moe_plugin_kernels import Kernels, library, routed_experts, sort_slots
from moe_plugin_kernels.matrices import Matrices
from moe_plugin_kernels.products import Products
from moe_plugin_kernels.tracing import Handle
from tests.compare import assert_close
from tests.kernels.oracle import DEVICE, TOLERANCE, make_problem, solve

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def wrap_like_ddp(weight, dtype):
    """A misaligned view into a flat buffer, and the hook of Megatron's DDP under overlapped reduction."""
    buffer = torch.zeros(weight.numel() + 10, dtype=dtype, device=DEVICE)
    weight.main_grad, weight.grad_added_to_main_grad = buffer[3:-7].view(weight.shape), False
    placeholders = []

    def hook(weight):
        assert weight.grad is not None
        if not weight.grad_added_to_main_grad or getattr(weight, "zero_out_wgrad", False):
            weight.main_grad.add_(weight.grad.data)
        placeholders.append(weight.grad)
        weight.grad = None

    weight.register_post_accumulate_grad_hook(hook)
    return buffer, placeholders


def run(problem, w1, w2, kernels):
    slots = sort_slots(problem.experts, len(w1))
    kernels = Kernels.all(kernels, kernels) if isinstance(kernels, str) else kernels
    return routed_experts(problem.x, problem.weights, w1, w2, slots, kernels=kernels, main_grad=True)


@pytest.mark.parametrize(("dtype", "main_dtype"), [(BF16, FP32), (BF16, BF16), (FP16, FP32), (FP32, BF16)])
def test_two_microbatches_accumulate(path, dtype, main_dtype):
    first = make_problem((5, 0, 70, 2), 2, 24, 16, dtype)
    second = make_problem((3, 0, 9, 0), 2, 24, 16, dtype, seed=1)
    w1, w2 = second.w1, second.w2 = first.w1, first.w2
    wrapped = [wrap_like_ddp(w, main_dtype) for w in (w1, w2)]
    w2.zero_out_wgrad = True
    for problem in (first, second):
        run(problem, w1, w2, path).backward(problem.upstream)

    tolerance = max(TOLERANCE[dtype], TOLERANCE[main_dtype])
    for w, (buffer, placeholders), *wants in zip((w1, w2), wrapped, solve(first)[3:], solve(second)[3:], strict=True):
        for expert, want in enumerate(sum(wants)):
            assert_close(w.main_grad[expert], want, tolerance, f"expert {expert}")
        assert w.grad_added_to_main_grad
        assert not buffer[:3].any() and not buffer[-7:].any()
        assert [p._values().numel() for p in placeholders] == [0, 0]


def test_fp32_main_grad_takes_the_product_unrounded(path):
    if path.w1_grad == "grouped_mm":
        pytest.skip("grouped_mm cannot write another dtype than it reads")
    generator = torch.Generator().manual_seed(0)
    grad, rows, before = (torch.randn(s, generator=generator).to(DEVICE) for s in ((70, 24), (70, 16), (1, 24, 16)))
    grad, rows, out = grad.bfloat16(), rows.bfloat16(), before.clone()
    slots = sort_slots(torch.zeros(70, 1, dtype=torch.long, device=DEVICE), 1)
    schedule = library.schedule_tiles(slots.tensors)
    Products([*slots.tensors, schedule], path.w1_grad, None).add_weight_grad(grad, rows, 0, Matrices([out]))
    assert_close(out, before + grad.double().T @ rows.double(), TOLERANCE[FP32])


@pytest.mark.parametrize("reentrant", [False, True])
def test_main_grad_is_read_in_backward_under_checkpointing(reentrant):
    problem = make_problem((5, 9), 2, 16, 8, FP32)
    out = checkpoint(lambda x: run(problem, problem.w1, problem.w2, "torch"), problem.x, use_reentrant=reentrant)
    for w in (problem.w1, problem.w2):
        wrap_like_ddp(w, FP32)
    out.backward(problem.upstream)
    for w, want in zip((problem.w1, problem.w2), solve(problem)[3:], strict=True):
        assert_close(w.main_grad, want, TOLERANCE[FP32])


def test_a_rank_without_rows_still_fires_the_hooks(backend):
    problem = make_problem((5, 9), 2, 16, 8, FP32)
    problem.experts, problem.x, problem.weights = problem.experts[:0], problem.x[:0], problem.weights[:0]
    wrapped = [wrap_like_ddp(w, FP32) for w in (problem.w1, problem.w2)]
    for buffer, _ in wrapped:
        buffer.fill_(1)
    run(problem, problem.w1, problem.w2, backend).sum().backward()
    assert all((buffer == 1).all() and len(placeholders) == 1 for buffer, placeholders in wrapped)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_placeholders_that_nothing_clears_stay_apart_and_zero(set_to_none):
    """Weights of one shape get aliases of one placeholder."""
    problem = make_problem((5, 9), 2, 16, 8, FP32)
    w1, w2 = ([torch.nn.Parameter(matrix.clone()) for matrix in stack.detach()] for stack in (problem.w1, problem.w2))
    for weight in w1 + w2:
        weight.main_grad = torch.zeros_like(weight)
    for _ in range(2):
        run(problem, w1, w2, "torch").backward(problem.upstream)
    w1[0].grad += torch.ones_like(w1[0]).to_sparse()
    assert not w1[1].grad.to_dense().any()
    torch.optim.SGD(w1 + w2).zero_grad(set_to_none)
    run(problem, w1, w2, "torch").backward(problem.upstream)
    assert not any(weight.grad.to_dense().any() for weight in w1 + w2)


def test_unusable_main_grad_is_refused():
    problem = make_problem((5, 9), 2, 16, 8, FP32)
    with pytest.raises(RuntimeError, match="has no main_grad"):
        run(problem, problem.w1, problem.w2, "torch").backward(problem.upstream)
    problem.w2.main_grad = torch.zeros(2, 8, 16, device=DEVICE).mT
    with pytest.raises(ValueError, match="must be contiguous"):
        run(problem, problem.w1, problem.w2, "torch").backward(problem.upstream)


def test_under_the_compiler_ddps_hook_waits_for_the_stream_that_writes(monkeypatch):
    problem, events = make_problem((5, 9), 2, 16, 8, FP32), []
    stream = torch.cuda.Stream if DEVICE.type == "cuda" else torch.cpu.Stream
    monkeypatch.setattr(stream, "wait_stream", lambda self, writer: events.append("wait"))
    owner = torch.nn.Module()
    owner.w1, owner.w2, owner.handle = problem.w1.detach(), torch.nn.Parameter(problem.w2), Handle(owner)
    owner.w2.main_grad = torch.zeros_like(owner.w2)
    node = torch.autograd.graph.get_gradient_edge(owner.w2).node
    node.register_hook(lambda *_: events.append(f"hook on {'written' if owner.w2.main_grad.any() else 'empty'}"))
    slots, options = sort_slots(problem.experts, 2), {"kernels": Kernels.all("torch", "torch"), "main_grad": True}

    @torch.compile(fullgraph=True, backend="aot_eager")
    def experts(x):
        return routed_experts(x, problem.weights, owner.w1, owner.w2, slots, owner=owner.handle, **options)

    for _ in range(2):
        experts(problem.x).backward(problem.upstream)
    assert events == ["wait", "hook on written"] * 2
