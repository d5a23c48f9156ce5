"""`moe-plugin report`. Axes are those of `moe_plugin.diagnostics.files`, and P counts a curve's points."""

from moe_plugin_recipes.report.arguments import add_report

__all__ = ["add_report"]
