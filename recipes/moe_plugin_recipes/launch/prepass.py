"""The routing prepass of the exact_global scope, in Megatron's trainer."""

from typing import Any

from megatron.training import training
from megatron.training.callbacks import Callback, CallbackContext

from moe_plugin import ConfigError, MoEConfig
from moe_plugin.megatron import with_prepass
from moe_plugin.megatron.compat.versions import graphed_modules


def needs_prepass(options: MoEConfig | None, run: Any) -> bool:
    if options is None or all(loss.scope != "exact_global" for loss in options.balance.losses):
        return False
    # Each of these would take the prepass for a real forward.
    obstacles = {
        "CUDA graphs": graphed_modules(run.model.transformer),
        "offline distillation": run.offline_distillation is not None,
    }
    if names := [name for name, applies in obstacles.items() if applies]:
        raise ConfigError(
            f"balance.scope=exact_global runs each forward twice, which cannot be done with {names[0]}; "
            "turn that off, or choose online_global."
        )
    return True


class Prepass(Callback):
    """The trainer takes no schedule from its caller. It looks one up once, between these two events."""

    def on_data_init_start(self, context: CallbackContext) -> None:
        lookup = self._lookup = training.get_forward_backward_func
        training.get_forward_backward_func = lambda *args, **kwargs: with_prepass(lookup(*args, **kwargs))

    def on_train_start(self, context: CallbackContext) -> None:
        training.get_forward_backward_func = self._lookup
