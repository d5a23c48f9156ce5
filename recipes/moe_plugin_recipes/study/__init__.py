"""`moe-plugin study`: small experiments on the plugin's own layer. Each study's module has `run(settings)`."""
