"""Finding the few tools that suit a request."""

from toolbus.catalog.search.index import ToolIndex

__all__ = ["ToolIndex"]
