"""What we add to Megatron's distributed checkpoints, and how they are written."""
