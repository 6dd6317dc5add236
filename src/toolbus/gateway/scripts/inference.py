"""What is certain about a script's values before it runs, as JSON Schemas. Whatever is not certain is unknown.

Monty's own type checker is not used. It takes 20 ms for each script, and it refuses correct ones: for example, one that
builds its arguments in a variable, or loops over dicts whose values have different types.
"""

import ast
from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any
from weakref import WeakKeyDictionary

from toolbus.catalog.dialects import lenient
from toolbus.catalog.entry import Entry
from toolbus.catalog.schema_types import branches_of, json_type, types_of
from toolbus.gateway.scripts.state import CALL_TOOL
from toolbus.protocol.json import JsonObject

_TYPE_OF_NODE = {
    ast.JoinedStr: "string",
    ast.List: "array",
    ast.Tuple: "array",
    ast.ListComp: "array",
    ast.Dict: "object",
    ast.DictComp: "object",
}
_TYPE_OF_BUILTIN = {"str": "string", "int": "integer", "len": "integer", "float": "number", "sorted": "array"}
_TYPE_KEYWORDS = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
_MAX_ALIASES = 20


@dataclass(frozen=True)
class Type:
    """A part of a schema. `root` is the whole schema, in which references are looked up."""

    schemas: list[Any]
    root: JsonObject

    @cached_property
    def branches(self) -> list[JsonObject]:
        return branches_of(self.schemas, self.root)

    @cached_property
    def names(self) -> set[str]:
        """The JSON types that a value may have. It is empty if the value may have any."""
        is_open = any(not branch.keys() & _TYPE_KEYWORDS for branch in self.branches)
        if is_open or any(True in union for union in self._all("anyOf", list)):
            return set()
        names = types_of(self.branches)
        if names and any(branch.get("nullable") for branch in self.branches):
            names.add("null")
        return names

    @cached_property
    def keys(self) -> list[str]:
        return [key for properties in self._all("properties", dict) for key in properties]

    @property
    def required(self) -> list[str]:
        """The keys that every value has. With a union, that is not known."""
        if any("anyOf" in branch or "oneOf" in branch for branch in self.branches):
            return []
        return [key for keys in self._all("required", list) for key in keys]

    @property
    def is_closed(self) -> bool:
        """Whether a value has no other keys than `keys`."""
        objects = [branch for branch in self.branches if "properties" in branch or branch.get("type") == "object"]
        return bool(objects) and all(
            branch.get("additionalProperties") is False and "patternProperties" not in branch for branch in objects
        )

    @property
    def expects_other_keys(self) -> bool:
        keywords = ("additionalProperties", "patternProperties")
        return any(branch.get(keyword, False) is not False for branch in self.branches for keyword in keywords)

    @cached_property
    def _members(self) -> dict[str, "Type"]:
        tables = self._all("properties", dict)
        return {key: Type([table[key] for table in tables if key in table], self.root) for key in self.keys}

    def member(self, key: str) -> "Type":
        return self._members.get(key, UNKNOWN)

    def item(self) -> "Type":
        is_tuple = any("prefixItems" in branch for branch in self.branches)
        return UNKNOWN if is_tuple else Type(self._all("items", dict), self.root)

    def _all(self, keyword: str, kind: type) -> list[Any]:
        return [branch[keyword] for branch in self.branches if isinstance(branch.get(keyword), kind)]


UNKNOWN = Type([], {})
_arguments_types: WeakKeyDictionary[Entry, Type] = WeakKeyDictionary()


def schema_type(schema: Any) -> Type:
    return Type([schema], schema) if isinstance(schema, dict) else UNKNOWN


@cache
def _named_type(name: str) -> Type:
    return schema_type({"type": name})


def arguments_type(entry: Entry) -> Type:
    """With an override, callers know another schema than the server's."""
    if entry not in _arguments_types:
        schema = lenient(entry.definition["inputSchema"]) if entry.override else entry.lenient_schema
        _arguments_types[entry] = schema_type(schema)
    return _arguments_types[entry]


