"""One HTTP/1.1 connection to a server. It carries one request at a time, and httptools parses the responses."""

import asyncio
from collections.abc import Callable
from typing import Self, cast

import httptools
from multidict import CIMultiDict

from toolbus.protocol.errors import OutcomeUnknown
from toolbus.server.http_exchange import WORTH_COPYING

MAX_HEAD = 2**18  # Bytes of a response's headers.
_MOST_BUFFERED = 2**21  # Bytes of a body that wait for its reader, past which the server is made to wait.


class ClientConnection(asyncio.Protocol):
    """Call `send`, await `more` until there is a `status`, and iterate for the body."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._parser = self._new_parser()
        self._waiter: asyncio.Future[None] | None = None
        self._problem: str | None = None  # Why nothing more will arrive.
        self._keep_alive = False
        self._is_head_only = False
        self._pieces: list[bytes] = []
        self._buffered = 0
        self._unparsed = 0  # Bytes that were received since the last piece of the body.
        self._is_complete = True
        self._arriving_headers: list[tuple[bytes, bytes]] = []
        self._raw_headers: list[tuple[bytes, bytes]] = []  # What `headers` was made from.
        self.status = 0  # Until the head has arrived.
        self.headers: CIMultiDict[str] = CIMultiDict()  # Several responses may share them.
        self.on_progress: Callable[[ClientConnection], None] | None = None  # For a reader that does not await `more`.
        self.idle_since = 0.0  # Zero until it has carried a request.

    def _new_parser(self) -> httptools.HttpResponseParser:
        parser = httptools.HttpResponseParser(self)
        # Browsers accept these mistakes, so there are servers that make them.
        parser.set_dangerous_leniencies(
            lenient_headers=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        return parser

    def send(self, head: bytes, body: bytes = b"", *, is_head_only: bool = False) -> None:
        """`is_head_only` says that the response has no body, whatever its headers announce."""
        self.expect_response(is_head_only)
        self.write(head, body)

    def expect_response(self, is_head_only: bool = False) -> None:
        """The first half of `send`. `write` is the second."""
        self.status = 0
        self._is_head_only = is_head_only
        self._is_complete = False
        self._unparsed = 0

    def write(self, head: bytes, body: bytes) -> None:
        if self.transport.is_closing():
            self._fail("dropped the connection")
        elif len(body) < WORTH_COPYING:
            self.transport.write(head + body)
        else:
            self.transport.writelines((head, body))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        while not self._pieces:
            if self._is_complete:
                raise StopAsyncIteration
            await self.more()
        if len(self._pieces[0]) < WORTH_COPYING:
            data = b"".join(self._pieces)
            self._pieces.clear()
        else:
            data = self._pieces.pop(0)
        was_paused = self._buffered > _MOST_BUFFERED
        self._buffered -= len(data)
        if was_paused and self._buffered <= _MOST_BUFFERED and not self.transport.is_closing():
            self.transport.resume_reading()
        return data

    def more(self) -> asyncio.Future[None]:
        """Wait until something more has arrived."""
        if self._problem:
            raise OutcomeUnknown(self._problem)
        self._waiter = self._loop.create_future()
        return self._waiter

    def is_complete(self) -> bool:
        """Whether the whole response has arrived."""
        return self._is_complete

    def is_waiting_for_body(self) -> bool:
        """Whether nothing has happened yet, apart from the head of a plain success."""
        if self._pieces or self._is_complete or self._problem:
            return False
        return not self.status or (self.status == 200 and "set-cookie" not in self.headers)

    def whole_body(self) -> bytes | None:
        """The body, if all of it has arrived. This leaves it unread."""
        return b"".join(self._pieces) if self._is_complete else None

    def finish(self) -> bool:
        """Drop what is unread of the response. Return whether the connection can carry another request."""
        self._pieces.clear()
        is_paused = self._buffered > _MOST_BUFFERED
        self._buffered = 0
        if not self._is_complete or not self._keep_alive or is_paused or self.transport.is_closing():
            return False
        return not self.transport.get_write_buffer_size()  # A server may answer before it has read the request.

    def close(self) -> None:
        self._fail("was closed")

    def _fail(self, problem: str) -> None:
        self._problem = self._problem or problem
        self.transport.abort()
        self._wake()

    def _wake(self) -> None:
        if self.on_progress:
            self.on_progress(self)
        elif self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    # What the event loop reports

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self._fail("sent a response that is not valid HTTP")
        if self._unparsed > MAX_HEAD:
            return self._fail(f"sent over {MAX_HEAD // 2**10} KiB of headers")
        if self._is_head_only and self.status:  # The parser would wait for a body.
            self._parser = self._new_parser()
        if self._buffered > _MOST_BUFFERED:
            self.transport.pause_reading()
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        if self.status and not error and not self._problem and self._ends_by_closing():
            self._is_complete = True
        cause = f" ({type(error).__name__})" if error else ""
        self._problem = self._problem or f"dropped the connection{cause}"
        self._wake()
        del self._parser  # It refers to this object, which would make a reference cycle.

    def _ends_by_closing(self) -> bool:
        return "content-length" not in self.headers and "transfer-encoding" not in self.headers

    # What httptools reports

    def on_message_begin(self) -> None:
        if self._is_complete:
            raise ValueError("No request is waiting for a response.")
        self._arriving_headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Others come after a chunked body.
            self._arriving_headers.append((name, value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:  # Others, such as "103 Early Hints", come before the real response.
            self.status = status
            self._keep_alive = self._parser.should_keep_alive()
            self._is_complete = self._is_head_only
            if self._arriving_headers != self._raw_headers:  # A busy server's streams mostly start the same.
                self._raw_headers = self._arriving_headers
                self.headers = CIMultiDict(
                    (name.decode("latin-1"), value.rstrip().decode("utf-8", "surrogateescape"))
                    for name, value in self._raw_headers
                )

    def on_body(self, piece: bytes) -> None:
        if self._is_complete:
            raise ValueError("This response may not have a body.")
        self._unparsed = 0
        self._pieces.append(piece)
        self._buffered += len(piece)

    def on_message_complete(self) -> None:
        self._is_complete = self.status != 0
