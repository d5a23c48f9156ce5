"""Bias controllers: `(bias [N], requested [N], rate) → the next bias`."""

from torch import Tensor


def sign(bias: Tensor, requested: Tensor, rate: float) -> Tensor:
    """Eq. 37. Comparing N·count with the total keeps the test in integers, exact at any count."""
    return bias.add((requested.sum() - len(requested) * requested).sign(), alpha=rate)
