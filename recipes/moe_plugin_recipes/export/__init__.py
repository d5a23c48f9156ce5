"""`moe-plugin convert export`. It reads runs, and so stands above `training`, which builds on `convert`'s imports."""

from moe_plugin_recipes.export.arguments import add_export

__all__ = ["add_export"]
