"""The capability market."""

from toolbus.app.part import Part


class Market(Part):
    pass
