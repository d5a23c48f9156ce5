import pytest
import torch

from moe_plugin_kernels import Peers, SlotOrder, count_slots, gather_rows, pull_rows, sort_slots, sum_rows
from moe_plugin_kernels.triton_ops import launch
from tests.kernels.oracle import DEVICE, SPARSE, scatter_experts

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def sum_in_order(terms, dtype):
    """terms [S,J,W], added from left to right in at least fp32 and rounded once."""
    total = torch.zeros_like(terms[:, 0], dtype=torch.promote_types(dtype, torch.float32))
    for term in terms.unbind(1):
        total = total + term
    return total.to(dtype)


@pytest.mark.parametrize(("rows", "dtype"), [(None, torch.int64), (300, torch.int32), (700, torch.int64)])
def test_sort_is_stable_and_position_inverts_it(backend, rows, dtype):
    sizes = [0] * 212 + [1] * 100 + [0] * 100 + [2] * 100
    experts = scatter_experts(sizes, 16, torch.Generator().manual_seed(0))
    slots = sort_slots(experts.to(DEVICE, dtype), 512, rows, backend=backend)
    ids = experts.flatten().tolist()
    order = sorted((slot for slot, expert in enumerate(ids) if expert >= 0), key=ids.__getitem__)
    assert slots.order.shape == (rows or len(ids),)
    assert slots.order[:300].tolist() == order
    assert slots.position.flatten().tolist() == [order.index(s) if e >= 0 else -1 for s, e in enumerate(ids)]
    assert slots.offsets.tolist() == [sum(sizes[:expert]) for expert in range(513)]


@pytest.mark.parametrize(
    ("count", "size"),
    [(0, 3), (1, 1), (1100, 5), (333, 48), pytest.param(2**21 + 3, 256, marks=pytest.mark.gpu)],
)
def test_sort_and_count_over_stretches_of_several_blocks(backend, monkeypatch, count, size):
    if count < 2**20:
        monkeypatch.setattr(launch, "SORTING_PROGRAMS", 4)
    experts = torch.randint(-1, size, (count, 1), generator=torch.Generator().manual_seed(0))
    ids = experts.flatten().tolist()
    order = sorted((slot for slot, expert in enumerate(ids) if expert >= 0), key=ids.__getitem__)
    slots, sizes = sort_slots(experts.to(DEVICE), size, backend=backend), [ids.count(e) for e in range(size)]
    assert slots.order[: len(order)].tolist() == order
    assert slots.position[order, 0].tolist() == list(range(len(order)))
    assert slots.offsets[0] == 0 and slots.offsets.diff().tolist() == sizes
    assert count_slots(experts.to(DEVICE), size, backend=backend).tolist() == sizes


def test_sort_takes_the_last_of_256_experts_as_a_byte(backend):
    slots = sort_slots(torch.tensor([[255, 0, 255]], dtype=torch.uint8, device=DEVICE), 256, backend=backend)
    assert slots.order.tolist() == [1, 0, 2] and slots.offsets.tolist() == [0, *[1] * 255, 3]


def test_sort_never_reads_values_on_the_host():
    assert sort_slots(torch.zeros(9, 2, dtype=torch.long, device="meta"), 4, 12).order.shape == (12,)


def test_sort_refuses_a_reserve_that_is_too_small(backend):
    if backend == "triton" and DEVICE.type == "cuda":
        pytest.skip("an assertion on a GPU ends the process")
    with pytest.raises(RuntimeError, match="more slots are used"):
        sort_slots(torch.zeros(4, 2, dtype=torch.long), 3, rows=7, backend=backend)


def test_slot_order_refuses_what_a_kernel_would_misread():
    slots = sort_slots(torch.zeros(4, 2, dtype=torch.long), 3)
    with pytest.raises(ValueError, match="order must be"):
        SlotOrder(slots.order.long(), slots.position, slots.offsets)
    with pytest.raises(ValueError, match="position must be"):
        SlotOrder(slots.order, slots.position.T, slots.offsets)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("per_row", "width"), [(1, 1), (3, 37), (5, 520)])
