"""Forwards a request to the node that owns its session or suspended call, because those live in one process.

The request is forwarded unchanged, with its token, and the owner authenticates it. If the owner has stopped, this node
answers instead: the session is not found, or the suspended call's outcome is unknown.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

import aiohttp
from yarl import URL

from toolbus.cluster.leases import Leases
from toolbus.protocol.errors import OutcomeUnknown, Unavailable
from toolbus.protocol.framing import event
from toolbus.protocol.json import JsonObject, encode
from toolbus.protocol.messages import id_of
from toolbus.protocol.owned_ids import owner_of
from toolbus.server.asgi import HttpError, Receive, Scope, Send, respond
from toolbus.server.exchange import AsgiExchange, Exchange, ExchangeHandler
from toolbus.server.http import HttpApp
from toolbus.server.request_body import AFTER_PARSING
from toolbus.server.tls import PINNED_NAME

_FORWARDED = b"toolbus-forwarded"
_HOP_BY_HOP_HEADERS = {
    b"connection",
    b"keep-alive",
    b"transfer-encoding",
    b"content-length",
    b"expect",
    b"upgrade",
    b"te",
}
_ROUTES = ("mcp", "messages", "api/asking")
_CONNECT_TIMEOUT = 3


class _Forwarded(Exception):
    """Another node has answered the request, so the app must not."""


def _request_state(message: Any) -> bytes:
    with suppress(LookupError, TypeError, AttributeError, UnicodeError):
        return bytes(message["params"]["requestState"].encode())
    return b""


class Forwarder:
    """Middleware around `handle`, which leads to `http`. Each node's lease is stored under the node's id."""

    def __init__(self, handle: ExchangeHandler, http: HttpApp, leases: Leases) -> None:
        self._handle = handle
        self._http = http
        self._leases = leases
        self._own = http.dispatcher.node
        self._paths = {f"{http.prefix}/{route}{end}" for route in _ROUTES for end in ("", "/")}
        self._views_path = f"{http.prefix}/mcp/"
        self._streams: set[asyncio.Task[None]] = set()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=30),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
        )
        http.on_draining.append(lambda: [stream.cancel() for stream in self._streams])

    def __call__(self, exchange: Exchange) -> Awaitable[None]:
        path = exchange.head.path
        if path not in self._paths and not path.startswith(self._views_path):
            return self._handle(exchange)
        body = exchange.whole_body
        if body is not None and b"requestState" not in body and not self._other_owner(exchange, None):
            return self._handle(exchange)
        return self._forward_or_handle(exchange)

    async def _forward_or_handle(self, exchange: Exchange) -> None:
        scope = exchange.scope
        receive = exchange.receive
        send = exchange.send

        async def forward(body: bytes, message: Any) -> None:
            owner = self._other_owner(exchange, message)
            if owner and await self._forward(owner, body, _Reply(send, id_of(message)), scope, receive):
                raise _Forwarded

        with suppress(_Forwarded):
            if exchange.head.method != "POST":
                with suppress(HttpError):  # An unauthenticated request is not forwarded. The app refuses it below.
                    caller = await self._http.guard.authenticate(exchange.head.headers)
                    self._http.connections.identify(exchange.client, caller)
                    await forward(b"", None)
            # The app reads a body only once it has checked the host and the token, and within the memory budget.
            await self._handle(AsgiExchange({**scope, AFTER_PARSING: forward}, receive, send))

    def _other_owner(self, exchange: Exchange, message: Any) -> str | None:
        headers = exchange.head.headers
        id = _request_state(message) or headers.get(b"mcp-session-id")
        id = id or exchange.scope["query_string"].partition(b"session_id=")[2]
        owner = owner_of(id.decode("latin-1"))
        if owner == self._own or _FORWARDED in headers:
            return None
        return owner

    async def _forward(self, owner: str, body: bytes, reply: "_Reply", scope: Scope, receive: Receive) -> bool:
        """Forward a request. Return False only if it certainly did not reach its owner."""
        if owner not in self._leases.held:  # It may have joined a moment ago.
            with suppress(Unavailable):
                await self._leases.sync()
        lease = self._leases.held.get(owner, {})
        if not lease.get("url"):
            return False
        relay = asyncio.create_task(self._relay(lease, body, scope, reply))
        disconnected = asyncio.create_task(_until_disconnect(receive))
        if scope["method"] == "GET":
            self._streams.add(relay)
        try:
            # A machine that loses power or its network does not close connections, but its lease expires.
            while owner in self._leases.held and not (relay.done() or disconnected.done()):
                await asyncio.wait([relay, disconnected], timeout=1, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._streams.discard(relay)
            disconnected.cancel()
            relay.cancel()
        try:
            await relay
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            return False
        except (aiohttp.ClientError, OSError, ValueError, asyncio.CancelledError):
            await reply.abort()
        return True

    async def _relay(self, lease: JsonObject, body: bytes, scope: Scope, reply: "_Reply") -> None:
        passed = [
            *((name, value) for name, value in scope["headers"] if name not in _HOP_BY_HOP_HEADERS),
            (_FORWARDED, b"1"),
        ]
        headers = [(name.decode("latin-1"), value.decode(errors="replace")) for name, value in passed]
        target = URL(lease["url"]).with_path(scope["path"]).with_query(scope["query_string"].decode("latin-1"))
        pinned = aiohttp.Fingerprint(bytes.fromhex(lease["certificate"])) if "certificate" in lease else None
        async with self._session.request(
            scope["method"],
            target,
            headers=headers,
            data=body or None,
            allow_redirects=False,
            ssl=pinned or True,
            server_hostname=PINNED_NAME if pinned else None,
        ) as response:
            kept = [
                (name.lower(), value) for name, value in response.raw_headers if name.lower() not in _HOP_BY_HOP_HEADERS
            ]
            if response.content_length is not None:
                return await reply.whole(response.status, kept, await response.read())
            await reply.begin(response.status, kept)
            async for chunk in response.content.iter_any():
                await reply.write(chunk)
            await reply.write(b"", more=False)

    def close(self) -> Awaitable[None]:
        return self._session.close()


class _Reply:
    """The owner's response on its way to the caller."""

    def __init__(self, send: Send, id: Any) -> None:
        self._send = send
        self._id = id
        self._begun = False
        self._ended = False

    async def whole(self, status: int, headers: list[tuple[bytes, bytes]], body: bytes) -> None:
        await self.begin(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self.write(body, more=False)

    async def begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        self._begun = True

    async def write(self, data: bytes, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})
        self._ended = not more

    async def abort(self) -> None:
        id = self._id
        lost = OutcomeUnknown("Outcome unknown: the node that had this conversation stopped before it answered.")
        if not self._begun:
            await respond(self._send, 502 if id is None else 200, lost.reply(id))
        elif not self._ended:
            await self.write(b"" if id is None else b"\n\n" + event(encode(lost.reply(id))), more=False)


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
