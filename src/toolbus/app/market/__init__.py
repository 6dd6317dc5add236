"""The capability market."""

from toolbus.app.market.wiring import Market

__all__ = ["Market"]
