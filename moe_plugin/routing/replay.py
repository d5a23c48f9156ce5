"""Record the routes of some forwards, and force them on later ones."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_plugin.balancing.balancer import Balancer
from moe_plugin.balancing.step import Model, modules_by_layer, refuse_no_routers
from moe_plugin.errors import ConfigError
from moe_plugin.routing.recording import Recording, Replay
from moe_plugin.routing.router import routers_in


@contextlib.contextmanager
def record_routes(model: Model) -> Iterator[dict[str, list[Tensor]]]:
    """Yields layer name → the experts `[T,K]` selected in each forward inside the block."""
    routers = _routers(model)
    recordings = {name: Recording() for name in routers}
    with _using(routers, recordings):
        yield {name: recording.selections for name, recording in recordings.items()}


@contextlib.contextmanager
def replay_routes(model: Model, routes: Mapping[str, Sequence[Tensor]] | Tensor | Sequence[Tensor]) -> Iterator[None]:
    """Forwards inside the block select `routes` in order. Their weights still come from the router, with gradients.

    `routes` are those of `record_routes`, or else a rollout engine's `[tokens, layers, K]`, or a list of those with
    one for each forward. Its layers are the MoE layers in order or, in a transformers model, all decoder layers.

    Rows that a forward's `padding_mask` marks may hold anything. Entering the block waits for the device, and so does
    a forward whose routes have rows that are valid only as padding.
    """
    routers = _routers(model)
    if not isinstance(routes, Mapping):
        forwards = [torch.as_tensor(one) for one in (routes if isinstance(routes, Sequence) else [routes])]
        routes = {
            name: [_of_layer(one, place, len(routers), getattr(router, "depth", None)) for one in forwards]
            for place, (name, router) in enumerate(routers.items())
        }
    for name in routers.keys() - routes.keys():
        raise ConfigError(f"routes has nothing for layer {name!r}; record them on the same model.")
    with _using(routers, {name: Replay(name, routes[name], r.options.num_experts) for name, r in routers.items()}):
        yield


def _routers(model: Model) -> dict[str, Any]:
    """In the model's order. For a router of another library, its balancer holds the recording."""
    ours = routers_in(model)
    found = {name: ours.get(name, balancer) for name, balancer in modules_by_layer(model, Balancer).items()}
    if not (routers := {name: router for name, router in found.items() if hasattr(router, "recording")}):
        refuse_no_routers(model)
    return routers


def _of_layer(routes: Tensor, place: int, count: int, depth: tuple[int, int] | None) -> Tensor:
    """`[T,K]` from `[..., layers, K]`. `depth` is the index of the router's decoder layer, and their number."""
    for index, layers in ((place, count), depth or (place, count)):
        if routes.dim() >= 3 and routes.shape[-2] == layers:
            return routes[..., index, :].flatten(0, -2)
    raise ConfigError(f"routes have shape {tuple(routes.shape)}; give [tokens, layers, top_k] with {count} layers.")


@contextlib.contextmanager
def _using(routers: Mapping[str, Any], recordings: Mapping[str, Recording | Replay]) -> Iterator[None]:
    if any(router.recording for router in routers.values()):
        raise ConfigError("This model's routes are already being recorded or replayed; leave that block first.")
    try:
        for name, router in routers.items():
            router.recording = recordings[name]
        yield
    finally:
        for router in routers.values():
            router.recording = None
