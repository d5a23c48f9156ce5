"""`python -m moe_plugin_recipes`, which is how torchrun starts the command."""

import sys

from moe_plugin_recipes.cli import main

if __name__ == "__main__":
    sys.exit(main())
