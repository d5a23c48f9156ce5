"""Our own flag, `--plugin KEY=VALUE ...`. It is checked before PyTorch loads."""

import argparse
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from omegaconf import OmegaConf

from moe_plugin import ConfigError, MoEConfig
from moe_plugin.config.fields import Options, build
from moe_plugin.diagnostics.options import Monitoring
from moe_plugin.errors import nearest
from moe_plugin_recipes.arguments import add_import, import_modules
from moe_plugin_recipes.loading import apply_override


@dataclass(frozen=True)
class Monitor(Monitoring):
    """The routing monitor of a launched job. Its metrics also go to the job's TensorBoard and W&B.

    Attributes:
        enabled: By default the monitor runs wherever it can count.
        folder: Where its files go, for `moe-plugin report`. By default `routing` in `--save`, or else in
            `--tensorboard-dir`.
        checkpoint: At the first alarm of each kind, save `alarm-step-N` in that folder, for `--load`.
        stop: At an alarm, finish the step, save under `--save` unless scores were not finite, and exit with status 0.
    """

    enabled: bool | None = None
    folder: str | None = None
    checkpoint: bool = False
    stop: bool = False

    def check(self) -> None:
        super().check()
        for name in ("checkpoint", "stop"):
            self.require(name, self.enabled is not False or not getattr(self, name), "needs monitor.enabled=true.")

    @property
    def asked_for(self) -> bool:
        return self.enabled is not False and self != Monitor()

    @property
    def monitoring(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(Monitoring)}


@dataclass(frozen=True)
class Settings(Options):
    """What follows `--plugin`.

    Attributes:
        step: How much the plugin takes over; `auto` is as much as the job allows. `watch`, `balance` or `route` gives
            that step and no more, or an error. `compute` gives our experts or our dispatcher, or an error.
        router: Whose router selects the experts.
        moe: Changes to the `MoEConfig` that the job's flags give: any `moe` key of a recipe, apart from the layer's
            shape. `moe.capacity.max_tokens` is derived from the job.
        check_checkpoint: `false` loads weights that were trained with another score or merge.
        dry_run: Print what would be taken over, and stop.
    """

    step: Literal["auto", "watch", "balance", "route", "compute"] = "auto"
    router: Literal["auto", "ours", "megatron"] = "auto"
    moe: dict[str, Any] = field(default_factory=dict)
    monitor: Monitor = field(default_factory=Monitor)
    check_checkpoint: bool = True
    dry_run: bool = False

    def check(self) -> None:
        known = [each.name for each in dataclasses.fields(MoEConfig)]
        for key in self.moe.keys() - known:
            raise ConfigError(f"moe.{key} is not a setting. {nearest(str(key), known)}")


def add_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("moe-plugin")
    group.add_argument(
        "--plugin",
        metavar="KEY=VALUE",
        nargs="+",
        action="extend",
        default=[],
        help="step=auto|watch|balance|route|compute; router=auto|ours|megatron; a recipe's moe.* and monitor.* keys, "
        "such as moe.dispatcher=alltoall; monitor.folder=DIR; check_checkpoint=false; dry_run=true",
    )
    add_import(parser)
    return parser


def split_flags(flags: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our flags, and the words that are left for Megatron."""
    try:
        parser = add_flags(argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False))
        return parser.parse_known_args(flags)
    except argparse.ArgumentError as error:
        raise ConfigError(f"{error}; write, for example, --plugin step=route.") from None


def read_settings(flags: Sequence[str]) -> Settings:
    ours, _ = split_flags(flags)
    import_modules(ours)
    tree = OmegaConf.create()
    for override in ours.plugin:
        key, _, text = override.partition("=")
        if key == "monitor.folder" and text:
            OmegaConf.update(tree, key, text)  # A folder such as 007 stays text.
        else:
            apply_override(tree, override)
    return build(Settings, cast(dict[str, Any], OmegaConf.to_container(tree)))
