"""Our MoE layer in Megatron-Core models."""

from moe_plugin.megatron.adoption.translate import config_from_megatron
from moe_plugin.megatron.compat.cpu import run_on_cpu
from moe_plugin.megatron.compat.engine import repair_missing_engine
from moe_plugin.megatron.installation import install
from moe_plugin.megatron.monitor.watch import RoutingWatch
from moe_plugin.megatron.training.prepass import with_prepass

__all__ = ["RoutingWatch", "config_from_megatron", "install", "run_on_cpu", "with_prepass"]

repair_missing_engine()
