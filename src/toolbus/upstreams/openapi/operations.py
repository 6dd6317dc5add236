"""One operation of an API: its tool's definition, and the place in a request where each argument goes."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from toolbus.protocol.headers import HEADER_NAME
from toolbus.protocol.json import JsonObject
from toolbus.upstreams.openapi.names import argument_name
from toolbus.upstreams.openapi.parsing import mapping, sequence, string
from toolbus.upstreams.openapi.references import References
from toolbus.upstreams.openapi.schemas import Compactor, shortened
from toolbus.upstreams.openapi.swagger import as_openapi_3

BodyKind = Literal["json", "form", "multipart", "text", "binary"]
Reserved = frozenset[tuple[str, str]]  # The location and lower-case name of each parameter that the configuration sets.

READS = ("GET", "HEAD", "OPTIONS", "QUERY")
VARIABLE = re.compile(r"\{([^{}]+)\}")
_IDEMPOTENT = (*READS, "PUT", "DELETE")
_DEFAULT_STYLES = {"path": "simple", "query": "form", "header": "simple", "cookie": "form"}
# With these, an argument could change who is calling, where the request goes, or what it does.
_OWN_HEADERS = re.compile(
    r"accept|(proxy-)?authorization|connection|content-(type|length)|cookie|expect|forwarded|host|te|transfer-encoding"
    r"|upgrade|x-forwarded-host|x-(http-)?method(-override)?|x-(original|rewrite)-url"
)
_BODY_KINDS: dict[str, BodyKind] = {  # The first that an operation takes is used.
    r"application/json": "json",
    r"application/merge-patch\+json": "json",
    r"[^*]*[/+]json": "json",
    r".*\+json|\*/\*|application/\*": "json",
    r"application/x-www-form-urlencoded": "form",
    r"multipart/form-data": "multipart",
    r"text/.*|.*[/+-](xml|yaml|ndjson|jsonl|graphql|sql)": "text",
    r".*": "binary",
}
_FILE = {
    "type": "object",
    "properties": {name: {"type": "string"} for name in ("filename", "text", "base64", "mimeType")},
    "additionalProperties": False,
}
_ANY_BODY: JsonObject = {"content": {"application/json": {}}}  # For a reference that leads nowhere.
_FILE_HELP = "A file. Give its content as either text or base64."


@dataclass(frozen=True, slots=True, eq=False)
class Argument:
    name: str  # As the API knows it.
    location: str  # "path", "query", "header", "cookie", "field" for one field of the body, or "body" for all of it.
    style: str = ""
    explode: bool = True
    allow_reserved: bool = False
    media_type: str = ""  # If set, the value is written in this type, and not in a style.
    is_file: bool = False
    default: Any = None  # Sent when a required argument is left out.


@dataclass(slots=True)
class Operation:
    method: str
    path: str
    accept: str
    arguments: dict[str, Argument] = field(default_factory=dict)  # By the names that the tool has for them.
    body_kind: BodyKind | None = None
    media_type: str = ""
    fields: dict[str, Argument] = field(default_factory=dict)  # The body's, by the names that the API has for them.
    always_has_body: bool = False
    tool: JsonObject = field(default_factory=dict)


class OperationReader:
    """Reads one operation."""

    def __init__(self, document: JsonObject, references: References, compactor: Compactor, reserved: Reserved) -> None:
        self._document = document
        self._references = references
        self._compactor = compactor
        self._reserved = reserved
        self._properties: JsonObject = {}
        self._required: list[str] = []

    def read(self, name: str, method: str, path: str, written: JsonObject, shared_parameters: Any) -> Operation:
        declared = map(self._references.resolve, [*sequence(shared_parameters), *sequence(written.get("parameters"))])
        parameters = {(string(each.get("in")), string(each.get("name"))): each for each in declared}
        written = written | {"parameters": list(parameters.values())}
        if "swagger" in self._document:
            written = as_openapi_3(written, self._document)
        self._operation = operation = Operation(method, path, self._accept(written))
        self._add_parameters(written["parameters"])
        if body := written.get("requestBody"):
            self._add_body(self._references.resolve(body) or _ANY_BODY)
        schema: JsonObject = {"type": "object", "properties": self._properties}
        if self._required:
            schema["required"] = self._required
        hints = {"readOnlyHint": method in READS, "idempotentHint": method in _IDEMPOTENT}
        if method == "DELETE":
            hints["destructiveHint"] = True
        description = self._description(written) or f"{method} {path}"
        operation.tool = {"name": name, "description": description, "inputSchema": schema, "annotations": hints}
        return operation

    def _description(self, written: JsonObject) -> str:
        summary = string(written.get("summary")).strip()
        text = string(written.get("description")).strip()
        # FastAPI makes both the summary and the id from a function's name, so such a summary says nothing new.
        repeats_name = summary.istitle() and string(written.get("operationId")).startswith(
            f"{summary.lower().replace(' ', '_')}_"
        )
        if not (text and repeats_name) and not text.lower().startswith(summary.lower()):
            text = f"{summary.rstrip('.。')}. {text}" if text else summary
        if written.get("deprecated") is True:
            text = f"(Deprecated) {text}"
        return shortened(text, self._compactor.detail.tool_text)

    def _accept(self, written: JsonObject) -> str:
        offered = [
            media_type
            for status, response in mapping(written.get("responses")).items()
            if status.startswith("2")
            for media_type in mapping(self._references.resolve(response).get("content"))
        ]
        as_json = [each for each in offered if re.fullmatch(r"[\w.+/-]+json", each, re.ASCII)]
        best = "application/json" if "application/json" in as_json else next(iter(as_json), "")
        return f"{best}, */*;q=0.8" if best else "*/*"

    def _add(self, argument: Argument, schema: JsonObject, is_required: bool) -> None:
        location = "body" if argument.location == "field" else argument.location
        name = argument_name(argument.name, location, self._properties)
        if not argument.name.isascii():
            schema = _described(schema, f"{argument.name}: {schema.get('description', '')}".removesuffix(": "))
        self._operation.arguments[name] = argument
        self._properties[name] = schema
        if is_required:
            self._required.append(name)

    def _add_parameters(self, parameters: list[JsonObject]) -> None:
        """The path says which path parameters there are, because specifications declare too many or too few."""
        in_path = {string(each.get("name")): each for each in parameters if each.get("in") == "path"}
        path = re.sub(r"(?<=/):(\w+)", lambda at: f"{{{at[1]}}}" if at[1] in in_path else at[0], self._operation.path)
        self._operation.path = path
        for name in dict.fromkeys(VARIABLE.findall(path)):
            undeclared = {"name": name, "in": "path", "schema": {"type": "string"}}
            self._add_parameter(in_path.get(name, undeclared) | {"required": True})
        for parameter in parameters:
            if self._is_for_callers(string(parameter.get("in")), string(parameter.get("name")).lower()):
                self._add_parameter(parameter)

    def _is_for_callers(self, location: str, name: str) -> bool:
        if not name or (location, name) in self._reserved:
            return False
        if location == "header":
            return bool(HEADER_NAME.fullmatch(name)) and not _OWN_HEADERS.fullmatch(name)
        return location in ("query", "cookie")

    def _add_parameter(self, parameter: JsonObject) -> None:
        media_type, media = next(iter(mapping(parameter.get("content")).items()), ("", parameter))
        schema = self._compactor.compact(mapping(media).get("schema"), level=1)
        schema = _described(schema, self._argument_text(parameter))
        is_required = parameter.get("required") is True
        style = string(parameter.get("style")) or _DEFAULT_STYLES[parameter["in"]]
        argument = Argument(
            parameter["name"],
            parameter["in"],
            style=style,
            explode=parameter.get("explode", style == "form") is True,
            allow_reserved=parameter.get("allowReserved") is True,
            media_type=media_type,
            default=schema.get("default") if is_required else None,
        )
        self._add(argument, schema, is_required)

    def _argument_text(self, written: JsonObject) -> str:
        return shortened(string(written.get("description")), self._compactor.detail.argument_text)

    def _add_body(self, body: JsonObject) -> None:
        content = mapping(body.get("content"))
        if not content:
            return
        operation = self._operation
        media_type, kind = self._choose_media_type(content)
        media = mapping(content[media_type])
        schema = self._compactor.compact(media.get("schema"), level=0)
        if _is_file(schema) and ("*" in media_type or kind not in ("json", "text")):
            kind = "binary"
        if "*" in media_type:
            media_type = {"json": "application/json", "text": "text/plain"}.get(kind, "application/octet-stream")
        operation.body_kind = kind
        operation.media_type = media_type
        is_required = body.get("required") is True
        if kind == "text":
            schema = {"type": "string"}
        elif kind == "binary":
            schema = _FILE
        elif "properties" in schema:
            schema = self._read_fields(schema, mapping(media.get("encoding")), is_required)
            if not schema.keys() & {"anyOf", "additionalProperties"}:
                self._add_fields(schema, is_required)
                return
        elif self._is_empty_object(media.get("schema")):
            operation.always_has_body = is_required
            return
        note = _FILE_HELP if kind == "binary" else "" if media_type == "application/json" else f"Sent as {media_type}."
        description = f"{self._argument_text(body) or schema.get('description', '')} {note}".strip()
        self._add(Argument("body", "body"), _described(schema, description), is_required)

    def _is_empty_object(self, schema: Any) -> bool:
        resolved = self._references.resolve(schema)
        return resolved.get("properties") == {} and resolved.get("additionalProperties") is False

    def _choose_media_type(self, content: JsonObject) -> tuple[str, BodyKind]:
        by_essence = {each.partition(";")[0].strip().lower(): each for each in content}
        if multipart := by_essence.get("multipart/form-data"):
            schema = self._compactor.compact(mapping(content[multipart]).get("schema"), level=0)
            if any(map(_has_files, schema.get("properties", {}).values())):  # No other type can carry them.
                return multipart, "multipart"
        return next(
            (media_type, kind)
            for pattern, kind in _BODY_KINDS.items()
            for essence, media_type in by_essence.items()
            if re.fullmatch(pattern, essence, re.DOTALL)
        )

    def _read_fields(self, schema: JsonObject, encodings: JsonObject, is_required: bool) -> JsonObject:
        """Record how each field is written. Return the schema, with each file as callers give it."""
        properties = dict(schema["properties"])
        for name, each in schema["properties"].items():
            encoding = mapping(encodings.get(name))
            is_file = self._operation.body_kind == "multipart" and _has_files(each)
            if is_file:
                file = _FILE if _is_file(each) else {"type": "array", "items": _FILE}
                properties[name] = _described(file, f"{_FILE_HELP} {each.get('description', '')}".strip())
            style = string(encoding.get("style")) or ("form" if "explode" in encoding else "")
            self._operation.fields[name] = Argument(
                name,
                "field",
                style=style,
                explode=encoding.get("explode", style in ("", "form")) is True,
                media_type="" if style else string(encoding.get("contentType")).partition(",")[0],
                is_file=is_file,
                default=each.get("default") if is_required and name in schema.get("required", ()) else None,
            )
        return schema | {"properties": properties}

    def _add_fields(self, schema: JsonObject, is_required: bool) -> None:
        """Make each field of the body an argument."""
        operation = self._operation
        required = schema.get("required", ())
        # Many APIs call a body optional, and then fail to parse an empty one.
        expects_body = operation.body_kind == "json" and operation.method in ("POST", "PUT", "PATCH")
        operation.always_has_body = is_required or (expects_body and not required)
        for name, each in schema["properties"].items():
            if name in required and not is_required:  # A call with no body at all is valid too.
                each = _described(each, f"Required. {each.get('description', '')}".strip())
            self._add(operation.fields[name], each, is_required and name in required)


def _described(schema: JsonObject, description: str) -> JsonObject:
    return schema | {"description": description} if description else schema


def _is_file(schema: JsonObject) -> bool:
    return schema.get("format") == "binary" or any(map(_is_file, schema.get("anyOf", ())))


def _has_files(schema: JsonObject) -> bool:
    return _is_file(schema.get("items", schema)) or any(map(_has_files, schema.get("anyOf", ())))
