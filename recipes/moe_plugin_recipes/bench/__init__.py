"""`moe-plugin bench`. Shape letters are those of `moe_plugin.config`."""

from moe_plugin_recipes.bench.arguments import add_bench

__all__ = ["add_bench"]
