"""Shows our router and experts to Megatron's recorders, which look only for its own classes, and hides the prepass."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router_replay import RouterReplay
from megatron.core.utils import unwrap_model
from torch import Tensor, nn

from moe_plugin.errors import ConfigError


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Forwards inside leave nothing in the replay's queue for recomputes, or in the records of 0.21's trainer."""
    with contextlib.ExitStack() as stack:
        for replay in RouterReplay.global_router_replay_instances:
            stack.callback(setattr, replay, "replay_backward_list", list(replay.replay_backward_list))
        # A recorder whose module was never imported is off.
        if observation := sys.modules.get("megatron.core.tensor_observation"):
            stack.enter_context(observation.suspend_tensor_observations())
        trace = sys.modules.get("megatron.core.transformer.moe.router_trace")
        if tracer := trace and trace.get_moe_router_tracer():
            stack.callback(setattr, tracer, "_stopped", tracer._stopped)
            tracer._stopped = True
        if logger := getattr(sys.modules.get("megatron.training.activation_logging"), "_LOGGER", None):
            # The prepass opens the step, and the last step's counts have been written. Its hooks hold these objects.
            stack.callback(logger._decoder_tpe_records.clear)
            stack.callback(logger._mtp_tpe_records.clear)
        yield


def _named(model: Any, kind: type[nn.Module]) -> list[tuple[str, Any]]:
    chunks = unwrap_model(list(model) if isinstance(model, list | tuple) else [model])
    return [(name, module) for chunk in chunks for name, module in chunk.named_modules() if isinstance(module, kind)]


@functools.cache
def join_routing_trace(kind: type[nn.Module]) -> None:
    """`--moe-routing-trace-path` then also hooks the routers of this `kind`."""
    tracer_class = importlib.import_module("megatron.core.transformer.moe.router_trace").RouterTracer
    register = tracer_class.register_hooks

    def register_hooks(tracer: Any, model: Any) -> None:
        register(tracer, model)
        for name, router in _named(model, kind):
            hook = functools.partial(_trace, tracer.make_hook(name))
            tracer._hook_handles.append(router.register_forward_hook(hook))

    tracer_class.register_hooks = register_hooks


def _trace(record: Any, router: Any, inputs: Any, outputs: Any) -> None:
    # The router cannot have these names itself: Megatron would update an `expert_bias` a second time.
    as_stock = SimpleNamespace(
        config=router.config,
        layer_number=router.layer_number,
        topk=router.options.top_k,
        weight=router.weight,
        expert_bias=_bias(router),
        gating=router.gate_logits,
    )
    record(as_stock, inputs, outputs)


def _bias(router: Any) -> Tensor | None:
    return router.balancer.bias.as_subclass(Tensor) if router.options.bias.in_use else None


@functools.cache
def join_tokens_per_expert(kind: type[nn.Module]) -> None:
    """`--save-tokens-per-expert-interval` then also hooks the experts of this `kind`, which call no linear module."""
    logger_class = importlib.import_module("megatron.training.activation_logging").ActivationLogger
    register = logger_class.register_tpe_hooks

    def register_tpe_hooks(logger: Any, model: Any) -> None:
        register(logger, model)
        for name, experts in _named(model, kind):
            if record := logger._make_tpe_hook("", f"{name}.linear_fc1"):
                logger._tpe_hooks.append(experts.register_forward_pre_hook(functools.partial(_count, record)))

    logger_class.register_tpe_hooks = register_tpe_hooks


def _count(record: Any, experts: nn.Module, inputs: Any) -> None:
    rows, layout, _ = inputs
    counts = layout if isinstance(layout, Tensor) else layout.slots.offsets.diff()
    record(experts, (rows, counts.tolist()), {}, None)


class TensorMetrics:
    """Gives `--tensor-metrics` what a stock router would, in the steps for which a metric is due."""

    def __init__(self) -> None:
        observation = importlib.import_module("megatron.core.tensor_observation")
        self._is_due, self._observe = observation.is_observing_tensor, observation.observe_tensor
        self._summarise = importlib.import_module("megatron.core.transformer.moe.router").build_router_diagnostics
        self._logits: Tensor | None = None  # those of the running forward, if its routes will be summarised

    def note_tokens(self, shape: torch.Size, padding: Tensor | None) -> None:
        """Comes first in each forward. `shape` is `[s,b]`, and `padding [T]`."""
        self._tokens = shape, padding

    @torch.no_grad()
    def note_logits(self, router: Any, logits: Tensor, forced: Tensor) -> None:
        """`logits [T,N]`, and what the benchmark settings have `forced` them to."""
        shape, padding = self._tokens
        self._logits = forced.detach() if router.training and self._is_due("router_diagnostics") else None
        for kind in filter(self._is_due, ("router_logits", "router_scores")):
            values = logits.detach().unflatten(0, shape) if padding is None else logits[~padding]
            if kind == "router_scores":
                values = moe_utils.compute_normalized_router_scores(values, _score_function(router))
            tensor_axis, batch_axis = 0 if router.config.sequence_parallel else None, int(padding is None)
            self._observe(router, kind, kind, values, tp_shard_dim=tensor_axis, sequence_dim=0, batch_dim=batch_axis)

    @torch.no_grad()
    def note_routes(self, router: Any, routes: Tensor) -> None:
        """`routes` is a boolean map `[T,N]`, or the experts `[T,K]` with -1 for no route."""
        logits, self._logits = self._logits, None
        if logits is None:
            return
        shape, padding = self._tokens
        if router.reader.layout.parts * router.reader.layout.context_ranks > 1:
            raise ConfigError(
                "Megatron's router metrics need whole sequences on each rank; drop them from --tensor-metrics, or "
                "turn sequence and context parallelism off."
            )
        if routes.dtype != torch.bool:
            routes = (routes[..., None] == torch.arange(logits.shape[1], device=routes.device)).any(1)
        unbiased, scores = moe_utils.compute_routing_scores_for_aux_loss(
            logits, router.options.top_k, _score_function(router), padding_mask=padding
        )
        beta = getattr(getattr(router, "stock_selection", None), "qb_beta", None)
        bias = getattr(getattr(router, "stock_selection", None), "expert_bias", _bias(router))
        summary = self._summarise(scores, unbiased, routes, bias if beta is None else -beta, *shape, padding)
        self._observe(router, "router_diagnostics", "router_diagnostics", summary, batch_dim=0)


def _score_function(router: Any) -> str:
    name = router.options.score.removeprefix("topk_")
    known = name in ("softmax", "sigmoid", "sqrtsoftplus")
    router.options.require("score", known, "is unknown to Megatron's router metrics; drop them from --tensor-metrics.")
    return name
