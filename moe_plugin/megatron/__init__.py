"""Our MoE layer in Megatron-Core models."""

from moe_plugin.megatron.cpu import run_on_cpu
from moe_plugin.megatron.prepass import with_prepass
from moe_plugin.megatron.spec import install
from moe_plugin.megatron.translate import config_from_megatron
from moe_plugin.megatron.watch import RoutingWatch

__all__ = ["RoutingWatch", "config_from_megatron", "install", "run_on_cpu", "with_prepass"]
