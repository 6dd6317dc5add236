"""Moved to `tables.py`."""

from toolbus.store.tables import tool_changes, tool_lists

__all__ = ["tool_changes", "tool_lists"]
