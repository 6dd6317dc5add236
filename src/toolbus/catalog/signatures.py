"""One short line for a tool, prompt or resource: enough for a model to choose it, and usually to call it."""

import re
from typing import Any

from toolbus.catalog.entry import Entry
from toolbus.catalog.schema_types import branches_of, types_of
from toolbus.protocol.json import JsonObject
from toolbus.protocol.revisions import PROMPT, TOOL
from toolbus.protocol.schema import SHORT_TYPES

MAX_LINE = 240  # Bytes, so that ten lines and the message around them fit in 2.5 kB.
_DESCRIPTION_SHARE = 80  # Bytes that parameters leave for the description, if it needs them.
_LONGEST_ENUM = 40
_SENTENCE_END = re.compile(r"(?<!\be\.g)(?<!\bi\.e)\.\s|[。！？]|\n\s*\n")
_PLAIN_NAME = re.compile(r"[\w.$@-]+")
_MORE = "…"
_TEXT = {"type": "string"}


def signature(entry: Entry) -> str:
    """Such as `git:git_log(repo_path [max_count:int]) Shows the commit logs`. The id or URI is never cut."""
    description = _first_sentence(entry.definition.get("description") or entry.definition.get("title") or "")
    if entry.kind is TOOL:
        line = entry.id
        parameters = _tool_parameters(entry.definition["inputSchema"])
    elif entry.kind is PROMPT:
        line = f"prompt {entry.public_name}"
        parameters = [
            (each["name"], each.get("required", False), _TEXT) for each in entry.definition.get("arguments", ())
        ]
    else:
        line = f"resource {entry.public_name}"
        parameters = None
        description = description or entry.definition["name"]
    if parameters is not None:
        room = MAX_LINE - _size(line) - min(_size(description), _DESCRIPTION_SHARE) - len("() ")
        line += f"({_parameter_list(parameters, entry.definition.get('inputSchema', {}), room)})"
    line += f" {_cut(description, MAX_LINE - _size(line) - 1)}"
    return " ".join(line.split())  # A line break in a server's text would look like another result.


def _tool_parameters(schema: JsonObject) -> list[tuple[str, bool, Any]]:
    """Return the name of each, whether it is required, and its schema."""
    properties: JsonObject = {}
    for branch in branches_of([schema], schema):
        if isinstance(branch.get("properties"), dict):
            properties = properties | branch["properties"]
    required = set(schema.get("required", ()))
    return [(name, name in required, each) for name, each in properties.items()]


def _parameter_list(parameters: list[tuple[str, bool, Any]], root: JsonObject, room: int) -> str:
    """Write them as in a command's usage line, which takes the fewest tokens. If they do not fit, end with `…`."""
    required: list[str] = []
    optional: list[str] = []
    for name, is_required, schema in sorted(parameters, key=lambda parameter: not parameter[1]):
        group = required if is_required else optional
        group.append(_parameter(name, schema, root))
        is_last = len(required) + len(optional) == len(parameters)
        if _size(_usage(required, optional)) + (0 if is_last else _size(f" [{_MORE}]")) > room:
            group[-1] = _MORE
            break
    return _usage(required, optional)


def _usage(required: list[str], optional: list[str]) -> str:
    return " ".join([*required, f"[{' '.join(optional)}]"] if optional else required)


def _parameter(name: str, schema: Any, root: JsonObject) -> str:
    """A string has no type. A name is quoted if it could be read as more than a name."""
    text = name if _PLAIN_NAME.fullmatch(name) else repr(name)
    type_name = _type_name(schema, root) or "any"
    return text if type_name == "str" else f"{text}:{type_name}"


def _type_name(schema: Any, root: JsonObject, is_item: bool = False) -> str:
    branches = branches_of([schema], root)
    values = [value for branch in branches if isinstance(branch.get("enum"), list) for value in branch["enum"]]
    if values and all(isinstance(value, str) for value in values):
        choices = "|".join(f"'{value}'" for value in values[:_LONGEST_ENUM])
        if len(choices) <= _LONGEST_ENUM:
            return choices
    names = []
    for name in sorted(types_of(branches) - {"null"}):
        if name != "array":
            names.append(SHORT_TYPES.get(name, name))
            continue
        items = "" if is_item else _type_name({"anyOf": [each.get("items") for each in branches]}, root, True)
        names.append(f"list[{items}]" if items else "list")
    return "|".join(names)


def _first_sentence(text: str) -> str:
    return " ".join(_SENTENCE_END.split(text.strip()[: 4 * MAX_LINE], 1)[0].split()).removesuffix(".")


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _cut(text: str, room: int) -> str:
    if _size(text) <= room:
        return text
    kept = text.encode(errors="replace")[: max(room - _size(_MORE), 0)].decode(errors="ignore")
    return kept + _MORE if kept else ""
