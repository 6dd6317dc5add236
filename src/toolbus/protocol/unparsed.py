"""Results whose large parts stay as the bytes that the server sent, because they are only passed on.

`encode` writes such a part as it is. It has been checked to be JSON, but no objects have been made for it.
"""

import re
from typing import Any, Literal

from toolbus.protocol.json import JsonObject, decode, encode

WORTH_LEAVING = 2**13  # Bytes of a message. A shorter one is parsed whole.
# The parts that may be left, each with the character that it must start with.
_LARGE_PARTS = {"content": b"[", "contents": b"[", "messages": b"[", "structuredContent": b"{"}

try:
    import msgspec

    class _Reply(msgspec.Struct, forbid_unknown_fields=True):
        jsonrpc: Literal["2.0"]
        id: int
        result: dict[str, msgspec.Raw]

    _decode_reply: Any = msgspec.json.Decoder(_Reply).decode
    _UNPARSED: Any = msgspec.Raw
except ImportError:
    _decode_reply = None
    _UNPARSED = None

_MOST_PARTS = 20
_START_OF_OBJECT_OR_ARRAY = re.compile(rb"\s*[{\[]")


def reply_to_relay(data: bytes) -> JsonObject | None:
    """A successful reply with its large parts unparsed. None for any other message, which has to be parsed whole."""
    if _decode_reply is None or _has_line_break(data):
        return None
    try:
        reply = _decode_reply(data)
        if len(reply.result) > _MOST_PARTS:
            return None
        if not data.isascii():
            data.decode()  # msgspec checks the encoding only of text that it parses.
        result = {name: _part(name, part) for name, part in reply.result.items()}
    except (ValueError, RecursionError):
        return None
    if result.get("isError"):  # The audit reads the text of an error.
        return None
    return {"jsonrpc": "2.0", "id": reply.id, "result": result}


def _has_line_break(data: bytes) -> bool:
    """One between values would end a message on a pipe or in an event stream. One after the message does no harm."""
    end = len(data) - 2
    return data.find(b"\n", 0, end) >= 0 or data.find(b"\r", 0, end) >= 0


def _part(name: str, part: Any) -> Any:
    return part if bytes(memoryview(part)[:1]) == _LARGE_PARTS.get(name) else decode(bytes(part))


def is_unparsed(value: Any) -> bool:
    return type(value) is _UNPARSED


def is_object(part: Any) -> bool:
    """Whether an unparsed part is a JSON object."""
    return memoryview(part)[0] == ord("{")


def starts_object_or_array(data: bytes) -> bool:
    return _START_OF_OBJECT_OR_ARRAY.match(data) is not None


def parsed(result: JsonObject) -> JsonObject:
    """The result with real values in all its parts."""
    return {name: decode(encode(part)) if is_unparsed(part) else part for name, part in result.items()}
