"""Reading the usual message from a server, which is a successful reply. msgspec checks its form while it parses it."""

from typing import Any, Literal

import msgspec

from toolbus.protocol.json import JsonObject, decode, exact_float

WORTH_LEAVING = 2**13  # Bytes of a reply from which its large parts may be left unparsed.
_LARGE_PARTS = {"content": b"[", "contents": b"[", "messages": b"[", "structuredContent": b"{"}  # And how each starts.
_MOST_PARTS = 20


class Reply(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    jsonrpc: Literal["2.0"]
    id: int
    result: JsonObject


class _UnparsedReply(Reply):
    result: dict[str, msgspec.Raw]


# It raises `ValueError` or `RecursionError` for any other message, and for JSON that only `decode` can read.
parse_reply = msgspec.json.Decoder(Reply, float_hook=exact_float).decode
_parse_outline = msgspec.json.Decoder(_UnparsedReply).decode


def reply_to_relay(data: bytes) -> Reply:
    """Like `parse_reply`, but the result's large parts stay unparsed. It also refuses a reply that must be read."""
    if _has_line_break(data):
        raise ValueError("The reply has a line break.")
    outline = _parse_outline(data)
    if len(outline.result) > _MOST_PARTS:
        raise ValueError("The result has too many parts.")
    if not data.isascii():
        data.decode()  # msgspec checks the encoding only of text that it parses.
    result = {name: _part(name, part) for name, part in outline.result.items()}
    if result.get("isError"):
        raise ValueError("The audit reads the text of an error.")
    return Reply(outline.jsonrpc, outline.id, result)


def _has_line_break(data: bytes) -> bool:
    """One between values would end a message on a pipe or in an event stream. One after the message does no harm."""
    end = len(data) - 2
    return data.find(b"\n", 0, end) >= 0 or data.find(b"\r", 0, end) >= 0


def _part(name: str, part: msgspec.Raw) -> Any:
    return part if bytes(memoryview(part)[:1]) == _LARGE_PARTS.get(name) else decode(bytes(part))
