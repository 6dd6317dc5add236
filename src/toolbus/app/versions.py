"""Tool versions and the lock file."""

from toolbus.app.part import Part


class Versions(Part):
    pass
