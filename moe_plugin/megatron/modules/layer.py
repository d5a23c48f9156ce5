"""Megatron's MoE layer with our balancing and, where asked, our router, capacity, dispatcher and experts."""

import contextlib
import copy
import dataclasses
import importlib.util
from typing import Any

import torch
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from moe_plugin.compat import runs
from moe_plugin.config import MoEConfig
from moe_plugin.dispatch.transport import Transport
from moe_plugin.errors import ConfigError
from moe_plugin.megatron.adoption.router import RouterChoice, choose_router
from moe_plugin.megatron.adoption.support import STOCK_EXPERTS, resolve
from moe_plugin.megatron.adoption.translate import has_our_quantile_rule
from moe_plugin.megatron.checkpoint import conventions
from moe_plugin.megatron.compat.dispatchers import accept_missing_routes
from moe_plugin.megatron.compat.latent_experts import latent_projections, require_latent_norm
from moe_plugin.megatron.compat.patches import allow_bias_in_place
from moe_plugin.megatron.compat.recorders import join_tokens_per_expert
from moe_plugin.megatron.compat.versions import option, trainer_args
from moe_plugin.megatron.modules.capacity import MapCapacity
from moe_plugin.megatron.modules.dispatcher import DispatcherAdapter
from moe_plugin.megatron.modules.experts import PluginExperts, accept_other_names, class_of, with_our_kernels
from moe_plugin.megatron.modules.registered import RegisteredExperts
from moe_plugin.megatron.modules.router import PluginRouter
from moe_plugin.megatron.modules.stock_router import balance_stock_router, number_stock_router
from moe_plugin.megatron.modules.stock_selection import refresh_bin_bounds
from moe_plugin.megatron.modules.tokens import PackingRelay


