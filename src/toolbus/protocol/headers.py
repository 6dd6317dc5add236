"""The rules by which a modern HTTP request repeats parts of its body in headers."""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from toolbus.protocol.errors import HEADER_MISMATCH, MISSING_CAPABILITY, UNSUPPORTED_VERSION, McpError
from toolbus.protocol.json import JsonObject
from toolbus.protocol.tasks import NAME_FIELD

Headers = Mapping[bytes, bytes]  # Names in lower case, as ASGI gives them.
HeaderParams = dict[str, tuple[str, ...]]  # A header's name, and the path to the argument that it repeats.

MODERN_ERRORS = frozenset({HEADER_MISMATCH, MISSING_CAPABILITY, UNSUPPORTED_VERSION})
PARAM_PREFIX = "mcp-param-"
HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_MARK = "x-mcp-header"
_PLAIN = re.compile(r"(?! )[ -~]*(?<! )")
_WRAPPED = re.compile(r"=\?base64\?(.*)\?=")
_NOT_SCHEMAS = ("const", "default", "enum", "examples")


def encode_value(value: Any) -> str:
    text = str(value).lower().removesuffix(".0") if isinstance(value, bool | float) else str(value)
    if _PLAIN.fullmatch(text) and not _WRAPPED.fullmatch(text):
        return text
    return f"=?base64?{b64encode(text.encode()).decode()}?="


def _decode_value(header: bytes) -> str | None:
    """The opposite of `encode_value`. None if the header is malformed."""
    try:
        text = header.decode("ascii")
        if not _PLAIN.fullmatch(text):
            return None
        wrapped = _WRAPPED.fullmatch(text)
        return b64decode(wrapped[1], validate=True).decode() if wrapped else text
    except ValueError:
        return None


def _repeats(header: bytes | None, value: Any) -> bool:
    """Whether a header has the same value as the body."""
    if header is None or value is None:
        return header is None and value is None
    text = _decode_value(header)
    if isinstance(value, bool | str):
        return text == (value if isinstance(value, str) else encode_value(value))
    try:
        return text is not None and bool(Decimal(text) == value)
    except (ValueError, ArithmeticError):
        return False


def _mismatch(name: str) -> McpError:
    return McpError(HEADER_MISMATCH, f"The {name} header is missing, or differs from the body.")


def _text(header: bytes | None) -> str | None:
    """Bytes that are not UTF-8 become characters that no JSON text has, so they equal nothing in a body."""
    return None if header is None else header.decode(errors="surrogateescape")


class McpHeaders:
    """The values of MCP's own headers in a request. One that is missing is None."""

    __slots__ = ("method", "name", "session_id", "version")

    def __init__(self, headers: Headers) -> None:
        self.version = _text(headers.get(b"mcp-protocol-version"))
        self.session_id = _text(headers.get(b"mcp-session-id"))
        self.method = _text(headers.get(b"mcp-method"))
        name = headers.get(b"mcp-name")
        self.name = _decode_value(name) if name and b"?" in name else _text(name)

    def check(self, version: str, method: str, params: JsonObject) -> None:
        """Refuse a modern request whose headers do not repeat its body."""
        if version != self.version:
            raise _mismatch("MCP-Protocol-Version")
        if method != self.method:
            raise _mismatch("Mcp-Method")
        if method in NAME_FIELD:
            target = params.get(NAME_FIELD[method])
            if target != self.name and type(target) is str:
                raise _mismatch("Mcp-Name")


def header_params_of(schema: JsonObject) -> HeaderParams:
    """The arguments that a tool wants repeated. Raises `ValueError` if a marking breaks the rules."""
    params: HeaderParams = {}
    for path, marked in _marked(schema, ()):
        name = marked[_MARK]
        if not path:
            raise ValueError(f"{_MARK} must be on an argument that is reached through `properties` alone")
        if not isinstance(name, str) or not HEADER_NAME.fullmatch(name) or PARAM_PREFIX + name.lower() in params:
            raise ValueError(f"{_MARK} {name!r} is not a valid and unique header name")
        types = marked["type"] if isinstance(marked.get("type"), list) else [marked.get("type")]
        if types == ["null"] or any(each not in ("string", "integer", "boolean", "null") for each in types):
            raise ValueError(f"{_MARK} {name!r} is on an argument that is not a string, an integer or a boolean")
        params[PARAM_PREFIX + name.lower()] = path
    return params


def _marked(node: Any, path: tuple[str, ...] | None) -> Iterator[tuple[tuple[str, ...] | None, JsonObject]]:
    if isinstance(node, list):
        for item in node:
            yield from _marked(item, None)
    elif isinstance(node, dict):
        for keyword, value in node.items():
            if keyword == _MARK:
                yield path, node
            elif keyword == "properties" and isinstance(value, dict):
                for name, inner in value.items():
                    yield from _marked(inner, None if path is None else (*path, name))
            elif keyword not in _NOT_SCHEMAS:
                yield from _marked(value, None)


def _at(value: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def param_headers(params: HeaderParams, arguments: JsonObject) -> dict[str, str]:
    return {name: encode_value(value) for name, path in params.items() if (value := _at(arguments, path)) is not None}


def check_param_headers(params: HeaderParams, arguments: JsonObject, headers: Headers) -> None:
    for name, path in params.items():
        if not _repeats(headers.get(name.encode()), _at(arguments, path)):
            raise _mismatch(name.title())
