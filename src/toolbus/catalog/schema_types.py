"""Which JSON types a schema allows for a value, through its references and unions."""

from typing import Any

from toolbus.protocol.json import JsonObject

_MAX_BRANCHES = 200
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}


def json_type(value: Any) -> str:
    """Return JSON Schema's name for the type of a parsed value."""
    return _JSON_TYPES.get(type(value), "number")


def branches_of(schemas: list[Any], root: JsonObject) -> list[JsonObject]:
    """Return these schemas, and all that they refer to or combine."""
    found: dict[int, JsonObject] = {}
    waiting = schemas[::-1]
    while waiting and len(found) < _MAX_BRANCHES:
        schema = waiting.pop()
        if not isinstance(schema, dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        inner = [branch for keyword in _COMBINATORS for branch in _list_at(schema, keyword)[:_MAX_BRANCHES]]
        waiting += [_referenced(schema, root), *inner[::-1]]
    return list(found.values())


def types_of(branches: list[JsonObject]) -> set[str]:
    """Return the types that any of the branches names, or that one of their listed values has."""
    types: set[str] = set()
    for branch in branches:
        declared = _list_at(branch, "type") or [branch.get("type")]
        types.update(name for name in declared if isinstance(name, str))
        types.update(map(json_type, _list_at(branch, "enum")[:_MAX_BRANCHES]))
        if "const" in branch:
            types.add(json_type(branch["const"]))
    return types


def _list_at(schema: JsonObject, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _referenced(schema: JsonObject, root: JsonObject) -> Any:
    reference = schema.get("$ref")
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target
