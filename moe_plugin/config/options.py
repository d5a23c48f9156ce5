"""The layer's options. Nothing here imports PyTorch.

Shape legend for the whole package: T tokens, H model width, N experts, K experts a token, I expert width,
L the width of the experts' rows (H, unless they are latent), V the vocabulary, E experts on this rank,
S rows that this rank's experts receive, J routes a row.
"""

from dataclasses import field, fields
from typing import Literal

from moe_plugin import registry
from moe_plugin.config.fields import Options, frozen
from moe_plugin.config.merge import Scales
from moe_plugin.config.schedules import Schedule, check_schedule, ever_positive
from moe_plugin.errors import ConfigError

Scope = Literal["instance", "local", "microbatch", "synchronized", "online_global", "exact_global"]
Activation = Literal["swiglu", "geglu", "reglu", "quick_geglu", "situ_glu", "silu", "gelu", "relu", "squared_relu"]

MAX_EXPERTS = 4096
MAX_TOP_K = 64
MAX_WIDTH = 2**18
MAX_ROUTES = 2**31 - 1  # Routes are numbered in int32.


@frozen
class BalanceLoss(Options):
    """A load-balancing loss.

    Attributes:
        scope: Which tokens have to use the experts evenly together.
        coeff: The loss's coefficient: a number, or `[step, value]` points joined by straight lines.
    """

    scope: Scope = "local"
    coeff: Schedule = 0.0

    def check(self) -> None:
        check_schedule(self, "coeff")


@frozen
class Balance(BalanceLoss):
    """The main load-balancing loss, with the fields of `BalanceLoss`, and any further ones.

    Attributes:
        extra: Further losses, each with another scope.
        loss: The function that all of them apply: `switch`, which is N·Σᵢ fᵢ·pᵢ, or a registered one.
    """

    extra: tuple[BalanceLoss, ...] = ()
    loss: str = "switch"

    def check(self) -> None:
        super().check()
        object.__setattr__(self, "loss", registry.balance_losses.canonical("loss", self.loss))
        scopes = [loss.scope for loss in self.losses]
        self.require("extra", len(set(scopes)) == len(scopes), "repeats a scope; add the coefficients instead.")

    @property
    def losses(self) -> tuple[BalanceLoss, ...]:
        """Those that count at some step."""
        return tuple(loss for loss in (self, *self.extra) if ever_positive(loss.coeff))


@frozen
class Bias(Options):
    """The bias that is added to the scores when experts are selected.

    Attributes:
        rate: How far the bias moves in a step: a number, or `[step, value]` points joined by straight lines. At 0 there
            is no bias, except under `quantile`.
        controller: The rule that moves it: `sign`, `quantile` (which needs no rate) or a registered one.
        frozen: Use and save the bias, but never move it.
        with_frozen_router: Move the bias even if the router's weight requires no gradient.
    """

    rate: Schedule = 0.0
    controller: str = "sign"
    frozen: bool = False
    with_frozen_router: bool = False

    def check(self) -> None:
        check_schedule(self, "rate")
        object.__setattr__(self, "controller", registry.bias_controllers.canonical("controller", self.controller))

    @property
    def in_use(self) -> bool:
        return self.moves or self.frozen

    @property
    def moves(self) -> bool:
        return (
            ever_positive(self.rate) or self.controller == "quantile"
        ) and not self.frozen  # quantile needs no rate.


