"""The device server."""
