"""What each study can be given as `key=value`. Nothing here imports PyTorch."""

from dataclasses import dataclass
from typing import Any, Literal

from moe_plugin import MoEConfig
from moe_plugin.config import MAX_EXPERTS, MAX_TOP_K, MAX_WIDTH, Scope
from moe_plugin.config.fields import Options


@dataclass(frozen=True)
class Settings(Options):
    """Seeds run from `seed` upwards."""

    seed: int = 0
    seeds: int = 3
    hidden_size: int = 64
    expert_width: int = 32
    num_experts: int = 16
    top_k: int = 2

    def check(self) -> None:
        self.require_range("seed", 0, 2**31)
        self.require_range("seeds", 1, 10_000)
        self.require("top_k", self.top_k > 1, "leaves normalised weights nothing to weigh; use at least 2.")
        self.layer()

    def layer(self, **changes: Any) -> MoEConfig:
        shape = {key: getattr(self, key) for key in ("hidden_size", "expert_width", "num_experts", "top_k")}
        return MoEConfig(**(shape | changes))

    def require_positive(self, *names: str) -> None:
        for name in names:
            self.require(name, getattr(self, name) > 0, "must be above 0.")


@dataclass(frozen=True)
class Merge(Settings):
    """Each merge rule's forward and backward scale at initialisation, against a dense MLP."""

    seeds: int = 8
    hidden_size: int = 2560
    expert_width: int = 2560
    num_experts: int = 48
    top_k: int = 4
    shared_width: int = 1280
    init_std: float = 0.01  # The report does not state it; this gives its Σp² of 0.2589.
    tokens: int = 512
    backward_hidden_size: int = 256  # Backward needs all the experts, so a wider layer is shrunk to this.
    backward_tokens: int = 1024
    backward_seeds: int = 12

    def check(self) -> None:
        super().check()
        self.require_range("shared_width", 0, MAX_WIDTH)
        self.require_range("init_std", 1e-4, 10)
        self.require_positive("tokens", "backward_hidden_size", "backward_tokens", "backward_seeds")


@dataclass(frozen=True)
class Training(Settings):
    """A byte-level language model, and how it is trained."""

    layers: int = 1
    heads: int = 2
    sequence_length: int = 64
    batch: int = 8  # sequences in a step
    steps: int = 400
    lr: float = 0.005
    eval_sequences: int = 64  # held out from each domain
    domains: tuple[str, ...] = ()  # files, folders or patterns; by default four kinds of text that are installed

    def check(self) -> None:
        super().check()
        self.require_positive("layers", "heads", "batch", "steps", "lr", "eval_sequences")
        self.require_range("sequence_length", 2)
        self.require("heads", self.hidden_size % self.heads == 0, f"must divide hidden_size={self.hidden_size}.")
        self.require("top_k", self.top_k < self.num_experts, "leaves no choice; lower it, or raise num_experts.")
        self.require("domains", len(self.domains) != 1, "has nothing to be compared with; give at least two paths.")


@dataclass(frozen=True)
class Gerrymandering(Training):
    """Score tables that beat perfect balance, and a run branched to a high and a low coefficient."""

    sequence_length: int = 128
    batch: int = 4
    steps: int = 600
    eval_sequences: int = 8
    branch_at: float = 0.25  # as a fraction of the steps
    high: float = 0.05
    low: float = 0.005
    scope: Scope = "instance"  # With one process and one microbatch, every other scope is the whole step.

    def check(self) -> None:
        super().check()
        self.require_positive("high")
        self.require("low", 0 <= self.low < self.high, f"must be at least 0 and below high={self.high}.")
        fits = 0 < self.branch_step < self.steps
        self.require("branch_at", fits, f"must leave some of steps={self.steps} on each side; change one of them.")

    @property
    def branch_step(self) -> int:
        return round(self.branch_at * self.steps)


@dataclass(frozen=True)
class Scopes(Training):
    """The five balance scopes and the bias controller, on microbatches that each hold one domain."""

    num_experts: int = 8
    steps: int = 200
    ranks: int = 2
    microbatches: int = 2
    coeff: float = 0.01
    bias_rate: float = 0.01  # At a long run's 0.001, the bias could not catch up with the router in these few steps.
    start: Literal["fresh", "collapsed"] = "fresh"  # From a collapsed router, it compares the bias rules and the loss.

    def check(self) -> None:
        super().check()
        self.require_positive("coeff", "bias_rate")
        self.require("ranks", self.ranks > 1, "would make synchronized equal local; use at least 2.")
        self.require("microbatches", self.microbatches > 1, "would make the widest three scopes equal; use at least 2.")
        parts = self.ranks * self.microbatches
        self.require("batch", self.batch % parts == 0, f"must be a multiple of ranks × microbatches = {parts}.")
        self.require("batch", self.batch > parts, f"would make local equal instance; use at least {2 * parts}.")


@dataclass(frozen=True)
class Granularity(Training):
    """Coarse against fine-grained experts, with and without a shared one, at equal FLOPs and parameters."""

    expert_width: int = 64
    num_experts: int = 12
    top_k: int = 3
    split: int = 4  # fine experts in a coarse one
    coeff: float = 0.01

    def check(self) -> None:
        super().check()
        self.require_range("coeff", 0)
        self.require("top_k", self.top_k > 2, "leaves one route beside the shared expert; use at least 3.")
        self.require_range("split", 2)
        self.require("split", self.expert_width % self.split == 0, f"must divide expert_width={self.expert_width}.")
        fits = self.split * self.top_k <= MAX_TOP_K and self.split * self.num_experts <= MAX_EXPERTS
        self.require("split", fits, f"gives more than {MAX_TOP_K} routes a token or {MAX_EXPERTS} experts; lower it.")


STUDIES: dict[str, type[Settings]] = {
    "merge": Merge,
    "gerrymandering": Gerrymandering,
    "scopes": Scopes,
    "granularity": Granularity,
}
