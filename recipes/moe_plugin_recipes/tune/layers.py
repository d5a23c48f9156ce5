"""Confirms a choice of kernels on one whole layer beside Megatron's, with the benchmark's own check and timing."""

from tqdm import tqdm

from moe_plugin_kernels import Activation
from moe_plugin_kernels.candidates import PRODUCTS, grouped_mm_is_fast
from moe_plugin_recipes.bench import plan
from moe_plugin_recipes.bench.workers import Team, Workers
from moe_plugin_recipes.tune.products import Result
from moe_plugin_recipes.tune.target import Target
from moe_plugin_recipes.tune.worker import tuning_device

LAYER = "layer"  # in place of a product
WINNERS, GROUPED = "winners", "grouped_mm"
CONTENDERS = {
    WINNERS: plan.OURS,
    GROUPED: plan.OURS,
    "megatron": plan.STOCK,
    "transformer_engine_cutlass": plan.CUTLASS,
}
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def confirm(
    target: Target, choices: dict[str, dict[str, str]], samples: int, timeout: float, bar: tqdm
) -> list[Result]:
    """Our layer on each of `choices`, and stock's. Stock is named after the experts that it turns out to have."""
    results, load = [], _workload(target)
    # A layer takes longer than a candidate, since its process imports Megatron, which then compiles its fusions.
    with Workers(plan.LAYER_WORKER, Team.of(1), 3 * timeout) as workers:
        for name, contender in CONTENDERS.items():
            bar.set_description_str(f"whole layer: {name}")
            if contender != plan.OURS or name in choices:
                settings = plan.Settings(tuning_device().type, _PRECISIONS[target.shape.dtype], samples=samples)
                case = plan.Case(load, contender, kernels=tuple(choices.get(name, {}).items()), triton=target.triton)
                if "missing" not in (outcome := workers.run(plan.Job(case, settings))):
                    engine = contender == plan.STOCK and outcome.get("variant", "").startswith("Transformer Engine")
                    results.append(Result(LAYER, "transformer_engine" if engine else name))
                    results[-1].add(outcome)
            bar.update()
    return results


def choices_to_confirm(target: Target, winners: dict[str, str], results: list[Result]) -> dict[str, dict[str, str]]:
    """Products that win one by one can lose together, on the host's time. So the untuned default runs too."""
    library = dict.fromkeys(PRODUCTS, GROUPED)
    sound = sum(result.candidate == GROUPED and not result.failed for result in results) == len(PRODUCTS)
    worth_trying = sound and library != winners and grouped_mm_is_fast(target.shape, tuning_device())
    return {WINNERS: winners} | ({GROUPED: library} if worth_trying else {})


def _workload(target: Target) -> plan.Workload:
    """A layer on one rank, with the target's experts and rows, within what the benchmark's check can follow."""
    shape, kind = target.shape, Activation.parse(target.shape.activation)
    experts, top_k = max(2, min(shape.experts, shape.hidden)), max(2, target.per_row)
    # Clamps, and another function of the gate, change the time of neither layer by much.
    activation = kind.name if kind.name in plan.ACTIVATIONS else "swiglu"
    sizes = plan.Shape(
        "tuned", shape.hidden, shape.width, target.shared_width, experts, min(top_k, experts), activation
    )
    routing = "skewed" if sizes.can_skew else "router"
    return plan.Workload(sizes, max(1, target.rows // sizes.top_k), routing, shape.main_grad, shape.layout == "stack")
