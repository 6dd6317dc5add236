"""One HTTP/1.1 connection of our own listener. It gives its requests to a handler, one after another.

Each request gets a task and a context of its own, because a proxy sends many callers' requests over one connection.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from time import monotonic
from typing import cast

from toolbus.protocol.errors import INTERNAL
from toolbus.protocol.headers import Headers
from toolbus.server.asgi import HttpError, respond
from toolbus.server.connection_table import ConnectionTable
from toolbus.server.exchange import ExchangeHandler
from toolbus.server.http_exchange import ConnectionExchange, address_of
from toolbus.server.http_head import KnownHeads, RequestHead
from toolbus.server.http_parser import BadRequest, RequestParser, new_parser
from toolbus.server.memory_budget import MemoryBudget

log = logging.getLogger("toolbus.http")
MAX_HEAD = 2**20  # Bytes of a request's address and headers.
MAX_PIPELINED = 100  # Requests that wait behind the current one. After the last of them, the connection closes.
_UNCOUNTED_HEAD = 2**12  # A head of this many bytes is not examined.
_USUAL_HEAD = 2**15  # A head that takes more memory than this is counted against a limit for all connections.
_HEADER_OVERHEAD = 150  # Bytes of the objects that hold one header.
_UNWANTED_BODY = 2**16  # Bytes of a body that are buffered before its handler has asked for it.
_WANTED_BODY = 2**20  # Bytes that are buffered afterwards.
_REFUSED_BODY_TIMEOUT = 5.0  # Seconds for which a closing connection still takes a body that nobody reads.
_BAD_REQUEST = b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n"
# After this status a client may send any request again, on another connection (RFC 9110, 15.5.20).
_NOT_HANDLED = b"HTTP/1.1 421 Misdirected Request\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


@dataclass
class Port:
    """What the connections of one listener share."""

    handle: ExchangeHandler
    memory: MemoryBudget
    table: ConnectionTable
    idle_timeout: float
    context: Context  # Each request starts with a copy of it.
    is_draining: bool = False
    heads: KnownHeads = field(default_factory=KnownHeads)
    connections: set["HttpConnection"] = field(default_factory=set)
    tasks: dict[ConnectionExchange, asyncio.Task[None]] = field(default_factory=dict)


class HttpConnection(asyncio.Protocol):
    transport: asyncio.Transport
    client: Hashable
    _idle_timer: asyncio.TimerHandle

    def __init__(self, port: Port) -> None:
        self._port = port
        self._loop = asyncio.get_running_loop()
        self._parser: RequestParser | None = new_parser(self)  # None once no further request will be read.
        self._early_head = b""  # A known head that came before its body. The parser has not seen it.
        self._arriving: ConnectionExchange | None = None  # The request whose body is not complete yet.
        self._current: ConnectionExchange | None = None  # The request whose response is not complete yet.
        self._pipelined: deque[ConnectionExchange] = deque()
        self._refusal = b""  # The response to bad input. It is sent after the responses that are due before it.
        self._unparsed = 0  # Bytes that were received since the parser last reported anything.
        self._is_reading = True
        self._active_at = monotonic()
        self._unread = 0  # Bytes that the client had yet to read at the last check for idleness.
        self._writable = asyncio.Event()
        self.is_writable = True
        self.is_draining = port.is_draining

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.client = address_of(transport, "peername")
        self._port.connections.add(self)
        self._close_when_idle()
        self._port.table.opened(self.client, self)

    def connection_lost(self, error: Exception | None) -> None:
        self._idle_timer.cancel()
        self._port.memory.caught_up(self)
        self._port.table.closed(self.client, self)
        self._port.connections.discard(self)
        self.is_writable = False
        self._writable.set()
        if self._current:
            self._current.disconnect()
        self._parser = None
        self._arriving = None
        self._current = None
        self._pipelined.clear()

    # Reading

    def data_received(self, data: bytes) -> None:
        parser = self._parser
        if parser is None:
            return
        if self._current or not parser.is_between_requests:
            return self._parse(parser, data)
        if self._early_head:
            data = self._early_head + data
            self._early_head = b""
        # The usual request has a known head, and its whole body comes with that head or in the next piece.
        text, end_of_head, body = data.partition(b"\r\n\r\n")
        known = self._port.heads.find(text) if end_of_head else None
        if known:
            head, length = known
            if len(body) == length:
                return self._start(ConnectionExchange(self, head, body))
            if not body and length <= _UNWANTED_BODY:
                self._early_head = data
                self._active_at = monotonic()
                return
        self._parse(parser, data)
        if self._current and end_of_head and not known:
            self._port.heads.add(text, self._current.head)

    def _parse(self, parser: RequestParser, data: bytes) -> None:
        self._unparsed += len(data)
        try:
            parser.feed(data)
        except BadRequest as error:
            return self._refuse(f"This is not a valid HTTP request: {error}.")
        if self._unparsed > MAX_HEAD:
            self._refuse(f"A request's headers may be at most {MAX_HEAD // 2**20} MiB.")
        elif self._unparsed > _UNCOUNTED_HEAD:
            self._count_head(self._unparsed, parser.header_count)
        if self._arriving or self._pipelined:
            self._pause_if_ahead()

    def on_head(self, method: bytes, target: bytes, version: str, headers: Headers, keep_alive: bool) -> None:
        if self._unparsed > _UNCOUNTED_HEAD:
            self._count_head(len(target) + sum(len(name) + len(value) for name, value in headers.items()), len(headers))
        self._unparsed = 0
        if self._parser is None:
            return
        try:
            exchange = ConnectionExchange(self, RequestHead.parsed(method, target, version, headers, keep_alive), None)
        except ValueError:
            raise BadRequest("Its address is malformed") from None
        self._arriving = exchange
        if self._current is None:
            self._start(exchange)
        else:
            self._pipelined.append(exchange)
            exchange.keep_alive &= len(self._pipelined) < MAX_PIPELINED

    def on_body(self, piece: bytes) -> None:
        self._unparsed = 0
        if self._arriving:
            self._arriving.add_body(piece)

    def on_end(self) -> None:
        self._unparsed = 0
        exchange = self._arriving
        if exchange:
            self._arriving = None
            exchange.end_body()
            if not exchange.keep_alive:
                self._parser = None
                if exchange.response_ended:
                    self.transport.close()

    def _count_head(self, size: int, header_count: int) -> None:
        size += header_count * _HEADER_OVERHEAD
        if size > _USUAL_HEAD:
            self._port.table.holds_headers(self.client, size)

    def _pause_if_ahead(self) -> None:
        """Stop reading while the client sends faster than its requests are handled."""
        arriving = self._arriving
        is_ahead = bool(self._pipelined)
        if arriving and not arriving.response_ended:
            self._active_at = monotonic()
            is_ahead |= arriving.buffered > (_WANTED_BODY if arriving.reader else _UNWANTED_BODY)
        if is_ahead and self._is_reading and not self.transport.is_closing():
            self._is_reading = False
            self.transport.pause_reading()

    def want_body(self) -> None:
        if not self._is_reading and not self._pipelined and not self.transport.is_closing():
            self._is_reading = True
            self._active_at = monotonic()
            self.transport.resume_reading()

    def _refuse(self, problem: str) -> None:
        """Read no more, answer the requests that are whole, and close."""
        if self._parser is None:  # The bad bytes follow a request that closes the connection anyway.
            return
        self._parser = None
        text = problem.encode()
        self._refusal = b"%bcontent-length: %d\r\n\r\n%b" % (_BAD_REQUEST, len(text), text)
        broken = self._arriving
        self._arriving = None
        if broken and self._pipelined:
            self._pipelined.pop()
        elif broken:
            broken.disconnect()
            self._current = None
            if broken.response_started:
                self._refusal = b""
        if self._current is None:
            self._close()

    # Handling

    def _start(self, exchange: ConnectionExchange) -> None:
        port = self._port
        self._current = exchange
        context = port.context.copy()
        # Without a name, asyncio would take the time to make one.
        port.tasks[exchange] = asyncio.Task(self._handle(exchange), loop=self._loop, name="request", context=context)

    async def _handle(self, exchange: ConnectionExchange) -> None:
        try:
            await self._port.handle(exchange)
        except Exception:
            log.exception("a request failed with an unexpected error")
        finally:
            try:
                if not exchange.response_ended and not exchange.disconnected:
                    await self._end_unanswered(exchange)
            finally:
                del self._port.tasks[exchange]

    async def _end_unanswered(self, exchange: ConnectionExchange) -> None:
        exchange.keep_alive = False
        if self.is_writable and not exchange.response_started:
            error = HttpError(500, "Internal error", code=INTERNAL)
            await respond(exchange.send, error.status, error.reply(None))
        self.transport.close()

    def response_ended(self, exchange: ConnectionExchange) -> None:
        self._current = None
        self._active_at = monotonic()
        if not exchange.keep_alive:
            if exchange.body_ended:
                self._parser = None
                self.transport.close()
            else:
                self._close_after_body()
        elif self._pipelined:
            self._start(self._pipelined.popleft())
        elif self._refusal:
            self._close()
        if not self._is_reading:
            self.want_body()

    def _close_after_body(self) -> None:
        """If we closed while a body is still arriving, the client would get a reset in place of the response."""
        if self.transport.can_write_eof() and not self.transport.is_closing():
            with suppress(OSError):
                self.transport.write_eof()
        self._idle_timer.cancel()
        self._idle_timer = self._loop.call_later(_REFUSED_BODY_TIMEOUT, self.transport.abort)

    def _close(self) -> None:
        if self._refusal and not self.transport.is_closing():
            self.transport.write(self._refusal)
        self.transport.close()

    # Writing

    def pause_writing(self) -> None:
        self.is_writable = False
        self._writable.clear()
        account = self._port.table.account_of(self.client)
        self._port.memory.fell_behind(self, account, self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        self.is_writable = True
        self._writable.set()
        self._port.memory.caught_up(self)
        self._unread = 0

    async def drain(self) -> None:
        await self._writable.wait()

    # Closing

    def is_idle(self) -> bool:
        return self._current is None and not self._early_head and not self.transport.get_write_buffer_size()

    def current_request(self) -> ConnectionExchange | None:
        return self._current

    def abort(self) -> None:
        self.transport.abort()

    def close_unless_busy(self) -> None:
        """A request may be on its way, or wait unread. The refusal becomes its response: it did not run."""
        if self.is_idle() and not self.transport.is_closing():
            with suppress(RuntimeError):  # Its last response has closed our half of the connection already.
                self.transport.write(_NOT_HANDLED)
        if self._current is None and not self._early_head:
            self.transport.close()

    def _close_when_idle(self) -> None:
        """A client that has stopped in the middle of sending a request or reading a reply also counts as idle."""
        timeout = self._port.idle_timeout
        earlier = self._unread
        self._unread = self.transport.get_write_buffer_size()
        is_handling = self._current and (self._current.body_ended or not self._is_reading)
        left = timeout if is_handling or self._unread else self._active_at + timeout - monotonic()
        if self._unread and self._unread == earlier:
            self.transport.abort()
        elif left <= 0:
            self.transport.close()
        else:
            self._idle_timer = self._loop.call_later(left, self._close_when_idle)
