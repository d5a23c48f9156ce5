"""Dispatchers move kept routes to the ranks that own their experts, and the results back."""

from moe_plugin.dispatch.admission import KeptRoutes
from moe_plugin.dispatch.protocol import Dispatcher, DispatchSetup, Transfer, Work

__all__ = ["DispatchSetup", "Dispatcher", "KeptRoutes", "Transfer", "Work"]
