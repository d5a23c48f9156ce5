"""Finds a model's MoE blocks, and learns what their routers and experts compute by trying them on random numbers."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moe_plugin.errors import ConfigError
from moe_plugin.routing.scores import Scores, score_function
from moe_plugin.transformers import compat
from moe_plugin.transformers.selection import Selection
from moe_plugin_kernels import Activation
from moe_plugin_kernels.activation import FUNCTIONS

_BIAS_NAMES = ("e_score_correction_bias", "expert_bias")
_SCORES = ("softmax", "sigmoid", "sqrtsoftplus")
_TRIAL_TOKENS = 7


@dataclass(frozen=True)
class Block:
    """A module that calls a router, and then experts that have transformers' experts interface."""

    path: str
    module: nn.Module
    router: nn.Module
    experts: Any

    @property
    def shape(self) -> dict[str, int]:
        count, hidden, width = self.experts.down_proj.shape
        hidden, width = (width, hidden) if self.experts.is_transposed else (hidden, width)
        return {"num_experts": count, "hidden_size": hidden, "expert_width": width}

    @property
    def bias(self) -> tuple[nn.Module, str] | None:
        """The module that holds the selection bias, and its name there."""
        places = itertools.product([*self.router.modules(), self.module], _BIAS_NAMES)
        return next(((owner, name) for owner, name in places if isinstance(getattr(owner, name, None), Tensor)), None)


@dataclass(frozen=True)
class RouterRule:
    top_k: int
    score: str  # the function from logits to affinities
    gives_logits: bool = True  # Otherwise its first output is already the affinities.
    selects_on_logits: bool = False  # The bias is added to the logits, and not to the affinities.
    uses_topk: bool = True  # Otherwise its selection cannot be replaced.
    by_token_id: bool = False  # It looks the experts up in a table, so there is nothing to balance.


def blocks_in(model: nn.Module) -> Iterator[Block]:
    for path, module in model.named_modules():
        children = {name: _without_adapters(child) for name, child in module.named_children()}
        if not hasattr(children.get("experts"), "is_concatenated"):
            continue
        router = children.get("router", children.get("gate"))
        if router is None:
            raise ConfigError(f"{path} has experts, but no module named router or gate; it cannot be attached to.")
        yield Block(path, module, router, children["experts"])


def _without_adapters(module: Any) -> Any:
    """PEFT wraps a module whose parameters it adapts, or trains a copy of it."""
    if hasattr(module, "modules_to_save"):
        return next(iter(module.modules_to_save.values()))
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def matrix_of(router: nn.Module, num_experts: int) -> Tensor:
    """The router's `[N,H]` weight, wherever in it that lies. An adapter's own weights come after it."""
    return next(weight for weight in router.parameters() if weight.dim() == 2 and len(weight) >= num_experts)


