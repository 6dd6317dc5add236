"""Two changes to how uvicorn treats a connection."""

import asyncio
from typing import Any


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
    """uvicorn's protocol class, with joined writes, and an end for a connection that never makes a request."""

    class Tuned(protocol):  # type: ignore[misc]
        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(transport)
            self.transport = _Joined(transport)
            self._unused = asyncio.get_running_loop().call_later(patience, self._close_if_unused)

        def _close_if_unused(self) -> None:
            if self.cycle is None:
                self.transport.close()

        def on_response_complete(self) -> None:
            if self.transport.head:  # The answer to HEAD has no body.
                self.transport.write(b"")
            protocol.on_response_complete(self)

        def connection_lost(self, error: Exception | None) -> None:
            self._unused.cancel()
            super().connection_lost(error)

    return Tuned
