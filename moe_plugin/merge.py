"""Release 0.1 kept `Scales` here, and its pickles, such as a checkpoint's hyperparameters, name this module."""

from moe_plugin.config.merge import Scales

__all__ = ["Scales"]
