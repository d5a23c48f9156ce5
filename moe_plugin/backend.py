"""Which kernels a layer runs. A process chooses once for each shape, and all ranks of a job choose alike."""

import dataclasses
import functools
import json
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from moe_plugin import registry
from moe_plugin.agreement import first_answer
from moe_plugin.compat import without_dispatch_modes
from moe_plugin.config import MoEConfig
from moe_plugin.errors import ConfigError, nearest
from moe_plugin.groups import world_group
from moe_plugin.notices import log_once, logger, warn_once
from moe_plugin_kernels import Backend, Kernels, table, twins
from moe_plugin_kernels.candidates import (
    LIBRARY,
    PRODUCTS,
    Shape,
    against_grouped_mm,
    against_triton,
    grouped_mm_is_fast,
    triton_candidates,
)
from moe_plugin_kernels.rule import Rule
from moe_plugin_kernels.tracing import constant

HOW_TO_MEASURE = "run `moe-plugin tune` to measure"


class _Request(NamedTuple):
    """The options that bear on the choice. `torch.compile` can hand plain values to a constant function."""

    experts: str
    triton: bool
    named: tuple[str, ...]  # for each product, a candidate or "auto"


def shape_of(
    options: MoEConfig,
    count: int,
    width: int,
    dtype: torch.dtype,
    layout: Literal["stack", "separate"] = "stack",
    main_grad: bool = False,
    *,
    transposed: bool = False,
    interleaved: bool = False,
) -> Shape:
    """The key of the tuned table for a rank that holds `count` experts of `width`."""
    activation, name = options.activation_text + " interleaved" * interleaved, str(dtype).removeprefix("torch.")
    layout = layout if count > 1 else "stack"
    return Shape(options.row_width, width, count, activation, name, layout, main_grad, transposed)


def choose_kernels(options: MoEConfig, shape: Shape, device: torch.device) -> tuple[dict[str, str], str]:
    """Each product's candidate, and why. It runs no kernel, so a check at first use can still overrule it."""
    return _choose(_request(options), shape, device)


def kernels_for(options: MoEConfig, shape: Shape, per_row: int, x: Tensor, borrows: bool = False) -> Kernels:
    """The checked kernels for rows `x` with `per_row` slots each, on a rank that maybe `borrows` experts."""
    rows = "torch" if options.experts == "torch" else row_backend(options, x)
    sizes = [operator.index(size) for size in (per_row, *shape[:3])]  # The compiler may hold sizes as symbols.
    checked = _checked_names(*_request(options), rows, x.device, borrows, *sizes, *shape[3:])
    listed, _, reason = checked.partition("\n")
    if reason:
        log_once(reason)
    names = listed.split()
    return Kernels(names[0], names[1], names[2], names[3], names[4], names[5], rows)


def row_backend(config: MoEConfig, x: Tensor) -> Backend:
    """For the kernels that route, sort, move and activate rows, whoever computes the experts."""
    if not _may_take_triton(config, x):
        return "torch"
    sizes = [operator.index(size) for size in (config.row_width, config.num_experts, config.top_k)]
    return _row_backend(config.experts == "triton", x.device, x.dtype, *sizes, config.score)


def histogram_backend(config: MoEConfig, logits: Tensor, bias: Tensor, score: str, bins: int) -> Backend:
    """For the quantile rule. It is checked by itself, since it also serves routers that use no other kernel of ours."""
    if not (_may_take_triton(config, logits) and logits.dtype == bias.dtype == torch.float32):
        return "torch"
    return _histogram_backend(config.experts == "triton", logits.device, config.num_experts, config.top_k, score, bins)


def _may_take_triton(config: MoEConfig, x: Tensor) -> bool:
    return config.triton and (x.is_cuda or config.experts == "triton")


def require_lending_kernels(ranks: int, experts: int, x: Tensor) -> None:
    """Compare lending's Triton kernels with their twins, once for each layout."""
    if finding := _checks_kernels(x.device) and _lending_finding(ranks, experts, x.dtype, x.device):
        raise ConfigError(
            f"cannot run, since {finding}; set <section>triton=false.", "capacity.overflow", "lend", quoted=False
        )


def choose_experts(config: MoEConfig, x: Tensor) -> tuple[str, str]:
    """In a word, what a layer with all its experts on the device of `x` takes, and why."""
    choice, reason = choose_kernels(
        config, shape_of(config, config.num_experts, config.expert_width, x.dtype), x.device
    )
    return summary(choice), reason


