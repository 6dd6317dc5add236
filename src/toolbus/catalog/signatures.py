"""One short line for a tool, prompt or resource: enough for a model to choose it, and usually to call it."""

import re
from typing import Any, NamedTuple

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
_HIDDEN_KEYS = "{…}"
_KEY_DEPTH = 2  # Levels of objects whose keys are shown.
_TEXT = {"type": "string"}


class _Parameter(NamedTuple):
    """A parameter, or a key of an object."""

    name: str
    is_required: bool
    schema: Any


def signature(entry: Entry) -> str:
    """Such as `git:git_log(repo_path [max_count:int]) Shows the commit logs`. The id or URI is never cut."""
    description = _first_sentence(entry.definition.get("description") or entry.definition.get("title") or "")
    schema = entry.definition.get("inputSchema", {})
    if entry.kind is TOOL:
        line = entry.id
        parameters = _parameters_of(schema, schema)
    elif entry.kind is PROMPT:
        line = f"prompt {entry.public_name}"
        arguments = entry.definition.get("arguments", ())
        parameters = [_Parameter(each["name"], bool(each.get("required")), _TEXT) for each in arguments]
    else:
        line = f"resource {entry.public_name}"
        parameters = None
        description = description or entry.definition["name"]
    if parameters is not None:
        room = MAX_LINE - _size(line) - min(_size(description), _DESCRIPTION_SHARE) - len("() ")
        line += f"({_parameter_list(parameters, schema, room)})"
    line += f" {_cut(description, MAX_LINE - _size(line) - 1)}"
    return " ".join(line.split())  # A line break in a server's text would look like another result.


def _parameters_of(schema: JsonObject, root: JsonObject) -> list[_Parameter]:
    properties: JsonObject = {}
    for branch in branches_of([schema], root):
        if isinstance(branch.get("properties"), dict):
            properties = properties | branch["properties"]
    listed = schema.get("required")
    required = {name for name in listed if isinstance(name, str)} if isinstance(listed, list) else set()
    return [_Parameter(name, name in required, each) for name, each in properties.items()]


def _parameter_list(parameters: list[_Parameter], root: JsonObject, room: int, depth: int = _KEY_DEPTH) -> str:
    """Write them as in a command's usage line, which takes the fewest tokens. If they do not fit, end with `…`."""
    parameters = sorted(parameters, key=lambda parameter: not parameter.is_required)
    required = sum(parameter.is_required for parameter in parameters)
    texts: list[str] = []
    for parameter in parameters:
        texts.append(_written(parameter, root, 0, 0))
        is_last = len(texts) == len(parameters)
        if _size(_usage(texts, required)) + (0 if is_last else _size(f" [{_MORE}]")) > room:
            texts[-1] = _MORE
            break
    # The keys of objects get only the room that is left, so that they never push out a parameter.
    for index, text in enumerate(texts):
        if depth and _HIDDEN_KEYS in text:
            spare = room - _size(_usage(texts, required))
            with_keys = _written(parameters[index], root, spare + _size(_MORE), depth)
            if _size(with_keys) <= _size(text) + spare:
                texts[index] = with_keys
    return _usage(texts, required)


def _usage(texts: list[str], required: int) -> str:
    """The first texts are those of the required parameters."""
    optional = texts[required:]
    return " ".join([*texts[:required], f"[{' '.join(optional)}]"] if optional else texts)


def _written(parameter: _Parameter, root: JsonObject, room: int, depth: int) -> str:
    """A string has no type. A name is quoted if it could be read as more than a name."""
    text = parameter.name if _PLAIN_NAME.fullmatch(parameter.name) else repr(parameter.name)
    type_name = _type_name(parameter.schema, root, room, depth) or "any"
    return text if type_name == "str" else f"{text}:{type_name}"


def _type_name(schema: Any, root: JsonObject, room: int, depth: int, is_item: bool = False) -> str:
    """`room` is for the keys of an object, and `depth` says how many levels of them are written."""
    branches = branches_of([schema], root)
    values = [value for branch in branches if isinstance(branch.get("enum"), list) for value in branch["enum"]]
    if values and all(isinstance(value, str) for value in values):
        choices = "|".join(f"'{value}'" for value in values[:_LONGEST_ENUM])
        if len(choices) <= _LONGEST_ENUM:
            return choices
    names = []
    for name in sorted(types_of(branches) - {"null"}):
        if name == "object":
            names.append(_object_name(branches, root, room, depth))
        elif name == "array":
            any_item = {"anyOf": [each.get("items") for each in branches]}
            items = "" if is_item else _type_name(any_item, root, room, depth, True)
            names.append(f"list[{items}]" if items else "list")
        else:
            names.append(SHORT_TYPES.get(name, name))
    return "|".join(names)


def _object_name(branches: list[JsonObject], root: JsonObject, room: int, depth: int) -> str:
    """An object of several possible forms has its keys hidden, because one list of them would mislead."""
    forms = [branch for branch in branches if branch.get("properties")]
    if not forms:
        return "dict"
    if len(forms) > 1 or not depth:
        return _HIDDEN_KEYS
    keys = _parameter_list(_parameters_of(forms[0], root), root, room, depth - 1)
    return _HIDDEN_KEYS if keys == f"[{_MORE}]" else f"{{{keys}}}"


def _first_sentence(text: str) -> str:
    return " ".join(_SENTENCE_END.split(text.strip()[: 4 * MAX_LINE], 1)[0].split()).removesuffix(".")


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _cut(text: str, room: int) -> str:
    if _size(text) <= room:
        return text
    kept = text.encode(errors="replace")[: max(room - _size(_MORE), 0)].decode(errors="ignore")
    return kept + _MORE if kept else ""
