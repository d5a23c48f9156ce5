"""A tuning as JSON rows, and as text.

`moe-plugin tune --json` prints one object for each candidate, and one for each whole layer, whose `product` is `layer`:

- `product`, `candidate`, `chosen`: what was measured, and whether the table takes it.
- `ms`, `held_ms`: the median times, idle and with 16 multiprocessors held; `null` if not measured. The target is a
  Triton candidate whose held time is at most 1.2 times the best idle one.
- `error`: the relative error against a wider dtype, with uneven loads, an empty expert and NaN in spare rows.
- `failed`: `null`, or why the candidate was left out.
- `shape`, `rows`: the table's key, and the routes that were timed.

The whole layer is on one rank, with at least two experts and a top-k of at least 2. It leaves out an activation's
clamps, takes `swiglu` for `quick_geglu` and `situ_glu`, and has its weights as Megatron does. Without a GPU, the
`torch` and `grouped_mm` candidates are tuned for the CPU.
"""

from moe_plugin_kernels.candidates import LIBRARY, PRODUCTS
from moe_plugin_recipes.bench.report import aligned
from moe_plugin_recipes.bench.targets import MET, MISSED, Row
from moe_plugin_recipes.tune.tuner import Tuning
from moe_plugin_recipes.tune.worker import HELD

HELD_OVER_IDLE = 1.2
_FIELDS = ("product", "candidate", "ms", "error", "held_ms", "chosen", "failed")


def rows(tuning: Tuning) -> list[Row]:
    common = {"shape": tuning.target.shape._asdict(), "rows": tuning.target.rows}
    return [{name: getattr(result, name) for name in _FIELDS} | common for result in tuning.results]


def text(tuning: Tuning) -> str:
    results = tuning.results
    columns = [
        ["product", *(result.product for result in results)],
        ["candidate", *(result.candidate for result in results)],
        ["ms", *(_figure(result.ms, ".3f") for result in results)],
        [f"ms, {HELD} held", *(_figure(result.held_ms, ".3f") for result in results)],
        ["error", *(_figure(result.error, ".0e") for result in results)],
        ["", *(f"FAILED: {result.failed}" if result.failed else "chosen" * result.chosen for result in results)],
    ]
    shown = [column for column in columns if set(column[1:]) != {"-"}]
    return "\n".join([str(tuning.target), aligned(shown, left=2), *_held_verdicts(tuning), conclusion(tuning)])


def conclusion(tuning: Tuning) -> str:
    if (entry := tuning.entry) is None:
        sound = {result.product for result in tuning.results if result.product in PRODUCTS and not result.failed}
        cause = next(result for result in tuning.results if result.failed and result.product not in sound)
        return f"Nothing was stored. {cause.product}, {cause.candidate}: {cause.failed}"
    stock = next((name for name in ("transformer_engine", "megatron") if name in entry.layer_ms), None)
    verdict = "Megatron's layer could not be timed."
    if stock:
        whose = "Megatron's" + " with Transformer Engine" * (stock == "transformer_engine")
        verdict = f"Our layer takes {entry.layer_ms['ours'] / entry.layer_ms[stock]:.2f} times as long as {whose}."
    if not entry.beats("transformer_engine") and stock != "megatron":
        verdict += " A job that has Transformer Engine's grouped experts keeps them."
    return f"{verdict} Tuned in {tuning.seconds:.0f} s, and stored in {tuning.path}"


def _held_verdicts(tuning: Tuning) -> list[str]:
    """Whether some Triton candidate, with multiprocessors held, stays near the best of them on an idle GPU."""
    lines = []
    for product in PRODUCTS:
        ours = [result for result in tuning.results if result.product == product and result.candidate not in LIBRARY]
        if held := [result.held_ms for result in ours if result.held_ms]:
            ratio = min(held) / min(result.ms for result in ours if result.ms)
            verdict = MET if ratio <= HELD_OVER_IDLE else MISSED
            lines.append(f"  target: {product}, held over idle, at most {HELD_OVER_IDLE}: {ratio:.2f}, {verdict}")
    return lines


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