class PluginMoELayer(MoELayer):
    """Built by the spec that `install` returns. Megatron's own `forward` and stage methods drive the parts."""

    token_dispatcher: Any

    def __init__(
        self,
        config: TransformerConfig,
        submodules: MoESubmodules,
        *,
        options: MoEConfig,
        router: RouterChoice = "auto",
        groups: ProcessGroupCollection | None = None,
        relay: PackingRelay | None = None,
        check_checkpoints: bool = True,
        adopted: bool = False,  # Whether `adopt` has already decided between Transformer Engine's experts and ours.
        pg_collection: ProcessGroupCollection | None = None,
        **kwargs: Any,
    ) -> None:
        router = choose_router(options, config, router)
        options = resolve(options, config, router=router, engine=not adopted and _is_engines(submodules.experts))
        groups = pg_collection or groups or get_default_pg_collection()
        stock_dispatcher = options.dispatcher == "megatron"
        capped = stock_dispatcher and options.capacity.policy != "dropless"
        capacity = MapCapacity(options, config, groups) if capped else None

        def build_router(**given: Any) -> Any:
            given["config"] = config  # The router keeps the object that the layer was given, not the copy below.
            if router == "ours":
                with _off_meta_device(config):
                    return PluginRouter(**given, options=options, relay=relay, capacity=capacity)
            stock = submodules.router(**given)
            with _off_meta_device(config):
                balance_stock_router(stock, options, relay, capacity, kwargs.get("is_mtp_layer", False))
            return stock

        parts = dataclasses.replace(submodules, router=build_router, experts=_experts(options, submodules))
        with latent_projections(config):
            super().__init__(config=_for_layer(config, options), submodules=parts, pg_collection=groups, **kwargs)
        if options.latent_norm:
            require_latent_norm(self, options.latent_norm_eps)
        if has_our_quantile_rule(config):
            refresh_bin_bounds(self.router)
            self.router.register_state_dict_pre_hook(refresh_bin_bounds)
        self._shared_output: Tensor | None = None  # from `preprocess` to `postprocess`
        if groups.expt_tp.size() != groups.tp.size():
            # Their replicas are then not the dense weights' replicas, which 0.16's own experts overlook.
            for parameter in self.experts.parameters():
                vars(parameter)["allreduce"] = False
        if isinstance(self.experts, SequentialMLP | TEGroupedMLP):
            self.experts.register_load_state_dict_pre_hook(accept_other_names)
        if options.linear_bias and type(self.experts) is SequentialMLP:
            allow_bias_in_place(self.experts)
        if option(trainer_args(), "save_tokens_per_expert_interval") and options.experts not in STOCK_EXPERTS:
            join_tokens_per_expert(RegisteredExperts if options.registered_experts else PluginExperts)
        self.scales, self.check_checkpoints = options.scales, check_checkpoints
        self.capacity, self._built_with = capacity, options
        if capacity is not None:
            accept_missing_routes(self.token_dispatcher, options.capacity.factor)
        if self.layer_number is not None:
            self.set_layer_number(self.layer_number)
        self.transport = None if stock_dispatcher else Transport(options, groups.ep, groups.expt_tp)
        if self.transport is not None:
            self.token_dispatcher = DispatcherAdapter(config, groups, self.transport, self.router, self.experts)

    @property
    def options(self) -> MoEConfig:
        """With the changes that callbacks have made, so that checkpoints record those."""
        return self._built_with if getattr(self.router, "is_hash_layer", False) else self.router.balancer.options

    def set_layer_number(self, layer_number: int) -> None:
        super().set_layer_number(layer_number)
        if not isinstance(self.router, PluginRouter):
            number_stock_router(self.router)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Trainers store `metadata` with a checkpoint once this returns, and hand it back here when they load one."""
        if metadata is not None:
            mine = conventions.of_options(self.options)
            if self.check_checkpoints and not conventions.misdescribes(conventions.recorded(metadata), self.config):
                conventions.check_metadata(metadata, mine)
            conventions.record(metadata, mine)
        if has_our_quantile_rule(self.config):  # Megatron's own router is saved without its hooks.
            refresh_bin_bounds(self.router)
        return super().sharded_state_dict(prefix, sharded_offsets, metadata)

    def shared_experts_compute(self, hidden_states: Tensor) -> Tensor | None:
        return self._scaled_shared(hidden_states) if self.transport is None else None

    def route(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        wanted = hidden_states.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if wanted and self._fuses_sums() and runs(self.router, PluginRouter.forward):
            self.router.chained[:] = [hidden_states, hidden_states]
        return super().route(hidden_states, *args, **kwargs)

    def preprocess(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        tokens = hidden_states
        if chained := getattr(self.router, "chained", None):
            tokens = chained[1] if chained[0] is hidden_states else tokens  # A caller may dispatch other tokens.
            chained.clear()
        result = super().preprocess(tokens, *args, **kwargs)
        if self.transport is not None:  # Our dispatchers have sent the rows off, and this runs while they travel.
            shared = self._scaled_shared(hidden_states)
            form = tokens.dtype, tokens.shape
            if shared is not None and (shared.dtype, shared.shape) == form and self._fuses_sums():
                self.token_dispatcher.add_in_combine(shared)
                shared = None
            self._shared_output = shared  # Also if None: a recompute may have stopped before `postprocess`.
        return result

    def _fuses_sums(self) -> bool:
        return self.transport is not None and self.transport.fuses_sums(self.experts, PluginExperts.forward)

    def postprocess(self, output: Tensor, shared_expert_output: Tensor | None) -> Any:
        if self.transport is not None:
            shared_expert_output, self._shared_output = self._shared_output, None
        return super().postprocess(output, shared_expert_output)

    def _scaled_shared(self, hidden_states: Tensor) -> Tensor | None:
        return self.scales.scaled_shared(super().shared_experts_compute(hidden_states))


def _off_meta_device(config: TransformerConfig) -> contextlib.AbstractContextManager[Any]:
    """Megatron gives a meta tensor uninitialised memory, and resets only parameters. So our state is real."""
    return torch.device("cpu") if config.init_model_with_meta_device else contextlib.nullcontext()


def _for_layer(config: TransformerConfig, options: MoEConfig) -> TransformerConfig:
    """`config` itself, or a copy with what our options change for this layer alone."""
    changes = {"add_bias_linear": options.linear_bias}
    if options.linear_bias and not config.add_bias_linear:
        changes["bias_dropout_fusion"] = False  # The grouped experts refuse it beside a bias.
    if options.dispatcher != "megatron":
        # Our dispatchers overlap it anyway, and this flag would leave its tensor collectives to Megatron's.
        changes["moe_shared_expert_overlap"] = False
        changes["moe_router_padding_for_quantization"] = False  # They pad nothing, so stock's experts have to.
    if any(bool(getattr(config, name)) != value for name, value in changes.items()):
        config = copy.copy(config)
        vars(config).update(changes)
    return config


def _is_engines(experts: Any) -> bool:
    module = class_of(experts)
    return isinstance(module, type) and issubclass(module, TEGroupedMLP)


def _experts(options: MoEConfig, submodules: MoESubmodules) -> Any:
    if options.experts == "megatron":
        return submodules.experts
    if options.registered_experts:
        return ModuleSpec(RegisteredExperts, params={"options": options})
    if options.experts != "transformer_engine":
        return with_our_kernels(submodules.experts, options)
    if importlib.util.find_spec("transformer_engine") is None:
        raise ConfigError(
            "needs that package; install the transformer-engine extra, or set <section>experts=auto.",
            "experts",
            "transformer_engine",
            quoted=False,
        )
    spec = get_moe_module_spec(use_te=True, num_experts=options.num_experts, moe_grouped_gemm=True)
    return (spec.submodules if isinstance(spec, ModuleSpec) else spec.keywords["submodules"]).experts
