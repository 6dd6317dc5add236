"""Agents on the bus, and their runs."""

from collections.abc import Mapping

from toolbus.app.part import Part
from toolbus.protocol.endpoint import Caller


class Agents(Part):
    async def boost(self, caller: Caller, query: str) -> Mapping[str, float]:
        """What history says for each tool, for this caller's request."""
        return {}
