"""Loads stored weights under any layout, and runs a recipe's validation on them."""

import contextlib
import dataclasses
import json
import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from moe_plugin import ConfigError, record_routes
from moe_plugin.agreement import require_same
from moe_plugin.atomic import write_text
from moe_plugin.groups import gathered_objects, world_group
from moe_plugin.lightning import MegatronStrategy
from moe_plugin.lightning.checkpoint import is_ours, read_trainer_state
from moe_plugin_recipes.convert.imported import is_import, with_moved_tokenizer
from moe_plugin_recipes.data import open_corpus
from moe_plugin_recipes.data.corpus import ValidationSequences
from moe_plugin_recipes.evaluation.job import open_job
from moe_plugin_recipes.evaluation.results import FILE, Evaluation, Measurement
from moe_plugin_recipes.export.sources import is_job
from moe_plugin_recipes.loading import load_recipe
from moe_plugin_recipes.recipe import Parallel
from moe_plugin_recipes.training.batches import CorpusBatches
from moe_plugin_recipes.training.folder import RunFolder
from moe_plugin_recipes.training.model import gpt_module
from moe_plugin_recipes.training.pretrained import load_pretrained
from moe_plugin_recipes.training.ranks import joined
from moe_plugin_recipes.training.resume import STATE_KEY, Start, identity, start_from
from moe_plugin_recipes.training.trainer import build_trainer, prepare_process

_log = logging.getLogger(__name__)

# The stored recipe fits the ranks that trained it, and names the weights that they started from.
_ALONE = (
    *(f"parallel.{x.name}={json.dumps(x.default)}" for x in dataclasses.fields(Parallel) if x.name != "accelerator"),
    *("moe.dispatcher=auto", "moe.capacity.max_tokens=null", "train.init_from=null", "train.resume_from=null"),
)
# What the stored recipe says of its own data does not hold for other data.
_OTHER_DATA = {
    "data.path": ("data.weights=null", "data.validation_path=null", "data.format=auto"),
    "data.validation_path": ("data.format=auto",),
}


def evaluate(source: str, recipe_file: str | None, overrides: Sequence[str]) -> Evaluation | None:
    """Every rank calls this, and rank 0 gets the result."""
    keys = {override.partition("=")[0] for override in overrides}
    for key in sorted(keys & {"run_dir", "train.init_from", "train.resume_from"}):
        raise ConfigError(f"{key} has no meaning here, since RUN names the weights; remove it.")
    job = None
    if is_job(folder := RunFolder(source).path):
        if recipe_file:
            raise ConfigError(f"{source!r} records its own architecture; remove --recipe.")
        recipe, job = open_job(folder, overrides)
        candidates, home = [job.folder], None
    else:
        candidates, home = _locate(source, recipe_file)
        resets = [reset for key in sorted(keys & _OTHER_DATA.keys()) for reset in _OTHER_DATA[key]]
        recipe = load_recipe(recipe_file or str(cast(Path, home) / "recipe.yaml"), [*_ALONE, *resets, *overrides])
        recipe = with_moved_tokenizer(recipe, home or folder)
    if not recipe.train.validation_batches:
        raise ConfigError("train.validation_batches=0 leaves nothing to evaluate; add train.validation_batches=8.")
    recipe = dataclasses.replace(recipe, train=dataclasses.replace(recipe.train, init_from=str(candidates[0])))
    corpus = open_corpus(recipe.data, recipe.model.sequence_length, training=False)
    on_gpu = prepare_process(recipe.parallel)
    module = gpt_module(recipe, corpus.vocab_size, on_gpu)
    counter = _RouteCounter(recipe.moe.num_experts)
    trainer = build_trainer(recipe, on_gpu, callbacks=[counter], logger=False, enable_progress_bar=False)
    samples = recipe.train.validation_batches * recipe.train.global_batch

    def measure(name: str, sequences: ValidationSequences) -> Measurement:
        if sequences.available < samples and trainer.is_global_zero:
            _log.warning(f"{name} holds out only {sequences.available:,} sequences, which repeat to fill {samples:,}.")
        elif sequences.available > samples and trainer.is_global_zero:
            _log.info(
                f"{name}: a sample of {samples:,} of {sequences.available:,} sequences. train.validation_batches "
                "sets its size."
            )
        batches = CorpusBatches(corpus, recipe.train, 0, held_out=sequences)
        (logged,) = trainer.validate(module, datamodule=batches, verbose=False)
        if not math.isfinite(loss := logged["val_loss"]):
            raise FloatingPointError(f"The loss on {name} is {loss}; try an earlier checkpoint, or a wider precision.")
        return Measurement(name, samples * recipe.model.sequence_length, loss, counter.drain())

    with joined(trainer):
        require_same(vars(recipe) | {"data": {"fingerprint": corpus.fingerprint}}, world_group())
        engine = module.config.transformer_impl == "transformer_engine"
        now = identity(recipe, corpus, engine)
        start = counter.start = Start(imported=job) if job else start_from(recipe, now, candidates, own=False)
        weights = start.weights or candidates[0]
        if trainer.is_global_zero:
            for path, fault in start.damaged.items():
                _log.warning(f"Checkpoint {str(path)!r} is damaged: {fault}.")
            _log.info(f"Weights: {weights}\nData: {corpus.description}")
            if not recipe.data.validation_paths:
                _explain_held_out_part(weights, corpus.fingerprint, other_path="data.path" in keys)
        by_path = corpus.validation_by_path(samples)
        paths = tuple(measure(*path) for path in by_path.items()) if len(by_path) > 1 else ()
        overall = measure("all" if paths else next(iter(by_path)), corpus.validation(samples))
        evaluation = Evaluation(str(weights), overall, paths)
        if trainer.is_global_zero and home is not None:
            _save(evaluation, home)
    return evaluation if trainer.is_global_zero else None


