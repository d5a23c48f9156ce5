"""Recipes, their data and the `moe-plugin` command."""