def text_of(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


class Script:
    """A parsed script. A variable's value is known only if the whole script binds its name once."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.nodes = list(ast.walk(tree))
        self.tools: dict[str, Entry] = {}  # By the name that the script uses. The check fills it in.
        self.bindings = Counter(name for node in self.nodes for name in _bound_names(node))
        self.uses = Counter(
            node.id for node in self.nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        )
        self._values: dict[str, ast.expr] = {}
        self._iterables: dict[str, ast.expr] = {}
        self.stored_keys: set[str | None] = set()  # The keys that the script assigns to. None is a computed key.
        for node in self.nodes:
            if isinstance(node, ast.Assign) and len(node.targets) == 1:
                self._note(self._values, node.targets[0], node.value)
            elif isinstance(node, ast.For | ast.comprehension):
                self._note(self._iterables, node.target, node.iter)
            elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
                self.stored_keys.add(text_of(node.slice))

    def _note(self, table: dict[str, ast.expr], target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Name) and self.bindings[target.id] == 1:
            table[target.id] = value

    def is_call(self, node: ast.AST) -> bool:
        is_named = isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == CALL_TOOL
        return is_named and CALL_TOOL not in self.bindings

    def resolve(self, node: ast.expr) -> ast.expr:
        """Return the expression that a variable holds. A list or dict that is also used elsewhere may have changed."""
        for _ in range(_MAX_ALIASES):
            if not isinstance(node, ast.Name) or node.id not in self._values:
                break
            value = self._values[node.id]
            if isinstance(value, ast.Dict | ast.List | ast.Name) and self.uses[node.id] > 1:
                break
            node = value
        return node

    def argument(self, call: ast.Call, position: int, keyword: str) -> ast.expr | None:
        given = [*call.args[position : position + 1], *(each.value for each in call.keywords if each.arg == keyword)]
        return self.resolve(given[0]) if given else None

    def tool_name(self, call: ast.Call) -> str | None:
        return text_of(self.argument(call, 0, "name"))

    def type_of(self, node: ast.expr, depth: int = 0) -> Type:
        node = self.resolve(node)
        if depth > _MAX_ALIASES:
            return UNKNOWN
        if isinstance(node, ast.Constant):
            return _named_type(json_type(node.value))
        if type(node) in _TYPE_OF_NODE:
            return _named_type(_TYPE_OF_NODE[type(node)])
        if isinstance(node, ast.Name) and node.id in self._iterables:
            return self.type_of(self._iterables[node.id], depth + 1).item()
        if isinstance(node, ast.Subscript):
            return self._type_of_part(self.type_of(node.value, depth + 1), node.slice)
        if isinstance(node, ast.Await):
            return self._type_of_result(self.resolve(node.value))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            name = node.func.id
            if name in _TYPE_OF_BUILTIN and name not in self.bindings:
                return _named_type(_TYPE_OF_BUILTIN[name])
        return UNKNOWN

    def _type_of_part(self, whole: Type, index: ast.expr) -> Type:
        key = text_of(index)
        if key is not None:
            return UNKNOWN if self.stored_keys & {key, None} else whole.member(key)
        return whole.item() if isinstance(index, ast.Constant) and None not in self.stored_keys else UNKNOWN

    def _type_of_result(self, call: ast.expr) -> Type:
        entry = (
            self.tools.get(self.tool_name(call) or "") if isinstance(call, ast.Call) and self.is_call(call) else None
        )
        return schema_type(entry.definition.get("outputSchema")) if entry else UNKNOWN


def _bound_names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [] if isinstance(node.ctx, ast.Load) else [node.id]
    if isinstance(node, ast.arg):
        return [node.arg]
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    # Functions, classes, `except ... as name`, and the patterns of `match`.
    names = (getattr(node, "name", None), getattr(node, "rest", None))
    return [name for name in names if isinstance(name, str)]