@torch.no_grad()
def rule_of(block: Block) -> RouterRule:
    """Runs a copy of the router with random weights on the CPU, so the model itself may be on the meta device."""
    size, generator = block.shape["num_experts"], torch.Generator("cpu").manual_seed(0)
    unknown = f"The router of {block.path}, a {type(block.router).__name__},"

    def random(*shape: int, std: float) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32) * std

    def stand_in(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return torch.zeros_like(tensor, device="cpu")
        values = random(*tensor.shape, std=tensor.shape[-1] ** -0.5 if tensor.dim() == 2 else 1)
        return nn.Parameter(values) if isinstance(tensor, nn.Parameter) else values

    tensors = {id(tensor): stand_in(tensor) for tensor in (*block.router.parameters(), *block.router.buffers())}
    bias = torch.zeros(size, device="cpu", dtype=torch.float32)
    if block.bias:
        own = getattr(*block.bias)
        bias = tensors.setdefault(id(own), stand_in(own)).flatten()
    router: Any = copy.deepcopy(block.router, tensors).eval()
    names = list(inspect.signature(type(router).forward).parameters)[2:]
    known = dict.fromkeys(_BIAS_NAMES, bias) | {"input_ids": torch.zeros(_TRIAL_TOKENS, dtype=torch.long, device="cpu")}
    if extra := [name for name in names if name not in known]:
        raise ConfigError(f"{unknown} needs {extra[0]}, and not only the tokens; it cannot be attached to.")
    x = random(_TRIAL_TOKENS, matrix_of(router, size).shape[1], std=1)

    def run() -> Any:
        arguments = [known[name] for name in names]
        try:
            return type(router).forward(router, x, *arguments)
        except ValueError:  # It unpacks the shape of a batch of sequences.
            return type(router).forward(router, x[None], *arguments)

    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        output = run()
        if not (isinstance(output, tuple) and len(output) >= 3 and not output[2].is_floating_point()):
            raise ConfigError(f"{unknown} does not return logits, weights and experts; it cannot be attached to.")
        if output[0].shape != (_TRIAL_TOKENS, size):
            raise ConfigError(f"{unknown} also has choices that are not experts; it cannot be attached to.")
        with Selection(size, output[2].shape[1]) as selection:
            run()
    values = None if selection.values is None else selection.values - bias
    if rule := _matching_rule(output[0], output[1], output[2], values, "input_ids" in names):
        return rule
    raise ConfigError(f"{unknown} selects by an unknown function of its logits; it cannot be attached to.")


def _matching_rule(
    logits: Tensor, weights: Tensor, experts: Tensor, values: Tensor | None, by_token_id: bool
) -> RouterRule | None:
    """`values [T,N]` are what the router's `topk` was given, without the bias."""
    top_k = experts.shape[1]
    affinities = {name: Scores.of(logits, score_function(name)).for_selection() for name in _SCORES}
    if values is None:
        shares = {name: candidate.gather(1, experts) / weights for name, candidate in affinities.items()}
        name = next((name for name, share in shares.items() if by_token_id and _close(share, share[:, :1])), "softmax")
        return RouterRule(top_k, name, uses_topk=False, by_token_id=by_token_id)
    for name, candidate in affinities.items():
        if _close(values, candidate):
            return RouterRule(top_k, name)
    if not _close(values, logits):
        return None
    if (logits >= 0).all() and _close(logits.sum(1), logits.new_ones(())):
        return RouterRule(top_k, "softmax", gives_logits=False)
    for name, candidate in affinities.items():  # It selects on the logits, and only the weights show the function.
        selected = candidate.gather(1, experts)
        if _close(weights, selected) or _close(weights, selected / selected.sum(1, keepdim=True)):
            return RouterRule(top_k, name, selects_on_logits=True)
    return None


def obstacle_in(experts: Any) -> str | None:
    """Why our kernels cannot compute these experts, apart from their activation."""
    return "each has a norm on its output" if getattr(experts, "has_post_expert_norm", False) else None


def is_interleaved(experts: Any) -> bool:
    return bool(experts.has_gate and not experts.is_concatenated)


@torch.no_grad()
def activation_options(experts: Any) -> dict[str, Any] | None:
    """The options of `MoEConfig` that give the same activation as `experts` have, if there are any."""
    theirs: Callable[[Tensor], Tensor] = compat.activation_of(experts)
    if any(True for child in experts.children() for _ in child.parameters()):
        return None
    sizes = torch.logspace(-2, 4, 25, device="cpu", dtype=torch.float32)
    points = torch.cat([-sizes, sizes])
    pre = torch.cartesian_prod(points, points) if experts.has_gate else points[:, None]
    if experts.has_gate:  # Two activations a row, which also shows the order of the gates and the ups.
        pre = torch.stack([pre, pre.flip(0)], 1 if is_interleaved(experts) else 2).flatten(1)
    expected = theirs(pre)
    # Whatever a class calls the bounds of its activation, they are among its numbers or its activation's.
    attributes = [value for module in experts.modules() for value in vars(module).values()]
    bounds = [0.0, *sorted({float(v) for v in attributes if type(v) in (int, float) and v > 0})]
    for name in (name for name in FUNCTIONS if Activation(name).gated == experts.has_gate):
        if name == "situ_glu":
            settings = [{"gate_cap": a, "up_cap": b} for a, b in itertools.product(bounds[1:], bounds)]
        else:
            settings = [{"clamp": a, "offset": b} for a, b in itertools.product(bounds, (0.0, 1.0))]
        for setting in settings if experts.has_gate else [{}]:
            ours = Activation(name, **setting, interleaved=is_interleaved(experts))
            if torch.allclose(ours(pre), expected, rtol=1e-5, atol=1e-6):
                named = {f"activation_{key.removeprefix('gate_')}": value for key, value in setting.items() if value}
                return {"activation": name} | named
    return None


def _close(actual: Tensor, expected: Tensor) -> bool:
    return torch.allclose(actual.float(), expected, rtol=1e-3, atol=1e-5)
