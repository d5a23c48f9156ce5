"""`moe-plugin tune`: measures the candidates for each of the experts' matrix products, and stores the winners."""

from moe_plugin_recipes.tune.arguments import add_tune

__all__ = ["add_tune"]
