"""Load-balancing losses, the selection bias, and the step that drives both."""
