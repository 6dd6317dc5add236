"""Three changes to how uvicorn treats a connection."""

import asyncio
from time import monotonic
from typing import Any

MAX_HEAD = 2**20  # Bytes of a request's address and headers.


class _Joined:
    """A transport that sends a response's head together with its body: one system call and one packet, not two."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self.is_closing, self.head = transport, transport.is_closing, b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if head := self.head:
            self.head = b""
            self._transport.write(head + data)
        elif data.startswith(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n"):
            self.head = data
        else:
            self._transport.write(data)

    def close(self) -> None:
        if self.head:
            self.write(b"")
        self._transport.close()


def tuned(protocol: Any, patience: float) -> Any:
    """uvicorn's protocol class, with joined writes, a bound on headers, and one idle timer for a whole connection."""

    class Tuned(protocol):  # type: ignore[misc]
        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(transport)
            self.transport, self._answered = _Joined(transport), monotonic()
            self._queues_requests = hasattr(self, "pipeline")  # httptools' protocol does; h11's does not.
            self._head_size = 0
            self._close_when_idle()

        def data_received(self, data: bytes) -> None:
            cycle = self.cycle
            # httptools gathers headers without end, also those that trail a chunked body which we have turned away.
            if cycle is None or cycle.scope is not self.scope or (cycle.more_body and self._is_trailing()):
                if self._head_size > MAX_HEAD and self._queues_requests:
                    self.send_400_response(f"A request's headers may be at most {MAX_HEAD // 2**20} MiB.")
                    return
                self._head_size += len(data)
            else:
                self._head_size = 0
            protocol.data_received(self, data)

        def on_header(self, name: bytes, value: bytes) -> None:
            if (name := name.lower()) == b"expect":
                protocol.on_header(self, name, value)
            else:  # All that uvicorn does with any other.
                self.headers.append((name, value.rstrip()))

        def _is_trailing(self) -> bool:
            return self.cycle.response_complete and b"transfer-encoding" in dict(self.headers)

        def _close_when_idle(self) -> None:
            busy = self.cycle is not None and not self.cycle.response_complete
            if (left := patience if busy else self._answered + patience - monotonic()) <= 0:
                self.transport.close()
            else:
                self._idle = self.loop.call_later(left, self._close_when_idle)

        def on_response_complete(self) -> None:
            if self.transport.head:  # The answer to HEAD has no body.
                self.transport.write(b"")
            self._answered = monotonic()
            if self._queues_requests and not self.pipeline and not self.transport.is_closing():
                self.flow.resume_reading()  # All that uvicorn has left to do, but for its timer.
            else:
                protocol.on_response_complete(self)

        def connection_lost(self, error: Exception | None) -> None:
            self._idle.cancel()
            super().connection_lost(error)

    return Tuned
