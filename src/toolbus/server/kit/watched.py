"""A file that adds tools to a running server, hides things and sets the log level. A bad edit changes nothing."""

import asyncio
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from toolbus.protocol.errors import UsageError, did_you_mean
from toolbus.protocol.revisions import TOOL
from toolbus.protocol.wire import Json
from toolbus.server.kit.items import Tool
from toolbus.server.kit.lifespan import Jobs
from toolbus.server.kit.registry import Registry
from toolbus.telemetry.logs import fields, log, set_level
from toolbus.text import documents

INTERVAL = 0.5  # Seconds between looks. Polling needs no compiled library, and survives an editor's rename.
_KEYS = {"tools": dict, "disabled": list, "log_level": str}


class WatchedFile:
    def __init__(self, registry: Registry, path: str | os.PathLike[str]) -> None:
        self._registry, self._path = registry, Path(path).expanduser().absolute()
        self._tools: Json = {}  # As the file last had them.
        self._hidden: list[str] = []

    async def following(self) -> AsyncIterator[None]:
        seen = self._stamp()
        self._load()
        jobs = Jobs()
        jobs.start([lambda: self._follow(seen)])
        try:
            yield
        finally:
            await jobs.stop()

    def _stamp(self) -> object:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size, status.st_ino

    async def _follow(self, loaded: object) -> None:
        before = loaded
        while True:
            await asyncio.sleep(INTERVAL)
            now = self._stamp()
            if now != loaded and now == before:  # Unchanged for one look, so not caught half-written.
                loaded = now
                try:
                    self._load()
                    log.info("reloaded", extra=fields(file=self._path))
                except UsageError as error:
                    log.warning("What was loaded before stays in force. %s", error)
            before = now

    def _load(self) -> None:
        data = _read(self._path)
        try:
            self._apply(_checked(data))
        except (ValueError, TypeError, UsageError) as error:
            raise UsageError(f"{self._path}: {error}") from None

    def _apply(self, settings: Json) -> None:
        registry, tools, disabled = self._registry, settings.get("tools", {}), settings.get("disabled", [])
        fresh = [self._tool(name, entry) for name, entry in tools.items() if entry != self._tools.get(name)]
        stale = [name for name, entry in self._tools.items() if entry != tools.get(name)]
        for name in disabled:
            if name not in tools and name not in stale:
                registry._named(name)
        if "log_level" in settings:
            set_level(settings["log_level"])
        # Nothing can fail from here on.
        for name in stale:
            registry._items[TOOL].pop(name, None)
            registry.changed(TOOL)
        for tool in fresh:
            registry._add(tool)
        registry.enable(*(name for name in self._hidden if name in registry and name not in disabled))
        registry.disable(*(name for name in disabled if name in registry))
        self._tools, self._hidden = tools, disabled

    def _tool(self, name: str, entry: Any) -> Tool:
        if not isinstance(entry, dict) or ":" not in str(entry.get("function")):
            raise UsageError(f"the tool {name!r} needs `function: module:function`")
        if name in self._registry._items[TOOL] and name not in self._tools:
            raise UsageError(f"the server's code already has a tool {name!r}")
        options = {key: value for key, value in entry.items() if key != "function"}
        return Tool(entry["function"], self._registry._defaults | options | {"name": name})


def _read(path: Path) -> Any:
    try:
        data = documents.plain(documents.read(path))
    except ImportError:
        raise UsageError(f"{path}: YAML needs the ruamel.yaml package. Install it, or write the file as JSON") from None
    return data or {} if path.suffix.lower() in (".yaml", ".yml") else data  # Only YAML may be left empty.


def _checked(settings: Any) -> Json:
    if not isinstance(settings, dict):
        raise UsageError(f"expected a mapping with any of {', '.join(_KEYS)}")
    for key, value in settings.items():
        if key not in _KEYS:
            raise UsageError(f"there is no key {key!r}.{did_you_mean(str(key), _KEYS)}")
        if value is not None and not isinstance(value, _KEYS[key]):
            raise UsageError(f"{key} must be a {_KEYS[key].__name__}")
    return {key: value for key, value in settings.items() if value is not None}
