"""Every patch of Megatron's trainer (`megatron.training`), and every private call into it.

Wheels before 0.17 lack that package, so it is imported late. `versions.py` reads its global variables.
"""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.datasets import utils as dataset_utils
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace
from megatron.core.transformer import TransformerConfig, transformer_block
from megatron.core.transformer.transformer_layer import TransformerLayer

from moe_plugin.errors import ConfigError
from moe_plugin.megatron.compat.versions import accepts, has_trainer, option, trainer_args

Schedule = Callable[..., Any]


class TrainerHooks(Protocol):
    def after_flags(self) -> None:
        """The flags have been read, and the ranks have not yet met."""

    def layer_parts(self, config: TransformerConfig, submodules: Any) -> Any:
        """The submodules with which to build one transformer layer."""

    def during_setup(self) -> contextlib.AbstractContextManager[None]:
        """Entered while the trainer builds the model and loads its checkpoint."""

    def after_setup(self, model: list[Any]) -> None:
        """The model has been built, and has loaded its checkpoint."""

    def schedule_for_step(self, model: list[Any], config: TransformerConfig, schedule: Schedule) -> Schedule:
        """What one training step calls in place of `schedule`, which may be replaying a CUDA graph."""

    def between_steps(self, iteration: int, save_to: Callable[[Path], None]) -> None:
        """The trainer's state is whole, and it is about to decide whether to save or to exit."""

    def after_training(self) -> None:
        """Training has finished, or the trainer is exiting of its own accord."""


@contextlib.contextmanager
def hooked_trainer(hooks: TrainerHooks) -> Iterator[None]:
    """Have the trainer call `hooks`.

    0.16 to 0.21: a team's script calls `pretrain` itself and builds its own specs, so we can pass it nothing. Only 0.21
    has callbacks, and none of them can replace the schedule or runs between a step and the exit.
    """
    training = importlib.import_module("megatron.training.training")
    build = TransformerLayer.__init__
    set_up, train, decide = training.setup_model_and_optimizer, training.train, training.checkpoint_and_decide_exit

    def start_ranks(call: inspect.BoundArguments) -> None:
        hooks.after_flags()
        if "store" in call.arguments and call.arguments["store"] is None:
            call.arguments["store"] = _store_without_torchrun()

    def build_layer(layer: TransformerLayer, config: Any, submodules: Any, *args: Any, **kwargs: Any) -> None:
        build(layer, config, hooks.layer_parts(config, submodules), *args, **kwargs)

    def decide_exit(*args: Any, **kwargs: Any) -> bool:
        state = inspect.signature(decide).bind(*args, **kwargs).arguments
        hooks.between_steps(state["iteration"], functools.partial(_save_to, state))
        if exits := decide(*args, **kwargs):
            hooks.after_training()  # `train` will close the log writers and end the process.
        return exits

    def set_up_with_hooks(*args: Any, **kwargs: Any) -> Any:
        with _replaced(TransformerLayer, "__init__", build_layer), hooks.during_setup():
            result = set_up(*args, **kwargs)
        hooks.after_setup(result[0])
        return result

    def train_with_hooks(*args: Any, **kwargs: Any) -> Any:
        result = train(*args, **kwargs)
        hooks.after_training()
        return result

    start = importlib.import_module("megatron.training.initialize")
    with (
        _replaced(start, "_initialize_distributed", _preceded(start._initialize_distributed, start_ranks)),
        _replaced(training, "setup_model_and_optimizer", set_up_with_hooks),
        _replaced(training, "train", train_with_hooks),
        _replaced(training, "train_step", _with_schedule(training.train_step, hooks.schedule_for_step)),
        _replaced(training, "checkpoint_and_decide_exit", decide_exit),
    ):
        yield


def _store_without_torchrun() -> dist.Store | None:
    """One rank needs no address to meet at. None leaves the meeting to PyTorch."""
    if dist.is_initialized() or "MASTER_ADDR" in os.environ or option(trainer_args(), "fake_process_group"):
        return None
    if (ranks := trainer_args().world_size) > 1:
        raise ConfigError(
            f"WORLD_SIZE={ranks} is set without MASTER_ADDR, so the ranks cannot meet; start the job with torchrun, "
            "or add --plugin dry_run=true."
        )
    return dist.HashStore()


@functools.cache
def wrap_every_schedule(wrap: Callable[[Schedule], Schedule]) -> None:
    """For the rest of the process. 0.21: a `--spec` runs inside the trainer, which takes no schedule from it."""
    training: Any = importlib.import_module("megatron.training.training")
    training.train_step = _with_schedule(training.train_step, lambda model, config, schedule: wrap(schedule))


def _with_schedule(train_step: Callable[..., Any], choose: Callable[[Any, Any, Schedule], Schedule]) -> Any:
    def swap(call: inspect.BoundArguments) -> None:
        given = call.arguments
        given["forward_backward_func"] = choose(given["model"], given["config"], given["forward_backward_func"])

    return _preceded(train_step, swap)


