"""A node among others: discovery, forwarding and federation."""

from toolbus.app.part import Part


class Cluster(Part):
    def database(self) -> str | None:
        """The shared store's address, if there is one."""
        return None
