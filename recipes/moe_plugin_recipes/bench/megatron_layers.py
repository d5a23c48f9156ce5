"""Megatron's stock layer, and the same spec and config after `install`."""

import dataclasses
import os
from typing import Any, cast

import torch
import torch.distributed as dist
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from moe_plugin import Capacity, MoEConfig, Step
from moe_plugin.backend import choose_kernels, shape_of, summary
from moe_plugin.config.options import Activation, KernelChoice
from moe_plugin.megatron import config_from_megatron, install
from moe_plugin.megatron.adoption.experts import tuning_shape
from moe_plugin.megatron.adoption.translate import megatron_activation
from moe_plugin.megatron.modules.experts import PluginExperts
from moe_plugin_recipes.bench.contender import Contender, Missing, Outputs
from moe_plugin_recipes.bench.plan import (
    BALANCE_COEFF,
    CAPACITY_FACTOR,
    CUTLASS,
    OURS,
    OURS_GROUPED,
    Case,
    Settings,
)
from moe_plugin_recipes.bench.problem import Problem

# Contenders that differ from stock by one setting of newer Megatron versions.
_SETTINGS = {
    "megatron-grouped-tensor": "moe_use_grouped_tensor",
    "megatron-op-fuser": "use_transformer_engine_op_fuser",
}


def megatron_layer(case: Case, problem: Problem, settings: Settings, capacity: Capacity | None = None) -> Contender:
    """Where a case names a dispatcher, Megatron's runs under our router and experts, so that nothing else differs."""
    engine = settings.transformer_engine and problem.x.is_cuda and HAVE_TE
    if case.contender == CUTLASS and not (engine and torch.cuda.get_device_capability()[0] == 9):
        raise Missing("it needs Transformer Engine on a Hopper GPU")
    # Transformer Engine reads this at each grouped product.
    os.environ["NVTE_USE_CUTLASS_GROUPED_GEMM"] = str(int(case.contender == CUTLASS))
    config = _config(case, problem, engine)
    spec = get_moe_module_spec(use_te=engine, num_experts=problem.shape.num_experts, moe_grouped_gemm=engine)
    ours = case.contender in (OURS, OURS_GROUPED)
    if ours or case.dispatcher:
        dispatcher = (case.dispatcher or "auto") if ours else "megatron"
        capacity = capacity or Capacity(max_tokens=len(problem.x) if case.dispatcher else None)
        if case.capacity == "rank":
            capacity = Capacity("rank", CAPACITY_FACTOR, len(problem.x))
        experts = "grouped_mm" if case.contender == OURS_GROUPED else "auto"
        kernels = {"experts": experts, "kernels": dict(case.kernels), "triton": case.triton}
        options = config_from_megatron(config, dispatcher=dispatcher, capacity=capacity, **kernels)
        if (
            case.dispatcher
        ):  # Naming our kernels keeps `auto` from taking Transformer Engine's, which wait for the host.
            named, _ = choose_kernels(options, tuning_shape(options, config), problem.x.device)
            options = dataclasses.replace(options, kernels=KernelChoice(**named))
        spec = install(spec, options)
    layer = spec(config=config).to(problem.x.device)
    if ours or case.dispatcher:
        variant = experts_of(layer, case.workload.main_grad) + ", fused permute" * (engine and not ours)
        if case.kernels and not isinstance(layer.experts, PluginExperts):
            raise RuntimeError(f"the layer took {variant}, and not the kernels that were named")
    else:
        variant = "Transformer Engine, fused" if engine else "local experts"
        variant += f", {config.moe_token_dispatcher_type}"
    layer.set_layer_number(1)
    Step(layer).begin()  # Every timed pass is one more microbatch. A stock layer is not touched.

    parameters = layer_parameters(layer)
    with torch.no_grad():
        for name, parts in parameters.items():
            whole = problem.weights[name]
            mine = whole.chunk(dist.get_world_size())[dist.get_rank()] if name in ("w1", "w2") else whole
            for part, values in zip(parts, mine.chunk(len(parts)), strict=True):
                part.copy_(values.view_as(part))
    if isinstance(layer.experts, PluginExperts) and case.workload.stacked and not case.workload.main_grad:
        for parts in (parameters["w1"], parameters["w2"]):
            for part, place in zip(parts, torch.stack(parts).detach(), strict=True):
                part.data = place

    def forward(x: Tensor) -> Outputs:
        return layer(x.unsqueeze(1))[0].squeeze(1), None

    return Contender(variant, forward, parameters, layer)


def experts_of(layer: Any, main_grad: bool) -> str:
    """In words, what computes the routed experts of one of our layers. Under `auto` that may be Megatron's module."""
    experts = layer.experts
    if not isinstance(experts, PluginExperts):
        return f"Megatron's {type(experts).__name__}"
    w2 = experts.w2[0]
    shape = shape_of(experts.options, len(experts.w2), w2.shape[-1], w2.dtype, "separate", main_grad)
    return f"{summary(choose_kernels(experts.options, shape, w2.device)[0])} experts"


def _config(case: Case, problem: Problem, engine: bool) -> TransformerConfig:
    shape, dtype = problem.shape, problem.x.dtype
    gathers = case.contender == "megatron-allgather" or case.dispatcher == "allgather"
    activation = MoEConfig(1, 1, 2, 2, activation=cast(Activation, shape.activation))
    further = {}
    if setting := _SETTINGS.get(case.contender):
        if not engine or setting not in {field.name for field in dataclasses.fields(TransformerConfig)}:
            raise Missing(f"it needs Transformer Engine, and a Megatron-Core that has {setting}")
        further[setting] = True
    return TransformerConfig(
        num_layers=1,
        num_attention_heads=1,
        hidden_size=shape.hidden_size,
        num_moe_experts=shape.num_experts,
        moe_router_topk=shape.top_k,
        moe_ffn_hidden_size=shape.expert_width,
        moe_shared_expert_intermediate_size=shape.shared_width or None,
        moe_router_topk_scaling_factor=float(shape.top_k),
        moe_aux_loss_coeff=BALANCE_COEFF,
        **megatron_activation(activation),
        add_bias_linear=False,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        params_dtype=dtype,
        perform_initialization=False,
        use_cpu_initialization=not problem.x.is_cuda,
        expert_model_parallel_size=dist.get_world_size(),
        moe_token_dispatcher_type="allgather" if gathers else "alltoall",
        # Ours always runs the shared expert while rows travel. Of Megatron's two, only alltoall can.
        moe_shared_expert_overlap=bool(shape.shared_width) and case.dispatcher == "alltoall",
        bias_activation_fusion=shape.activation == "swiglu",
        moe_grouped_gemm=engine,
        moe_permute_fusion=engine,
        moe_router_fusion=engine,
        gradient_accumulation_fusion=engine and case.workload.main_grad,  # The local modules would need Apex for it.
        **further,
    )


def layer_parameters(layer: Any) -> dict[str, list[Tensor]]:
    """By the problem's names: one tensor, or one for each expert."""
    parameters, experts = {"router": [layer.router.weight]}, layer.experts
    for number in (1, 2):
        linear = f"linear_fc{number}"
        if hasattr(experts, "local_experts"):
            parts = [getattr(expert, linear).weight for expert in experts.local_experts]
        else:
            parts = [experts.get_parameter(f"{linear}.weight{index}") for index in range(layer.num_local_experts)]
        parameters[f"w{number}"] = parts
        if layer.shared_experts is not None:
            parameters[f"shared{number}"] = [getattr(layer.shared_experts, linear).weight]
    return parameters
