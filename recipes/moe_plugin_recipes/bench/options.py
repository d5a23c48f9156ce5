"""What the options ask for, as far as that is known before PyTorch loads.

These are the contenders:

- `floor`: the experts' matrix products alone, by `bmm` on balanced, sorted rows.
- `moe-plugin`: Megatron's spec and config after `install`, on the experts that `auto` takes.
- `moe-plugin-grouped_mm`: the same with `experts=grouped_mm`.
- `megatron`: stock, with its `alltoall` dispatcher. With Transformer Engine on a GPU it has grouped products and the
  router, permute and activation fusions; otherwise its local experts.
- `megatron-allgather`: the same with its `allgather` dispatcher, which may be the faster on one rank.
- `megatron-cutlass`: `megatron` with `NVTE_USE_CUTLASS_GROUPED_GEMM=1`, on Hopper. If it wins, set that for `--step`.
- `megatron-grouped-tensor`, `megatron-op-fuser`: `megatron` with `moe_use_grouped_tensor`, or with Transformer Engine's
  operation fuser, where Megatron-Core offers them.
- `grouped_mm`: PyTorch's, with the whole layer compiled as one graph; uncompiled on a CPU or in fp32.
- `liger`: its fused experts, with a compiled router and shared expert.
- `sonicmoe`: its router and experts, with a compiled balance loss and shared expert. Like Liger, it tunes over only its
  large tiles without `--full-tuning`.
- `transformers-eager`, `transformers-grouped_mm`: the experts of transformers' Qwen3-MoE with that
  `experts_implementation`, in a layer of plain PyTorch.

`--main-grad` has all of them accumulate weight gradients in fp32. Our routed experts and Transformer Engine do so
inside their products; other gradients are added afterwards, as Megatron's DDP does. Among dispatchers, the base of the
ratio is Megatron's `alltoall` with shared-expert overlap, and "capped" is a rank capacity of 1.25. `--step` refuses a
recipe that stock cannot follow, such as one with a rank capacity.

`--suite` runs these cases on each default shape, and then a training step. On a GPU it stops after 540 s, and shares
that time out so that one peer's tuning cannot use it up.

    tokens on a GPU (CPU)  routing              main_grad         contenders
    16,384 (512)           uniform              without and with  all
    16,384 (512)           skewed and recorded  without           all but Megatron's further forms
    4,096 (128)            uniform              without and with  the same
    40,960 (1,280)         uniform              without           moe-plugin
"""

import argparse
import os
from collections.abc import Sequence

from moe_plugin import ConfigError
from moe_plugin_recipes.bench.plan import OURS, SKEW, STOCK, Shape, StepCase
from moe_plugin_recipes.bench.stock_settings import stock_settings
from moe_plugin_recipes.loading import load_recipe


def launched_ranks() -> int:
    """How many ranks torchrun has started, or 1."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def check_shapes(shapes: Sequence[Shape], routings: Sequence[str], ranks: int) -> None:
    for shape in shapes:
        if shape.num_experts % ranks:
            raise ConfigError(
                f"--shape {shape.name} has {shape.num_experts} experts, which {ranks} ranks cannot share; change "
                "--shape or the number of ranks."
            )
        if "skewed" in routings and not shape.can_skew:
            raise ConfigError(
                f"--routing skewed needs at least {SKEW} times top_k experts, and --shape {shape.name} has fewer; "
                "choose router or uniform."
            )


def step_cases(arguments: argparse.Namespace, default: str) -> list[StepCase]:
    """Megatron comes first, since ours is checked against it."""
    if arguments.step is None and not arguments.suite:
        return []
    words = arguments.step or []
    name, *overrides = words if words and "=" not in words[0] else [default, *words]
    recipe = load_recipe(name, overrides + ["model.backend=torch"] * arguments.no_transformer_engine)
    stock_settings(recipe)
    return [StepCase(" ".join([name, *overrides]), recipe, contender) for contender in (STOCK, OURS)]
