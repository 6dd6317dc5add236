"""The configuration file: finding, reading, trusting and editing it, whether it is ours or a client's."""

from toolbus.app.config.clients import client_files, find
from toolbus.app.config.consent import commands_of, is_trusted, trust
from toolbus.app.config.editing import add_server, remove_server
from toolbus.app.config.importing import import_file
from toolbus.app.config.itself import without_self
from toolbus.app.config.loading import load, parse

__all__ = [
    "add_server",
    "client_files",
    "commands_of",
    "find",
    "import_file",
    "is_trusted",
    "load",
    "parse",
    "remove_server",
    "trust",
    "without_self",
]
