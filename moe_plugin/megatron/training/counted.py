"""Checks that a step counted the tokens that it was given, where Megatron runs our code in an unusual way.

A replayed CUDA graph runs no Python, so only the counters on the device can show that a microbatch was missed, or that
a warm-up was counted.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from moe_plugin.balancing.balancer import Balancer


@dataclass
class Expected:
    """What one layer should count in each microbatch, as of its last training forward in Python."""

    fixed_shapes: bool  # Under a graph, every microbatch has the same number of tokens.
    fixed_calls: bool  # Megatron may also call a layer once for each chunk of tokens, or for each prediction depth.
    tokens: int = 0
    padded: bool = False
    frozen: bool = False  # Backward may never reach a frozen router.


def require_counted(balancers: Mapping[str, Balancer], microbatches: int) -> None:
    """Call it before the step ends. It waits for the device once."""
    layers = {name: (b, getattr(b.host, "expected", None)) for name, b in balancers.items()}
    checked = [(name, b, expected) for name, (b, expected) in layers.items() if expected and not expected.frozen]
    if not checked:
        return
    counts = torch.stack([torch.stack([b.counters.calls, b.counters.requested.sum()]) for _, b, _ in checked]).tolist()
    for (name, balancer, expected), (calls, routes) in zip(checked, counts, strict=True):
        given_calls = microbatches * balancer.host.calls_per_microbatch
        tokens, given_tokens = routes / balancer.options.top_k, given_calls * expected.tokens
        if not expected.fixed_calls:
            holds = calls > 0 and calls % microbatches == 0
        elif expected.fixed_shapes:
            holds = calls == given_calls and (tokens <= given_tokens if expected.padded else tokens == given_tokens)
        else:
            holds = calls == given_calls
        if not holds:
            raise RuntimeError(
                f"MoE layer {name} counted {tokens:,.0f} tokens in {calls} microbatches, and was given "
                f"{given_tokens:,} in {given_calls}, so its balancing and its metrics would be wrong. Attach the "
                "monitor before Megatron captures its CUDA graphs. If you did, this is a fault of moe-plugin: please "
                "report it, and meanwhile leave the router out of the graphs, or turn the overlap schedule off."
            )
