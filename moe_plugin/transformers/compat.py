"""Every private name of transformers and PEFT that we use, and every patch, with its reason. For 5.27 and 0.22."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule


def with_experts_implementation(config: Any, name: str) -> Any:
    """A copy of `config` that selects the experts function `name`.

    `set_experts_implementation` would change the config itself, which other models may share.
    """
    config = copy.copy(config)
    config._experts_implementation_internal = name
    return config


def activation_of(experts: Any) -> Callable[..., Any]:
    """Pre-activations → activations, as every experts function applies it."""
    return experts._apply_gate if experts.has_gate else experts.act_fn


def holding_only(experts: Any, count: int) -> Any:
    """A view of `experts` for which `grouped_mm_experts_forward` skips the routes to an expert numbered `count`."""
    view = object.__new__(type(experts))  # Not `copy.copy`: FSDP's subclass runs `__init__` in its `__new__`.
    vars(view).update(vars(experts), num_experts=count, _is_expert_parallel=True)
    return view


def in_own_class(model: Any) -> Any:
    """A view of a sharded `model`. transformers takes FSDP's subclass for custom code, and skips its key rules."""
    view: Any = object.__new__(next(kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule)))
    vars(view).update(vars(model))
    vars(view).pop("save_pretrained", None)  # `shard` has bound it to the model itself.
    return view


def is_spread_by_transformers(experts: Any) -> bool:
    return getattr(experts, "_is_expert_parallel", False)


def replace_method(owner: Any, name: str, replacement: Any) -> Any:
    """Shadow a method on one object, and return what was there. `None` stands for the class's own method.

    No hook can wrap a router's forward in a context, and no callback is shown a `Trainer`'s accumulation window.
    """
    previous = vars(owner).pop(name, None)
    if replacement is not None:
        vars(owner)[name] = replacement
    return previous


def replace_apply(module: nn.Module, replacement: Any) -> None:
    """PyTorch casts and moves a module's tensors in `_apply`, and has no hook there."""
    replace_method(module, "_apply", replacement)


def replace_lora_activation(wrapper: nn.Module, replacement: Any) -> None:
    """PEFT parametrizes the whole stack around the experts' forward, and at that time FSDP has not gathered it."""
    replace_method(wrapper, "_activate_lora", replacement)


def own_apply(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    type(module)._apply(module, *args, **kwargs)


def compute_buffers(model: Any, module: nn.Module) -> None:
    """Fill the buffers that no checkpoint holds, such as rotary frequencies, as `from_pretrained` does."""
    model._init_weights(module)


def to_device(trainer: Any, batch: Any) -> Any:
    """Not `_prepare_inputs`, in which subclasses generate text."""
    return trainer._prepare_input(batch)


def after_loading_weights(trainer: Any, then: Callable[[str], None]) -> None:
    """Call `then` with the folder whenever the `Trainer` has resumed, or has gone back to its best checkpoint.

    It saves one matrix an expert, and loads them without stacking them again. So it only warns of missing keys, and
    goes on with the experts that the model had before.
    """
    resume, best = trainer._load_from_checkpoint, trainer._load_best_model

    def load_from_checkpoint(folder: str, *args: Any, **kwargs: Any) -> None:
        resume(folder, *args, **kwargs)
        then(folder)

    def load_best_model() -> None:
        best()
        then(trainer.state.best_model_checkpoint)

    vars(trainer).update(_load_from_checkpoint=load_from_checkpoint, _load_best_model=load_best_model)
