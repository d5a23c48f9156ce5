"""What only a GPU can show. Where there is a small variant, it keeps the test's own logic checked without one."""

import pytest
import torch

from moe_plugin_kernels import Peers, pull_rows, sort_slots, swiglu_experts
from tests.compare import relative_error
from tests.kernels.oracle import DEVICE, assert_solves, make_problem, solve

GPU = pytest.mark.gpu


def require_memory(gibibytes):
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
            pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


def step(problem, backend="triton"):
    out = swiglu_experts(*problem.operands, sort_slots(problem.experts, len(problem.w1)), backend=backend)
    return out.detach(), *torch.autograd.grad(out, problem.operands, problem.upstream)


@pytest.mark.parametrize("per_row", [1, 2])
@pytest.mark.parametrize(
    ("rows", "experts", "width"),
    [
        pytest.param(3, 1, 16, id="small"),
        pytest.param(2**21, 1, 1024, id="activations", marks=GPU),
        pytest.param(2**21, 1, 1025, id="unaligned-activations", marks=GPU),
        pytest.param(3, 510, 2056, id="weights", marks=GPU),
        pytest.param(3, 510, 2057, id="unaligned-weights", marks=GPU),
    ],
)
def test_a_problem_behind_2_to_the_31_elements(rows, experts, width, per_row):
    """Filler rows and experts come first, so that every offset of the real problem needs 64 bits."""
    require_memory(60 if width > 16 else 0)
    problem = make_problem((20, 9), per_row, width, width, torch.bfloat16)

    def behind(count, tensor):
        return torch.cat([tensor.new_zeros(count, *tensor.shape[1:]), tensor.detach()])

    ids = behind(rows, torch.where(problem.experts < 0, -1, problem.experts + experts))
    ids[:rows, 1:] = -1
    slots = sort_slots(ids, experts + 2, rows + 29)
    counts = rows, rows, experts, experts
    operands = [behind(count, t).requires_grad_() for count, t in zip(counts, problem.operands, strict=True)]
    out = swiglu_experts(*operands, slots, backend="triton")
    grads = torch.autograd.grad(out, operands, behind(rows, problem.upstream))
    assert_solves(problem, out[rows:], [grad[count:] for count, grad in zip(counts, grads, strict=True)])


@GPU
@pytest.mark.parametrize(("start", "row"), [(0, 2**21 + 1), (2**32, 1)])
def test_pulling_from_behind_2_to_the_31_elements(start, row):
    require_memory(5)
    buffer = torch.zeros(2**32 + 4096, dtype=torch.uint8, device=DEVICE)
    last = buffer[-2048:].view(torch.bfloat16).copy_(torch.arange(1024))
    peers = Peers((buffer,), torch.tensor([buffer.data_ptr()], device=DEVICE))
    rank, row = (torch.tensor([[value]], dtype=torch.int32, device=DEVICE) for value in (0, row))
    out = pull_rows(peers, rank, row, start=start, width=1024, dtype=torch.bfloat16, backend="triton")
    assert torch.equal(out[0], last)


@GPU
@pytest.mark.parametrize("per_row", [1, 8])
def test_many_waves_of_tiles_are_right_and_repeat_bitwise(per_row):
    problem = make_problem([0, 9000, *range(1, 3000, 97)], per_row, 1024, 512, torch.bfloat16)
    first = step(problem)
    assert_solves(problem, first[0], first[1:])
    for _ in range(50):
        assert all(map(torch.equal, step(problem), first))


@GPU
def test_a_captured_step_follows_new_routing():
    """Capture fails if anything waits for the host."""
    problem = make_problem((300, 5, 40), 2, 256, 128, torch.bfloat16)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(problem)
    with torch.cuda.graph(graph, stream=stream):
        results = step(problem)
    problem.experts.copy_(torch.where(problem.experts < 0, -1, (problem.experts + 1) % 3))
    graph.replay()
    assert_solves(problem, results[0], results[1:])


@GPU
def test_tf32_is_used_when_torch_allows_it(request):
    problem = make_problem((300, 40), 2, 256, 128, torch.float32)
    torch.backends.cuda.matmul.allow_tf32 = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    assert 1e-5 < relative_error(step(problem)[0], solve(problem)[0]) < 1e-2
