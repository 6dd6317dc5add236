"""Logs, traces and metrics of a node."""

from toolbus.app.part import Part


class Observing(Part):
    pass
