"""Connections to servers in the gateway's own process: to an endpoint directly, or through an ASGI app."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, MutableMapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from toolbus._util.task_set import TaskSet
from toolbus.client.http import StreamableHttpTransport
from toolbus.client.http_client import Response
from toolbus.client.negotiation import connected
from toolbus.client.session import Connection
from toolbus.client.settings import ClientSettings
from toolbus.client.transport import Transport
from toolbus.protocol.endpoint import Handler, Request, RequestContext
from toolbus.protocol.errors import OutcomeUnknown
from toolbus.protocol.json import JsonObject
from toolbus.protocol.revisions import DISCOVER, MODERN
from toolbus.server.asgi import App


@dataclass
class _DirectConnection:
    handler: Handler
    server_info: JsonObject
    dispatcher: None = None

    def handle(self, request: Request, ctx: RequestContext) -> Awaitable[JsonObject]:
        request.is_relayed = False  # The server may pass the request on, and read the result.
        return self.handler(request, ctx)


@asynccontextmanager
async def connect_endpoint(server: Any, handle: Handler) -> AsyncIterator[Any]:
    """Send requests straight to `handle`. The server's `running()` and `info` are used if it has them."""
    async with server.running() if hasattr(server, "running") else AsyncExitStack():
        found = await handle(Request(DISCOVER, {}), RequestContext())
        about = {"serverInfo": getattr(server, "info", None), "protocolVersion": MODERN, "transport": "in-process"}
        yield _DirectConnection(handle, found | about)


@asynccontextmanager
async def connect_asgi(app: Any, settings: ClientSettings) -> AsyncIterator[Connection]:
    """Speak Streamable HTTP to the Starlette app of an SDK or FastMCP server."""

    def make_transport(kind: str) -> Transport:
        return StreamableHttpTransport("/mcp", _AsgiClient(app))

    # In the modern revision, `ctx.elicit` of these servers cannot reach a client.
    handshake_first = {"transport": "http", "modern": False}
    async with (
        app.router.lifespan_context(app),
        connected(make_transport, "http", settings, handshake_first) as connection,
    ):
        connection.server_info["transport"] = "in-process"
        yield connection


class _AsgiClient:
    """HTTP requests to an ASGI app, with no socket between."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._serving = TaskSet()

    def post_now(self, url: str, headers: dict[str, str], body: bytes) -> None:
        """An app always needs a task."""

    @asynccontextmanager
    async def request(
        self, verb: str, url: str, headers: dict[str, str], body: bytes | None = None
    ) -> AsyncIterator[Response]:
        events: asyncio.Queue[MutableMapping[str, Any]] = asyncio.Queue()
        unread = [{"type": "http.request", "body": body or b""}]
        disconnected = asyncio.Event()

        async def receive() -> JsonObject:
            if unread:
                return unread.pop()
            await disconnected.wait()
            return {"type": "http.disconnect"}

        async def chunks() -> AsyncIterator[bytes]:
            more = True
            while more:
                event = await events.get()
                more = event.get("more_body", False)
                yield event.get("body", b"")

        sent = [(name.encode(), value.encode()) for name, value in (headers | {"host": "127.0.0.1:80"}).items()]
        scope = {"type": "http", "method": verb, "scheme": "http", "path": url, "query_string": b"", "headers": sent}
        serving = self._serving.hold(asyncio.ensure_future(self._app(scope, receive, events.put)))
        serving.add_done_callback(lambda _: events.put_nowait({}))
        try:
            if not (start := await events.get()):
                raise OutcomeUnknown("failed without a response")
            received = {name.decode().lower(): value.decode() for name, value in start["headers"]}
            yield Response(start["status"], received, chunks())
        finally:
            disconnected.set()

    async def close(self) -> None:
        if self._serving:
            await asyncio.wait(self._serving, timeout=1)
