"""Balancing inside Megatron's schedule: the end of a step, the routing prepass and loss logging."""
