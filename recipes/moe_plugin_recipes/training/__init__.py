"""`moe-plugin train`: a recipe → a Megatron model under a Lightning Trainer."""
