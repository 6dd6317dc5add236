"""Seeing what a node does: logs, spans, metrics, and the operations that the console is drawn from."""

from toolbus.app.observing.wiring import Observing

__all__ = ["Observing"]
