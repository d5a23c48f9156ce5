"""`moe-plugin eval`: the held-out loss and the routing of stored weights."""

from moe_plugin_recipes.evaluation.arguments import add_eval

__all__ = ["add_eval"]
