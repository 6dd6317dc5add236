"""The capability market."""
