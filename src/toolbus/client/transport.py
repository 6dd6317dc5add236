"""The base of the client transports. A transport carries JSON-RPC messages, whatever the protocol revision."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from toolbus.protocol.endpoint import RequestContext
from toolbus.protocol.json import JsonObject


class Carrier(Protocol):
    """What reads a call's response over HTTP."""

    def cancel(self) -> object: ...


class PendingRequest(msgspec.Struct, eq=False):
    """A request that is waiting for its reply."""

    id: int
    method: str
    ctx: RequestContext
    reply: asyncio.Future[JsonObject]
    sent: float
    timeout: float | None
    is_relayed: bool = False  # As in `Request`.
    input_requests: int = 0  # Input requests that wait for the caller. The timeout is paused meanwhile.
    carrier: Carrier | None = None

    def fail(self, error: Exception) -> None:
        if not self.reply.done():
            self.reply.set_exception(error)


class Transport:
    """Carries messages to and from one server."""

    kind: str  # "stdio", "http" or "sse".
    name = ""  # The server's, for the log.
    url: str | None = None
    pid: int | None = None
    printed = 0  # Bytes that a child has written besides its messages.
    version: str | None = None  # Set once a handshake has agreed one.

    def __init__(self) -> None:
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # Why it takes no new calls.
        # Set by the dispatcher. The call is given where the transport knows which one a message belongs to.
        self.on_message: Callable[[Any, PendingRequest | None], None] = lambda message, call: None
        # It is offered the bytes of each message first, and returns whether it has taken that message.
        self.on_bytes: Callable[[bytes], bool] = lambda data: False
        self.on_lost: Callable[[str], None] = lambda reason: None  # No call in flight will be answered.

    @property
    def stateful(self) -> bool:
        """Whether the server may lose state if this is closed."""
        return True

    async def open(self) -> None:
        """Raises `Unavailable`, with the cause and the fix."""

    def send(
        self, message: JsonObject, call: PendingRequest | None = None, headers: dict[str, str] | None = None
    ) -> None:
        """Send without waiting. A failure goes to the call."""
        raise NotImplementedError

    async def initialized(self, message: JsonObject) -> None:
        """Send the handshake's last message, which must arrive before any other."""
        self.send(message)

    def stderr_tail(self) -> str:
        """A clause that ends a message about the server with the end of its stderr."""
        return ""

    def timeout_hint(self, since: float) -> str:
        """A clause that ends a timeout's message, if something after this `monotonic` time may explain it."""
        return ""

    def end(self, reason: str) -> None:
        if not self.ended.done():
            self.ended.set_result(reason)

    def fail_all(self, reason: str) -> None:
        self.end(reason)
        self.on_lost(self.ended.result())

    async def close(self) -> None:
        raise NotImplementedError
