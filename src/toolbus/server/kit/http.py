"""A kit server over HTTP: its options, authentication, `/health`, and the ASGI app that other applications mount."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import fields, replace
from typing import Any

from toolbus._util.units import seconds, size
from toolbus.protocol.endpoint import Caller
from toolbus.protocol.errors import DENIED, UsageError
from toolbus.protocol.json import JsonObject
from toolbus.protocol.revisions import LOG
from toolbus.server.asgi import HttpError, Receive, Scope, Send, respond
from toolbus.server.auth import HttpGuard, Verifier, is_loopback, only_token
from toolbus.server.exchange import AsgiExchange, Exchange, ExchangeHandler
from toolbus.server.http import HttpApp
from toolbus.server.kit.handlers import RequestHandlers
from toolbus.server.kit.lifecycle import Lifecycle
from toolbus.server.kit.logs import log_http
from toolbus.server.kit.porting import known_options
from toolbus.server.settings import HttpSettings

PORT = 18901  # The gateway's default port, plus one.


def _settings(options: JsonObject) -> HttpSettings:
    known = [field.name for field in fields(HttpSettings)]
    options = known_options(options, [*known, "token", "verify", "path", "sse_path", "stateless_http"], "Serving")
    try:
        times = {name: seconds(options[name]) for name in options.keys() & {"heartbeat", "idle", "drain"}}
        memory = None if options.get("memory") is None else size(options["memory"])
        port = int(options.get("port", PORT))
    except ValueError as error:
        raise UsageError(f"Cannot serve with these options: {error}.") from None
    lists = {name: (value,) for name, value in options.items() if name.startswith("allowed_") and type(value) is str}
    given: JsonObject = {"close_idle_streams": "idle" in options, **options, **times, **lists, "port": port}
    given["memory"] = memory
    return HttpSettings(**given)


def _verifier(token: str | None, verify: Callable[[str], Any] | None) -> Verifier | None:
    if token is not None and (verify or not token.strip()):
        raise UsageError("Give either token=, which must not be empty, or verify=.")
    if verify is None:
        return only_token(token.strip()) if token else None

    async def verified(given: str) -> Caller | None:
        found = verify(given) if inspect.iscoroutinefunction(verify) else await asyncio.to_thread(verify, given)
        found = await found if inspect.isawaitable(found) else found
        if found and not isinstance(found, Caller):
            raise TypeError("verify= must return a toolbus.Caller, or None to refuse the token.")
        return found or None

    return verified


def _route(path: str) -> str:
    return f"/{path.strip('/')}".rstrip("/")


def _with_aliases(http: HttpApp, aliases: dict[str, str]) -> ExchangeHandler:
    """Also serve routes at the paths that the author has chosen. `aliases` maps each such path to its route."""

    def handle(exchange: Exchange) -> Awaitable[None]:
        head = exchange.head
        base = head.root_path + http.prefix
        route = aliases.get(head.path.removeprefix(base).rstrip("/"))
        if route is not None:
            exchange.head = replace(head, path=base + route)
        return http.handle(exchange)

    return handle


class KitHttpApp:
    """`options` are those of `HttpSettings`. With `stateless_http`, Streamable HTTP opens no sessions."""

    def __init__(
        self,
        handlers: RequestHandlers,
        lifecycle: Lifecycle,
        /,
        token: str | None = None,
        verify: Callable[[str], Any] | None = None,
        path: str = "/mcp",
        sse_path: str = "/sse",
        stateless_http: bool = False,
        **options: Any,
    ) -> None:
        settings = _settings(options)
        verifier = _verifier(token, verify)
        if verifier is None and not is_loopback(settings.host):
            raise UsageError(f"Serving on {settings.host} needs token= or verify=. Without one, use 127.0.0.1.")
        self._handlers = handlers
        self._lifecycle = lifecycle
        self._has_no_auth = verifier is None
        dispatcher = handlers.new_dispatcher()
        self.http = HttpApp(dispatcher, settings, HttpGuard(settings, verifier), self._health)
        self.http.opens_sessions = not stateless_http
        self.path = _route(path)
        chosen = {_route(sse_path): "/sse", self.path: "/mcp"}
        aliases = {alias: route for alias, route in chosen.items() if alias != route}
        self.handle = log_http(_with_aliases(self.http, aliases) if aliases else self.http.handle)
        self.connections: Callable[[], int] = lambda: 0

    async def _health(self, scope: Scope, receive: Receive, send: Send) -> None:
        base = scope["root_path"]
        dispatcher = self.http.dispatcher
        if scope["path"].removeprefix(base).rstrip("/") != "/health":
            raise HttpError(404, f"Nothing is here. MCP is at {base}{self.path}.")
        health: JsonObject = {"state": self._lifecycle.state}
        with suppress(HttpError):  # Anyone may read the state. The details need the token, if there is one.
            await self.http.guard.authenticate(dict(scope["headers"]))
            health |= self._handlers.info | {
                "uptime": round(self._lifecycle.uptime, 3),
                "connections": self.connections(),
                "sessions": len(self.http.sessions.open),
                "requests": dispatcher.requests,
                "errors": dispatcher.errors + self._handlers.tool_errors,
            }
        await respond(send, 200 if self._lifecycle.state == "ready" else 503, health)

    def log_to_clients(self, notice: JsonObject) -> None:
        for session in self.http.sessions.open.values():
            if session.push:
                session.announce(LOG, notice)


class AsgiApp(KitHttpApp):
    """An ASGI app. Frameworks send a mounted app no lifespan events, so it also sets up on its first request."""

    def __init__(self, handlers: RequestHandlers, lifecycle: Lifecycle, /, **options: Any) -> None:
        if options.get("token") is not None or options.get("verify"):
            options.setdefault("host", "0.0.0.0")  # This allows any Host header. It does not open a port.
        super().__init__(handlers, lifecycle, **options)
        self._exit_stack = AsyncExitStack()
        self._is_set_up = False
        self._requests = 0
        self.connections = lambda: self._requests

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """For the host application: `FastAPI(lifespan=mounted.lifespan)`."""
        await self._set_up()
        try:
            yield
        finally:
            await self.http.end_streams()
            self.http.close()
            self._is_set_up = False
            await self._exit_stack.aclose()

    async def _set_up(self) -> None:
        await self._exit_stack.enter_async_context(self._lifecycle.running())  # Concurrent requests share one set-up.
        self._is_set_up = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._follow_lifespan(receive, send)
        if scope["type"] != "http":
            return
        # We do not know which address the host application listens on, so we check where each request comes from.
        if self._has_no_auth and scope.get("client") and not is_loopback(scope["client"][0]):
            refusal = HttpError(403, "Callers from other machines need asgi(token=) or asgi(verify=).", code=DENIED)
            return await respond(send, refusal.status, refusal.reply(None))
        if not self._is_set_up:
            await self._set_up()
        self._requests += 1
        try:
            await self.handle(AsgiExchange(scope, receive, send))
        finally:
            self._requests -= 1

    async def _follow_lifespan(self, receive: Receive, send: Send) -> None:
        event = await receive()
        try:
            async with self.lifespan():
                await send({"type": "lifespan.startup.complete"})
                event = await receive()
        except Exception as error:
            await send({"type": f"{event['type']}.failed", "message": repr(error)})
            raise
        await send({"type": "lifespan.shutdown.complete"})
