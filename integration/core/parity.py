"""An expert-parallel layer beside the one-process oracle. Every function runs on all ranks, on a CPU or a GPU."""

import dataclasses
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist

from moe_plugin import MoE, Step
from moe_plugin.dispatch.exchange import SideStream
from moe_plugin.dispatch.lending import slots as lending_slots
from moe_plugin.dispatch.peer_memory import PeerMemory
from tests.compare import assert_close, relative_error
from tests.core.reference import (
    BIAS,
    RECOMPUTE,
    dirty_memory,
    expected_layer,
    make_layer,
    randn,
    watch_admission,
    wide_weights,
)

DISPATCHERS = ("alltoall", "allgather", "rowwise")
TOKENS = 14
CAPACITIES = {
    "dropless": {"max_tokens": TOKENS},
    **{
        f"{policy}/{order}": {"policy": policy, "order": order, "factor": 0.7, "max_tokens": TOKENS}
        for policy in ("rank", "expert")
        for order in ("tail", "fair")
    },
}
LEND = {"policy": "rank", "factor": 1, "overflow": "lend", "max_tokens": TOKENS}
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-6}


def device():
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")


@contextmanager
def case(*names):
    try:
        yield
    except BaseException as error:
        error.add_note(f"in the case {names}")
        raise


def shard(whole):
    """This rank's part of the layer `whole`."""
    layer, world = MoE(whole.config, expert_group=dist.group.WORLD).to(whole.experts.w1.dtype), dist.get_world_size()
    layer.load_state_dict({name: _own(name, value) for name, value in whole.state_dict().items()})
    assert len(layer.experts.w1) * world == whole.config.num_experts
    return layer.to(device())


def _own(name, value):
    return value.chunk(dist.get_world_size())[dist.get_rank()] if name.startswith("experts.") else value


def sources(scenario, seed, width=12):
    """Each rank's tokens, with NaN at padding, and which of them are valid."""
    world = dist.get_world_size()
    lengths = [TOKENS - 3 * rank if scenario == "unequal" else TOKENS for rank in range(world)]
    if scenario == "no tokens":
        lengths[0] = 0
    valid = [randn(length, seed=seed + rank) < 1 for rank, length in enumerate(lengths)]
    if scenario == "all padding":
        valid[-1][:] = False
    if scenario in ("uniform", "skewed", "collapsed"):
        valid = [torch.ones_like(mask) for mask in valid]  # The buffers must be full to the last row.
    xs = [randn(length, width, seed=seed + 10 + rank) for rank, length in enumerate(lengths)]
    return [x.masked_fill(~mask[:, None], torch.nan) for x, mask in zip(xs, valid, strict=True)], valid


def poison(layer):
    """NaN in the rows that no route uses, on the way into and out of the experts, in peer memory and in spare slots."""

    def spoil_slots(*_):
        for slots in lending_slots._slots.values():
            slots.finish()
            SideStream(device()).join()  # A backward may be filling them.
            dist.barrier()
            slots.holder = None
            for stack in (*slots.weights, *slots.gradients):
                stack.data.fill_(torch.nan)

    def spoil(rows, work):
        if layer.config.dispatcher == "rowwise":
            PeerMemory.of(dist.group.WORLD, device(), 0).barrier()
            PeerMemory.of(dist.group.WORLD, device(), 0).peers.buffers[dist.get_rank()].fill_(255)
        return rows.masked_fill((work.slots.position < 0).all(1, keepdim=True), torch.nan)

    def before(module, arguments):
        (work,) = arguments
        assert work.slots.offsets[-1] <= (layer.transport.admission.rows or torch.inf)
        weights = work.weights.masked_fill(work.slots.position < 0, torch.nan)
        return dataclasses.replace(work, x=spoil(work.x, work), weights=weights)

    def after(module, arguments, y):
        (work,) = arguments
        if y.requires_grad:
            y.register_hook(partial(spoil, work=work))
        # The all-gather's combine sums every row, and the experts promise it zeros.
        return y if layer.config.dispatcher == "allgather" else spoil(y, work)

    layer.register_forward_pre_hook(spoil_slots)
    layer.experts.register_forward_pre_hook(before)
    layer.experts.register_forward_hook(after)


def check_step(scenario="mixed", order="FB", recompute="none", dtype=torch.float32, **options):
    """One SGD step whose forwards and backwards run in `order`. Returns the worst relative error."""
    rank, whole = dist.get_rank(), make_layer(shared_width=7, shared_gate=True, **options).to(dtype)
    if scenario == "collapsed":
        whole.get_buffer(BIAS)[: whole.config.top_k] = 9
    if scenario == "skewed":
        whole.get_buffer(BIAS).copy_(torch.linspace(0.3, 0, whole.config.num_experts))
    if scenario == "idle experts":
        whole.get_buffer(BIAS)[[0, 3, 6, 7]] = -9
    layer, weights = shard(whole), wide_weights(whole)
    seen, step, pending, pairs = watch_admission(layer.transport), Step(layer), [], {}
    requested = kept = 0
    poison(layer)
    step.begin(order.count("F"))
    with dirty_memory():
        for index, action in enumerate(order):
            if action == "B":
                name, x, y, upstream, wide_x = pending.pop(0)
                y.backward(upstream)
                pairs[name] = x.grad, wide_x.grad
                continue
            xs, valid = sources(scenario, 100 * index, whole.config.hidden_size)
            x = xs[rank].to(device(), dtype, copy=True).requires_grad_()
            y = RECOMPUTE[recompute](partial(layer, padding_mask=~valid[rank].to(device())), x)
            xs = [each.to(dtype).double().requires_grad_() for each in xs]
            upstreams = [randn(*each.shape, seed=index + 50 + r).to(dtype) for r, each in enumerate(xs)]
            expected = expected_layer(whole.config, weights, xs, valid, seen[-1].kept.cpu())
            torch.autograd.backward(expected.outputs, [upstream.double() for upstream in upstreams])
            assert torch.equal(seen[-1].requested.cpu(), expected.requested)
            assert torch.equal(seen[-1].kept.cpu(), expected.kept)
            assert torch.equal(seen[-1].lost.cpu(), expected.lost[rank])
            requested, kept = requested + expected.requested.sum(0), kept + expected.kept.sum(0)
            pairs[f"output {index}"] = y, expected.outputs[rank]
            pending.append((f"input {index}", x, y, upstreams[rank].to(device()), xs[rank]))
    if scenario in ("skewed", "collapsed") and whole.config.capacity.overflow == "lend":
        assert all(each.loans.borrowed.any() for each in seen), "lending is untested"
    report = step.end()[""].cpu()
    assert torch.equal(report.requested, requested) and torch.equal(report.kept, kept)
    if scenario == "collapsed" and layer.transport.admission.policy is not None:
        assert kept.sum() < requested.sum()
    for name, parameter in layer.named_parameters():
        if not name.startswith("experts."):
            dist.all_reduce(parameter.grad)
        pairs[name] = parameter.grad, _own(name, weights[name].grad)
        pairs[f"{name} after SGD"] = parameter, _own(name, weights[name] - 0.1 * weights[name].grad)
    torch.optim.SGD(layer.parameters(), lr=0.1).step()
    for name, pair in pairs.items():
        assert_close(*pair, TOLERANCE[dtype], name)
    return max(relative_error(*pair) for pair in pairs.values())
