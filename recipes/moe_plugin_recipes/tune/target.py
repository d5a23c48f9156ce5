"""What to tune for: one rank's share of a layer, from a recipe, a launcher job or a shape."""

import argparse
import contextlib
import sys
from dataclasses import dataclass
from typing import Any

import torch

from moe_plugin import ConfigError, MoEConfig
from moe_plugin.backend import shape_of
from moe_plugin_kernels.activation import FUNCTIONS, Activation
from moe_plugin_kernels.candidates import Shape
from moe_plugin_recipes.bench.plan import TARGET_TOKENS
from moe_plugin_recipes.convert.weights import DTYPES
from moe_plugin_recipes.recipe import Recipe


@dataclass(frozen=True)
class Target:
    shape: Shape  # the table's key
    rows: int  # routes that reach the rank's experts in a microbatch, on average
    top_k: int
    shared_width: int
    beside_nccl: bool = False  # whether the job's collectives can run during the products
    triton: bool = True

    @property
    def per_row(self) -> int:
        return min(self.top_k, self.shape.experts)

    @property
    def tokens(self) -> int:
        return max(1, self.rows // self.per_row)

    def __str__(self) -> str:
        shape = self.shape
        return (
            f"{shape.experts} experts of {shape.hidden} × {shape.width}, {shape.activation}, {shape.dtype}, "
            f"layout {shape.layout}{', transposed' * shape.transposed}{', main_grad' * shape.main_grad}, "
            f"{self.rows} rows"
        )


def of_shapes(arguments: argparse.Namespace, gpu: bool) -> list[Target]:
    dtype = DTYPES[arguments.dtype or ("bf16" if gpu else "fp32")]
    tokens, targets = arguments.tokens or (TARGET_TOKENS if gpu else 512), []
    activation, interleaved = _activation(arguments.activation or "swiglu")
    stored = {"transposed": bool(arguments.transposed), "interleaved": interleaved}
    for sizes in arguments.shape:
        count, width = sizes.num_experts, sizes.expert_width
        options = MoEConfig(sizes.hidden_size, width, count, sizes.top_k, **activation)
        for main_grad in {"on": [True], "off": [False], "both": [True, False]}[arguments.main_grad or "on"]:
            shape = shape_of(options, count, width, dtype, arguments.layout or "separate", main_grad, **stored)
            targets.append(Target(shape, tokens * sizes.top_k, sizes.top_k, sizes.shared_width))
    return targets


def _activation(text: str) -> tuple[dict[str, Any], bool]:
    """The options of a layer with this activation, and whether its gates and ups are interleaved."""
    try:
        kind = Activation.parse(text)
    except (ValueError, TypeError):
        raise ConfigError(
            f"--activation is {text!r}; give one of {', '.join(FUNCTIONS)}, and then any of clamp=X, offset=X, "
            "gate_cap=X, up_cap=X and, with a gate, interleaved."
        ) from None
    settings = {"clamp": kind.clamp, "offset": kind.offset, "cap": kind.gate_cap, "up_cap": kind.up_cap}
    given = {f"activation_{name}": value for name, value in settings.items() if value}
    return {"activation": kind.name, **given}, kind.interleaved


def of_recipe(recipe: Recipe) -> Target:
    parallel, dtype = recipe.parallel, DTYPES[recipe.train.precision]
    ranks = parallel.ranks_per_node * parallel.node_count
    return _of_rank(recipe.moe, recipe.tokens_per_rank, dtype, parallel.expert, parallel.expert_tensor, ranks)


def of_job(flags: list[str]) -> Target:
    """WORLD_SIZE gives the job's ranks, as it does for the launcher's dry run."""
    from moe_plugin_recipes.launch.settings import read_settings

    settings = read_settings(flags)
    with contextlib.redirect_stdout(sys.stderr):  # Megatron prints as it loads and parses.
        from moe_plugin.megatron.compat.versions import require_trainer

        require_trainer()
        from moe_plugin.megatron import run_on_cpu
        from moe_plugin.megatron.job import plan_job
        from moe_plugin_recipes.launch.run import read_job

        if not torch.cuda.is_available():
            run_on_cpu()
        args, run = read_job(flags, dry_run=True)
        config = run.model.transformer
        args.load = args.pretrained_checkpoint = None  # The machine that tunes need not see the checkpoints.
        # Asking for our experts by name gives the reason if this job could not take them.
        options = plan_job(args, config, {"experts": "torch"} | settings.moe).adoption.options
    assert options is not None
    tokens = options.capacity.max_tokens or args.micro_batch_size * args.seq_length
    split = config.expert_model_parallel_size, config.expert_tensor_parallel_size
    return _of_rank(options, tokens, config.params_dtype, *split, args.world_size)


def _of_rank(
    options: MoEConfig,
    tokens: int,
    dtype: torch.dtype,
    expert_ranks: int,
    width_ranks: int,
    ranks: int,
) -> Target:
    if options.experts in ("megatron", "transformer_engine"):
        raise ConfigError(f"experts={options.experts} runs none of our kernels, so nothing can be tuned; use auto.")
    count, width = options.num_experts // expert_ranks, options.expert_width // width_ranks
    shape = shape_of(options, count, width, dtype, "separate", main_grad=True)
    rows = tokens * options.top_k * width_ranks  # Ranks that share the experts' width each see all their rows.
    return Target(shape, rows, options.top_k, options.shared_width, ranks > 1, options.triton)
