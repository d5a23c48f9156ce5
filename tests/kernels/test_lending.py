"""The plan's bounds on seeded random loads, and the masked moves against plain indexing."""

import numpy as np
import pytest
import torch

from moe_plugin_kernels import Peers, triton_ops, twins
from moe_plugin_kernels.lending import add_peer_matrices, clear_matrices, plan_loans, push_matrices
from moe_plugin_kernels.matrices import Matrices
from tests.kernels.oracle import DEVICE


def random_case(seed, ranks):
    """Log-normal popularity, from even to collapsed, with idle experts, and at times fewer routes than the budget's."""
    rng = np.random.default_rng(seed)
    experts, routes = int(rng.choice([1, 2, 3, 8])), int(rng.choice([1, 7, 4096]))
    popularity = (
        rng.lognormal(0, rng.choice([0.1, 1, 8]), ranks * experts) * (rng.random(ranks * experts) < 0.8) + 1e-12
    )
    demand = rng.multinomial(ranks * routes - rng.choice([0, 0, routes]), popularity / popularity.sum())
    nodes = np.arange(ranks) // rng.choice([1, 3, 8])
    budget = int(np.ceil(routes * rng.choice([1, 1, 1.1, 1.25])))
    return torch.from_numpy(demand).view(ranks, experts), torch.from_numpy(nodes), budget


def plan(demand, nodes, budget, backend="torch"):
    demand, nodes = (torch.as_tensor(each, device=DEVICE) for each in (demand, nodes))
    return [result.tolist() for result in plan_loans(demand, nodes, budget, backend)]


@pytest.mark.parametrize("ranks", [2, 3, 8, 64, 256])
def test_every_route_is_computed_once_and_no_rank_passes_its_budget(ranks):
    for seed in range(max(20, 800 // ranks)):
        demand, nodes, budget = random_case(seed, ranks)
        lenders, borrowed = map(np.array, plan(demand, nodes, budget))
        left, overflowing = demand.numpy().copy(), demand.sum(1).numpy() > budget
        for borrower in np.flatnonzero(lenders >= 0):
            left[lenders[borrower]] -= borrowed[borrower]
        assert left.min() >= 0 and borrowed.min() >= 0 and (left.sum(1) + borrowed.sum(1)).max() <= budget, seed
        assert ((lenders >= 0) == borrowed.any(1)).all() and set(lenders) - {-1} == set(np.flatnonzero(overflowing))
        # Each loan splits at most one expert.
        assert (borrowed > 0).sum() <= (lenders >= 0).sum() + ((left == 0) & (demand.numpy() > 0)).sum(), seed
        chain = lenders
        for _ in range(ranks):
            chain = np.where(chain >= 0, lenders[chain], -1)
        assert (chain == -1).all(), f"seed {seed}: loans form a cycle, on which NCCL would deadlock"


@pytest.mark.parametrize("ranks", [2, 3, 8, 13])
def test_the_kernel_gives_the_plan_of_its_twin(ranks):
    for seed in range(6):
        case = random_case(seed, ranks)
        assert plan(*case, "triton") == plan(*case), seed


@pytest.mark.parametrize(
    ("demand", "nodes", "lenders", "borrowed"),
    [
        ([[60, 40], [0, 100]], [0, 0], [-1, -1], [[0, 0], [0, 0]]),
        ([[50, 55], [10, 10]], [0, 0], [-1, 0], [[0, 0], [0, 5]]),
        ([[50, 70], [0, 0], [40, 40]], [0, 1, 0], [-1, -1, 0], [[0, 0], [0, 0], [0, 20]]),
        ([[90, 90], [0, 0], [49, 50]], [0, 1, 0], [-1, 0, -1], [[0, 0], [80, 0], [0, 0]]),
        ([[300, 0], [0, 0], [0, 0]], [0, 0, 0], [-1, 0, 0], [[0, 0], [100, 0], [100, 0]]),
        ([[300, 0], [0, 0]], [0, 0], [-1, -1], [[0, 0], [0, 0]]),
    ],
    ids=["no overflow", "only the excess", "own node first", "unless it is nearly full", "collapsed", "no plan exists"],
)
def test_plans_for_a_budget_of_100(backend, demand, nodes, lenders, borrowed):
    assert plan(demand, nodes, 100, backend) == [lenders, borrowed]


WANTED = [[True, False, True], [False, False, False], [True, False, False]]  # [peer][expert]


def peers_holding(stacks):
    """Each peer's stack lies at byte 128 of its buffer."""
    buffers = tuple(torch.cat([s.new_zeros(128 // s.itemsize), s.flatten()]).view(torch.uint8) for s in stacks)
    views = [buffer[128:].view(stacks.dtype).view(stacks.shape[1:]) for buffer in buffers]
    return Peers(buffers, torch.tensor([buffer.data_ptr() for buffer in buffers], device=DEVICE)), views


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


@pytest.mark.parametrize("separate", [False, True])
def test_push_writes_the_wanted_places_and_no_others(backend, separate):
    own, wanted, before = (
        normal(3, 71, 61),
        torch.tensor(WANTED, device=DEVICE),
        normal(3, 3, 71, 61, seed=1).bfloat16(),
    )
    peers, views = peers_holding(before)
    push_matrices(
        Matrices([m.clone() for m in own] if separate else [own]), peers, wanted, 128, torch.bfloat16, backend
    )
    assert torch.equal(torch.stack(views), own.bfloat16().where(wanted[:, :, None, None], before))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_add_sums_the_wanted_places_in_fp32_and_reads_no_others(backend, dtype):
    own, wanted, theirs = normal(3, 71, 61).to(dtype), torch.tensor(WANTED, device=DEVICE), normal(3, 3, 71, 61, seed=1)
    peers, _ = peers_holding(theirs.where(wanted[:, :, None, None], torch.nan))
    pieces = [own[0].clone(), own[1:].clone()]
    add_peer_matrices(Matrices(pieces), peers, wanted, 128, torch.float32, backend)
    expected = own.float() + (theirs * wanted[:, :, None, None]).sum(0)
    assert torch.equal(torch.cat([pieces[0][None], pieces[1]]), expected.to(dtype))


def test_clear_zeroes_the_wanted_matrices_and_no_others(backend):
    stack = torch.full((3, 71, 61), torch.nan, device=DEVICE)
    clear_matrices(stack, torch.tensor(WANTED[0], device=DEVICE), backend)
    assert not stack[[0, 2]].any() and stack[1].isnan().all()


def test_the_check_at_first_use_passes_right_kernels_and_names_a_wrong_one(monkeypatch):
    assert twins.check_lending(4, 3, torch.bfloat16, DEVICE) is None
    monkeypatch.setattr(triton_ops, "add_peer_matrices", lambda *_: None)
    assert "add_peer_matrices differs" in twins.check_lending(4, 3, torch.bfloat16, DEVICE)


def test_matrices_that_do_not_fit_the_buffers_are_refused():
    peers, _ = peers_holding(normal(3, 3, 4, 4))
    with pytest.raises(ValueError, match="leaves room"):
        push_matrices(Matrices([normal(3, 4, 5)]), peers, torch.tensor(WANTED), 128, torch.float32, "torch")
