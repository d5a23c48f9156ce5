"""Triton operations."""
