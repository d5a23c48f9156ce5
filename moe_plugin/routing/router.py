"""Tokens → requested routes and their weights."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_plugin.backend import row_backend
from moe_plugin.balancing.balancer import Balancer, Phase
from moe_plugin.balancing.calls import Call, Checkpoints
from moe_plugin.balancing.host import Host
from moe_plugin.balancing.scopes import Documents
from moe_plugin.balancing.step import Model, modules_by_layer
from moe_plugin.compat import without_dispatch_modes
from moe_plugin.config import MoEConfig
from moe_plugin.errors import ConfigError
from moe_plugin.initialization import fill_normal
from moe_plugin.routing.attach import balanced, call_context
from moe_plugin.routing.autograd import FusedRoute, Selection, anchor_for
from moe_plugin.routing.hashing import check_table, look_up, round_robin
from moe_plugin.routing.recording import Recording, Replay
from moe_plugin.routing.scores import Scores, score_function
from moe_plugin_kernels import library
from moe_plugin_kernels.gradient_chain import GradientChain, add_product
from moe_plugin_kernels.rule import Rule
from moe_plugin_kernels.tracing import Handle, operator, without_autocast


@dataclass(frozen=True)
class RequestedRoutes:
    experts: Tensor  # [T,K] int64; -1 at padding
    weights: Tensor  # [T,K], at least fp32, with the merge rule's scale; 0 at padding
    ticket: Tensor | None = None  # names the router's call, to which capacity reports its drops
    counts: Tensor | None = None  # int64, if known: each expert's routes, and then one more number


class Router(nn.Module):
    """Scores the experts with `weight [N,H]`, and selects each token's best, or in a hash layer looks them up."""

    bias: Tensor | None
    tid2eid: Tensor

    def __init__(self, options: MoEConfig, host: Host | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(options.num_experts, options.hidden_size))
        self.bias = nn.Parameter(torch.empty(options.num_experts)) if options.linear_bias else None
        self.balancer = Balancer(options, host)
        if options.hash_vocab_size:
            self.register_buffer("tid2eid", round_robin(options, self.weight.device))
        self.recording: Recording | Replay | None = None
        self.handle = Handle(self)
        self.follow_options()

    def follow_options(self) -> None:
        """Take the score, the groups and the routed scale from `options`."""
        options = self.options
        self._score = score_function(options.score)
        groups = options.num_groups, options.group_top_k, options.group_score_k or options.top_k // options.group_top_k
        self._rule = Rule(options.top_k, options.score, options.normalize, options.scales.routed, *groups)

    @property
    def options(self) -> MoEConfig:
        return self.balancer.options

    def reset_parameters(self) -> None:
        fill_normal(self.weight)
        if self.options.linear_bias:
            nn.init.zeros_(self.get_parameter("bias"))
        if self.options.hash_vocab_size:
            self.tid2eid.copy_(round_robin(self.options, self.tid2eid.device))

    def forward(
        self,
        x: Tensor,
        padding: Tensor | None = None,
        documents: Documents | None = None,
        *,
        zeroed: bool = False,
        input_ids: Tensor | None = None,
        chain: GradientChain | None = None,
    ) -> Any:
        """`x [T,H]`. `padding [T]` is True at tokens that request nothing; the caller may have `zeroed` their rows."""
        if padding is not None and not zeroed:
            x = x.masked_fill(padding[:, None], 0)  # Whatever lies there must not reach the weight's gradient.
        with without_autocast(x):
            logits = self.logits(x, chain) if chain else self.logits(x)
            return self._request(logits, padding, documents, self.given_experts(logits, padding, input_ids))

    def logits(self, x: Tensor, chain: GradientChain | None = None) -> Tensor:
        logits: Any = GradientChain.apply(chain, _WideLinear, x, self.weight)
        return logits + self.bias if self.options.linear_bias else logits

    def given_experts(self, logits: Tensor, padding: Tensor | None, input_ids: Tensor | None) -> Tensor | None:
        """`[T,K]` int64, if something other than the best scores decides."""
        return look_up(self.tid2eid, input_ids, padding) if self.options.hash_vocab_size else None

    def _request(
        self, logits: Tensor, padding: Tensor | None, documents: Documents | None, given: Tensor | None
    ) -> RequestedRoutes:
        balancer = self.balancer
        backend = row_backend(balancer.options, logits) if logits.dtype == torch.float32 else "torch"
        key, rule, context = self.handle.key, self._rule, call_context(self)

        def select(values: Tensor) -> Selection:
            return _select(key, values, padding, given, rule.top_k, backend, *context)

        if isinstance(self._score, str):
            anchor = anchor_for(balancer, self.training, logits.requires_grad)
            return RequestedRoutes(*FusedRoute.apply(logits, anchor, documents, select, rule, backend))
        # A registered score function has no kernel, so autograd differentiates the weights, as in any other router.
        scores = Scores.of(logits, self._score)
        experts, *_, ticket = select(scores.for_selection().detach())
        weights = (scores.weights(experts.clamp(min=0), rule.normalize) * rule.scale).where(experts >= 0, 0)
        weights = balanced(balancer, ticket, weights, experts, scores, documents, training=self.training)
        return RequestedRoutes(experts, weights, ticket)

    def select(
        self,
        values: Tensor,
        padding: Tensor | None,
        given: Tensor | None,
        backend: str,
        checkpoints: Checkpoints,
        may_train: bool,
    ) -> Selection:
        """Run the router's kernel on `values [T,N]`: the logits, or a registered function's affinities."""
        balancer, fused = self.balancer, isinstance(self._score, str)
        options = balancer.options
        call, prepass = balancer.begin_call(self, checkpoints, may_train), balancer.phase is Phase.PREPASS
        if fused:
            rule = self._rule._replace(mass=balancer.sums_scores, z="z" in options.loss_terms)
        else:
            rule = self._rule._replace(score="topk_softmax")  # This adds the bias to the kernel's input as it is.
        if options.hash_vocab_size:
            check_table(self.tid2eid, options.num_experts)
        forced = self._forced(call, values, padding, checkpoints.recomputing, prepass)
        forced = given if forced is None else forced
        experts, weights, counts, sums = library.route(values, balancer.bias, padding, forced, *rule, backend)
        if checkpoints.regions:
            call.experts = experts.clone()
        if isinstance(self.recording, Recording) and not (prepass or checkpoints.recomputing):
            self.recording.add(experts)
        if fused and prepass:
            balancer.add_to_prepass(counts[:-1], sums[:-2])
        return experts, call.first_weights(weights) if fused else weights, counts, sums, call.ticket()

    def _forced(
        self, call: Call, values: Tensor, padding: Tensor | None, recomputing: bool, prepass: bool
    ) -> Tensor | None:
        shape = values.shape[0], self._rule.top_k
        if call.experts is not None and call.experts.shape != shape:
            raise ConfigError(
                f"A recompute has {shape[0]} tokens where its forward had {len(call.experts)}; the checkpointed "
                "function must call its MoE layers in the same way both times."
            )
        if call.experts is not None or not isinstance(self.recording, Replay):
            return call.experts
        if recomputing:
            raise ConfigError(
                f"Layer {self.recording.layer!r} cannot tell which replayed forward this recompute repeats; "
                "checkpoint each call of a layer by itself, with torch.utils.checkpoint outside torch.compile."
            )
        return self.recording.take(shape, padding, values.device, prepass)


