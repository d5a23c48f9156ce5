"""Jobs of Megatron's trainer that save without complaint, and find out only at a later load what they have lost."""

from moe_plugin.config import MoEConfig
from moe_plugin.megatron.compat.checkpoints import stores_remainders
from moe_plugin.megatron.compat.versions import option, trainer_args
from moe_plugin.notices import warn_once


def warn_of_unloadable_optimizer() -> None:
    args = trainer_args()
    saves = option(args, "save") and not option(args, "no_save_optim")
    if saves and option(args, "dist_ckpt_optim_fully_reshardable") and stores_remainders(args):
        warn_once(
            "This job's optimizer state will not load again: with --use-precision-aware-optimizer, "
            "--dist-ckpt-optim-fully-reshardable stores int16 remainders as fp32, which Transformer Engine refuses. "
            "Drop --dist-ckpt-optim-fully-reshardable; our experts do not need it."
        )


def warn_of_lost_bias(options: MoEConfig) -> None:
    if trainer_args() is not None and options.bias.in_use and options.score in ("softmax", "topk_softmax"):
        warn_once(
            "With a selection bias under softmax, this job cannot go back to stock Megatron: stock has no such bias, "
            "and would drop it from the checkpoint without a word and route differently."
        )
