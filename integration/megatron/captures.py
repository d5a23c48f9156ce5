"""CUDA graphs on a CPU: `Tape` records a capture's operations, and replays them with no Python of ours."""

import contextlib
from unittest import mock

import torch
from megatron.core.transformer import cuda_graphs

from moe_plugin.balancing import balancer
from moe_plugin.dispatch import admission
from tests.core.tape import Tape


class Graph(Tape):
    """Stands for `torch.cuda.CUDAGraph`. A real capture runs nothing, so this undoes what the recording wrote."""

    def __init__(self):
        super().__init__()
        self.overwritten = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        for formal, given in zip(function._schema.arguments, arguments, strict=False):
            if formal.alias_info and formal.alias_info.is_write and isinstance(given, torch.Tensor):
                self.overwritten.append((given.data, given.data.clone()))
        return super().__torch_dispatch__(function, types, arguments, options)

    def register_generator_state(self, state):
        pass

    def reset(self):
        self.launches = []


@contextlib.contextmanager
def capture(graph, **_):
    """Stands for `torch.cuda.graph`."""
    with (
        mock.patch.object(balancer, "capturing", lambda tensor: True),
        mock.patch.object(admission, "require_on_device", torch._assert_async),  # What it does on a GPU.
        graph,
    ):
        yield
    while graph.overwritten:
        tensor, before = graph.overwritten.pop()
        tensor.copy_(before)


@contextlib.contextmanager
def taped_graphs():
    """Megatron's own capture code then runs on a CPU. On a GPU this changes nothing."""
    stand_ins = {"CUDAGraph": Graph, "graph": capture, "graph_pool_handle": lambda: None}
    on_cpu = torch.distributed.get_backend() == "gloo"
    with mock.patch.multiple(torch.cuda, **stand_ins) if on_cpu else contextlib.nullcontext():
        yield


def graph_route(layer, hidden):
    """Replace an MoE layer's `route` by two graphs, in the way of Transformer Engine's `make_graphed_callables`."""
    route, x, weight = layer.route, hidden.clone().requires_grad_(), layer.router.weight
    cuda_graphs._set_capture_start()
    for _ in range(3):
        probs, _ = route(x)
        torch.autograd.grad(probs, [x, weight], torch.ones_like(probs))
    forward, backward = Graph(), Graph()
    with capture(forward):
        probs, routing_map = route(x)
        forward.overwritten.clear()  # Unlike a real capture, recording the backward reads the values.
    grad_probs = torch.zeros_like(probs)
    with capture(backward):
        gradients = torch.autograd.grad(probs, [x, weight], grad_probs)
    cuda_graphs._set_capture_end()

    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(ctx, given, _):
            x.data.copy_(given)
            forward.replay()
            return probs.detach().clone(), routing_map.clone()

        @staticmethod
        def backward(ctx, given, _):
            grad_probs.copy_(given)
            backward.replay()
            return tuple(gradient.clone() for gradient in gradients)

    layer.route = lambda given, *_, **__: Replay.apply(given, weight)
