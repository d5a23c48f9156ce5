"""FSDP2 with expert parallelism, for our `MoE` and for attached transformers models.

All parameters lie on one mesh of `(replica, expert)` ranks, since `clip_grad_norm_` refuses two. The experts are split
over the expert axis, and FSDP shards each rank's over the replicas. Every other parameter is sharded over the expert
axis and repeated over the replicas. Each parameter is a DTensor of its whole shape, so checkpoints fit any layout.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from moe_plugin.agreement import require_same
from moe_plugin.compat import is_view
from moe_plugin.errors import ConfigError

_Model = TypeVar("_Model", bound=nn.Module)


def shard(model: _Model, expert_parallel: int = 1) -> _Model:
    """Apply FSDP2 on the default process group, and spread each layer's experts over `expert_parallel` ranks.

    Call it on all ranks, before the optimizer is built. Each rank then trains on its own data with a mean loss, and the
    gradients are the means over all ranks. The model may be on the meta device. Returns `model`.
    """
    if not dist.is_initialized():
        raise ConfigError("shard needs the default process group; call torch.distributed.init_process_group first.")
    shard_on(model, build_mesh(expert_parallel, "cuda" if "nccl" in dist.get_backend() else "cpu"))
    return model


def build_mesh(expert_parallel: int, device_type: str) -> DeviceMesh:
    """Neighbouring ranks form an expert group, so that it lies within a node where it can."""
    world = dist.get_world_size()
    require_same({"expert_parallel": expert_parallel}, dist.group.WORLD)
    if expert_parallel < 1 or world % expert_parallel:
        raise ConfigError(f"must divide the number of ranks, {world}.", "expert_parallel", expert_parallel)
    if expert_parallel == 1:
        return init_device_mesh(device_type, (world,), mesh_dim_names=("replica",))
    shape = world // expert_parallel, expert_parallel
    return init_device_mesh(device_type, shape, mesh_dim_names=("replica", "expert"))


def moe_layers(model: nn.Module) -> list[Any]:
    """The modules that have `spread_experts(group)`.

    That method returns the module that holds the experts' stacks, and the module whose forward
    dispatches the tokens and runs the experts. The two may be the same.
    """
    return [module for module in model.modules() if hasattr(module, "spread_experts")]


def shard_on(model: nn.Module, mesh: DeviceMesh, *, needs_experts: bool = True) -> None:
    layers = moe_layers(model)
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise ConfigError("This model is already sharded; shard applies fully_shard itself, so call it alone, once.")
    if any(layer.expert_group is not None for layer in layers):
        raise ConfigError("An MoE layer already has an expert_group; build it without, since shard gives it one.")
    if mesh.ndim > 1 and needs_experts:
        require_experts(model)
    for path, module in model.named_modules():
        if len(dtypes := _trained_sizes(_used_by(module))) > 1:
            raise ConfigError(
                f"{path or type(model).__name__} trains parameters in {' and '.join(map(str, dtypes))}, and FSDP needs "
                "one dtype in each module; cast the model to one, as with model.bfloat16(), or use fp32 and autocast."
            )
    # Some models hold their selection bias as a frozen parameter. Like a buffer, it has to stay whole.
    biases = [getattr(module, "stored_bias", None) for module in model.modules()]
    whole = {bias for bias in biases if isinstance(bias, nn.Parameter)}
    for bias in whole:
        bias.data = bias.data if bias.is_meta else bias.data.to(mesh.device_type)
    for layer in layers if mesh.ndim > 1 else ():
        _spread(layer, mesh)
    for module in (*_blocks(model), model):
        if not isinstance(module, FSDPModule):
            _fully_shard(module, mesh=mesh, ignored_params=whole)
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = functools.partial(_save_given_weights, module)
    if not any(parameter.is_meta for parameter in model.parameters()):
        make_replicas_equal(model)


def _save_given_weights(model: Any, *args: Any, **options: Any) -> Any:
    """transformers cannot write DTensors. Gathering them here would hang a program that saves on one rank only."""
    if options.get("state_dict") is None:
        raise ConfigError(
            "This model is sharded, so its own save_pretrained cannot read the weights; call "
            "moe_plugin.transformers.save_pretrained(model, folder) on all ranks."
        )
    return type(model).save_pretrained(model, *args, **options)


def require_experts(model: nn.Module) -> None:
    if not moe_layers(model):
        raise ConfigError(
            f"{type(model).__name__} holds no MoE layer whose experts could be spread. If it is a transformers model, "
            "call moe_plugin.transformers.attach on it first; if it is dense, set expert_parallel=1."
        )


@torch.no_grad()
def make_replicas_equal(model: nn.Module) -> None:
    """Ranks may have drawn different weights. DDP would broadcast the first rank's, but FSDP does not."""
    for tensor in (*model.parameters(), *model.buffers()):
        if not isinstance(tensor, DTensor):
            dist.broadcast(tensor.detach(), 0)
        elif tensor.placements[0].is_replicate() and tensor.to_local().numel():
            dist.broadcast(tensor.to_local(), group=tensor.device_mesh.get_group(0), group_src=0)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """What FSDP gathers at a time: the members of each list of layers that has experts somewhere in it."""
    listed = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential) and moe_layers(module)
    for child in module.children():
        if listed and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            if any(True for _ in child.parameters()):
                yield child
        else:
            yield from _blocks(child)


