"""`moe-plugin convert`: Hugging Face models in and out."""

from moe_plugin_recipes.convert.arguments import add_convert

__all__ = ["add_convert"]
