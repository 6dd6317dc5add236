"""A node among others: discovery, forwarding and federation."""

from toolbus.app.cluster.wiring import Cluster

__all__ = ["Cluster"]
