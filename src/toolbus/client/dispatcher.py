"""Many calls at once over one transport: ids, replies, progress, timeouts and cancellation."""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic
from typing import Any

from toolbus._util.deadlines import DeadlineTimer
from toolbus.client.replies import WORTH_LEAVING, parse_reply, reply_to_relay
from toolbus.client.settings import ClientSettings
from toolbus.client.transport import PendingRequest, Transport
from toolbus.protocol.endpoint import RequestContext
from toolbus.protocol.errors import INVALID_REQUEST, McpError, OutcomeUnknown, Unavailable
from toolbus.protocol.json import JsonObject
from toolbus.protocol.messages import id_of, notification
from toolbus.protocol.revisions import CANCELLED, DISCOVER, PROGRESS

log = logging.getLogger("toolbus.connections")
_STILL_RUNNING = 10.0  # Seconds for which a cancelled call is assumed to be still running in the server.


class RequestDispatcher:
    """Requests and other notifications from the server go to `on_other`."""

    def __init__(
        self,
        transport: Transport,
        settings: ClientSettings,
        on_other: Callable[[JsonObject, PendingRequest | None], None],
    ) -> None:
        self.transport = transport
        self._settings = settings
        self._on_other = on_other
        transport.on_message = self._receive
        transport.on_bytes = self._take_reply
        transport.on_lost = self.fail_all
        self.waiting: dict[Any, PendingRequest] = {}
        self.abandoned: dict[Any, PendingRequest] = {}
        self.last_id = 0
        self._was_relayed = False  # Whether the latest call was. If so, the next large reply probably is.
        self.last_heard = monotonic()
        self.busy_until = 0.0  # When the last call that was given up would have timed out.
        self.suspect = asyncio.Event()  # A call timed out, and nothing at all was heard meanwhile.
        self._loop = asyncio.get_running_loop()
        self._deadlines: DeadlineTimer[PendingRequest] = DeadlineTimer(self._overdue)

    async def call(
        self,
        method: str,
        params: JsonObject,
        ctx: RequestContext,
        timeout: float | None,
        headers: dict[str, str] | None = None,
        is_relayed: bool = False,
    ) -> JsonObject:
        """Send a request, whose id is the next after `last_id`, and return its result."""
        if self.transport.ended.done():
            raise Unavailable(self.transport.ended.result())
        self.last_id += 1
        id = self.last_id
        call = PendingRequest(id, method, ctx, asyncio.Future(loop=self._loop), monotonic(), timeout, is_relayed)
        self._was_relayed = is_relayed
        self.transport.send({"jsonrpc": "2.0", "id": id, "method": method, "params": params}, call, headers)
        self.waiting[id] = call
        self.reset_timeout(call, call.sent)
        try:
            return await call.reply
        except asyncio.CancelledError:
            if method not in ("initialize", DISCOVER):
                self._abandon(call)
            raise
        finally:
            del self.waiting[id]
            self._deadlines.cancel(call)
            del call  # An error's traceback holds this frame, and the call holds the error.

    def reset_timeout(self, call: PendingRequest, now: float) -> None:
        """Give a call its timeout again, up to `max_call_time` and its caller's deadline."""
        if call.timeout is not None:
            due = now + call.timeout
            if now > call.sent:
                due = min(due, call.sent + max(self._settings.max_call_time, call.timeout))
            self._deadlines.watch(call, min(due, call.ctx.deadline) if call.ctx.deadline else due)

    def _overdue(self, call: PendingRequest) -> None:
        now = monotonic()
        timeout = call.timeout or 0
        if call.input_requests:
            return
        if now - self.last_heard >= timeout and now - call.sent >= timeout:
            self.suspect.set()
        self._abandon(call)
        hint = self.transport.timeout_hint(call.sent)
        call.fail(OutcomeUnknown(f"did not answer within {round(now - call.sent, 1):g} s{hint}", {"timeout": True}))

    def _abandon(self, call: PendingRequest) -> None:
        if call.carrier and self.transport.kind == "http":
            call.carrier.cancel()
        if self.transport.version or self.transport.kind != "http":  # Modern HTTP cancels by disconnecting.
            self.transport.send(notification(CANCELLED, {"requestId": call.id}))
        if call.timeout is not None:
            self.busy_until = max(self.busy_until, call.sent + call.timeout)
            self.abandoned[call.id] = call
            self._loop.call_later(_STILL_RUNNING, self.abandoned.pop, call.id, None)

    def fail_all(self, reason: str) -> None:
        for call in self.waiting.values():
            call.fail(OutcomeUnknown(reason))

    def _take_reply(self, data: bytes) -> bool:
        """Take a message if it is the successful reply to a call. Any other is then parsed and given to `_receive`."""
        is_large = len(data) > WORTH_LEAVING
        if is_large and not self._was_relayed:
            return False
        try:
            reply = reply_to_relay(data) if is_large else parse_reply(data)
        except (ValueError, RecursionError):
            return False
        call = self.waiting.get(reply.id)
        if call is None or call.reply.done() or (is_large and not call.is_relayed):
            return False
        self.last_heard = monotonic()
        self._succeed(call, reply.result)
        return True

    def _receive(self, message: Any, on_stream_of: PendingRequest | None) -> None:
        if type(message) is not dict:
            for each in message if type(message) is list else ():
                self._receive(each if type(each) is dict else None, on_stream_of)
            return
        self.last_heard = monotonic()
        if "method" not in message:
            self._reply(message, on_stream_of)
        elif type(params := message.get("params") or {}) is not dict or type(message["method"]) is not str:
            log.warning("a server sent a malformed message")
        elif message["method"] != PROGRESS:
            self._on_other({**message, "params": params}, on_stream_of)
        elif call := self.waiting.get(id_of({"id": params.get("progressToken")})):
            self.reset_timeout(call, self.last_heard)
            call.ctx.progress(params)

    def _reply(self, message: JsonObject, on_stream_of: PendingRequest | None) -> None:
        id = id_of(message)
        call = on_stream_of if id is None and "error" in message else self.waiting.get(id)
        if call is None or call.reply.done():
            self.abandoned.pop(id, None)
        elif type(result := message.get("result")) is dict:
            self._succeed(call, result)
        elif "error" in message and self.transport.kind == "stdio" and self.transport.ended.done():
            # When its stdin closes, a server may answer each unfinished call with an error of its own.
            call.fail(OutcomeUnknown(self.transport.ended.result()))
        elif "error" in message:
            call.fail(McpError.from_wire(message["error"]))
        else:
            problem = "The server's reply has neither an error nor a result that is an object."
            call.fail(McpError(INVALID_REQUEST, problem))

    def _succeed(self, call: PendingRequest, result: JsonObject) -> None:
        if "_meta" in result and type(result["_meta"]) is not dict:
            del result["_meta"]
        if "resultType" in result and self.transport.version:
            del result["resultType"]  # Older revisions have no such field, but a modern caller would act on it.
        call.reply.set_result(result)
