"""What a run measures. Nothing here imports PyTorch."""

from dataclasses import dataclass, field

from moe_plugin_recipes.bench.recorded import Recorded
from moe_plugin_recipes.recipe import Recipe

OURS, STOCK, FLOOR = "moe-plugin", "megatron", "floor"
OURS_GROUPED, CUTLASS = "moe-plugin-grouped_mm", "megatron-cutlass"
PEERS = (
    *(OURS_GROUPED, "megatron-allgather", CUTLASS, "grouped_mm"),
    *("megatron-grouped-tensor", "megatron-op-fuser", "liger", "sonicmoe"),
    *("transformers-eager", "transformers-grouped_mm"),
)
ROUTINGS = ("router", "uniform", "skewed", "recorded")
# Each activation that the check can follow, and the function of `torch.nn.functional` at its heart.
ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu", "squared_relu": "relu"}
ACTIVATIONS |= {name: name for name in ("silu", "gelu", "relu")}
LAYER_WORKER = "moe_plugin_recipes.bench.measure"
TARGET_TOKENS = 16384
SKEW = 3  # the busiest expert's load over the mean
BALANCE_COEFF = 0.01
CAPACITY_FACTOR = 1.25
# contender, dispatcher, capacity policy
DISPATCHERS = (
    *((OURS, name, policy) for name in ("alltoall", "allgather", "rowwise") for policy in ("dropless", "rank")),
    (STOCK, "alltoall", "dropless"),
    (STOCK, "allgather", "dropless"),
)


@dataclass(frozen=True)
class Shape:
    name: str
    hidden_size: int
    expert_width: int
    shared_width: int
    num_experts: int
    top_k: int
    activation: str = "swiglu"  # The tuner sets others. Peers, FLOPs and the least memory take no account of them.

    @property
    def gated(self) -> bool:
        return self.activation.endswith("glu")

    @property
    def can_skew(self) -> bool:
        """An expert gets a token at most once, so no load can pass N/K times the mean."""
        return self.num_experts >= SKEW * self.top_k

    def flops(self, tokens: int, routes: int) -> int:
        """Of the experts' products: three matrices, three passes, two operations an element."""
        return 18 * self.hidden_size * (routes * self.expert_width + tokens * self.shared_width)

    def least_held(self, tokens: int) -> int:
        """Elements of the input and the pre-activations: what backward needs if it repeats no product."""
        return tokens * (self.hidden_size + 2 * (self.top_k * self.expert_width + self.shared_width))


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("olmo", 2560, 2560, 1280, 48, 4),
        Shape("fine", 2048, 1024, 1024, 64, 8),
        Shape("finest", 2048, 512, 512, 256, 8),
        Shape("olmo-mini", 128, 128, 64, 16, 4),
        Shape("fine-mini", 128, 64, 64, 32, 8),
    )
}


@dataclass(frozen=True)
class Settings:
    """What all cases of a run share."""

    device: str
    dtype: str
    transformer_engine: bool = True  # wherever it can run
    full_tuning: bool = False
    samples: int = 10
    recorded: Recorded | None = None


@dataclass(frozen=True)
class Workload:
    shape: Shape
    tokens: int
    routing: str
    main_grad: bool = False
    stacked: bool = True  # Without `main_grad`: whether our experts' matrices lie in one storage, as the peers' do.

    def __str__(self) -> str:
        return f"{self.shape.name}, {self.tokens} tokens, {self.routing} routing" + ", main_grad" * self.main_grad


@dataclass(frozen=True)
class Case:
    """One line of the report. It names a dispatcher only where several ranks run it."""

    workload: Workload
    contender: str
    dispatcher: str | None = None
    capacity: str = "dropless"
    kernels: tuple[tuple[str, str], ...] = ()  # our layer's products, and their candidates
    triton: bool = True

    @property
    def name(self) -> str:
        capped = " capped" if self.capacity == "rank" else ""
        return f"{self.contender} {self.dispatcher}{capped}" if self.dispatcher else self.contender


@dataclass(frozen=True)
class StepCase:
    """Whole training steps of the recipe that `source` names."""

    source: str
    recipe: Recipe = field(compare=False)
    contender: str

    @property
    def name(self) -> str:
        return self.contender

    @property
    def workload(self) -> str:
        return f"{self.source}, a training step"


@dataclass(frozen=True)
class Job:
    """A case is first checked and timed, and later counted: once a profiler has run, every launch is slower."""

    case: Case | StepCase
    settings: Settings
    counting: bool = False
