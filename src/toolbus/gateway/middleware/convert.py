"""Conversion of loosely typed arguments, such as "1" for a number or JSON text for an object.

Models and clients send these, and many servers accept them. They are converted before roles and approvals see them,
so what is checked is what the server gets. Only a value of a type that the schema does not allow is changed.
"""

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from types import NoneType
from typing import Any

from toolbus.catalog.entry import entry_of
from toolbus.catalog.schema_types import branches_of, json_type, types_of
from toolbus.protocol.endpoint import Handler, Request, RequestContext
from toolbus.protocol.json import JsonObject, decode
from toolbus.protocol.revisions import TOOLS_CALL

# Limits for one call. Values beyond them stay as they are, and validation then names them.
_MAX_STEPS = 50_000  # A step is one value, or one branch of a schema.
_MAX_TEXT = 2**20  # Characters of JSON text.
_MAX_DEPTH = 64

_TRUE_WORDS = ("true", "t", "yes", "y", "on", "1")
_FALSE_WORDS = ("false", "f", "no", "n", "off", "0")
_BOOLEANS = dict.fromkeys(_TRUE_WORDS, True) | dict.fromkeys(_FALSE_WORDS, False)
_INTEGER = re.compile(r"([+-]?[0-9](?:_?[0-9]){0,99})(\.0*)?")
_DECIMAL = re.compile(r"[+-]?([0-9]{1,100}(\.[0-9]{0,100})?|\.[0-9]{1,100})([eE][+-]?[0-9]{1,2})?")
_NUMERIC = {"integer", "number"}
_SCALAR_TYPES: dict[str, list[type]] = {
    "string": [str],
    "integer": [int],
    "number": [int, float],
    "boolean": [bool],
    "null": [NoneType],
}


def convert(request: Request, ctx: RequestContext, call_next: Handler) -> Awaitable[JsonObject]:
    arguments = request.params.get("arguments")
    if request.method != TOOLS_CALL or type(arguments) is not dict:
        return call_next(request, ctx)
    entry = entry_of(request)
    if entry.schema and entry.schema.accepts_at_once(arguments):
        request.valid_arguments = arguments
        return call_next(request, ctx)
    converted = converted_arguments(arguments, entry.lenient_schema)
    return call_next(replace(request, params=request.params | {"arguments": converted}), ctx)


def converted_arguments(arguments: JsonObject, schema: JsonObject) -> JsonObject:
    conversion = _Conversion(schema)
    converted: JsonObject = conversion.convert(arguments, conversion.allowed_by([schema]), depth=0)
    return converted


class _Allowed:
    """What some schemas allow for one value."""

    def __init__(self, branches: list[JsonObject]) -> None:
        self.branches = branches
        self.types = types_of(branches)
        self.is_anything = not branches or any(not branch.keys() - {"title", "description"} for branch in branches)
        self.leading_items = max((len(_leading_items(branch)) for branch in branches), default=0)
        # The types of the values that need no conversion, and have no parts that may need one.
        self.final_types = {kind for name in self.types or _SCALAR_TYPES for kind in _SCALAR_TYPES.get(name, ())}
        self.parts: dict[str | int, _Allowed] = {}  # By the name of a member, or the index of an item.


class _Conversion:
    """The conversion of one call's arguments."""

    def __init__(self, root: JsonObject) -> None:
        self._root = root
        self._steps_left = _MAX_STEPS
        self._text_left = _MAX_TEXT
        self._known: dict[tuple[int, ...], _Allowed] = {}  # By the schemas' ids.

    def allowed_by(self, schemas: list[Any]) -> _Allowed:
        key = tuple(map(id, schemas))
        if key not in self._known:
            self._known[key] = _Allowed(branches_of(schemas, self._root))
            self._steps_left -= 5 * len(self._known[key].branches)
        return self._known[key]

    def _allowed_for_part(self, whole: _Allowed, key: str | int, schema_of: Callable[..., Any]) -> _Allowed:
        schemas = [schema_of(branch, key) for branch in whole.branches]
        self._steps_left -= len(schemas)
        whole.parts[key] = self.allowed_by(schemas)
        return whole.parts[key]

    def convert(self, value: Any, allowed: _Allowed, depth: int) -> Any:
        if allowed.is_anything or depth > _MAX_DEPTH:
            return value
        if allowed.types and not _is_allowed(value, allowed.types):
            value = self._converted(value, allowed.types)
        if type(value) is dict:
            return self._convert_members(value, allowed, depth)
        if type(value) is list:
            return self._convert_items(value, allowed, depth)
        return value

    def _convert_members(self, members: JsonObject, whole: _Allowed, depth: int) -> JsonObject:
        converted = dict(members)
        for name, value in members.items():
            self._steps_left -= 1
            if self._steps_left <= 0:
                break
            allowed = whole.parts.get(name) or self._allowed_for_part(whole, name, _schema_of_member)
            if type(value) not in allowed.final_types:
                converted[name] = self.convert(value, allowed, depth + 1)
        return converted

    def _convert_items(self, items: list[Any], whole: _Allowed, depth: int) -> list[Any]:
        converted = list(items)
        for index, value in enumerate(items):
            self._steps_left -= 1
            if self._steps_left <= 0:
                break
            key = min(index, whole.leading_items)  # All the items after the leading ones have the same schemas.
            allowed = whole.parts.get(key) or self._allowed_for_part(whole, key, _schema_of_item)
            if type(value) not in allowed.final_types:
                converted[index] = self.convert(value, allowed, depth + 1)
        return converted

    def _converted(self, value: Any, types: set[str]) -> Any:
        """Return the same value in one of these types, or unchanged if it has no such form."""
        if type(value) in (int, float) and value in (0, 1) and "boolean" in types:
            return bool(value)
        if type(value) is bool and types & _NUMERIC:
            return int(value)
        if type(value) is not str or len(value) > self._text_left:
            return value
        self._text_left -= len(value)
        text = value.strip()
        integer = _INTEGER.fullmatch(text)
        if integer and types & _NUMERIC:
            return int(integer[1])
        if "number" in types and _DECIMAL.fullmatch(text):
            return float(text)
        if "boolean" in types and text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        try:
            parsed = decode(text.encode())
        except ValueError:
            return value
        return parsed if _is_allowed(parsed, types) else value


def _is_allowed(value: Any, types: set[str]) -> bool:
    kind = json_type(value)
    return kind in types or (kind == "integer" and "number" in types)


def _schema_of_member(branch: JsonObject, name: str) -> Any:
    properties = branch.get("properties")
    if isinstance(properties, dict) and name in properties:
        return properties[name]
    return None if "patternProperties" in branch else branch.get("additionalProperties")


def _schema_of_item(branch: JsonObject, index: int) -> Any:
    leading = _leading_items(branch)
    return leading[index] if index < len(leading) else branch.get("items")


def _leading_items(branch: JsonObject) -> list[Any]:
    items = branch.get("items")
    leading = items if isinstance(items, list) else branch.get("prefixItems")  # Draft 7 writes a tuple under `items`.
    return leading if isinstance(leading, list) else []
