"""What the HTTP transports need of an HTTP client. `origin_client.py` is the one that uses the network."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import urlsplit

from toolbus.client.memory_limit import TOO_LARGE
from toolbus.protocol.errors import OutcomeUnknown
from toolbus.protocol.json import MAX_MESSAGE


def is_event_stream(headers: Mapping[str, str]) -> bool:
    return headers.get("content-type", "").lower().startswith("text/event-stream")


@dataclass(slots=True)
class Response:
    status: int
    headers: Mapping[str, str]  # Looked up in lower case.
    chunks: AsyncIterator[bytes]
    has_arrived: Callable[[], bool] = lambda: False  # Whether the whole body is known to be here, read or not.

    @property
    def streams(self) -> bool:
        return is_event_stream(self.headers)

    async def read(self) -> bytes:
        parts = []
        size = 0
        async for chunk in self.chunks:
            parts.append(chunk)
            size += len(chunk)
            if size > MAX_MESSAGE:
                raise OutcomeUnknown(TOO_LARGE)
        return b"".join(parts)


class SentRequest(Protocol):
    """A request that has no task. It calls one of its two callbacks, once, unless it is cancelled.

    `on_message` gets the message, if the response arrived whole and holds just that. For any other response or a
    failure, `on_other` is called, and must lead to `exchange` or `cancel`.
    """

    on_message: Callable[[bytes], None]
    on_other: Callable[[], None]

    def exchange(self) -> AbstractAsyncContextManager[Response]:
        """Go on as if the request had been made with `HttpClient.request`."""

    def cancel(self) -> None:
        """Give up the response, unless it has been read or `exchange` has taken it."""


class HttpClient(Protocol):
    def request(
        self, verb: str, url: str, headers: dict[str, str], body: bytes | None = None
    ) -> AbstractAsyncContextManager[Response]: ...

    def post_now(self, url: str, headers: dict[str, str], body: bytes) -> SentRequest | None:
        """Send a POST, if that needs no waiting. After None, nothing has been sent."""

    async def close(self) -> None: ...


class Credentials(Protocol):
    """A sign-in to one server."""

    async def headers(self) -> dict[str, str]: ...

    def current_headers(self) -> dict[str, str] | None:
        """The same as `headers`, or None if that has to wait."""

    async def renew(self, sent: Mapping[str, str], status: int, challenge: str) -> bool:
        """A request was refused with 401 or 403. Whether to try it again; or raise `Unavailable` with the fix."""


def origin(url: str) -> str:
    """All of an address that is safe to show: its user, path and query may hold secrets."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
