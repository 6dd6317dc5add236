"""Seeing what a node does: logs, spans, metrics and traces."""
