"""Which sequence comes when. All is integer arithmetic on an index: no state, and the same on every machine."""

import hashlib
import itertools
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction

VERSION = 1  # Part of the fingerprint. Raise it whenever the same index would give another sequence.
_ROUNDS = 8
# Enough to cover the corpus, yet so few that held-out text of a large one is mostly whole documents.
_STRETCHES = 64


def shuffled(index: int, count: int, key: str) -> int:
    """Item `index` of the permutation of range(count) that `key` selects.

    A Feistel network permutes the next power of four; applying it until the result is in range permutes `count`.
    """
    bits = ((count - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for step in range(_ROUNDS):
            noise = hashlib.blake2b(f"{key} {step} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise, "little")) & mask
        index = left << bits | right
        if index < count:
            return index


class Split:
    """Divides `count` >= 2 consecutive sequences into training ones and evenly spaced held-out stretches."""

    def __init__(self, count: int, fraction: float) -> None:
        self.held_out = min(max(round(count * fraction), 1), count - 1)
        self.training = count - self.held_out
        stretches = min(self.held_out, _STRETCHES)
        # How many sequences of each kind come before each stretch.
        self._training_before = [(2 * n + 1) * self.training // (2 * stretches) for n in range(stretches)]
        self._held_out_before = [n * self.held_out // stretches for n in range(stretches + 1)]

    def training_position(self, index: int) -> int:
        return index + self._held_out_before[bisect_right(self._training_before, index)]

    def held_out_position(self, index: int) -> int:
        return index + self._training_before[bisect_right(self._held_out_before, index) - 1]


class Unsplit:
    """All `count` sequences serve one purpose. It stands in for a `Split` where validation has data of its own."""

    def __init__(self, count: int, held_out: bool) -> None:
        self.training, self.held_out = (0, count) if held_out else (count, 0)

    def training_position(self, index: int) -> int:
        return index

    def held_out_position(self, index: int) -> int:
        return index


class Blend:
    """Interleaves parts by weight. In every prefix, each of n parts is within ceil(log2 n) / 2 items of its share."""

    def __init__(self, weights: Sequence[float]) -> None:
        # Through the decimal form, so that 0.3 : 0.7 and 3 : 7 are the same blend.
        exact = [Fraction(str(weight)) for weight in weights]
        total = sum(exact)
        self.shares = [weight / total for weight in exact]
        self._before = [Fraction(0), *itertools.accumulate(self.shares)]

    def locate(self, index: int) -> tuple[int, int]:
        """The part that supplies item `index`, and how many items it has supplied before."""
        low, high = 0, len(self.shares)
        while high - low > 1:
            middle = (low + high) // 2
            share = (self._before[middle] - self._before[low]) / (self._before[high] - self._before[low])
            # The lower half supplies its share of every prefix, rounded half up.
            earlier, including = ((2 * share * length + 1) // 2 for length in (index, index + 1))
            if including > earlier:
                high, index = middle, earlier
            else:
                low, index = middle, index - earlier
        return low, index
