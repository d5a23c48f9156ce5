"""A target → its candidates' results → an entry in the table."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from moe_plugin import ConfigError
from moe_plugin_kernels import table
from moe_plugin_kernels.candidates import PRODUCTS
from moe_plugin_recipes.tune import layers, products
from moe_plugin_recipes.tune.products import Result
from moe_plugin_recipes.tune.target import Target
from moe_plugin_recipes.tune.worker import tuning_device


@dataclass(frozen=True)
class Tuning:
    target: Target
    results: list[Result]
    seconds: float
    entry: table.Entry | None  # None if a product has no sound candidate, or no layer passed its check
    path: Path | None


def tune(target: Target, samples: int, timeout: float) -> Tuning:
    _require_writable(table.user_folder())
    started, results, entry = time.monotonic(), products.untried(target), None
    total = len(results) * (samples + 2) + len(layers.CONTENDERS)
    with tqdm(desc="compiling", total=total, bar_format="Tuning |{bar}| {elapsed} {desc}", mininterval=1) as bar:
        products.compile_all(target, results, timeout, bar)
        products.measure_all(target, results, samples, timeout, bar)
        if len(winners := products.choose(results, target.beside_nccl)) == len(PRODUCTS):
            choices = layers.choices_to_confirm(target, winners, results)
            results += layers.confirm(target, choices, samples, timeout, bar)
            entry = _entry(target, choices, results)
    path = table.store(target.shape, tuning_device(), entry) if entry else None
    return Tuning(target, results, time.monotonic() - started, entry, path)


def _entry(target: Target, choices: dict[str, dict[str, str]], results: list[Result]) -> table.Entry | None:
    """Also marks the results that it takes."""
    times = {result.candidate: result.ms for result in results if result.product == layers.LAYER and result.ms}
    ours = {name: times.pop(name) for name in choices if name in times}
    if not ours:
        return None
    best = min(ours, key=ours.__getitem__)
    for result in results:
        result.chosen = result.candidate == (choices[best] | {layers.LAYER: best})[result.product]
    if engine := [ms for name, ms in times.items() if name.startswith("transformer_engine")]:
        times["transformer_engine"] = min(engine)  # A job may have turned on its faster products.
    return table.Entry(choices[best], {"ours": ours[best]} | times, target.tokens)


def _require_writable(folder: Path) -> None:
    """Before minutes of work, and not after."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(
            f"Tuned kernels cannot be stored in {folder}: {error.strerror}. Set XDG_CACHE_HOME to a folder of yours."
        ) from None
