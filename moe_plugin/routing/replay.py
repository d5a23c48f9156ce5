"""Record the routes of some forwards, and force them on later ones."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from moe_plugin.balancing.step import Model
from moe_plugin.errors import ConfigError
from moe_plugin.routing.recording import Recording, Replay
from moe_plugin.routing.router import Router, routers_in


@contextlib.contextmanager
def record_routes(model: Model) -> Iterator[dict[str, list[Tensor]]]:
    """Yields layer name → the experts `[T,K]` selected in each forward inside the block."""
    routers = routers_in(model)
    recordings = {name: Recording() for name in routers}
    with _using(routers, recordings):
        yield {name: recording.selections for name, recording in recordings.items()}


@contextlib.contextmanager
def replay_routes(model: Model, routes: Mapping[str, Sequence[Tensor]]) -> Iterator[None]:
    """Forwards inside the block select `routes` in order. Their weights still come from the router, with gradients.

    Rows that a forward's `padding_mask` marks may hold anything. Entering the block waits for the device, and so does
    a forward whose routes have rows that are valid only as padding.
    """
    routers = routers_in(model)
    for name in routers.keys() - routes.keys():
        raise ConfigError(f"routes has nothing for layer {name!r}; record them on the same model.")
    with _using(routers, {name: Replay(name, routes[name], r.options.num_experts) for name, r in routers.items()}):
        yield


@contextlib.contextmanager
def _using(routers: Mapping[str, Router], recordings: Mapping[str, Recording | Replay]) -> Iterator[None]:
    if any(router.recording for router in routers.values()):
        raise ConfigError("This model's routes are already being recorded or replayed; leave that block first.")
    try:
        for name, router in routers.items():
            router.recording = recordings[name]
        yield
    finally:
        for router in routers.values():
            router.recording = None
