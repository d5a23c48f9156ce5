"""Logits → scores, and the routes that they request."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_plugin import registry
from moe_plugin.compat import require_on_device
from moe_plugin.errors import ConfigError
from moe_plugin_kernels.rule import Rule
from moe_plugin_kernels.torch_ops import scores as built_in
from moe_plugin_kernels.torch_ops.select import select

# One of the names that the kernels compute, or a function from logits [T,N] to affinities [T,N] that are not negative.
ScoreFunction = str | Callable[[Tensor], Tensor]
_SMALLEST_SUM = 1e-20


def score_function(name: str) -> ScoreFunction:
    name = registry.score_functions.canonical("score", name)
    return name if name in registry.score_functions.reserved else registry.score_functions[name]


@dataclass(frozen=True)
class Scores:
    """Each token's score for each expert: logits with a built-in function's name, or ready affinities."""

    logits: Tensor | None  # [T,N], at least fp32
    function: str | None = None
    affinities: Tensor | None = None  # [T,N], at least fp32

    @staticmethod
    def of(logits: Tensor, function: ScoreFunction) -> "Scores":
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if isinstance(function, str):
            return Scores(logits, function)
        affinities = function(logits)
        if affinities.shape != logits.shape:
            shapes = f"{tuple(affinities.shape)} for logits of shape {tuple(logits.shape)}"
            raise ConfigError(f"The score function gave shape {shapes}; it must give one affinity for each logit.")
        # Tokens whose logits are not finite have an error of their own, which names the layer.
        negative = (affinities < 0).any(1) & logits.isfinite().all(1)
        require_on_device(~negative.any(), "The score function gave a negative affinity; make it give 0 or more.")
        return Scores(logits, affinities=affinities.to(logits.dtype))

    def for_selection(self) -> Tensor:
        """`[T,N]`: what the bias is added to."""
        return built_in.selection_scores(*self._built_in) if self.affinities is None else self.affinities

    def normalised(self) -> Tensor:
        """`[T,N]`, summing to one over the experts."""
        return built_in.scores_of(*self._built_in) if self.affinities is None else _normalised(self.affinities)

    def weights(self, experts: Tensor, normalize: bool) -> Tensor:
        """`[T,K]`: the affinities of the selected `experts`, made to sum to one if `normalize`."""
        if self.affinities is None:
            logits, function = self._built_in
            return built_in.weights_of(logits, experts, function, normalize)
        selected = self.affinities.gather(1, experts)
        return _normalised(selected) if normalize else selected

    def routes(self, experts: Tensor) -> "Routes":
        return Routes(experts, self.weights(experts, True), self.weights(experts, False), self.normalised())

    def for_kernel(self) -> tuple[Tensor, str]:
        """The input and the score with which the kernels select. Under topk_softmax they add the bias to the input."""
        return self._built_in if self.affinities is None else (self.affinities, "topk_softmax")

    @property
    def _built_in(self) -> tuple[Tensor, str]:
        assert self.logits is not None and self.function is not None
        return self.logits, self.function


def _normalised(affinities: Tensor) -> Tensor:
    return affinities / affinities.sum(1, keepdim=True).clamp(min=_SMALLEST_SUM)


@dataclass(frozen=True)
class Routes:
    """What `route` returns. Floats are fp32, or fp64 if the logits are. None of them includes the bias.

    Attributes:
        experts: `[T,K]` int64, best first.
        probs: `[T,K]`, the selected affinities, made to sum to one.
        affinities: `[T,K]`, the same before that: softmax probabilities over all experts, sigmoids, and so on.
        scores: `[T,N]`, all affinities, made to sum to one.
    """

    experts: Tensor
    probs: Tensor
    affinities: Tensor
    scores: Tensor


def route(
    logits: Tensor,
    top_k: int,
    score: str = "softmax",
    bias: Tensor | None = None,
    *,
    num_groups: int = 1,
    group_top_k: int = 1,
    group_score_k: int | None = None,
) -> Routes:
    """Select `top_k` experts for each row of `logits [T,N]`, as the layer does. Ties go to the lower expert index.

    `bias [N]` is added for selection only: to the logits under `topk_softmax`, and otherwise to the affinities.
    With `num_groups`, a token chooses among its best `group_top_k` groups of adjacent experts, ranked by the sum of
    their best `group_score_k` values. By default that is `top_k // group_top_k`, as in Megatron.
    """
    _check(logits, top_k, bias, num_groups, group_top_k, group_score_k)
    scores = Scores.of(logits, score_function(str(score)))
    values, function = scores.for_kernel()
    summed = group_score_k or top_k // group_top_k
    rule = Rule(top_k, function, num_groups=num_groups, group_top_k=group_top_k, group_score_k=summed)
    return scores.routes(select(values.detach(), bias, rule))


def _check(
    logits: Tensor, top_k: int, bias: Tensor | None, num_groups: int, group_top_k: int, group_score_k: int | None
) -> None:
    if logits.dim() != 2:
        raise ConfigError(f"logits have shape {tuple(logits.shape)}; flatten them to [tokens, experts].")
    experts = logits.shape[1]
    if not 1 <= top_k <= experts:
        raise ConfigError(f"must be between 1 and the {experts} experts.", "top_k", top_k)
    if bias is not None and bias.shape != (experts,):
        raise ConfigError(f"bias has shape {tuple(bias.shape)}; give one value for each of the {experts} experts.")
    if num_groups < 1 or experts % num_groups:
        raise ConfigError(f"must divide the {experts} experts.", "num_groups", num_groups)
    size = experts // num_groups
    if not 1 <= group_top_k <= min(num_groups, top_k) or group_top_k * size < top_k:
        fix = f"must be at most num_groups and top_k, and its groups must hold {top_k} experts."
        raise ConfigError(fix, "group_top_k", group_top_k)
    if group_score_k is not None and not 1 <= group_score_k <= size:
        raise ConfigError(f"must be between 1 and the {size} experts of a group.", "group_score_k", group_score_k)