def expert_backend(config: MoEConfig, x: Tensor) -> str:
    return choose_experts(config, x)[0]


def summary(choice: dict[str, str]) -> str:
    """Such as "triton", or "triton and grouped_mm"."""
    return " and ".join(dict.fromkeys(name if name in LIBRARY else "triton" for name in choice.values()))


def measurement(shape: Shape, device: torch.device) -> table.Entry | None:
    """The table's entry, read once. Nodes may hold different tables, so the first rank to ask answers for all."""
    return _measurement(shape, device, world_group() is not None)


@functools.cache
def _measurement(shape: Shape, device: torch.device, distributed: bool) -> table.Entry | None:
    entry = table.lookup(shape, device)
    agreed = json.loads(first_answer(f"table {device.type} {shape}", json.dumps(entry and dataclasses.asdict(entry))))
    return agreed and table.Entry(**agreed)


vars(measurement)["cache_clear"] = _measurement.cache_clear


def _request(options: MoEConfig) -> _Request:
    return _Request(options.experts, options.triton, tuple([getattr(options.kernels, name) for name in PRODUCTS]))


def _choose(request: _Request, shape: Shape, device: torch.device) -> tuple[dict[str, str], str]:
    defaults, reason = _defaults(request, shape, device)
    named = {product: name for product, name in zip(PRODUCTS, request.named, strict=True) if name != "auto"}
    for product, name in named.items():
        if name not in LIBRARY and name not in triton_candidates(product):
            known = *LIBRARY, *triton_candidates(product)
            raise ConfigError(f"is unknown. {nearest(name, known)}", f"kernels.{product}", name)
    for product, name in (defaults | named).items():
        if obstacle := _obstacle(name, shape, device):
            key = f"kernels.{product}" if product in named else "experts"
            raise ConfigError(
                f"cannot run, since {obstacle}; set <section>{key}=auto.",
                key,
                named.get(product, request.experts),
                quoted=False,
            )
    return defaults | named, "the options name the kernels" if len(named) == len(PRODUCTS) else reason


def _defaults(request: _Request, shape: Shape, device: torch.device) -> tuple[dict[str, str], str]:
    """The candidates for the products that the options do not name."""
    if request.experts in LIBRARY:
        return dict.fromkeys(PRODUCTS, request.experts), "it was asked for"
    entry = measurement(shape, device) if "auto" in request.named else None
    if request.experts == "triton":
        tuned = entry.choice if entry else dict.fromkeys(PRODUCTS, "triton")
        return {product: "triton" if name in LIBRARY else name for product, name in tuned.items()}, "it was asked for"
    library = _library(shape, device)
    if entry:
        choice = {key: name if request.triton or name in LIBRARY else library for key, name in entry.choice.items()}
        return choice, "the tuner measured these kernels on this kind of device and this shape"
    reason = against_triton(device, getattr(torch, shape.dtype)) or (None if request.triton else "triton=false")
    if reason is None:
        slow = "" if grouped_mm_is_fast(shape, device) else ", and PyTorch has no fast grouped product for them"
        reason = f"our Triton kernels have not been timed on this GPU and shape{slow}; {how_to_measure(shape)}"
    return dict.fromkeys(PRODUCTS, library), reason


def how_to_measure(shape: Shape) -> str:
    """Megatron's layers are tuned by their recipe or job. Any other needs flags, or its table would not fit."""
    if shape.main_grad:
        return HOW_TO_MEASURE
    dtype = shape.dtype.replace("bfloat", "bf").replace("float", "fp")
    flags = f"--dtype {dtype} --activation '{shape.activation}' --layout {shape.layout} --main-grad off"
    sizes = f"{shape.hidden},{shape.width},0,{shape.experts},TOP_K"
    return f"run `moe-plugin tune --shape {sizes} {flags}{' --transposed' * shape.transposed}` to measure"


def _library(shape: Shape, device: torch.device) -> str:
    recent_gpu = against_triton(device, getattr(torch, shape.dtype)) is None
    return "grouped_mm" if recent_gpu and against_grouped_mm(shape, device) is None else "torch"


def _obstacle(candidate: str, shape: Shape, device: torch.device) -> str | None:
    if candidate in LIBRARY:
        return against_grouped_mm(shape, device) if candidate == "grouped_mm" else None
    return _against_triton_by_name(device, getattr(torch, shape.dtype))


def _against_triton_by_name(device: torch.device, dtype: torch.dtype) -> str | None:
    import triton

    if triton.knobs.runtime.interpret:
        return "the model is in float64" if dtype == torch.float64 else None
    return against_triton(device, dtype)


