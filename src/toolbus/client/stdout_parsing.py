"""Telling a child's JSON-RPC messages from whatever else it prints on stdout."""

import json
import re
from typing import Any

from toolbus.protocol.json import JsonObject, decode

_MARK = b'"jsonrpc"'
_USUAL_START = b"{" + _MARK  # Quicker to find than the mark alone.
_MARKED_LINE = re.compile(rb'^(.*"jsonrpc"[ \t]*:[ \t]*"2\.0".*\n)', re.MULTILINE)
_SPACE = re.compile(r"[\s\ufeff\0]*")  # Also a byte order mark, or the NUL that ends a C string.
_read_value = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode  # Used only to find where a value ends.


def is_message(value: Any) -> bool:
    if type(value) is not dict or value.get("jsonrpc") != "2.0":
        return False
    if "method" in value:
        return type(value["method"]) is str
    return "id" in value and ("result" in value or "error" in value)


def split_line(line: bytes) -> tuple[list[JsonObject], bytes]:
    """Return the messages on a line, or else the line as noise.

    A message beside other text is noise. It may be a log of what some other server said, with the id of our own
    request, and nothing tells that apart from a real reply after a `print` with no line end.
    """
    if not line.startswith(_USUAL_START) and _MARK not in line:
        return [], line
    try:
        value = decode(line, lenient=True)
    except ValueError:
        value = _adjacent_messages(line.decode(errors="replace"))
    if is_message(value):
        return [value], b""
    if type(value) is list and value and all(map(is_message, value)):
        return value, b""
    return [], line


def _adjacent_messages(line: str) -> list[Any]:
    """Return the messages of a line that has nothing else. Two threads may write before either ends its line."""
    values = []
    position = _skip_space(line, 0)
    try:
        while position < len(line):
            _, end = _read_value(line, position)
            value = decode(line[position:end].encode(), lenient=True)
            if not is_message(value):
                return []
            values.append(value)
            position = _skip_space(line, end)
    except (ValueError, RecursionError):
        return []
    return values


def _skip_space(line: str, position: int) -> int:
    space = _SPACE.match(line, position)
    return space.end() if space else position


def mentions_message(noise: bytes) -> bool:
    """Whether a line that was not read as a message seems to contain one."""
    return _MARK in noise


def split_flood(chunk: bytes) -> tuple[bytes, bytes]:
    """Remove in one step the whole lines that cannot hold a message. Return what is left, and those lines."""
    start = chunk.find(b"\n") + 1
    end = chunk.rfind(b"\n") + 1
    pieces = _MARKED_LINE.split(chunk[start:end])
    return b"".join([chunk[:start], *pieces[1::2], chunk[end:]]), b"".join(pieces[::2])
