"""What `serve --stdio` answered to discovery and list requests, saved so that its next start can answer at once.

A result is saved with a digest of all that the node made it from: the version of toolbus, the settings (and so the
roles and views), the lock file, and the stored listings and changes. It is used only while that digest is the same.
"""

import hashlib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from toolbus._version import TOOLBUS_VERSION
from toolbus.config.settings import Config
from toolbus.protocol.endpoint import RequestContext
from toolbus.protocol.errors import UsageError
from toolbus.protocol.json import JsonObject, canonical, decode, encode
from toolbus.store.listing_rows import ListingRows, read_listing_rows
from toolbus.text.saving import save

FOLDER = "lists"
_MAX_FILES = 100


class SavedLists:
    """Create it before the node opens. Its methods block."""

    def __init__(self, config: Config, state_folder: Path, search: bool) -> None:
        self._state_folder = state_folder
        self._search = search
        self._configuration = _configuration_digest(config)
        self.is_enabled = self._configuration is not None
        rows = read_listing_rows(state_folder) if self.is_enabled else None
        self._sources = self._sources_digest(config, rows) if rows else None

    def file(self, method: str, ctx: RequestContext) -> Path:
        """Each kind of client has its own file, because a list depends on who asks for it."""
        asker = [self._search, ctx.caller.view, ctx.client, ctx.capabilities]
        return self._state_folder / FOLDER / hashlib.sha256(canonical([method, *asker])).hexdigest()

    def read(self, file: Path) -> JsonObject | None:
        if self._sources is not None:
            with suppress(OSError, ValueError, LookupError, TypeError):
                saved = decode(file.read_bytes())
                if saved["sources"] == self._sources:
                    return dict(saved["result"])
        return None

    def write(self, file: Path, result: JsonObject, config: Config, rows: ListingRows) -> None:
        """Save a result that a node made from this configuration and these rows."""
        sources = self._sources_digest(config, rows)
        if sources is None or _configuration_digest(config) != self._configuration:
            return
        with suppress(OSError, UsageError):  # Without the file, the next start is only slower.
            save(file, encode({"sources": sources, "result": result}), private=True)
            oldest_first = sorted(file.parent.iterdir(), key=lambda each: each.stat().st_mtime)
            for old in oldest_first[:-_MAX_FILES]:
                old.unlink()

    def _sources_digest(self, config: Config, rows: ListingRows) -> str | None:
        """Return None if a server must be started to read its listing."""
        sources: list[object] = [self._configuration]
        for name, server in config.settings.servers.items():
            fingerprint, listing = rows.listings.get(name, (None, None))
            if fingerprint != server.fingerprint():
                return None
            sources.append([fingerprint, listing, rows.changes.get(name)])
        return _digest(sources)


def _configuration_digest(config: Config) -> str | None:
    """Return None if a node's first lists also depend on code or on other nodes."""
    settings = config.settings
    if config.path is None or settings.agents or settings.cluster or settings.middleware:
        return None
    if any(server.provider.in_process for server in settings.servers.values()):
        return None
    lock = config.lock_file
    try:
        locked = lock.read_bytes() if lock and (lock.exists() or lock.is_symlink()) else None
    except OSError:
        return None
    return _digest([TOOLBUS_VERSION, asdict(settings), locked])


def _digest(values: list[object]) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()
