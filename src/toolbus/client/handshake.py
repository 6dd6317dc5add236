"""Speaking a handshake revision to an upstream: its session, its input requests and its subscriptions."""

import asyncio
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from time import monotonic
from typing import Any

from toolbus.client.dispatcher import RequestDispatcher
from toolbus.client.session import CLIENT_INFO, BaseClientSession
from toolbus.client.settings import ClientSettings
from toolbus.client.tasks import UpstreamTask
from toolbus.client.transport import PendingRequest
from toolbus.protocol.apps import APP_SETTINGS
from toolbus.protocol.endpoint import Request, RequestContext
from toolbus.protocol.errors import (
    DENIED,
    INVALID_PARAMS,
    LEGACY_NOT_FOUND,
    LIMITED,
    McpError,
    Unavailable,
    no_such_method,
)
from toolbus.protocol.extensions import APPS
from toolbus.protocol.json import JsonObject
from toolbus.protocol.messages import id_of, notification, response
from toolbus.protocol.outcome import Outcome
from toolbus.protocol.revisions import CANCELLED, INPUT_REQUESTS, KINDS, LISTEN, LOG, RESOURCES_READ, ROOTS, UPDATED
from toolbus.protocol.shares import Shares
from toolbus.protocol.subscriptions import URIS, SubscriptionHub, wanted
from toolbus.telemetry.errors import reported

_MAX_INPUT_REQUESTS = 1000
_CHANGES = {kind.changed: kind for kind in KINDS}


