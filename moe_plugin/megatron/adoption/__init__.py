"""Translates a job's settings to our options, and decides which of our parts can honour them."""
