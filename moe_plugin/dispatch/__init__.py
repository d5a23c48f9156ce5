"""Dispatchers move kept routes to the ranks that own their experts, and the results back."""

from moe_plugin.dispatch.admission import KeptRoutes
from moe_plugin.dispatch.capacity import Budget, CapacityPolicy
from moe_plugin.dispatch.loan_plan import LoanPlan
from moe_plugin.dispatch.protocol import Borrowed, Dispatcher, DispatchSetup, Transfer, Work

__all__ = [
    "Borrowed",
    "Budget",
    "CapacityPolicy",
    "DispatchSetup",
    "Dispatcher",
    "KeptRoutes",
    "LoanPlan",
    "Transfer",
    "Work",
]
