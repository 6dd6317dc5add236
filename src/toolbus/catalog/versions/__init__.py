"""Tool versions: grading a change to a definition, keeping the history of changes, and the lock file."""
