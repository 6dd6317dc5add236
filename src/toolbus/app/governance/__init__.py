"""Who may do what: identity, grants, approvals, limits and the audit."""
