"""A conversation lives in one process. This passes a request to the node whose session or parked call it continues.

The request goes on as it came, token and all, so its owner checks it. If the owner is gone it is answered here, where
a session is unknown and a parked call's outcome is too.
"""

import asyncio
import re
from collections.abc import Awaitable, MutableMapping
from contextlib import suppress
from typing import Any

import aiohttp
from yarl import URL

from toolbus.mesh.leases import Leases
from toolbus.protocol.errors import OutcomeUnknown, Unavailable
from toolbus.protocol.framing import event
from toolbus.protocol.messages import id_of
from toolbus.protocol.wire import decode, encode
from toolbus.server.asgi import App, HttpError, Receive, Scope, Transmit, respond
from toolbus.server.http import HttpApp

_FORWARDED = b"toolbus-forwarded"
_OF_ONE_HOP = {b"connection", b"keep-alive", b"transfer-encoding", b"content-length", b"expect", b"upgrade", b"te"}
_OWNER = re.compile(rb"([0-9a-f]{12})\.")
_ROUTES = ("mcp", "messages", "api/asking")
_CONNECT_TIMEOUT = 3


class _Elsewhere(Exception):
    def __init__(self, owner: str, body: bytes) -> None:
        self.owner, self.body = owner, body


def _message(body: bytes) -> Any:
    try:
        return decode(body)
    except ValueError:
        return None


def _request_state(body: bytes) -> bytes:
    if b'"requestState"' in body:
        with suppress(LookupError, TypeError, AttributeError, UnicodeError):
            return bytes(_message(body)["params"]["requestState"].encode())
    return b""


class Forwarder:
    """ASGI middleware around `app`, which has `http` inside it. A node's lease is under its id."""

    def __init__(self, app: App, http: HttpApp, leases: Leases) -> None:
        self._app, self._http, self._leases = app, http, leases
        self._own = http.front.node.encode()
        self._paths = {f"{http.prefix}/{route}{end}" for route in _ROUTES for end in ("", "/")}
        self._streams: set[asyncio.Task[None]] = set()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=30),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
        )
        http.on_draining.append(lambda: [stream.cancel() for stream in self._streams])

    async def __call__(self, scope: Scope, receive: Receive, send: Transmit) -> None:
        if scope.get("path") not in self._paths:
            return await self._app(scope, receive, send)
        try:
            if scope["method"] == "POST":
                return await self._app(scope, self._watching(scope, receive), send)
            with suppress(HttpError):  # A stranger is refused here, at no cost to the other nodes.
                await self._http.gate.caller(dict(scope["headers"]))
                self._require_own(scope, b"")
        except _Elsewhere as elsewhere:
            if await self._forward(elsewhere.owner, elsewhere.body, scope, receive, send):
                return None
            receive = _replaying(elsewhere.body, receive)
        await self._app(scope, receive, send)

    def _watching(self, scope: Scope, receive: Receive) -> Receive:
        """The app reads a body only once it has checked the host and the token, and bounds its size."""
        parts: list[bytes] = []

        async def watched() -> MutableMapping[str, Any]:
            received = await receive()
            if received["type"] == "http.request":
                parts.append(received.get("body", b""))
                if not received.get("more_body"):
                    self._require_own(scope, b"".join(parts))
                    parts.clear()
            return received

        return watched

    def _require_own(self, scope: Scope, body: bytes) -> None:
        headers = dict(scope["headers"])
        id = _request_state(body) or headers.get(b"mcp-session-id")
        id = id or scope["query_string"].partition(b"session_id=")[2]
        if id and (owner := _OWNER.match(id)) and owner[1] != self._own and _FORWARDED not in headers:
            raise _Elsewhere(owner[1].decode(), body)

    async def _forward(self, owner: str, body: bytes, scope: Scope, receive: Receive, send: Transmit) -> bool:
        """False if the request provably did not reach its owner."""
        if owner not in self._leases.held:  # It may have joined a moment ago.
            with suppress(Unavailable):
                await self._leases.sync()
        if not (url := self._leases.held.get(owner, {}).get("url")):
            return False
        reply = _Reply(send, body)
        relay = asyncio.create_task(self._relay(url, body, scope, reply))
        hung_up = asyncio.create_task(_until_disconnect(receive))
        if scope["method"] == "GET":
            self._streams.add(relay)
        try:
            # A machine that vanishes closes no connection, but its lease ends.
            while owner in self._leases.held and not (relay.done() or hung_up.done()):
                await asyncio.wait([relay, hung_up], timeout=1, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._streams.discard(relay)
            hung_up.cancel()
            relay.cancel()
        try:
            await relay
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            return False
        except (aiohttp.ClientError, OSError, ValueError, asyncio.CancelledError):
            await reply.cut_short()
        return True

    async def _relay(self, url: str, body: bytes, scope: Scope, reply: "_Reply") -> None:
        passed = [*((name, value) for name, value in scope["headers"] if name not in _OF_ONE_HOP), (_FORWARDED, b"1")]
        headers = [(name.decode("latin-1"), value.decode(errors="replace")) for name, value in passed]
        target = URL(url).with_path(scope["path"]).with_query(scope["query_string"].decode("latin-1"))
        async with self._session.request(
            scope["method"], target, headers=headers, data=body or None, allow_redirects=False
        ) as response:
            kept = [(name.lower(), value) for name, value in response.raw_headers if name.lower() not in _OF_ONE_HOP]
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

    def __init__(self, send: Transmit, request: bytes) -> None:
        self._send, self._request = send, request
        self._begun = self._ended = False

    async def whole(self, status: int, headers: list[tuple[bytes, bytes]], body: bytes) -> None:
        await self.begin(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self.write(body, more=False)

    async def begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        self._begun = True

    async def write(self, data: bytes, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})
        self._ended = not more

    async def cut_short(self) -> None:
        id = id_of(_message(self._request))
        lost = OutcomeUnknown("Outcome unknown: the node that had this conversation stopped before it answered.")
        if not self._begun:
            await respond(self._send, 502 if id is None else 200, lost.reply(id))
        elif not self._ended:
            await self.write(b"" if id is None else b"\n\n" + event(encode(lost.reply(id))), more=False)


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def replayed() -> MutableMapping[str, Any]:
        return unread.pop() if unread else await receive()

    return replayed
