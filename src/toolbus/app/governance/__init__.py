"""Who may do what: identity, grants, approvals, limits and the audit."""

from toolbus.app.governance.wiring import Governance
from toolbus.policy.grants import CLIENT

__all__ = ["CLIENT", "Governance"]
