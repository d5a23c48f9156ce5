"""Our router, dispatchers and experts behind Megatron's module interfaces."""