def _preceded(function: Callable[..., Any], before: Callable[[inspect.BoundArguments], None]) -> Callable[..., Any]:
    """`function`, after `before` has seen its arguments by name and perhaps changed them."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        before(bound)
        return function(*bound.args, **bound.kwargs)

    return call


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def keeping_if_unsaved(matches: Callable[[str], object]) -> contextlib.AbstractContextManager[None]:
    """A load leaves the tensors whose key `matches` as they are if the checkpoint lacks them.

    All versions: `dist_ckpt_strictness` would allow that only for every key at once.
    """
    load = dist_checkpointing.load

    def leave_out(call: inspect.BoundArguments) -> None:
        saved = dist_checkpointing.load_tensors_metadata(str(call.arguments["checkpoint_dir"]))

        def entry(shard: Any) -> Any:
            new = isinstance(shard, dist_checkpointing.ShardedTensor) and matches(shard.key) and shard.key not in saved
            return dist_checkpointing.LocalNonpersistentObject(shard.data) if new else shard

        dict_list_map_inplace(entry, call.arguments["sharded_state_dict"])

    return _replaced(dist_checkpointing, "load", _preceded(load, leave_out))


def edit_checkpoint_metadata(chunk: Any, edit: Callable[[dict[str, Any]], None]) -> None:
    """All versions: only `sharded_state_dict` sees a checkpoint's metadata, and DDP allows no new child module."""
    gather = chunk.sharded_state_dict

    def sharded_state_dict(prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        state = gather(prefix, sharded_offsets, metadata)
        if metadata is not None:
            edit(metadata)
        return state

    chunk.sharded_state_dict = sharded_state_dict


@functools.cache
def refuse_uncalled_specs(module: str, message: str) -> None:
    """0.21: a script with a `model_provider` hands a function from `--spec` to the model, which cannot say so."""
    submodules_of = transformer_block._get_block_submodules

    def checked(config: TransformerConfig, spec: Any, *args: Any, **kwargs: Any) -> Any:
        if inspect.isfunction(spec) and spec.__module__ == module:
            raise SystemExit(message)
        return submodules_of(config, spec, *args, **kwargs)

    transformer_block._get_block_submodules = checked


def _save_to(state: dict[str, Any], folder: Path) -> None:
    """`state` holds the arguments of `checkpoint_and_decide_exit`. Before 0.21 a save can only go to `args.save`."""
    training = sys.modules["megatron.training.training"]
    names = "iteration", "model", "optimizer", "opt_param_scheduler", "num_floating_point_operations_so_far"
    saved = [state[name] for name in names]
    if accepts(training.save_checkpoint, "save"):
        if training.should_disable_forward_pre_hook(trainer_args(), state["optimizer"]):
            training.force_param_sync(state["model"], optimizer=state["optimizer"])
        preprocess = training.preprocess_common_state_dict
        training.save_checkpoint(*saved, preprocess_common_state_dict_fn=preprocess, save=str(folder))
    else:
        with _replaced(trainer_args(), "save", str(folder)):
            training.save_checkpoint_and_time(*saved, {}, train_data_iterator=state["train_data_iterator"])


def set_trainer_flag(section: str, name: str, value: Any) -> None:
    """0.21 reads its flags from a `section` of the run config, and earlier versions from the arguments."""
    run = getattr(sys.modules["megatron.training.global_vars"], "_GLOBAL_RUN_CONFIG", None)
    setattr(trainer_args() if run is None else getattr(run, section), name, value)


def trainer_config() -> TransformerConfig:
    """The `TransformerConfig` that the trainer's flags describe."""
    run = getattr(sys.modules["megatron.training.global_vars"], "_GLOBAL_RUN_CONFIG", None)
    if (config := option(option(run, "model"), "transformer")) is not None:
        return config
    return importlib.import_module("megatron.training.arguments").core_transformer_config_from_args(trainer_args())


def use_compiled_helpers() -> None:
    """0.17 to 0.21: the trainer runs `make` for its dataset helpers. A wheel has them compiled, and no Makefile."""
    compiled = importlib.util.find_spec("megatron.core.datasets.helpers_cpp")
    if compiled and not Path(dataset_utils.__file__).with_name("Makefile").exists():
        dataset_utils.compile_helpers = lambda: None


def stock_layer_spec(model: Any, vp_stage: int | None) -> Any:
    """0.21: the spec from which Megatron builds multi-token prediction on a stage with no decoder layer."""
    return importlib.import_module("megatron.training.models.gpt")._te_or_local_layer_spec(model, vp_stage)


@dataclasses.dataclass(frozen=True)
class CheckpointToLoad:
    common: dict[str, Any]  # the part that is not sharded: the saved flags and the content metadata
    weights_only: bool


def checkpoint_to_load(args: Any) -> CheckpointToLoad | None:
    """0.16 to 0.21: only the private `_load_base_checkpoint` knows which checkpoint the flags select."""
    checkpointing = importlib.import_module("megatron.training.checkpointing")
    if has_trainer():
        policy = importlib.import_module("megatron.training.argument_utils").checkpoint_config_from_args(args)
        folder, pretrained = checkpointing.resolve_checkpoint_load_dir(policy)
        if policy.non_persistent_ckpt_type == "local":  # Only the running trainer can look into those.
            policy = dataclasses.replace(policy, non_persistent_ckpt_type=None)
        keywords, weights_only = {"checkpoint": policy}, policy.finetune or not policy.load_optim
    else:
        pretrained = args.pretrained_checkpoint is not None and not checkpointing.checkpoint_exists(args.load)
        folder = args.pretrained_checkpoint if pretrained else args.load
        keywords, weights_only = {}, args.finetune or args.no_load_optim
        if args.non_persistent_ckpt_type == "local":
            args = type(args)(**vars(args) | {"non_persistent_ckpt_type": None})
    if folder is None:
        return None
    common, _, release, _ = checkpointing._load_base_checkpoint(folder, args, rank0=True, **keywords)
    if common is None:
        return None
    weights_only = release or pretrained or weights_only or option(common.get("args"), "no_save_optim")
    return CheckpointToLoad(common, bool(weights_only))
