"""Assembles a recipe's Trainer and runs it."""

import contextlib
import errno
import logging
import signal
from collections.abc import Callable, Iterator

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from moe_plugin import ConfigError
from moe_plugin.agreement import require_same
from moe_plugin.errors import StorageError
from moe_plugin.groups import failing_together, group_rank, world_group
from moe_plugin.lightning import GPTModule
from moe_plugin_recipes.data import Corpus, open_corpus
from moe_plugin_recipes.recipe import Recipe
from moe_plugin_recipes.training.batches import CorpusBatches
from moe_plugin_recipes.training.folder import RunFolder
from moe_plugin_recipes.training.loggers import build_loggers, tensorboard
from moe_plugin_recipes.training.model import gpt_module
from moe_plugin_recipes.training.progress import StepProgress
from moe_plugin_recipes.training.ranks import joined
from moe_plugin_recipes.training.record import RunRecord
from moe_plugin_recipes.training.resume import OtherTokens, Start, candidates, find_start, identity
from moe_plugin_recipes.training.trainer import build_trainer, prepare_process

_log = logging.getLogger(__name__)


def train(recipe: Recipe, corpus: Corpus, with_fixed_kernels: Callable[..., Recipe]) -> None:
    """Train to `train.steps`, from the run folder's newest intact checkpoint if it has one."""
    on_gpu, folder = prepare_process(recipe.parallel), RunFolder(recipe.run_dir)
    module = gpt_module(recipe, corpus.vocab_size, on_gpu)
    engine = module.config.transformer_impl == "transformer_engine"
    record = RunRecord(recipe, folder, identity(recipe, corpus, engine))
    trainer = _trainer(recipe, folder, record, on_gpu)
    with joined(trainer), contextlib.ExitStack() as claim, _storage_errors(folder):
        # Nodes may keep the same tokens in different places.
        everywhere = {"run_dir": str(folder.path), "data": {"fingerprint": corpus.fingerprint}}
        require_same(vars(recipe) | everywhere, world_group())
        with failing_together(ConfigError):
            candidates(recipe, folder)  # A mistyped source is refused before the folder is made.
            if trainer.is_global_zero:
                claim.enter_context(folder.claimed())
        try:
            record.start = find_start(recipe, record.identity, folder)
        except OtherTokens as error:
            corpus = _as_first_released(record, engine, error)
        if trainer.is_global_zero:
            _pass_over_damaged(record.start, folder)
        if record.start.step < recipe.train.steps:
            tuned = with_fixed_kernels(recipe, module.config, folder.path, record.start.checkpoint)
            module = gpt_module(tuned, corpus.vocab_size, on_gpu)
        terminated = _fit(trainer, module, record, corpus)
        trainer.strategy.barrier()
    if terminated:  # Lightning would leave with status 0, which a scheduler takes for a finished run.
        raise SystemExit(128 + signal.SIGTERM)


def _as_first_released(record: RunRecord, engine: bool, refusal: OtherTokens) -> Corpus:
    """Release 0.1 chose other files in some folders. A run that began with those goes on with them."""
    recipe = record.recipe
    try:
        with failing_together(ConfigError):
            corpus = open_corpus(recipe.data, recipe.model.sequence_length, old_selection=True)
    except ConfigError:
        raise refusal from None
    record.identity = identity(recipe, corpus, engine)
    record.start = find_start(recipe, record.identity, record.folder)
    if group_rank(world_group()) == 0:
        _log.warning(
            "This run goes on with the files that it began with. A new run would leave out a dataset's card and "
            "held-out splits, and include the folders that a pattern matches."
        )
    return corpus


def _fit(trainer: Trainer, module: GPTModule, record: RunRecord, corpus: Corpus) -> bool:
    """Returns whether a SIGTERM cut the run short."""
    recipe, start = record.recipe, record.start
    say = _log.info if trainer.is_global_zero else _log.debug
    if start.step >= recipe.train.steps:
        say(f"This run has finished. To go on, add run_dir={recipe.run_dir} and train.steps above {start.step}.")
        say("To start afresh, give a new run_dir.")
        return False
    say(f"Data: {corpus.description}")
    say(f"Run folder: {recipe.run_dir}" + (f", resuming after step {start.step}" if start.step else ""))
    if recipe.log.tensorboard:
        trainer.loggers = [tensorboard(record.folder.path, start.step), *trainer.loggers]
    try:
        trainer.fit(module, datamodule=CorpusBatches(corpus, recipe.train, start.step), ckpt_path=start.checkpoint)
    except SIGTERMException:
        if trainer.global_step < recipe.train.steps:
            say(f"SIGTERM stopped the run after step {trainer.global_step}, which was saved. The same command resumes.")
            return True
    except SystemExit:  # Lightning's answer to Ctrl-C.
        say(f"Stopped after step {trainer.global_step}. The same command resumes from the last checkpoint.")
        raise SystemExit(128 + signal.SIGINT) from None
    if trainer.global_step < recipe.train.steps and record.monitor and record.monitor.findings:
        say(f"A routing alarm stopped the run after step {trainer.global_step}, which was saved.")
    if "val_loss" in record.last and trainer.is_global_zero:
        entropy = corpus.unigram_entropy(recipe.train.validation_batches * recipe.train.global_batch)
        say(f"Held-out loss: {record.last['val_loss']:.3f} nats. That text's unigram entropy: {entropy:.3f} nats.")
    return False


def _pass_over_damaged(start: Start, folder: RunFolder) -> None:
    for path, fault in start.damaged.items():
        # Another run's folder is not this one's to change.
        kept = f" It is kept as {folder.set_aside(path).name}." if path.parent == folder.checkpoint(0).parent else ""
        taken = start.checkpoint or start.weights
        _log.warning(f"Checkpoint {str(path)!r} is damaged: {fault}.{kept} This run starts from {str(taken)!r}.")


@contextlib.contextmanager
def _storage_errors(folder: RunFolder) -> Iterator[None]:
    """A full disk may show first in any file of the run, a logger's included."""
    try:
        yield
    except OSError as error:
        if isinstance(error, ConnectionError | TimeoutError):
            raise
        folder.require_claim()  # A folder that is gone explains any other error.
        if error.errno is None:
            raise
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise StorageError(
            f"{error.strerror}: {str(error.filename or folder.path)!r}. The checkpoints are untouched; "
            f"{'free some space' if full else 'mend that'}, and resume."
        ) from error


def _trainer(recipe: Recipe, folder: RunFolder, record: RunRecord, on_gpu: bool) -> Trainer:
    train = recipe.train
    return build_trainer(
        recipe,
        on_gpu,
        max_steps=train.steps,
        max_epochs=-1,
        val_check_interval=train.validate_every or train.steps,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        callbacks=[
            LambdaCallback(on_train_batch_end=lambda *_, **__: folder.require_claim()),  # Before any other writes.
            *([record.monitor] if record.monitor else []),
            record,
            *([StepProgress()] if recipe.log.progress else []),
        ],
        logger=build_loggers(recipe.log, folder.path) or False,
        log_every_n_steps=min(recipe.log.every, train.steps),
        default_root_dir=folder.path,
        enable_progress_bar=recipe.log.progress,
    )
