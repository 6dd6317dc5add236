"""The configuration file: finding, reading, trusting and editing it, whether it is ours or a client's."""

from toolbus.app.config.clients import client_files, find
from toolbus.app.config.itself import without_self
from toolbus.app.config.loading import load, parse

__all__ = ["client_files", "find", "load", "parse", "without_self"]