def _once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs `function` once for equal arguments, out of sight of autograd, autocast, checkpointing and the compiler."""

    @functools.cache
    def cached(*arguments: Any) -> Any:
        with torch.no_grad(), torch.autocast("cuda", enabled=False), without_dispatch_modes():
            return function(*arguments)

    def call(*arguments: Any) -> Any:
        return cached(*arguments)

    vars(call)["cache_clear"] = cached.cache_clear
    return constant(call)


@_once
def _row_backend(
    by_name: bool, device: torch.device, dtype: torch.dtype, hidden: int, experts: int, top_k: int, score: str
) -> str:
    score = score if score in registry.score_functions.reserved else "topk_softmax"  # as the router calls the kernel
    case = hidden, experts, Rule(top_k, score, normalize=top_k > 1, mass=True, z=True), dtype
    return _checked_backend("Routing and moving rows take", twins.check_rows, case, by_name, device, dtype)


@_once
def _histogram_backend(by_name: bool, device: torch.device, experts: int, top_k: int, score: str, bins: int) -> str:
    case = experts, Rule(top_k, score), bins
    return _checked_backend("The quantile rule takes", twins.check_histogram, case, by_name, device, torch.float32)


def _checked_backend(
    who_takes: str,
    check: Callable[..., str | None],
    case: tuple[Any, ...],
    by_name: bool,
    device: torch.device,
    dtype: torch.dtype,
) -> Backend:
    """Triton, if it runs here and passes `check(*case, device)`. If it was asked for `by_name`, it has to."""
    if obstacle := (_against_triton_by_name if by_name else against_triton)(device, dtype):
        if by_name:
            raise ConfigError(
                f"cannot run, since {obstacle}; set <section>experts=auto.", "experts", "triton", quoted=False
            )
        return "torch"
    if device.type == "cpu" and dtype == torch.bfloat16:
        warn_once(
            "Triton's interpreter multiplies bfloat16 wrongly, so the results mean nothing; use float16 or float32."
        )
    finding = _checks_kernels(device) and _shared_finding(f"{check.__name__} {case}", check(*case, device))
    if finding and by_name:
        raise ConfigError(f"cannot run, since {finding}; set <section>experts=auto.", "experts", "triton", quoted=False)
    if finding:
        logger.warning(f"{who_takes} torch in place of Triton, since {finding}.")
    return "torch" if finding else "triton"


@_once
def _lending_finding(ranks: int, experts: int, dtype: torch.dtype, device: torch.device) -> str | None:
    return _shared_finding(f"lending {ranks, experts, dtype}", twins.check_lending(ranks, experts, dtype, device))


@_once
def _checked_names(
    experts: str,
    triton: bool,
    named: tuple[str, ...],
    rows: Backend,
    device: torch.device,
    borrows: bool,
    per_row: int,
    *key: Any,
) -> str:
    """The six candidates on one line, and what to log about them on the next."""
    request, shape = _Request(experts, triton, named), Shape(*key)
    choice, reason = _choose(request, shape, device)
    # Borrowed matrices lie apart from the rank's own, and their gradients are added up in fp32.
    variants = [shape, *[shape._replace(layout="separate", main_grad=True)] * borrows]
    for product, asked in zip(PRODUCTS, named, strict=True):
        for fallback in (_library(shape, device), "torch") if _checks_kernels(device) else ():
            if choice[product] == "torch":
                break
            cases = [(product, choice[product], variant, per_row, rows) for variant in variants]
            findings = (_shared_finding(f"product {case}", twins.check_product(*case, device)) for case in cases)
            if not (finding := next(filter(None, findings), None)):
                break
            if asked != "auto" or experts in ("triton", *LIBRARY):
                option, value = ("experts", experts) if asked == "auto" else (f"kernels.{product}", asked)
                raise ConfigError(
                    f"cannot run, since {finding}; set <section>{option}=auto.", option, value, quoted=False
                )
            if fallback != choice[product]:
                logger.warning(f"{product} takes {fallback}, since {finding}.")
            choice[product] = fallback
    notice = f"experts=auto takes {summary(choice)}: {reason}." if experts == "auto" and "auto" in named else ""
    return " ".join(choice.values()) + "\n" + notice


def _checks_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def _shared_finding(question: str, finding: str | None) -> str | None:
    """A failure on the first rank counts for all. One on a later rank cannot undo what the others already run."""
    return first_answer(question, finding or "passed").removeprefix("passed") or finding
