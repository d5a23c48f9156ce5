"""Record the routes of some forwards, and force them on later ones."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn

from moe_plugin.errors import ConfigError
from moe_plugin.routing.recording import Track
from moe_plugin.routing.router import routers_in


@contextlib.contextmanager
def record_routes(model: nn.Module | Sequence[nn.Module]) -> Iterator[dict[str, list[Tensor]]]:
    """Yields layer name → the experts `[T,K]` selected in each forward inside the block."""
    routes: dict[str, list[Tensor]] = {name: [] for name in routers_in(model)}
    with _tracked(model, routes, replaying=False):
        yield routes


@contextlib.contextmanager
def replay_routes(model: nn.Module | Sequence[nn.Module], routes: Mapping[str, Sequence[Tensor]]) -> Iterator[None]:
    """Forwards inside the block select `routes` in order. Their weights still come from the router, with gradients.

    With activation recompute, run the backwards inside the block too. Entering it waits for the device, as does each
    recompute.
    """
    for name, router in routers_in(model).items():
        if name not in routes:
            raise ConfigError(f"routes has nothing for layer {name!r}; record them on the same model.")
        # Dispatchers size their buffers for routes that a router could have chosen.
        last = router.options.num_experts - 1
        for experts in (selection.long().sort().values for selection in routes[name]):
            if ((experts < 0) | (experts > last)).any() or (experts.diff() == 0).any():
                raise ConfigError(
                    f"routes for layer {name!r} must give each token distinct experts between 0 and {last}."
                )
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
            router.replayed, router.track = router.track.marks if router.track else [], None
