"""`moe-plugin plan`. Shape letters are those of docs/concepts.md, with F for its I."""

from moe_plugin_recipes.plan.arguments import add_plan

__all__ = ["add_plan"]