def _locate(source: str, recipe_file: str | None) -> tuple[list[Path], Path | None]:
    """The weights, newest first, and the run or import that they belong to."""
    folder = RunFolder(source)
    if steps := folder.checkpoint_steps():
        candidates, home = [folder.checkpoint(step) for step in reversed(steps)], folder.path
    elif is_import(folder.path):
        candidates, home = [folder.path], folder.path
    elif (folder.path / "metadata.json").is_file() or (folder.path / ".metadata").is_file():
        candidates, home = [folder.path], folder.path.resolve().parent.parent
    elif (folder.path / "config.json").is_file():
        raise ConfigError(f"{source!r} is a Hugging Face model; run moe-plugin convert import on it.")
    else:
        raise ConfigError(
            f"{source!r} holds no checkpoint; give a run folder, a --save folder, a checkpoint of either, or an import."
        )
    if (home / "recipe.yaml").is_file():
        return candidates, home
    if recipe_file is None:
        raise ConfigError(f"{source!r} has no recipe.yaml with it; give its run's with --recipe.")
    return candidates, None


def _explain_held_out_part(weights: Path, fingerprint: str, other_path: bool) -> None:
    """Which part of a path is held out depends on its tokens, the sequence length and the fraction."""
    saved = read_trainer_state(weights).get(STATE_KEY) if is_ours(weights) else None
    if other_path:
        _log.info("Only the held-out part of data.path is used. data.validation_path draws on whole files.")
    elif saved and saved["order"]["data"] != fingerprint:
        _log.warning(
            "The files, the data keys or model.sequence_length differ from the run's, so this held-out part may be "
            "text that it trained on. data.validation_path names text to evaluate on."
        )


def _save(evaluation: Evaluation, folder: Path) -> None:
    try:
        write_text(folder / FILE, json.dumps(evaluation.as_json()) + "\n")
    except OSError as error:  # The run may be someone else's.
        _log.warning(f"{str(folder / FILE)!r} cannot be written ({error.strerror}), so the report will not show this.")


class _RouteCounter(Callback):
    """Loads the weights of `start` before the first validation, and counts each expert's requested routes."""

    def __init__(self, experts: int) -> None:
        self.start = Start()
        self._experts = experts
        self._recording = contextlib.ExitStack()
        self._counts: dict[str, torch.Tensor] = {}

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        start, self.start, strategy = self.start, Start(), cast(MegatronStrategy, trainer.strategy)
        if start.weights is not None:
            strategy.load_weights(start.weights)
        if start.imported is not None:
            load_pretrained(strategy, start.imported)

    @override
    def on_validation_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._routes = self._recording.enter_context(record_routes(pl_module))  # One batch's, to keep memory flat.

    @override
    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._recording.close()
        for layer, forwards in self._routes.items():
            counts = torch.cat(forwards).flatten().bincount(minlength=self._experts).cpu()
            self._counts[layer] = self._counts.get(layer, 0) + counts

    def drain(self) -> dict[str, list[int]]:
        """Collective. All ranks' counts since the last call. Each token reaches one rank's copy of a router."""
        totals: dict[str, Any] = {}
        for counts in gathered_objects(self._counts, world_group()):
            totals |= {layer: totals.get(layer, 0) + own for layer, own in counts.items()}
        self._counts = {}
        ordered = sorted(totals, key=lambda layer: [int(number) for number in re.findall(r"\d+", layer)])
        return {layer: totals[layer].tolist() for layer in ordered}
