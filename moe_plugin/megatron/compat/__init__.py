"""Differences between Megatron-Core's versions, and every patch of it and private call into it."""
