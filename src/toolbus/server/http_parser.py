"""Parsing the HTTP/1.1 requests of one connection: with httptools where it is installed, and with h11 elsewhere."""

from collections.abc import Callable
from typing import Any, Protocol

from toolbus.protocol.headers import Headers


class BadRequest(Exception):
    """The bytes are not HTTP. The parser cannot be used any more."""


class RequestEvents(Protocol):
    """Each request has one head, any number of pieces of its body, and one end.

    The names of headers are in lower case. A header that is repeated has its last value.
    """

    def on_head(self, method: bytes, target: bytes, version: str, headers: Headers, keep_alive: bool) -> None: ...

    def on_body(self, piece: bytes) -> None: ...

    def on_end(self) -> None: ...


class RequestParser(Protocol):
    is_between_requests: bool  # Whether it holds no part of a request.

    @property
    def header_count(self) -> int:
        """How many headers it holds of a head that is not complete yet."""

    def feed(self, data: bytes) -> None:
        """Raises `BadRequest`."""


class HttptoolsParser:
    """httptools calls the methods that start with `on_`."""

    def __init__(self, events: RequestEvents) -> None:
        self.is_between_requests = True
        self._events = events
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._head_without_upgrade = b""
        self.on_header = self._headers.__setitem__
        self.on_body = events.on_body
        self._parser = httptools.HttpRequestParser(self)

    @property
    def header_count(self) -> int:
        return len(self._headers)

    def feed(self, data: bytes) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade + data[upgrade.args[0] :]
                self._head_without_upgrade = b""
                self._parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError as error:
                raise BadRequest(str(error.__context__ or error)) from None

    def on_message_begin(self) -> None:
        self.is_between_requests = False

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_headers_complete(self) -> None:
        parser = self._parser
        method = parser.get_method()
        version = parser.get_http_version()
        headers = {name.lower(): value.rstrip() for name, value in self._headers.items()}
        self._headers.clear()
        if parser.should_upgrade():
            self._decline_upgrade(method, version, headers)
        else:
            self._events.on_head(method, self._target, version, headers, parser.should_keep_alive())
        self._target = b""

    def _decline_upgrade(self, method: bytes, version: str, headers: Headers) -> None:
        """Java's client offers HTTP/2 in an ordinary request. httptools then skips the body, so we parse it again."""
        if method == b"CONNECT":
            raise BadRequest("This is not a proxy")
        lines = [b"%b %b HTTP/%b" % (method, self._target, version.encode())]
        lines += [b"%b: %b" % header for header in headers.items() if header[0] != b"upgrade"]
        self._head_without_upgrade = b"\r\n".join(lines) + b"\r\n\r\n"

    def on_message_complete(self) -> None:
        self._headers.clear()  # These came after a chunked body. They must not become the next request's headers.
        if not self._head_without_upgrade:
            self.is_between_requests = True
            self._events.on_end()


class H11Parser:
    """h11 follows both directions of a connection, but we write the responses. So each request gets a new one."""

    header_count = 0  # h11 holds an incomplete head as bytes.

    def __init__(self, events: RequestEvents) -> None:
        import h11

        self.is_between_requests = True
        self._h11 = h11
        self._events = events
        self._parser = self._new_parser()

    def _new_parser(self) -> Any:
        return self._h11.Connection(self._h11.SERVER, max_incomplete_event_size=2**30)  # The connection has the limit.

    def feed(self, data: bytes) -> None:
        h11 = self._h11
        self.is_between_requests = False
        self._parser.receive_data(data)
        try:
            while (event := self._parser.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Request):
                    self._on_request(event)
                elif isinstance(event, h11.Data):
                    self._events.on_body(bytes(event.data))
                else:
                    self._events.on_end()
                    self._start_next_request()
        except h11.RemoteProtocolError as error:
            raise BadRequest(str(error)[:200]) from None

    def _on_request(self, request: Any) -> None:
        headers = dict(request.headers)
        if b"content-length" in headers and b"transfer-encoding" in headers:  # A proxy might trust the other one.
            raise BadRequest("It has both Content-Length and Transfer-Encoding")
        version = request.http_version.decode()
        closes = b"close" in headers.get(b"connection", b"").lower()
        self._events.on_head(request.method, request.target, version, headers, keep_alive=not closes)

    def _start_next_request(self) -> None:
        unread, _ = self._parser.trailing_data
        self._parser = self._new_parser()
        self.is_between_requests = not unread
        if unread:  # To h11, no data means that the connection has closed.
            self._parser.receive_data(unread)


new_parser: Callable[[RequestEvents], RequestParser]
try:
    import httptools

    new_parser = HttptoolsParser
except ImportError:
    new_parser = H11Parser