def test_gather_and_sum_are_exact_and_adjoint(backend, dtype, per_row, width):
    generator = torch.Generator().manual_seed(0)
    experts = scatter_experts(SPARSE, per_row, generator).to(DEVICE)
    used, slots = sum(SPARSE), sort_slots(experts, len(SPARSE), 90)
    slots.order[used:] = 2**31 - 1
    x, rows = (torch.randn(n, width, generator=generator).to(DEVICE, dtype) for n in (len(experts), 90))
    x[(experts < 0).all(dim=1)] = rows[used:] = torch.nan
    gathered = x[slots.order[:used] // per_row]
    summed = sum_in_order(rows[slots.position].masked_fill(experts[..., None] < 0, 0), dtype)

    out = gather_rows(x.requires_grad_(), slots, backend=backend)
    assert out.shape == rows.shape and torch.equal(out[:used], gathered)
    assert torch.equal(torch.autograd.grad(out, x, rows)[0], summed)
    out = sum_rows(rows.requires_grad_(), slots, backend=backend)
    assert torch.equal(out, summed)
    assert torch.equal(torch.autograd.grad(out, rows, x)[0][:used], gathered)


@pytest.mark.parametrize(("count", "rows"), [(0, 0), (0, 4), (3, 0)])
def test_gather_and_sum_with_nothing_to_move(backend, count, rows):
    slots = sort_slots(torch.full((count, 2), -1, device=DEVICE), 3, rows)
    x = torch.ones(count, 5, device=DEVICE, requires_grad=True)
    out = sum_rows(gather_rows(x, slots, backend=backend), slots, backend=backend)
    out.sum().backward()
    assert torch.equal(out, torch.zeros_like(x)) and torch.equal(x.grad, torch.zeros_like(x))


def make_peers(tables, start):
    """Each buffer holds its table from byte `start`, and NaN patterns around it."""
    buffers = []
    for table in tables:
        data = table.flatten().view(torch.uint8)
        buffer = torch.full((start + len(data) + 131,), 255, dtype=torch.uint8, device=DEVICE)
        buffer = buffer[-buffer.data_ptr() % 128 :][: start + len(data) + 3]
        buffer[start : start + len(data)] = data
        buffers.append(buffer)
    return Peers(tuple(buffers), torch.tensor([b.data_ptr() for b in buffers], device=DEVICE))


def make_requests(count, per_row, generator):
    rank = torch.randint(3, (count, per_row), generator=generator, dtype=torch.int32)
    row = torch.randint(-5, 11, (count, per_row), generator=generator, dtype=torch.int32).clamp(min=-1)
    row[:1] = -1
    return rank.to(DEVICE), row.to(DEVICE)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("count", "per_row", "width", "start"), [(300, 1, 1, 0), (9, 4, 523, 384), (0, 2, 8, 128)])
def test_pull_sums_rows_of_peers_in_order(backend, dtype, count, per_row, width, start):
    generator = torch.Generator().manual_seed(0)
    tables = torch.randn(3, 11, width, generator=generator, dtype=torch.float64).to(DEVICE, dtype)
    rank, row = make_requests(count, per_row, generator)
    want = sum_in_order(tables[rank, row].masked_fill(row[..., None] < 0, 0), dtype)
    rank[row < 0] = 2**30  # an unused request's rank means nothing
    out = pull_rows(make_peers(tables, start), rank, row, start=start, width=width, dtype=dtype, backend=backend)
    assert out.dtype == dtype and torch.equal(out, want)


@pytest.mark.parametrize("per_row", [1, 3])
def test_pull_adds_its_addend_before_it_rounds(backend, per_row):
    generator = torch.Generator().manual_seed(0)
    *tables, addend = torch.randn(4, 11, 19, generator=generator).to(DEVICE, torch.float16)
    rank, row = make_requests(11, per_row, generator)
    terms = torch.cat([torch.stack(tables)[rank, row].masked_fill(row[..., None] < 0, 0), addend[:, None]], 1)
    layout = {"start": 0, "width": 19, "dtype": torch.float16}
    out = pull_rows(make_peers(torch.stack(tables), 0), rank, row, **layout, backend=backend, addend=addend)
    assert torch.equal(out, sum_in_order(terms, torch.float16))


def test_pull_copies_integers_exactly(backend):
    generator = torch.Generator().manual_seed(0)
    tables = torch.randint(-(2**31), 2**31, (3, 11, 1), generator=generator).to(DEVICE, torch.int32)
    rank, row = make_requests(40, 1, generator)
    out = pull_rows(make_peers(tables, 128), rank, row, start=128, width=1, dtype=torch.int32, backend=backend)
    assert torch.equal(out, tables[rank, row, 0].masked_fill(row < 0, 0))


def test_pull_refuses_a_misaligned_start():
    peers, index = make_peers(torch.zeros(1, 64, 1), 0), torch.zeros(1, 1, dtype=torch.int32)
    with pytest.raises(ValueError, match="multiple of 128"):
        pull_rows(peers, index, index, start=4, width=1, dtype=torch.float32, backend="torch")
