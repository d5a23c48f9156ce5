"""Merge rules give the two gains in y = Σ routed·pᵢ·fᵢ(x) + shared·g(x), for experts fᵢ and the shared expert g."""

from typing import Any

from moe_plugin.config.fields import Options, frozen


@frozen
class Scales(Options):
    """The two factors of the merge.

    Attributes:
        routed: Multiplies the weighted sum of the selected experts.
        shared: Multiplies the shared expert.
    """

    routed: float = 1.0
    shared: float = 1.0

    def check(self) -> None:
        self.require("routed", self.routed > 0, "must be above 0.")
        self.require_range("shared", 0)

    def scaled_shared(self, output: Any) -> Any:
        """The shared expert's `output` as it is added to the routed experts'. None stays None."""
        return output if output is None or self.shared == 1 else output * self.shared


def olmo(top_k: int, expert_width: int, shared_width: int) -> Scales:
    """K·p: uniform routing gives every active block the unit coefficient of a dense MLP."""
    return Scales(top_k, 1)


def routed_unit_sum(top_k: int, expert_width: int, shared_width: int) -> Scales:
    return Scales(1, 1)


def equal_branch_mass(top_k: int, expert_width: int, shared_width: int) -> Scales:
    return Scales(0.5, 0.5)


def width_proportional(top_k: int, expert_width: int, shared_width: int) -> Scales:
    active_width = top_k * expert_width + shared_width
    return Scales(top_k * expert_width / active_width, shared_width / active_width)