def _selection_shapes(
    key: Tensor, values: Tensor, padding: Tensor | None, given: Tensor | None, top_k: int, *_: Any
) -> Selection:
    tokens, size = values.shape
    return (
        values.new_empty(tokens, top_k, dtype=torch.int64),
        values.new_empty(tokens, top_k),
        values.new_empty(size + 1, dtype=torch.int64),
        values.new_empty(size + 2, dtype=torch.float64),
        torch.empty_like(key),
    )


@operator(_selection_shapes, stateful=True)
def _select(
    key: Tensor,
    values: Tensor,
    padding: Tensor | None,
    given: Tensor | None,
    top_k: int,
    backend: str,
    may_train: bool,
    nested: bool,
    compiled: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    checkpoints = Checkpoints(nested, compiled)
    # A recompute runs other operations than its forward here, which selective checkpointing must not see.
    with without_dispatch_modes() if checkpoints.non_reentrant else contextlib.nullcontext():
        return Handle.owner(key).select(values, padding, given, backend, checkpoints, may_train)


def routers_in(model: Model) -> dict[str, Router]:
    """Layer name → router, for a model or a list of model chunks."""
    return modules_by_layer(model, Router)


class _WideLinear(torch.autograd.Function):
    """x·Wᵀ in at least fp32, without holding an fp32 copy of `x` for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, chained: bool, weight: Tensor) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        if x.is_cuda and x.dtype == weight.dtype and x.itemsize == 2:
            logits = torch.mm(x, weight.T, out_dtype=torch.float32)
        else:
            wide = torch.float64 if torch.float64 in (x.dtype, weight.dtype) else torch.float32
            logits = F.linear(x.to(wide), weight.to(wide))
        return (logits, x) if chained else logits

    @staticmethod
    def backward(ctx: Any, grad_logits: Tensor | None, *later: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_x = later[0] if later else None
        if grad_logits is None:
            return grad_x, None, None
        (x, weight), (need_x, _, need_weight) = ctx.saved_tensors, ctx.needs_input_grad
        # On a GPU, 16-bit operands keep the products on tensor cores; they still accumulate in fp32.
        dtype = x.dtype if x.is_cuda and x.dtype == weight.dtype else grad_logits.dtype
        grad_logits = grad_logits.to(dtype)
        with without_autocast(x):
            grad_x = add_product(grad_x, grad_logits, weight.to(dtype), x.dtype) if need_x else None
            return grad_x, None, (grad_logits.T @ x.to(dtype)).to(weight.dtype) if need_weight else None
