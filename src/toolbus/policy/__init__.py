"""Identity, grants, approvals, limits and audit."""
