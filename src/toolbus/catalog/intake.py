"""Turning a server's lists into entries. Clients refuse a whole list over one malformed item, so none gets in."""

from collections import Counter
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from toolbus.catalog.entry import Entry
from toolbus.connections.settings import ServerSettings
from toolbus.protocol.revisions import PROMPT, TOOL, Kind
from toolbus.protocol.schema import Schema
from toolbus.protocol.wire import Json

_TEXT, _FLAG = {"type": "string"}, {"type": "boolean"}


def _object(*required: str, **properties: Json) -> Json:
    return {"type": "object", "required": list(required), "properties": properties}


def _list(items: Json) -> Json:
    return {"type": "array", "items": items}


_HINTS = dict.fromkeys(("readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint"), _FLAG)
_SCHEMA = _object(properties=_object(), required=_list(_TEXT))
# An optional field that does not fit is dropped, and the item is kept.
_OPTIONAL = {
    **dict.fromkeys(("title", "description", "mimeType"), _TEXT),
    "annotations": _object(title=_TEXT, audience=_list(_TEXT), priority={"type": "number"}, **_HINTS),
    "icons": _list(_object("src", src=_TEXT)),
    "arguments": _list(_object("name", name=_TEXT, description=_TEXT, required=_FLAG)),
    "outputSchema": _SCHEMA,
    "execution": _object(),
    "size": {"type": "integer"},
    "_meta": _object(),
}
_INPUT = _SCHEMA | {"properties": _SCHEMA["properties"] | {"type": {"const": "object"}}}


@cache
def _shape(field: str) -> Schema:
    return Schema(_INPUT if field == "inputSchema" else _OPTIONAL[field])


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(each) for each in value]
    return {name: each for name, each in value.items() if each is not None} if isinstance(value, dict) else value


def _mended(kind: Kind, item: Any) -> Json:
    """Raises `ValueError` if it cannot be served."""
    if not isinstance(item, dict) or not isinstance(item.get(kind.key), str) or not item[kind.key]:
        raise ValueError(f"a {kind.noun} has no {kind.key}")
    mended = dict(item)
    for field in item.keys() & _OPTIONAL.keys():
        if not _shape(field).accepts(item[field]):
            mended[field] = _without_nulls(item[field])
            if not _shape(field).accepts(mended[field]):
                del mended[field]
    if kind is TOOL:
        schema = item.get("inputSchema") or {}
        if not _shape("inputSchema").accepts(schema) and not _shape("inputSchema").accepts(
            schema := _without_nulls(schema)
        ):
            raise ValueError(f"the tool {item['name']!r} has an inputSchema that is not an object's")
        mended["inputSchema"] = schema if "type" in schema else {"type": "object", **schema}
    elif not isinstance(item.get("name"), str):
        mended["name"] = item[kind.key]
    return mended


def definitions(kind: Kind, items: list[Any]) -> tuple[list[Json], list[str]]:
    """The items that can be served, each once, and why the others cannot."""
    usable: dict[str, Json] = {}
    problems = []
    for item in items:
        try:
            mended = _mended(kind, item)
            usable.setdefault(mended[kind.key], mended)
        except ValueError as error:
            problems.append(str(error)[:300])
    return list(usable.values()), problems


def entries(server: str, settings: ServerSettings, kind: Kind, items: list[Json]) -> list[Entry]:
    if kind is TOOL:
        items = [item for item in items if _fits(item, settings.include) and not _fits(item, settings.exclude)]
    # A resource's name need not be unique; those that share one go by their URIs.
    names = Counter(item["name"] for item in items)
    ids = (item["name" if kind in (TOOL, PROMPT) or names[item["name"]] == 1 else kind.key] for item in items)
    return [Entry(kind, server, f"{server}:{id}", item, settings) for id, item in zip(ids, items, strict=True)]


def _fits(tool: Json, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(tool["name"], pattern) for pattern in patterns)