class HandshakeSession(BaseClientSession):
    def __init__(self, dispatcher: RequestDispatcher, settings: ClientSettings) -> None:
        super().__init__(dispatcher, settings)
        self._subscriptions = SubscriptionHub()
        self._subscribers: Counter[str] = Counter()
        self._input_requests: dict[Any, asyncio.Task[None]] = {}
        self._input_request_shares = Shares(_MAX_INPUT_REQUESTS)
        # A server keeps the roots that it is told, so a shared one must never learn one caller's.
        self._has_roots = bool(self._roots) or not settings.shared

    async def initialize(self) -> None:
        allowed = self._settings.legacy_versions
        capabilities: JsonObject = {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}}
        if self._has_roots:
            capabilities["roots"] = {}
        if self._settings.apps:
            capabilities["extensions"] = {APPS: APP_SETTINGS}
        params = {"protocolVersion": allowed[0], "capabilities": capabilities, "clientInfo": CLIENT_INFO}
        self.server_info = await self.dispatcher.call("initialize", params, RequestContext(), None)
        version = self.server_info.get("protocolVersion")
        if version not in allowed:
            raise Unavailable(
                f"speaks MCP {version}, and we {', '.join(allowed)}. Upgrade it, or see `protocol_versions`"
            )
        self.dispatcher.transport.version = version
        await self.dispatcher.transport.initialized(notification("notifications/initialized"))
        if self._capability("logging") is not None:  # Each caller's own level is applied as messages pass.
            with suppress(McpError):
                await self.dispatcher.call("logging/setLevel", {"level": "debug"}, RequestContext(), 2)

    def _capability(self, capability: str) -> Any:
        declared = self.server_info.get("capabilities")
        return declared.get(capability) if isinstance(declared, dict) else None

    def handle(self, request: Request, ctx: RequestContext) -> Awaitable[JsonObject]:
        method = request.method
        params = request.params
        if method == LISTEN:
            return self._listen(wanted(request), ctx)
        if meta := self._meta(method, params, ctx):
            params = params.copy()
            params["_meta"] = meta
        result = self.dispatcher.call(method, params, ctx, self._settings.call_timeout, None, request.is_relayed)
        if "task" in params:
            return self._task_result(result, ctx)
        return _with_modern_errors(result, params.get("uri")) if method == RESOURCES_READ else result

    async def _task_result(self, pending: Awaitable[JsonObject], ctx: RequestContext) -> JsonObject:
        """In 2025-11-25 the client asks for a task. The server may still answer with the result."""
        result = await pending
        if "content" in result or not isinstance(result.get("task"), dict):
            return result

        def send(method: str, params: JsonObject, timeout: float) -> Awaitable[JsonObject]:
            return self.dispatcher.call(method, params, ctx, timeout)

        task = UpstreamTask(result["task"], ctx, send, self._settings.call_timeout, None)
        return await task.result(self._settings.max_call_time)

    async def _listen(self, granted: JsonObject, ctx: RequestContext) -> JsonObject:
        resources = self._capability("resources")
        can_subscribe = isinstance(resources, dict) and resources.get("subscribe")
        uris = granted.get(URIS, []) if can_subscribe else []
        granted[URIS] = uris
        self._subscribers.update(uris)
        try:
            for uri in uris:
                await self.dispatcher.call(
                    "resources/subscribe", {"uri": uri}, RequestContext(), self._settings.call_timeout
                )
            listening = asyncio.create_task(self._subscriptions.listen(granted, ctx))
            ends: list[asyncio.Future[Any]] = [listening, self.dispatcher.transport.ended]
            try:
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            finally:
                listening.cancel()
            raise Unavailable(self.dispatcher.transport.ended.result())
        finally:
            self._subscribers.subtract(uris)
            for uri in uris:
                if self._subscribers.get(uri) == 0:
                    del self._subscribers[uri]
                    with suppress(McpError):
                        await self.dispatcher.call("resources/unsubscribe", {"uri": uri}, RequestContext(), 2)

    def on_message(self, message: JsonObject, call: PendingRequest | None) -> None:
        method = message["method"]
        params = message["params"]
        id = id_of(message)
        if id is not None:
            self._start_answering(id, method, params, call)
        elif kind := _CHANGES.get(method):
            self._subscriptions.changed(kind)
        elif method == UPDATED and isinstance(params.get("uri"), str):
            self._subscriptions.updated(params["uri"])
        elif method == LOG:
            self._log(params, call)
        elif method == CANCELLED:
            cancelled = id_of({"id": params.get("requestId")})
            if cancelled in self._input_requests:
                self._input_requests[cancelled].cancel()

    def _start_answering(self, id: Any, method: str, params: JsonObject, call: PendingRequest | None) -> None:
        if len(self._input_requests) >= _MAX_INPUT_REQUESTS:
            refusal = McpError(LIMITED, "Too many input requests are waiting for answers.")
            self.dispatcher.transport.send(refusal.reply(id))
            return
        params.pop("elicitationId", None)
        input_request = {"method": method, "params": params}
        task = asyncio.create_task(self._answer(id, input_request, call or self._owning_call()))
        self._input_requests[id] = task
        task.add_done_callback(lambda _: self._input_requests.pop(id, None))

    async def _answer(self, id: Any, input_request: JsonObject, call: PendingRequest | None) -> None:
        try:
            reply = response(id, await self._result(input_request, call))
        except McpError as error:
            reply = error.reply(id)
        except Exception as error:  # From a caller's own code, in this process.
            reply = reported(error, "The client failed to answer").reply(id)
        self.dispatcher.transport.send(reply)

    async def _result(self, input_request: JsonObject, call: PendingRequest | None) -> JsonObject:
        method = input_request["method"]
        if method == "ping":
            return {}
        if method not in INPUT_REQUESTS:
            raise no_such_method(method)
        caller_has_roots = call is not None and "roots" in call.ctx.capabilities
        uses_callers_roots = caller_has_roots and self._has_roots and not self._roots
        if method == ROOTS and not uses_callers_roots:
            return self._roots or {"roots": []}
        if call is None:
            reason = self._why_unknown("input request")
            self._warn_once(f"sent {method}, which was refused. {reason}")
            raise McpError(DENIED, reason)
        if not self._input_request_shares.take(call.ctx.caller):
            raise McpError(LIMITED, "Too many input requests are waiting for this caller's answers.")
        call.input_requests += 1
        key = method.partition("/")[0]
        asking = asyncio.create_task(call.ctx.ask({key: input_request}))
        try:
            await asyncio.wait([asking, call.reply], return_when=asyncio.FIRST_COMPLETED)
            if not asking.done():
                raise McpError(DENIED, "The call that asked has ended.")
            return next(iter(asking.result().values()))
        finally:
            asking.cancel()
            self._input_request_shares.release(call.ctx.caller)
            call.input_requests -= 1
            if not call.reply.done():
                self.dispatcher.reset_timeout(call, monotonic())


async def _with_modern_errors(result: Awaitable[JsonObject], uri: Any) -> JsonObject:
    try:
        return await result
    except McpError as error:
        if error.code != LEGACY_NOT_FOUND:
            raise
        raise McpError(INVALID_PARAMS, error.message, error.data or {"uri": uri}, outcome=Outcome.NOT_FOUND) from None
