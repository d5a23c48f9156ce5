"""`moe-plugin convert`: imports of Hugging Face models, and the names and formats that `export` shares."""

from moe_plugin_recipes.convert.arguments import add_convert

__all__ = ["add_convert"]
