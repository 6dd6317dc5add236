"""The web console: its files, and its sign-in. All that it shows or does goes through the admin API."""

from toolbus.console.mounting import mount

__all__ = ["mount"]