@frozen
class Capacity(Options):
    """Which requested routes are kept.

    Attributes:
        policy: `dropless` keeps all routes. `rank` limits all of a rank's experts together, and `expert` limits each
            one. A registered policy serves too.
        factor: The limit, as a multiple of an even load.
        max_tokens: The most tokens that one rank has in one forward. The limit is computed from it. Recipes and the
            launcher derive it; set it yourself for `MoE`.
        order: Which routes go first. `tail` drops those of a rank's last experts and last sources. `fair` cuts the
            hottest experts, evenly over the sources, and drops the lowest weights.
        overflow: `lend` drops nothing: ranks with room borrow the experts and compute the overflow. It needs
            `policy=rank` and a `factor` of at least 1.
        drop_in_validation: `false` makes the layer dropless in eval mode.
    """

    policy: str = "dropless"
    factor: float = 1.25
    max_tokens: int | None = None
    order: Literal["tail", "fair"] = "tail"
    overflow: Literal["drop", "lend"] = "drop"
    drop_in_validation: bool = True

    def check(self) -> None:
        object.__setattr__(self, "policy", registry.capacity_policies.canonical("policy", self.policy))
        self.require("factor", self.factor > 0, "must be above 0.")
        self.require_range("max_tokens", 1, MAX_ROUTES)
        if self.overflow == "lend":
            self.require("overflow", self.policy == "rank", "needs one budget for each rank; set <section>policy=rank.")
            self.require("factor", self.factor >= 1, "leaves no room to lend all the overflow; set it to 1 or more.")


@frozen
class KernelChoice(Options):
    """Names the implementation of each matrix product of the routed experts. `moe-plugin tune` lists the candidates,
    and `auto` leaves the choice to `experts` and the tuned table.

    Attributes:
        gate_up: The first product of forward, with the activation.
        down: The second product of forward.
        down_backward: The gradient of the activation's input.
        w2_grad: The gradient of the second matrix.
        w1_grad: The gradient of the first matrix.
        x_grad: The gradient of the experts' input.
    """

    gate_up: str = "auto"
    down: str = "auto"
    down_backward: str = "auto"
    w2_grad: str = "auto"
    w1_grad: str = "auto"
    x_grad: str = "auto"

    @property
    def named(self) -> dict[str, str]:
        return {product: name for product, name in vars(self).items() if name != "auto"}


