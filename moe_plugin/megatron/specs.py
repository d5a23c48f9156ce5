"""Specs for the `--spec` flag of Megatron's own scripts. Each takes the furthest step that the job's flags allow.

    pretrain_gpt.py ... --spec moe_plugin.megatron.specs gpt
    pretrain_hybrid.py ... --spec moe_plugin.megatron.specs hybrid

For other options, name a module of yours that holds `spec = gpt_with(dispatcher="alltoall")`.
"""

import functools
from collections.abc import Callable
from typing import Any

from megatron.core.transformer.spec_utils import ModuleSpec

from moe_plugin.errors import ConfigError
from moe_plugin.megatron.adoption.choice import Step
from moe_plugin.megatron.adoption.router import RouterChoice
from moe_plugin.megatron.adoption.verdict import describe
from moe_plugin.megatron.compat.trainer import refuse_uncalled_specs, wrap_every_schedule
from moe_plugin.megatron.compat.versions import has_trainer, require_trainer, trainer_args
from moe_plugin.megatron.job import Job, needs_prepass, plan_job
from moe_plugin.megatron.training.prepass import with_prepass

__all__ = ["gpt_with", "hybrid_with"]

_UNCALLED = (
    "moe-plugin: error: This script builds its model in a model_provider, which does not call a --spec. Leave --spec "
    "out, and run the script through the launcher: moe-plugin launch SCRIPT.py FLAGS."
)


def gpt_with(
    stock: Any = None,
    *,
    step: Step = "auto",
    router: RouterChoice = "auto",
    check_checkpoint: bool = True,
    **changes: Any,
) -> Callable[..., Any]:
    """A spec for `GPTModel`, from your own `stock` spec or else Megatron's. `changes` are fields of `MoEConfig`."""
    require_trainer()
    refuse_uncalled_specs(__name__, _UNCALLED)
    job = functools.cache(lambda: _planned(changes, step, router, check_checkpoint))
    return lambda model, vp_stage=None: job().gpt_spec(model, stock, vp_stage)


def hybrid_with(
    stock: ModuleSpec | None = None,
    *,
    step: Step = "auto",
    router: RouterChoice = "auto",
    check_checkpoint: bool = True,
    **changes: Any,
) -> ModuleSpec:
    """The same for `HybridModel`. Its spec cannot be a function, so call this once the trainer has read its flags."""
    require_trainer()
    from megatron.core.models.hybrid import hybrid_layer_specs as defaults

    if stock is None:
        wide = getattr(trainer_args(), "wide_residual_num_streams", None)
        stock = defaults.wide_residual_hybrid_stack_spec if wide else defaults.hybrid_stack_spec
    return _planned(changes, step, router, check_checkpoint).installed(stock)


def __getattr__(name: str) -> Any:
    """`--spec` looks a name up after the flags have been read, which an import may precede."""
    if name not in ("gpt", "hybrid"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return globals().setdefault(name, gpt_with() if name == "gpt" else hybrid_with())
    except ConfigError as error:
        raise SystemExit(f"moe-plugin: error: {error}") from None  # The script is Megatron's, and would show its stack.


class _Refusal(ModuleSpec):
    """Older versions look a spec up among the module's variables, so there the error comes when it is first read."""

    def __getattribute__(self, name: str) -> Any:
        return __getattr__("gpt") if name in ("module", "params", "submodules") else super().__getattribute__(name)


if not has_trainer():
    gpt = hybrid = _Refusal(object)


def _planned(changes: dict[str, Any], step: Step, router: RouterChoice, check_checkpoint: bool) -> Job:
    from megatron.training import get_args, print_rank_0
    from megatron.training.argument_utils import core_transformer_config_from_args

    config = core_transformer_config_from_args(get_args())
    job = plan_job(get_args(), config, changes, step, router=router, check_checkpoint=check_checkpoint)
    if needs_prepass(job.adoption.options, get_args(), config):
        wrap_every_schedule(with_prepass)
    print_rank_0(describe(job.adoption, config))
    return job
