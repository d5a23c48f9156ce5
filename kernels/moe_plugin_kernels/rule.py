"""What a router computes. T tokens, N experts, K experts a token."""

from typing import NamedTuple


class Rule(NamedTuple):
    """The caller guarantees that the chosen groups hold at least `top_k` experts, and that groups divide N."""

    top_k: int
    score: str = "softmax"  # or "sigmoid" or "sqrtsoftplus"; "topk_softmax" adds the bias to the logits instead
    normalize: bool = True  # The selected affinities are made to sum to one,
    scale: float = 1.0  # and then multiplied by this.
    num_groups: int = 1
    group_top_k: int = 1  # A token chooses within this many groups,
    group_score_k: int = 1  # ranked by the sum of this many of their best values.
    mass: bool = False  # Whether to sum the scores over tokens,
    z: bool = False  # and the squared log-sum-exps.
