"""A token goes once to each rank, and crosses once to each node. Four ranks are started once for all the cases."""

import contextlib
import itertools
import socket

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from integration.cases import case_name, run_cases
from integration.core.parity import CAPACITIES, DISPATCHERS, LEND, TOKENS, check_step, shard
from moe_plugin.dispatch import placement
from moe_plugin.routing.router import RequestedRoutes
from tests.compare import assert_close
from tests.core.reference import make_layer, randn, watch_admission

LAYOUTS = {"one node": "aaaa", "two nodes": "aabb", "interleaved": "abab", "uneven": "abbb", "a rank each": "abcd"}
WIDE = {"num_experts": 16, "top_k": 5}


@contextlib.contextmanager
def on_nodes(layout):
    """Only the names differ. `integration/hosts` has real hosts."""
    real, socket.gethostname = socket.gethostname, lambda: LAYOUTS[layout][dist.get_rank()]
    placement._placements.clear()
    try:
        yield
    finally:
        socket.gethostname = real
        placement._placements.clear()


class RowsSent(TorchDispatchMode):
    """Counts the rows of 12 columns that all-to-alls send to each rank."""

    def __init__(self):
        super().__init__()
        self.rows = torch.zeros(4, dtype=torch.int64)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ == "alltoall_base_" and args[1].shape[1] == 12:
            self.rows += torch.tensor(args[4])
        return func(*args, **kwargs or {})


def equals_the_oracle(layout):
    loads = zip(("mixed", "collapsed", "no tokens", "unequal"), itertools.cycle(("dropless", "rank/fair")))
    with on_nodes(layout):
        for scenario, capacity in loads:
            check_step(scenario, dispatcher="alltoall", capacity=CAPACITIES[capacity], **WIDE)


def several_ranks_borrow_one_expert():
    check_step("collapsed", dispatcher="rowwise", capacity=LEND)


def crosses_once(layout):
    nodes = LAYOUTS[layout]
    with on_nodes(layout):
        layer = shard(make_layer(dispatcher="alltoall", capacity=CAPACITIES["rank/tail"], **WIDE))
        seen, x = watch_admission(layer.transport), randn(TOKENS, 12, seed=dist.get_rank()).requires_grad_()
        with RowsSent() as sent:
            layer(x).sum().backward()
    here = nodes[dist.get_rank()]
    needed = sum(len({nodes[e // 4] for e in routes if e >= 0} - {here}) for routes in seen[0].experts.tolist())
    counts = torch.tensor([sum(sent.rows[rank] for rank in range(4) if nodes[rank] != here), needed])
    dist.all_reduce(counts)
    assert counts[0] == 4 * counts[1] > 0  # dispatch, combine, and the backward of each


def receives_each_token_once(dispatcher):
    layer, works = shard(make_layer(dispatcher=dispatcher, capacity=CAPACITIES["rank/tail"], **WIDE)), []
    layer.experts.register_forward_pre_hook(lambda module, arguments: works.append(arguments[0]))
    seen = watch_admission(layer.transport)
    layer(randn(TOKENS, 12, seed=dist.get_rank()))
    tokens = torch.stack([(seen[0].experts // 4 == rank).any(1).sum() for rank in range(4)])
    dist.all_reduce(tokens)
    used = (works[0].slots.position >= 0).any(1)
    assert used.sum() == len(works[0].x[used].unique(dim=0)) == tokens[dist.get_rank()] < works[0].slots.offsets[-1]
    if dispatcher == "alltoall":  # Megatron's experts take these, and so need no second host wait.
        assert works[0].counts.tolist() == works[0].slots.offsets.diff().tolist()


class Operations(TorchDispatchMode):
    """The name and the first operand's width of each operation that would be queued on a GPU."""

    def __init__(self):
        super().__init__()
        self.queued = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and args and isinstance(args[0], torch.Tensor):
            self.queued.append((func.overloadpacket.__name__, args[0].shape[-1:]))
        return func(*args, **kwargs or {})


def the_shared_expert_is_queued_right_after_the_rows(dispatcher):
    layer = shard(make_layer(dispatcher=dispatcher, shared_width=7, **WIDE))
    with Operations() as seen:
        layer.shared.register_forward_pre_hook(lambda *_: seen.queued.append("shared"))
        layer(randn(TOKENS, 12))
    collective = {"alltoall": "alltoall_base_", "allgather": "_allgather_base_"}[dispatcher]
    assert seen.queued[seen.queued.index("shared") - 1] == (collective, (12,))


def second_derivative(dispatcher):
    """Each route's "expert" cubes its token, so the whole is sum(weights) · x³ without any other rank."""
    layer = shard(make_layer(dispatcher=dispatcher, **WIDE))
    x, weights = (randn(TOKENS, width, seed=dist.get_rank()) for width in (12, 5))
    experts = layer.router(x).experts

    def dispatched(x, weights):
        transfer = layer.transport.start(x, RequestedRoutes(experts, weights))
        work = transfer.wait()
        y = work.weights.where(work.slots.position >= 0, 0).sum(1, keepdim=True) * work.x**3
        return transfer.combine(y).square().sum()

    def direct(x, weights):
        return (weights.sum(1, keepdim=True) * x**3).square().sum()

    found = torch.autograd.functional.vhp(dispatched, (x, weights), (x.cos(), weights.cos()))[1]
    wide = x.double(), weights.double()
    for ours, right in zip(
        found, torch.autograd.functional.vhp(direct, wide, (wide[0].cos(), wide[1].cos()))[1], strict=True
    ):
        assert_close(ours, right)


CASES = [
    (several_ranks_borrow_one_expert,),
    *((equals_the_oracle, layout) for layout in ("two nodes", "interleaved", "uneven")),
    *((crosses_once, layout) for layout in LAYOUTS if layout != "one node"),
    *((receives_each_token_once, dispatcher) for dispatcher in ("alltoall", "rowwise")),
    *((the_shared_expert_is_queued_right_after_the_rows, dispatcher) for dispatcher in ("alltoall", "allgather")),
    *((second_derivative, dispatcher) for dispatcher in DISPATCHERS),
]


@pytest.fixture(scope="module")
def faults():
    return run_cases(4, CASES)


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_on_four_ranks(faults, case):
    assert faults[CASES.index(case)] is None, faults[CASES.index(case)]
