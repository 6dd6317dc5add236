"""Serving over HTTP: Streamable HTTP of every revision at `/mcp`, and HTTP+SSE at `/sse`."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Any
from urllib.parse import quote

from toolbus._util.deadlines import DeadlineTimer
from toolbus._util.task_set import TaskSet
from toolbus.protocol import messages
from toolbus.protocol.endpoint import Caller
from toolbus.protocol.errors import METHOD_NOT_FOUND, McpError
from toolbus.protocol.framing import event
from toolbus.protocol.headers import MODERN_ERRORS, Headers, McpHeaders
from toolbus.protocol.json import JsonObject
from toolbus.protocol.revisions import LEGACY, META_PROTOCOL_VERSION, MODERN
from toolbus.server.asgi import App, HeaderList, HttpError, respond
from toolbus.server.auth import HttpGuard
from toolbus.server.connection_table import CONNECTIONS, ConnectionTable
from toolbus.server.dispatcher import Dispatcher
from toolbus.server.exchange import AsgiExchange, Exchange
from toolbus.server.http_route import Route
from toolbus.server.memory_budget import MemoryBudget
from toolbus.server.request_body import BODY, MUST_WAIT, Body
from toolbus.server.response import HttpResponder
from toolbus.server.session import ServerSession
from toolbus.server.session_manager import SessionManager
from toolbus.server.settings import HttpSettings
from toolbus.telemetry import span_attributes, spans

_STATUS = dict.fromkeys(MODERN_ERRORS, 400) | {METHOD_NOT_FOUND: 404}
_LEGACY_VERSIONS = {None, *LEGACY}
# The first few requests in flight with a body this short are not counted against `http.memory`, which saves time.
# Together they can take 8 MiB.
_UNCOUNTED_BODY = 2**10
_MAX_UNCOUNTED = 256
_WATCH_AFTER = 0.5  # Seconds. Watching for a disconnect takes a task, and most calls are answered sooner.


class HttpApp:
    """Requests for paths that are not MCP's go to `others`. Their Host and Origin are checked, but not their token."""

    def __init__(
        self, dispatcher: Dispatcher, settings: HttpSettings, guard: HttpGuard, others: App | None = None
    ) -> None:
        self.dispatcher = dispatcher
        self.settings = settings
        self.guard = guard
        self.others = others
        self.sessions = SessionManager(settings)
        self.prefix = f"/{settings.prefix.strip('/')}".rstrip("/")
        self._slow_calls: DeadlineTimer[HttpResponder] = DeadlineTimer(
            lambda responder: responder.watch(settings.heartbeat)
        )
        self.on_draining: list[Callable[[], object]] = []  # To end streams that a wrapper holds.
        self._streams: set[HttpResponder] = set()
        self._sse_calls = TaskSet()
        self.memory = MemoryBudget(settings.memory)
        self._uncounted = 0
        self.connections = ConnectionTable()
        self.opens_sessions = True  # If not, any copy of the server can answer any Streamable HTTP request.
        self.has_view: Callable[[str], bool] | None = None  # If set, each view is served at `/mcp/NAME`.

    async def handle(self, exchange: Exchange) -> None:
        head = exchange.head
        body = None
        is_uncounted = False
        try:
            route: Route | None = head.route
            if route is None:
                route = head.route = Route(head, self.guard, self.prefix, self.has_view is not None)
            if route.has_origin:
                send = self.guard.for_origin(head.headers, exchange.send)
                exchange = AsgiExchange(exchange.scope, exchange.receive, send)
                if head.method == "OPTIONS":
                    return await respond(send, 200)
            if not route.is_mcp:
                body = Body(self.memory)
                return await self._to_others(exchange, route.base, body)
            caller = route.caller or await self.guard.authenticate(head.headers, exchange)
            self.connections.identify(exchange.client, caller)
            if route.view is not None:
                caller = self._in_view(caller, route.view, route.base)
            if spans.exporter:
                span_attributes.received_over_http(exchange.scope, head.headers)
            responder = HttpResponder(exchange, self.guard, self.memory, caller.account)
            if not route.has_message:
                return await self._without_body(head.method, route, caller, responder)
            if not route.is_json:
                raise HttpError(415, "Send `Content-Type: application/json`.")
            data = exchange.whole_body
            if data and len(data) <= _UNCOUNTED_BODY and self._uncounted < _MAX_UNCOUNTED and route.path == "/mcp":
                is_uncounted = True
                self._uncounted += 1
                self.memory.recent_callers.note(caller.account)
                return await self._post(messages.parse(data), route.mcp, head.headers, caller, responder)
            body = Body(self.memory)
            message: Any = MUST_WAIT if data is None else body.parse_at_once(caller.account, data)
            if message is MUST_WAIT:
                message = await body.read(exchange.scope, exchange.receive, caller.account, data=data)
            if route.path == "/mcp":
                await self._post(message, route.mcp, head.headers, caller, responder)
            else:
                await self._post_to_sse(message, exchange.scope["query_string"], caller, responder, body)
        except HttpError as error:
            await respond(exchange.send, error.status, self.dispatcher.error_response(None, error), error.headers)
        except McpError as error:
            await respond(exchange.send, 400, self.dispatcher.error_response(None, error))
        finally:
            if is_uncounted:
                self._uncounted -= 1
            elif body:
                body.release()

    async def _to_others(self, exchange: Exchange, base: str, body: Body) -> None:
        if self.others is None:
            raise HttpError(404, f"Nothing is here. MCP is at {base}/mcp.")
        scope = {**exchange.scope, "root_path": base, BODY: body, CONNECTIONS: self.connections}
        await self.others(scope, exchange.receive, exchange.send)

    def _in_view(self, caller: Caller, view: str, base: str) -> Caller:
        """This comes after authentication, so that strangers cannot learn which views there are."""
        if not (self.has_view and self.has_view(view)):
            raise HttpError(404, f"There is no view {view[:100]!r}. See `toolbus views`, or use {base}/mcp.")
        return caller.in_view(view)

    async def _post(
        self, message: Any, mcp: McpHeaders, headers: Headers, caller: Caller, responder: HttpResponder
    ) -> None:
        try:
            meta = self._checked_meta(message, mcp)
        except McpError as error:
            return await responder.finish(self.dispatcher.error_response(messages.id_of(message), error), 400)
        self._slow_calls.watch(responder, monotonic() + _WATCH_AFTER)
        reply: Any = None
        status = 200
        extra: HeaderList = ()
        try:
            if META_PROTOCOL_VERSION in meta and (task := asyncio.current_task(self._slow_calls.loop)):
                responder.on_disconnect = task.cancel
                reply = await self.dispatcher.dispatch(message, meta, caller, responder.push, headers)
                if "error" in reply:
                    status = _STATUS.get(reply["error"]["code"], 200)
            elif mcp.session_id:
                session = self.sessions.find(mcp.session_id, caller)
                if type(message) is list:
                    reply = await session.receive(message, responder.push)
                else:
                    reply = await session.answer(message, meta, responder.push)
            else:
                reply, extra = await self._without_session(message, caller, responder)
        except asyncio.CancelledError:
            if not responder.closed:
                raise
        finally:
            self._slow_calls.cancel(responder)
        if status != 200 or extra or not responder.finish_at_once(reply):
            await responder.finish(reply, status, extra)

    def _checked_meta(self, message: Any, mcp: McpHeaders) -> JsonObject:
        """Check a message against its headers. Return a request's `_meta`, which has a version only if it is modern."""
        if type(message) is list and mcp.version in _LEGACY_VERSIONS:
            return {}
        meta = messages.check(message)
        if "id" not in message or "method" not in message:
            self._check_version(mcp.version)
            return {}
        if META_PROTOCOL_VERSION not in meta:
            if mcp.version in _LEGACY_VERSIONS or message["method"] == "initialize":
                return meta
            self._check_version(mcp.version)
        mcp.check(messages.check_envelope(meta), message["method"], message["params"])
        return meta

    def _check_version(self, version: str | None) -> None:
        if version not in _LEGACY_VERSIONS and version != MODERN:
            raise messages.unsupported(version, self.dispatcher.versions)

    async def _without_session(self, message: Any, caller: Caller, responder: HttpResponder) -> tuple[Any, HeaderList]:
        """`initialize` opens a session. Any other legacy request is served on its own, as stateless servers do."""
        session = ServerSession(self.dispatcher, caller)
        try:
            reply = await session.receive(message, responder.push)
        finally:
            is_kept = self.opens_sessions and session.version is not None
            if not is_kept:
                session.close()
        if not is_kept:
            return reply, []
        self.sessions.add(session)
        return reply, [(b"mcp-session-id", session.id.encode())]

    async def _without_body(self, verb: str, route: Route, caller: Caller, responder: HttpResponder) -> None:
        id = route.mcp.session_id
        if id:
            self._check_version(route.mcp.version)
        if (verb, route.path) == ("GET", "/sse"):
            session = ServerSession(self.dispatcher, caller)
            self.sessions.add(session)
            responder.write(event(f"{quote(route.base)}/messages?session_id={session.id}".encode(), b"endpoint"))
            try:
                await self._stream(session, responder)
            finally:
                session.close()
        elif (verb, route.path) == ("GET", "/mcp") and id:
            session = self.sessions.find(id, caller)
            responder.write(b": open\n\n")
            await self._stream(session, responder)
        elif (verb, route.path) == ("DELETE", "/mcp") and id:
            self.sessions.find(id, caller).close()
            await responder.finish({})
        else:
            allowed = b"GET" if route.path == "/sse" else b"POST"
            raise HttpError(405, f"Use {allowed.decode()} here.", [(b"allow", allowed)])

    async def _stream(self, session: ServerSession, responder: HttpResponder) -> None:
        """Send the session's messages that belong to no request, until either side ends the stream."""
        ended = asyncio.Event()
        responder.on_disconnect = ended.set
        responder.watch(self.settings.heartbeat)
        session.attach(responder.push)
        session.backlog = lambda: 0 if responder.closed else responder.backlog
        session.on_end.append(ended.set)
        self._streams.add(responder)
        try:
            await ended.wait()
        finally:
            self._streams.discard(responder)
            if ended.set in session.on_end:
                session.on_end.remove(ended.set)
            if session.push == responder.push:
                session.push = None
                session.last_heard = monotonic()
        await responder.finish(None)

    async def _post_to_sse(
        self, message: Any, query: bytes, caller: Caller, responder: HttpResponder, body: Body
    ) -> None:
        id = query.partition(b"session_id=")[2].partition(b"&")[0]
        session = self.sessions.find(id.decode("latin-1"), caller)
        push = session.push
        if push is None:
            raise HttpError(404, "This session's stream has closed. Open a new one.")

        async def answer() -> None:
            if (reply := await session.receive(message, push)) is not None:
                push(reply)

        # Not in this request's task: a proxy or a framework may hold the connection until that ends.
        body.hand_to(self._sse_calls.start(answer()))
        await responder.finish(None)

    async def end_streams(self) -> None:
        """End the subscriptions and open streams, after the replies that are due on them have been sent."""
        self.dispatcher.end_subscriptions()
        for end in self.on_draining:
            end()
        if self._sse_calls:
            await asyncio.wait(self._sse_calls, timeout=self.settings.drain)
        for responder in list(self._streams):
            responder.disconnect()

    def close(self) -> None:
        self.sessions.close()
        self.dispatcher.close()