@frozen
class MoEConfig(Options):
    """One MoE layer's options. Those that are classes also accept plain mappings.

    Attributes:
        hidden_size: H, the model's width, at most 2¹⁸. A recipe takes it from `model.hidden_size`.
        expert_width: I, one expert's width, at most 2¹⁸.
        num_experts: N, at most 4096.
        top_k: K, the experts that a token selects, at most 64.
        shared_width: The width of all shared experts together, as one MLP; 0 means none.
        shared_gate: Multiply the shared expert by a learned sigmoid.
        activation: The experts' activation. Those that end in `glu` are gated.
        score: How logits become scores: `softmax`, `topk_softmax`, `sigmoid`, `sqrtsoftplus` or a registered function.
        normalize: Make a token's K weights sum to 1 before the merge. `top_k=1` needs `false`.
        num_groups: Groups of adjacent experts, for group-limited routing.
        group_top_k: A token selects its experts within this many best groups.
        group_score_k: A group is ranked by the sum of this many best scores. By default `top_k // group_top_k`, as in
            Megatron. DeepSeek-V3 in transformers sums 2.
        merge: The factors of the routed and the shared experts: `olmo`, `routed_unit_sum`, `equal_branch_mass`,
            `width_proportional`, a registered rule, or the two `Scales` themselves.
        z_loss_coeff: The coefficient of the z-loss: a number, or `[step, value]` points joined by straight lines.
        balance: The load-balancing losses.
        bias: The selection bias.
        capacity: The limit on a rank's routes.
        dispatcher: How tokens reach their experts' ranks: `auto`, `local`, `alltoall`, `allgather`, `rowwise` or a
            registered one. In Megatron, `megatron` keeps the job's own.
        experts: What computes the routed experts: `auto`, `triton`, `grouped_mm`, `torch` or a registered module. In
            Megatron also `megatron` or `transformer_engine`. `auto` logs its choice once, at level INFO of the
            `moe_plugin` logger.
        kernels: The implementation of each matrix product.
        triton: `false` turns off every Triton kernel, the router's and the sort's too.
        activation_clamp: For a gated activation other than `situ_glu`: cuts the gate off above this, and the up values
            at both ends.
        activation_offset: For a gated activation: added to the up values.
        activation_cap: The soft bound cap · tanh(x / cap) on the gate of `situ_glu`, which needs it, or on an ungated
            activation's input.
        activation_up_cap: The same bound on the up values of `situ_glu`.
        linear_bias: Give the router, the routed experts and the latent projections a learned bias. The shared expert
            gets none.
        latent_size: L. Tokens are projected down to this width before dispatch, and the routed experts' sum back up.
            The router and the shared expert still see the whole token.
        latent_norm: Put an RMSNorm on that sum, before it is projected up.
        latent_norm_eps: That norm's epsilon.
        hash_vocab_size: V. It makes this a hash layer, which looks each token id's experts up in a table, and so has
            no use for `balance`, `bias` and the groups. In Megatron, `moe_num_hash_layers` decides this.
    """

    hidden_size: int
    expert_width: int
    num_experts: int
    top_k: int
    shared_width: int = 0
    shared_gate: bool = False
    activation: Activation = "swiglu"
    score: str = "softmax"
    normalize: bool = True
    num_groups: int = 1
    group_top_k: int = 1
    group_score_k: int | None = None
    merge: str | Scales = "olmo"
    z_loss_coeff: Schedule = 0.0
    balance: Balance = field(default_factory=Balance)
    bias: Bias = field(default_factory=Bias)
    capacity: Capacity = field(default_factory=Capacity)
    dispatcher: str = "auto"
    experts: str = "auto"
    kernels: KernelChoice = field(default=KernelChoice())
    triton: bool = True
    activation_clamp: float | None = None
    activation_offset: float = 0.0
    activation_cap: float | None = None
    activation_up_cap: float | None = None
    linear_bias: bool = False
    latent_size: int | None = None
    latent_norm: bool = False
    latent_norm_eps: float = 1e-5
    hash_vocab_size: int | None = None

    def check(self) -> None:
        self.require_range("hidden_size", 1, MAX_WIDTH)
        self.require_range("expert_width", 1, MAX_WIDTH)
        self.require_range("shared_width", 0, MAX_WIDTH)
        self.require("shared_gate", self.shared_width > 0 or not self.shared_gate, "needs a shared_width above 0.")
        self.require_range("latent_size", 1, MAX_WIDTH)
        self.require("latent_norm", bool(self.latent_size) or not self.latent_norm, "needs <section>latent_size.")
        self.require("latent_norm_eps", self.latent_norm_eps > 0, "must be above 0.")
        self.require_range("hash_vocab_size", 1, MAX_ROUTES // MAX_TOP_K)
        self._check_selection()
        check_schedule(self, "z_loss_coeff")
        if isinstance(self.merge, str):
            object.__setattr__(self, "merge", registry.merge_rules.canonical("merge", self.merge))
        dispatcher = registry.dispatchers.canonical("dispatcher", self.dispatcher)
        object.__setattr__(self, "dispatcher", dispatcher)
        self._check_lending()
        self._check_kernels()
        self._check_activation()

    def _check_activation(self) -> None:
        situ, settings = self.activation == "situ_glu", [str(self.activation)]
        for name, applies in (
            ("clamp", self.gated and not situ),
            ("offset", self.gated),
            ("gate_cap", situ or not self.gated),
            ("up_cap", situ),
        ):
            key = f"activation_{name.removeprefix('gate_')}"
            value = getattr(self, key)
            self.require(key, name == "offset" or value is None or value > 0, "must be above 0, or null.")
            self.require(key, applies or not value, f"has no meaning for activation={self.activation}; leave it out.")
            settings += [f"{name}={value}"] * bool(value)
        self.require(
            "activation",
            not situ or self.activation_cap is not None,
            "needs activation_cap; Kimi K3 has activation_cap=4 and activation_up_cap=25.",
        )
        # Worked out here, because torch.compile holds floats as symbols, which it cannot format.
        object.__setattr__(self, "_activation_text", " ".join(settings))

    @property
    def activation_text(self) -> str:
        """The activation and its settings as the kernels take them, such as "swiglu clamp=10.0"."""
        return self._activation_text  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def registered_experts(self) -> bool:
        return self.experts not in registry.experts.reserved

    def _check_lending(self) -> None:
        ours = self.experts.lower() in ("auto", "triton", "grouped_mm", "torch")
        for key, can in (("dispatcher", self.dispatcher != "megatron"), ("experts", ours)):
            fix = f"cannot lend experts; set {key}=auto, or capacity.overflow=drop."
            self.require(key, can or self.capacity.overflow == "drop", fix)

    def _check_kernels(self) -> None:
        object.__setattr__(self, "experts", registry.experts.canonical("experts", self.experts))
        self.require(
            "experts", self.triton or self.experts != "triton", "contradicts triton=false; set <section>experts=auto."
        )
        for product, name in self.kernels.named.items():
            if self.experts in ("megatron", "transformer_engine") or self.registered_experts:
                raise ConfigError(
                    f"has no effect on experts={self.experts}; set it to auto.",
                    f"kernels.{product}",
                    name,
                    quoted=False,
                )
            if name.startswith("triton") and not self.triton:
                raise ConfigError("contradicts triton=false; set it to auto.", f"kernels.{product}", name, quoted=False)

    def _check_selection(self) -> None:
        object.__setattr__(self, "score", registry.score_functions.canonical("score", self.score))
        self.require_range("num_experts", 1, MAX_EXPERTS)
        self.require_range("top_k", 1, MAX_TOP_K)
        self.require("top_k", self.top_k <= self.num_experts, f"exceeds num_experts={self.num_experts}; lower it.")
        self.require(
            "top_k",
            self.top_k > 1 or not self.normalize,
            "with normalised weights gives the router no task gradient; set <section>normalize=false.",
        )
        self.require_range("num_groups", 1)
        self.require(
            "num_groups", self.num_experts % self.num_groups == 0, f"must divide num_experts={self.num_experts}."
        )
        self.require_range("group_top_k", 1, min(self.num_groups, self.top_k))
        reachable = self.group_top_k * self.num_experts // self.num_groups
        self.require(
            "group_top_k",
            reachable >= self.top_k,
            f"leaves {reachable} experts for top_k={self.top_k}; raise it, or lower num_groups.",
        )
        self.require_range("group_score_k", 1, min(self.num_experts // self.num_groups, MAX_TOP_K))

    @property
    def scales(self) -> Scales:
        if isinstance(self.merge, Scales):
            return self.merge
        return registry.merge_rules[self.merge](self.top_k, self.expert_width, self.shared_width)

    @property
    def loss_terms(self) -> dict[str, Schedule]:
        """The coefficient of each loss that counts at some step: by scope, the main one first, and then "z"."""
        return self._loss_terms  # type: ignore[attr-defined]

    def __post_init__(self) -> None:
        super().__post_init__()
        # Each forward and backward asks for these several times.
        terms: dict[str, Schedule] = {loss.scope: loss.coeff for loss in self.balance.losses}
        z = {"z": self.z_loss_coeff} if ever_positive(self.z_loss_coeff) else {}
        object.__setattr__(self, "_loss_terms", terms | z)

    @property
    def has_schedule(self) -> bool:
        """Whether a coefficient or the bias rate changes with the step."""
        return any(isinstance(value, tuple) for value in (*self.loss_terms.values(), self.bias.rate))

    @property
    def row_width(self) -> int:
        """L: the width of the rows that dispatch moves, and that the routed experts take and give."""
        return self.latent_size or self.hidden_size

    @property
    def gated(self) -> bool:
        return self.activation.endswith("glu")
