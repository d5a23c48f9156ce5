"""Record the routes of some forwards, and force them on later ones."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn

from moe_plugin.errors import ConfigError
from moe_plugin.router import routers_in
from moe_plugin.track import Track


@contextlib.contextmanager
def record_routes(model: nn.Module | Sequence[nn.Module]) -> Iterator[dict[str, list[Tensor]]]:
    """Yields layer name → the experts `[T,K]` selected in each forward inside the block."""
    routes: dict[str, list[Tensor]] = {name: [] for name in routers_in(model)}
    with _tracked(model, routes, replaying=False):
        yield routes


@contextlib.contextmanager
def replay_routes(model: nn.Module | Sequence[nn.Module], routes: Mapping[str, Sequence[Tensor]]) -> Iterator[None]:
    """Forwards inside the block select `routes` in order. Their weights still come from the router, with gradients.

    With activation recompute, run the backwards inside the block too, in the order of the forwards.
    """
    if missing := [name for name in routers_in(model) if name not in routes]:
        raise ConfigError(f"routes has nothing for layer {missing[0]!r}; record them on the same model.")
    with _tracked(model, {name: list(selections) for name, selections in routes.items()}, replaying=True):
        yield


@contextlib.contextmanager
def _tracked(
    model: nn.Module | Sequence[nn.Module], routes: dict[str, list[Tensor]], replaying: bool
) -> Iterator[None]:
    routers = routers_in(model)
    if any(router.track for router in routers.values()):
        raise ConfigError("This model's routes are already being recorded or replayed; leave that block first.")
    try:
        for name, router in routers.items():
            router.track = Track(name, routes[name], replaying)
        yield
    finally:
        for router in routers.values():
            router.track = None
