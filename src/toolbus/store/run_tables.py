"""Moved to `tables.py`."""

from toolbus.store.tables import lessons, reputations, run_records, runs

__all__ = ["lessons", "reputations", "run_records", "runs"]
