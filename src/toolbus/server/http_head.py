"""The head of an HTTP request, and the heads that a port has parsed before.

An MCP client sends the same head again and again. Only its Content-Length changes. So a head is parsed and checked
once, and its repeats share the result.
"""

from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote, urlsplit

from toolbus.protocol.headers import Headers

MAX_KNOWN = 1024  # Heads. When the table is full, it is emptied.
_LONGEST_KNOWN = 2**12  # Bytes.
_MOST_HEADERS = 32
_TOO_MANY_DIGITS = 8
# A Content-Length line in two parts. Clients write "Length" or "length", and the second part fits both.
_LENGTH_START = b"\r\ncontent-l"
_LENGTH_END = b"ength: "


@dataclass(slots=True, eq=False)
class RequestHead:
    """Many requests may share one, so it must not be changed. To get another, use `dataclasses.replace`."""

    method: str
    path: str
    headers: Headers
    root_path: str = ""
    target: bytes = b""  # The address, as the client wrote it.
    version: str = "1.1"
    keep_alive: bool = True
    is_shared: bool = False  # If so, its headers have no Content-Length, and each request's body has arrived whole.
    route: Any = field(default=None, init=False)  # The app keeps here what it has concluded from the other fields.

    @classmethod
    def parsed(cls, method: bytes, target: bytes, version: str, headers: Headers, keep_alive: bool) -> "RequestHead":
        """Raises `ValueError` if the address is malformed."""
        path = "/mcp" if target == b"/mcp" else unquote(split_target(target)[0].decode("latin-1"))
        return cls(method.decode(), path, headers, "", target, version, keep_alive and version == "1.1")


def split_target(target: bytes) -> tuple[bytes, bytes]:
    """Return the path and the query. A proxy may send a whole URL."""
    path, _, query = target.partition(b"#")[0].partition(b"?")
    if not path.startswith(b"/"):
        path = urlsplit(path).path
    return path, query


def _split_at_length(text: bytes) -> tuple[bytes, bytes, bytes]:
    """Return the bytes before the number in a head's Content-Length, that number, and the bytes after it."""
    before, _, rest = text.rpartition(_LENGTH_END)
    digits, _, after = rest.partition(b"\r\n")
    return before, digits, after


class KnownHeads:
    """Each head is stored under its bytes before and after the number in its Content-Length."""

    def __init__(self) -> None:
        self._heads: dict[tuple[bytes, bytes], RequestHead] = {}

    def find(self, text: bytes) -> tuple[RequestHead, int] | None:
        """Return the head with this text and the length of its body, if the head is known."""
        before, digits, after = _split_at_length(text)
        head = self._heads.get((before, after))
        if head and digits.isdigit() and len(digits) < _TOO_MANY_DIGITS:
            return head, int(digits)
        return None

    def add(self, text: bytes, head: RequestHead) -> None:
        """Remember what the parser has made of a text, if that is an ordinary head."""
        headers = head.headers
        if len(text) > _LONGEST_KNOWN or len(headers) > _MOST_HEADERS or not head.keep_alive or b"expect" in headers:
            return
        # Each line must be one header. Then none was repeated or dropped, and the parser saw the same end as we do.
        if text.count(b"\n") != len(headers):
            return
        before, digits, after = _split_at_length(text)
        if not before.lower().endswith(_LENGTH_START) or digits != headers.get(b"content-length"):
            return
        if len(self._heads) >= MAX_KNOWN:
            self._heads.clear()
        shared = {name: value for name, value in headers.items() if name != b"content-length"}
        self._heads[before, after] = replace(head, headers=shared, is_shared=True)
