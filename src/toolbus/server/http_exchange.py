"""A request on one of our own connections: the body as it arrives, and the response as bytes."""

import asyncio
import re
from collections.abc import Hashable, Iterable, MutableMapping
from http import HTTPStatus
from typing import Any, Protocol

from toolbus.protocol.headers import HEADER_NAME
from toolbus.protocol.json import encode
from toolbus.server.asgi import Scope
from toolbus.server.http_head import RequestHead, split_target

WORTH_COPYING = 2**19  # Bytes up to which joining pieces into one write saves more than it costs.
_JSON_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
_JSON_RESPONSE = _JSON_HEAD + b"%b"
_REASONS = {status.value: status.phrase.encode() for status in HTTPStatus}
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_WITHOUT_BODY = (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED)


class Wire(Protocol):
    """What an exchange needs of its connection."""

    transport: asyncio.Transport
    client: Hashable
    is_writable: bool  # False while the client is behind in reading, and once the connection is lost.
    is_draining: bool  # Whether the port is closing. Each response must then say that it is the last.

    async def drain(self) -> None: ...

    def want_body(self) -> None: ...

    def response_ended(self, exchange: "ConnectionExchange") -> None: ...


class ConnectionExchange:
    """The connection calls `add_body`, `end_body` and `disconnect`. The rest is the `Exchange` interface."""

    # The usual request never uses these, so it does not pay for setting them.
    buffered = 0  # Bytes that `add_body` has got, and that have not been read.
    _reading_began = False
    _body_was_read = False
    _sent_continue = False
    _scope: Scope | None = None
    _unsent_head = b""
    _remaining: int | None = None  # Bytes of a response with a Content-Length.
    _is_chunked = False
    _has_body = True

    def __init__(self, wire: Wire, head: RequestHead, whole_body: bytes | None) -> None:
        self._wire = wire
        self.head = head
        self.client = wire.client
        self.keep_alive = head.keep_alive
        self.whole_body = whole_body
        self._pieces = [whole_body] if whole_body else []
        self.body_ended = whole_body is not None
        self.response_started = False
        self.response_ended = False
        self.disconnected = False
        self.reader: asyncio.Event | None = None  # Wakes whoever waits in `receive`.

    def add_body(self, piece: bytes) -> None:
        if not self.response_ended:
            self._pieces.append(piece)
            self.buffered += len(piece)
            if self.reader:
                self.reader.set()

    def end_body(self) -> None:
        self.body_ended = True
        if not self._reading_began and not self.disconnected:
            self.whole_body = b"".join(self._pieces)
            self._pieces = [self.whole_body]
        if self.reader:
            self.reader.set()

    def disconnect(self) -> None:
        self.disconnected = True
        self.whole_body = None
        if self.reader:
            self.reader.set()

    @property
    def scope(self) -> Scope:
        if self._scope is None:
            head = self.head
            raw_path, query = split_target(head.target)
            headers = list(head.headers.items())
            if head.is_shared:
                headers.append((b"content-length", b"%d" % len(self.whole_body or b"")))
            transport = self._wire.transport
            self._scope = {
                "type": "http",
                "asgi": {"version": "3.0", "spec_version": "2.3"},
                "http_version": head.version,
                "scheme": "https" if transport.get_extra_info("sslcontext") else "http",
                "method": head.method,
                "root_path": "",
                "path": head.path,
                "raw_path": raw_path,
                "query_string": query,
                "headers": headers,
                "client": self.client,
                "server": address_of(transport, "sockname"),
            }
        return self._scope

    def _take_pieces(self) -> bytes:
        data = b"".join(self._pieces)
        self._pieces.clear()
        self.buffered = 0
        self._body_was_read = self.body_ended
        return data

    async def receive(self) -> MutableMapping[str, Any]:
        self._reading_began = True
        if self._client_awaits_continue and not self.response_started and not self.disconnected:
            self._sent_continue = True
            self._wire.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not self.disconnected and not self.response_ended:
            if self._pieces or (self.body_ended and not self._body_was_read):
                return {"type": "http.request", "body": self._take_pieces(), "more_body": not self.body_ended}
            self.reader = self.reader or asyncio.Event()
            self.reader.clear()
            self._wire.want_body()
            await self.reader.wait()
        return {"type": "http.disconnect"}

    @property
    def _client_awaits_continue(self) -> bool:
        expects = self.head.headers.get(b"expect", b"").lower() == b"100-continue"
        return expects and not self._sent_continue and not self.body_ended

    def reply_json(self, reply: Any) -> bool:
        wire = self._wire
        if not wire.is_writable or wire.is_draining or not self.keep_alive:
            return False
        body = encode(reply)
        if len(body) < WORTH_COPYING:
            wire.transport.write(_JSON_RESPONSE % (len(body), body))
        else:  # Not `writelines`, which in some Pythons never says that a reader is behind.
            wire.transport.write(_JSON_HEAD % len(body))
            wire.transport.write(body)
        self.response_started = True
        self._end_response()
        return True

    async def send(self, event: MutableMapping[str, Any], /) -> None:
        if not self._wire.is_writable:
            await self._wire.drain()
        if self.disconnected:
            return
        expected = "http.response.body" if self.response_started else "http.response.start"
        if event["type"] != expected or self.response_ended:
            raise RuntimeError(f"The ASGI event {event['type']!r} is out of order.")
        if self.response_started:
            self._send_body(event.get("body", b""), event.get("more_body", False))
        else:
            self._start_response(event["status"], event.get("headers", ()))

    def _start_response(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
        lines = [b"HTTP/1.1 %d %b" % (status, _REASONS.get(status, b""))]
        for given_name, value in headers:
            name = given_name.lower()
            if not HEADER_NAME.fullmatch(name.decode("latin-1")) or _CONTROL_CHARACTER.search(value):
                raise RuntimeError(f"The response header {name!r} has a character that is not allowed.")
            if name == b"content-length":
                self._remaining = int(value)
            if name == b"connection":
                self.keep_alive &= value.lower() != b"close"
            elif name != b"transfer-encoding":
                lines.append(b"%b: %b" % (name, value))
        self._has_body = self.head.method != "HEAD" and status not in _WITHOUT_BODY
        self._is_chunked = self._has_body and self._remaining is None and self.head.version == "1.1"
        if self._is_chunked:
            lines.append(b"transfer-encoding: chunked")
        # A client that is refused while it awaits "100 Continue" may or may not send its body.
        if self._client_awaits_continue or self._wire.is_draining:
            self.keep_alive = False
        if not self.keep_alive:
            lines.append(b"connection: close")
        self.response_started = True
        self._unsent_head = b"\r\n".join(lines) + b"\r\n\r\n"
        if self._remaining is None:  # A stream's first event may come much later.
            self._write(b"")

    def _send_body(self, body: bytes, more: bool) -> None:
        if not self._has_body:
            body = b""
        elif self._remaining is not None:
            self._remaining -= len(body)
            if self._remaining < 0 or (self._remaining and not more):
                raise RuntimeError("The response's body does not have the length that its Content-Length gives.")
        if self._is_chunked and len(body) >= WORTH_COPYING:
            self._write(b"%x\r\n" % len(body))
            self._write(body)
            body = b"\r\n" if more else b"\r\n0\r\n\r\n"
        elif self._is_chunked:
            chunk = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
            body = chunk if more else chunk + b"0\r\n\r\n"
        self._write(body)
        if not more:
            self._end_response()

    def _write(self, data: bytes) -> None:
        head = self._unsent_head
        self._unsent_head = b""
        for piece in (head + data,) if len(data) < WORTH_COPYING else (head, data):
            if piece:
                self._wire.transport.write(piece)

    def _end_response(self) -> None:
        self.response_ended = True
        self._pieces.clear()
        if self.reader:
            self.reader.set()
        self._wire.response_ended(self)


def address_of(transport: asyncio.BaseTransport, end: str) -> tuple[str, int] | None:
    """Return the host and port of `peername` or `sockname`, or None if the connection has closed already."""
    address = transport.get_extra_info(end)
    return (address[0], address[1]) if address else None
