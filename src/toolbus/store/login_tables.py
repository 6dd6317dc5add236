"""Moved to `tables.py`."""

from toolbus.store.tables import logins

__all__ = ["logins"]