def _spread(layer: Any, mesh: DeviceMesh) -> None:
    replicas, count = mesh["replica"], layer.transport.options.num_experts
    experts, caller = layer.spread_experts(mesh["expert"].get_group())
    for child in caller.children():  # A router, a shared expert or one norm for all experts lies on the whole mesh.
        are_stacks = [caller is experts and len(weight) == count and weight.dim() > 1 for weight in child.parameters()]
        if child is not experts and not all(are_stacks):
            # FSDP cannot always find the tensors in a router's result, to gather its weight again before backward.
            _fully_shard(child, mesh=mesh, reshard_after_forward=child is not layer.router)
    stacks = {path: stack for path, stack in experts.named_parameters() if not isinstance(stack, DTensor)}
    places: dict[nn.Module, list[str]] = {}
    for path, stack in stacks.items():
        if len(stack) != count:
            raise ConfigError(f"The experts' {path} is not a stack of one part an expert; set expert_parallel=1.")
        if not any(size % replicas.size() == 0 for size in stack.shape[1:]):
            raise ConfigError(
                f"The experts' {path} has shape {tuple(stack.shape)}, which {replicas.size()} replicas cannot share "
                "evenly; choose another expert_parallel."
            )
        spread = distribute_tensor(stack.detach(), mesh["expert"], [Shard(0)], src_data_rank=None)
        parent, _, name = path.rpartition(".")
        experts.get_submodule(parent).register_parameter(name, nn.Parameter(spread, stack.requires_grad))
        places.setdefault(experts.get_submodule(parent), []).append(name)

    def last_even_axis(stack: nn.Parameter) -> Shard:
        return Shard(max(axis for axis in range(1, stack.dim()) if stack.shape[axis] % replicas.size() == 0))

    # A part in another dtype, such as a norm in fp32, has to be gathered by itself.
    dtype = max(stacks.values(), key=Tensor.numel).dtype
    apart = [part for part in places if part is not experts and next(part.parameters()).dtype != dtype]
    units = {part: {part: places.pop(part)} for part in apart} | {caller: places}
    # Lending hooks the output to send weights in backward. On a copy, FSDP's hook gathers them before that.
    caller.register_forward_hook(_copy_for_backward)
    for unit, held in units.items():
        fully_shard(unit, mesh=replicas, shard_placement_fn=last_even_axis)
        own = _OwnExperts([(part, name) for part, names in held.items() for name in names], mesh["expert"].size())
        unit.register_forward_pre_hook(own.show)
        unit.register_forward_hook(own.hide, always_call=True)


class _OwnExperts:
    """During a forward, the experts' modules have this rank's plain tensors under the names of their DTensors."""

    def __init__(self, places: list[tuple[nn.Module, str]], ranks: int) -> None:
        self._places, self._ranks = places, ranks

    @torch.compiler.disable
    def show(self, *_: object) -> None:
        for module, name in self._places:
            local = vars(module)[name] = getattr(module, name).to_local()
            if local.requires_grad and torch.is_grad_enabled():
                # An expert's gradient is a sum over its group's tokens. FSDP averages only over the replicas.
                local.register_hook(lambda gradient: None if gradient is None else gradient / self._ranks)

    @torch.compiler.disable
    def hide(self, *_: object) -> None:
        for module, name in self._places:
            vars(module).pop(name, None)


def _fully_shard(module: nn.Module, **options: Any) -> None:
    """What FSDP gathers together must be trained in one dtype, but many bf16 models keep routers or norms in fp32."""
    if sizes := _trained_sizes(_used_by(module)) or _trained_sizes(module.parameters()):
        _shard_other_dtypes(module, sizes.most_common(1)[0][0], options)
    module.register_forward_hook(_without_view)
    fully_shard(module, **options)


def _shard_other_dtypes(module: nn.Module, dtype: torch.dtype, options: dict[str, Any]) -> None:
    for child in module.children():
        if _trained_sizes(_used_by(child)).keys() - {dtype}:
            _fully_shard(child, **options)
        else:
            _shard_other_dtypes(child, dtype, options)


def _used_by(module: nn.Module) -> Iterator[nn.Parameter]:
    """Its own parameters, and those of the children that it reads without calling their forward.

    Transformers does that with convolutions, and PEFT with the factors of an adapter on a parameter.
    """
    yield from module.parameters(recurse=False)
    for name, child in module.named_children():
        if isinstance(child, nn.Conv1d) or (name.startswith("lora_") and hasattr(module, "parameter_name")):
            yield from child.parameters()


def _trained_sizes(parameters: Iterable[nn.Parameter]) -> Counter[torch.dtype]:
    """The number of trained elements of each dtype, among the parameters that are not sharded yet."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        if parameter.requires_grad and not isinstance(parameter, DTensor):
            sizes[parameter.dtype] += parameter.numel()
    return sizes


def _copy_for_backward(module: nn.Module, args: object, output: Tensor) -> Tensor:
    return output.clone() if output.requires_grad else output


def _without_view(module: nn.Module, args: object, output: Any) -> Any:
    """FSDP hooks its backward to the output. If that is a view, a caller's `y += x` would drop the hook."""
    return output.clone() if isinstance(output, Tensor) and output.requires_grad and is_view(output) else output
