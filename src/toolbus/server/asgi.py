"""The few parts of ASGI that the HTTP transports need."""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

from toolbus.protocol.errors import INVALID_REQUEST, McpError
from toolbus.protocol.json import encode

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]
HeaderList = Iterable[tuple[bytes, bytes]]

_JSON = (b"content-type", b"application/json")


class HttpError(McpError):
    """Refuses a request with an HTTP status."""

    def __init__(self, status: int, message: str, headers: HeaderList = (), code: int = INVALID_REQUEST) -> None:
        super().__init__(code, message)
        self.status = status
        self.headers = headers


async def respond(send: Send, status: int, value: Any = None, headers: HeaderList = ()) -> None:
    """Answer with JSON, or with nothing."""
    body = b"" if value is None else encode(value)
    length = (b"content-length", b"%d" % len(body))
    headers = [_JSON, length, *headers] if body else [length, *headers]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
