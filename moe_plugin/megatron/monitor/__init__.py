"""Routing diagnostics for Megatron models."""
