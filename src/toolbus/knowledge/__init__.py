"""The knowledge server."""
