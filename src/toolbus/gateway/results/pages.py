"""Pages of a stored result: reading on, searching, and picking fields."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

from msgspec import Raw

from toolbus.gateway.results.document import Document, Parts, child_path, parsed, parts_of, value_at
from toolbus.gateway.results.shape import shape_of
from toolbus.protocol.errors import ToolError, did_you_mean
from toolbus.protocol.json import JsonObject, encode
from toolbus.protocol.unparsed import is_object

_HOW_TO_READ = (
    "from its `next` offset. `search` keeps the items or lines that have a text. "
    "`fields` picks fields, such as user.name. `path` is a JSON Pointer."
)
READ_RESULT: JsonObject = {
    "name": "read_result",
    "description": f"Read on in a large result, {_HOW_TO_READ}",
    "inputSchema": {
        "type": "object",
        "properties": {
            "handle": {"type": "string", "maxLength": 100},
            "offset": {"type": "integer", "minimum": 0},
            "limit": {"type": "integer", "minimum": 1},
            "search": {"type": "string", "maxLength": 1000},
            "fields": {"type": "array", "items": {"type": "string"}, "maxItems": 100},
            "path": {"type": "string", "maxLength": 1000},
        },
        "required": ["handle"],
        "additionalProperties": False,
    },
    "annotations": {"readOnlyHint": True},
}

_TEXT_PATH = "#text"  # The text that came with the structured content.
_FIRST_PAGE = 4096  # Bytes. It is small, because a model often needs only the shape to ask for the right part.
_MAX_DEPTH = 8  # At which the main part is looked for.
_COUNTERS = 100  # Bytes that are kept free for a page's counters.
_CONTEXT = 120  # Characters on each side of a match in a long line.
_MISSING = object()


@dataclass(frozen=True)
class Query:
    offset: int = 0
    limit: int | None = None
    search: str = ""
    fields: tuple[str, ...] = ()
    path: str | None = None  # None stands for the result's main part.

    @classmethod
    def of_arguments(cls, arguments: JsonObject) -> Self:
        return cls(
            int(arguments.get("offset", 0)),
            int(arguments["limit"]) if "limit" in arguments else None,
            arguments.get("search", ""),
            tuple(arguments.get("fields", ())),
            arguments.get("path"),
        )


def first_page(document: Document, handle: str, limit: int) -> JsonObject:
    size = min(limit, _FIRST_PAGE)
    root = Raw(document.data)
    note = f"This is part of a large result. read_result reads on {_HOW_TO_READ}"
    page = {"handle": handle, "note": note, "bytes": len(root), "shape": shape_of(root, size // 3)}
    if document.text:
        is_short = len(document.text) <= size // 8
        page |= {"summary": parsed(Raw(document.text))} if is_short else {"text_path": _TEXT_PATH}
    path, value, others = _main_part(root)
    if others:
        page["other"] = _fitting(others, size // 5)
    return page | _page(value, path, Query(), size - len(encode(page)))


def read_page(document: Document, query: Query, limit: int) -> JsonObject:
    root = Raw(document.data)
    if query.path is None:
        path, value, _ = _main_part(root)
    elif query.path == _TEXT_PATH and document.text:
        path = _TEXT_PATH
        value = Raw(document.text)
    else:
        path = "" if query.path in ("", "/") else "/" + query.path.removeprefix("/")
        value = value_at(root, path)
    return _page(value, path, query, limit)


def _main_part(root: Raw) -> tuple[str, Raw, dict[str, Raw]]:
    """Find the list or text that makes a result large. Return its path, its value, and the values beside it by path."""
    path = ""
    value = root
    others: dict[str, Raw] = {}
    for _ in range(_MAX_DEPTH):
        members = parts_of(value) if is_object(value) else None
        if not isinstance(members, dict) or not members:
            break
        largest, member = max(members.items(), key=lambda pair: len(pair[1]))
        if len(member) * 2 < len(value):
            break
        others |= {child_path(path, key): each for key, each in members.items() if key != largest}
        path = child_path(path, largest)
        value = member
    return path, value, others


def _fitting(values: dict[str, Raw], size: int) -> JsonObject:
    """Return the small values, such as a count or a cursor. The shape names the others."""
    fitting = {}
    for path, value in values.items():
        cost = len(encode(path)) + len(value) + 2
        if cost <= size:
            size -= cost
            fitting[path] = parsed(value)
    return fitting


def _page(value: Raw, path: str, query: Query, size: int) -> JsonObject:
    page: JsonObject = {"path": path} if path else {}
    size -= len(encode(page)) + _COUNTERS
    parts = parts_of(value)
    if parts is not None:
        return page | _page_of_parts(parts, path, query, size)
    if query.fields:
        raise ToolError("This part of the result is not a list or an object, so it has no fields. Use `search`.")
    scalar = parsed(value)
    text = scalar if isinstance(scalar, str) else bytes(value).decode()
    return page | (_matching_lines(text, query, size) if query.search else _page_of_text(text, query, size))


def _position(offset: int, count: int, total: int) -> JsonObject:
    position = {"total": total, "offset": offset}
    return position | {"next": offset + count} if offset + count < total else position


def _take(items: Iterable[Any], query: Query, size: int) -> list[Any]:
    """Return the items that fit. There is always one, so that reading on makes progress."""
    taken: list[Any] = []
    for item in items:
        size -= len(encode(item)) + 1
        if taken and (size < 0 or len(taken) == query.limit):
            break
        taken.append(item)
    return taken


def _page_of_parts(parts: Parts, path: str, query: Query, size: int) -> JsonObject:
    """An object is read like a list of its members. `offset` and `total` count the parts that match the search."""
    is_list = isinstance(parts, list)
    keys: Sequence[Any] = range(len(parts)) if is_list else list(parts)
    if query.fields and isinstance(parts, dict) and _names_members(query.fields, parts):
        keys = [key for key in keys if key in query.fields]
        fields: tuple[str, ...] = ()
    else:
        fields = query.fields
        _require_fields(fields, parts if isinstance(parts, list) else list(parts.values()))
    if query.search:
        # Both sides are written by the same encoder, so an escape in the stored text hides no match.
        wanted = encode(query.search).decode()[1:-1].casefold()
        keys = [key for key in keys if wanted in _searchable(parts[key], "" if is_list else key)]
    shown = ((key, _shown(parts[key], child_path(path, key), fields, size)) for key in keys[query.offset :])
    if is_list:
        items: Any = _take((value for _, value in shown), query, size)
    else:
        items = dict(_take(shown, query, size))
    return _position(query.offset, len(items), len(keys)) | {"items": items}


def _names_members(fields: tuple[str, ...], members: dict[str, Raw]) -> bool:
    return all(field in members for field in fields)


def _searchable(value: Raw, key: str) -> str:
    text = bytes(value)
    if b"\\" in text:
        text = encode(parsed(value))
    return f"{key}\n{text.decode()}".casefold()


def _require_fields(fields: tuple[str, ...], values: list[Raw]) -> None:
    """A misspelled field would look like one that is empty in every item."""
    missing = list(fields)
    for value in values:
        if not missing:
            return
        item = parsed(value)
        missing = [field for field in missing if _field(item, field) is _MISSING]
    if missing and values:
        first = parts_of(values[0])
        hint = did_you_mean(missing[0], islice(first, 1000)) if isinstance(first, dict) else ""
        raise ToolError(f"No item has the field {missing[0][:200]!r}.{hint}")


def _field(item: Any, name: str) -> Any:
    """`user.name` is a field of a field. In a list, it is that field of each item."""
    if isinstance(item, list):
        found = [value for each in item if (value := _field(each, name)) is not _MISSING]
        return found or _MISSING
    if not isinstance(item, dict):
        return _MISSING
    if name in item:
        return item[name]
    first, _, rest = name.partition(".")
    return _field(item[first], rest) if first in item else _MISSING


def _shown(value: Raw, path: str, fields: tuple[str, ...], size: int) -> Any:
    """Return an item, or its path if it is larger than a page."""
    if fields:
        item = parsed(value)
        picked = {name: _field(item, name) for name in fields}
        value = Raw(encode({name: each for name, each in picked.items() if each is not _MISSING}))
    if len(value) + len(path) > size:
        return {"too_large": len(value), "path": path}
    return parsed(value)


def _page_of_text(text: str, query: Query, size: int) -> JsonObject:
    """`offset`, `limit` and `total` count characters."""
    size = max(size, 20)
    part = text[query.offset : query.offset + min(size, query.limit or size)]
    while (length := len(encode(part))) > size:
        part = part[: len(part) * size // length]
    is_cut = query.offset + len(part) < len(text)
    last_line = part.rfind("\n") + 1
    if is_cut and query.limit is None and last_line > len(part) // 2:
        part = part[:last_line]
    return _position(query.offset, len(part), len(text)) | {"text": part}


def _matching_lines(text: str, query: Query, size: int) -> JsonObject:
    """Each match has the offset `at` which its text starts, so that a model can read around it."""
    total = sum(1 for _ in _matches(text, query.search))
    spans = islice(_matches(text, query.search), min(query.offset, total), None)
    items = _take(({"at": start, "text": text[start:end]} for start, end in spans), query, size)
    return _position(query.offset, len(items), total) | {"items": items}


def _matches(text: str, search: str) -> Iterator[tuple[int, int]]:
    pattern = re.compile(re.escape(search), re.IGNORECASE)
    end = 0
    while found := pattern.search(text, end):
        earliest = max(found.start() - _CONTEXT, 0)
        start = max(text.rfind("\n", earliest, found.start()) + 1, earliest)
        end = text.find("\n", found.end(), found.end() + _CONTEXT)
        if end < 0:
            end = found.end() + _CONTEXT
        yield start, end
        if text[end : end + 1] != "\n":  # A match that the cut has split must still be found.
            end = max(found.end(), end - len(search) + 1)
