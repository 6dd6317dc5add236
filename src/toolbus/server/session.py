"""One client's session. It translates between the handshake revisions and the revision that endpoints speak."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

from toolbus._util.task_set import is_being_cancelled
from toolbus.protocol import messages
from toolbus.protocol.endpoint import Caller, Request, RequestContext, Session
from toolbus.protocol.errors import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    LEGACY_NOT_FOUND,
    LIMITED,
    McpError,
    OutcomeUnknown,
    no_such_method,
)
from toolbus.protocol.json import MAX_MESSAGE, JsonObject
from toolbus.protocol.messages import ID_TYPES, notification, object_param, string_param
from toolbus.protocol.owned_ids import new_owned_id
from toolbus.protocol.revisions import (
    CANCELLED,
    DISCOVER,
    LAST_WITH_BATCHES,
    LEGACY,
    LISTEN,
    LISTS,
    LOG_LEVELS,
    META_PROTOCOL_VERSION,
    RESOURCES_READ,
    Kind,
)
from toolbus.protocol.subscriptions import LIST_CHANGES, MAX_URIS, URIS, Subscription
from toolbus.server.dispatcher import Dispatcher, NotificationChannel, SendMessage
from toolbus.server.downgrade import downgrade
from toolbus.server.input_required import INPUT_TIMEOUT

MAX_BATCH = 1000
MAX_CALLS = 20_000
_SESSION_ENDED = "Outcome unknown: the session ended during this request. Its token may have expired or been revoked."


def _bad_batch() -> McpError:
    return McpError(INVALID_REQUEST, f"A batch must have 1 to {MAX_BATCH} messages, of {LAST_WITH_BATCHES} or older.")


def _no_backlog() -> int:
    return 0


class _SessionChannel(NotificationChannel):
    __slots__ = ("_session",)

    def __init__(self, send: SendMessage, session: "ServerSession") -> None:
        self.send = send
        self._session = session

    async def ask(self, questions: dict[str, JsonObject]) -> dict[str, JsonObject]:
        return {key: await self._session.ask(question, self.send) for key, question in questions.items()}


class ServerSession(Session):
    """A legacy session, or a whole stdio connection. `push` sends the messages that belong to no request."""

    def __init__(self, dispatcher: Dispatcher, caller: Caller, push: SendMessage | None = None) -> None:
        super().__init__(new_owned_id(dispatcher.node))
        self.dispatcher = dispatcher
        self.caller = caller
        self.push = push
        self.version: str | None = None  # Agreed in the handshake.
        self.last_heard = monotonic()
        self.backlog: Callable[[], int] = _no_backlog  # Bytes that the client has yet to read.
        self._capabilities: JsonObject = {}
        self._client: JsonObject | None = None
        self._log_level = "info"
        self._loop = asyncio.get_running_loop()
        self._calls: dict[asyncio.Task[Any] | None, Any] = {}  # Each call's task, and its id, which may repeat.
        self._input_requests: dict[Any, asyncio.Future[JsonObject]] = {}
        self._input_request_ids = itertools.count(1)
        self._list_changes: Subscription | None = None
        self._listed: set[Kind] = set()
        self._subscriptions: dict[str, Subscription] = {}
        self._unsent: dict[str, JsonObject] = {}
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._calls or self._subscriptions)

    async def receive(self, message: Any, send: SendMessage) -> JsonObject | list[JsonObject] | None:
        """Take a parsed message or batch, and return its reply if it has one."""
        if type(message) is not list:
            return await self._check_and_answer(message, send)
        if not 0 < len(message) <= MAX_BATCH or (self.version or "") > LAST_WITH_BATCHES:
            return self.dispatcher.error_response(None, _bad_batch())
        answering = []
        async with asyncio.TaskGroup() as tasks:
            for each in message:
                if self._closed:
                    break
                answering.append(tasks.create_task(self._check_and_answer(each, send, batched=True)))
                await asyncio.sleep(0)  # Other callers get a turn between the messages of a batch.
        replies = [task.result() for task in answering]
        return [reply for reply in replies if reply] or None

    async def _check_and_answer(self, message: Any, send: SendMessage, batched: bool = False) -> JsonObject | None:
        try:
            meta = messages.check(message)
            # In a batch, a modern request would avoid the check of the headers that must repeat it.
            if batched and META_PROTOCOL_VERSION in meta:
                raise _bad_batch()
        except McpError as error:
            return self.dispatcher.error_response(messages.id_of(message), error)
        return await self.answer(message, meta, send)

    async def answer(self, message: JsonObject, meta: JsonObject, send: SendMessage) -> JsonObject | None:
        """Take a checked message and its `_meta`. Only a request that its client has not cancelled has a reply."""
        if "id" not in message or "method" not in message:
            self._handle_notification_or_response(message)
            return None
        id = message["id"]
        method = message["method"]
        task = asyncio.current_task(self._loop)
        self._calls[task] = id
        counted: Caller | None = None
        try:
            if len(self._calls) > 1:  # The first is bounded by the number of sessions and of connections.
                counted = self._count_request()
            while self.backlog() > MAX_MESSAGE:  # Start no more work for a client that is not reading.
                await asyncio.sleep(0.02 + len(self._calls) / 5000)
            if META_PROTOCOL_VERSION in meta:
                return await self.dispatcher.dispatch(message, meta, self.caller, send, None)
            self.dispatcher.requests += 1
            request = Request(method, messages.without_envelope(message.get("params") or {}, meta), id)
            result = await self._start(request, self._context(send, meta))
            return {"jsonrpc": "2.0", "id": id, "result": downgrade(method, result, self.version or LEGACY[0])}
        except asyncio.CancelledError as error:
            if not is_being_cancelled():
                return self.dispatcher.error_response(id, error)
            if task is None or task in self._calls:
                raise
            task.uncancel()
            return self.dispatcher.error_response(id, OutcomeUnknown(_SESSION_ENDED)) if self._closed else None
        except Exception as error:
            if method == RESOURCES_READ and isinstance(error, McpError) and error.code == INVALID_PARAMS and error.data:
                error = McpError(LEGACY_NOT_FOUND, error.message, error.data)
            return self.dispatcher.error_response(id, error)
        finally:
            if counted:
                self.dispatcher.in_flight.release(counted)
            self._calls.pop(task, None)
            self.last_heard = monotonic()

    def _count_request(self) -> Caller:
        if len(self._calls) > MAX_CALLS:
            raise McpError(LIMITED, f"A client may have at most {MAX_CALLS} requests in flight. Wait for some.")
        if not self.dispatcher.in_flight.take(self.caller):
            raise McpError(
                LIMITED, "This caller has too many requests in flight, over all its sessions. Wait for some."
            )
        return self.caller

    def _context(self, send: SendMessage, meta: JsonObject) -> RequestContext:
        ctx = RequestContext(self.caller, _SessionChannel(send, self), self._capabilities)
        ctx.client = self._client
        ctx.progress_token = meta.get("progressToken")
        ctx.log_level = self._log_level
        ctx.trace = meta.get("traceparent")
        ctx.session = self if self.version else None
        return ctx

    def _start(self, request: Request, ctx: RequestContext) -> Awaitable[JsonObject]:
        if self.dispatcher.versions[-1] not in LEGACY:
            raise messages.unsupported(request.params.get("protocolVersion", LEGACY[0]), self.dispatcher.versions)
        if request.method in LISTS:
            self._listed.add(LISTS[request.method])
        session_method = _SESSION_METHODS.get(request.method)
        if session_method:
            return session_method(self, request, ctx)
        return self.dispatcher.endpoint.handle(request, ctx)

    def _handle_notification_or_response(self, message: JsonObject) -> None:
        self.last_heard = monotonic()
        if "method" not in message:
            pending = self._input_requests.get(messages.id_of(message))
            if pending and not pending.done():
                pending.set_result(message)
        elif message["method"] == CANCELLED:
            params = message.get("params") or {}
            id = params.get("requestId")
            if type(id) in ID_TYPES:
                self._cancel([task for task, its_id in self._calls.items() if its_id == id])

    def _cancel(self, tasks: list[asyncio.Task[Any] | None]) -> None:
        for task in filter(None, tasks):
            del self._calls[task]
            task.cancel()

    async def _initialize(self, request: Request, ctx: RequestContext) -> JsonObject:
        if self.version:
            raise McpError(INVALID_REQUEST, "This session is already initialized.")
        asked = string_param(request.params, "protocolVersion")
        self._capabilities = ctx.capabilities = object_param(request.params, "capabilities")
        self._client = ctx.client = object_param(request.params, "clientInfo")
        offered = [version for version in self.dispatcher.versions if version in LEGACY]
        self.version = asked if asked in offered else offered[0]
        ctx.session = self
        self._follow_list_changes()
        found = await self.dispatcher.endpoint.handle(Request(DISCOVER, {}), ctx)
        described: JsonObject = {name: found[name] for name in ("capabilities", "instructions") if name in found}
        return {"protocolVersion": self.version, "serverInfo": self.dispatcher.info, **described}

    def _follow_list_changes(self) -> None:
        """Start once the session has a stream. Ten thousand idle subscriptions made each garbage collection slow."""
        if self._list_changes or not (self.version and self.push):
            return
        ctx = self._context(self.push, {})
        self._list_changes = Subscription(self.dispatcher.endpoint, LIST_CHANGES, ctx, self.announce)
        for changed in {kind.changed for kind in self._listed}:  # A list may have changed since the client read it.
            self.announce(changed, {})

    async def _ping(self, request: Request, ctx: RequestContext) -> JsonObject:
        return {}

    async def _modern_only(self, request: Request, ctx: RequestContext) -> JsonObject:
        if self.version is None and self.dispatcher.versions[0] not in LEGACY:
            messages.check_envelope({})
        raise no_such_method(request.method)

    async def _set_level(self, request: Request, ctx: RequestContext) -> JsonObject:
        if request.params.get("level") not in LOG_LEVELS:
            raise McpError(INVALID_PARAMS, f"Invalid params: 'level' must be one of {', '.join(LOG_LEVELS)}.")
        self._log_level = request.params["level"]
        return {}

    async def _subscribe(self, request: Request, ctx: RequestContext) -> JsonObject:
        uri = string_param(request.params, "uri")
        subscription = self._subscriptions.get(uri)
        if subscription is None and len(self._subscriptions) >= MAX_URIS:
            raise McpError(LIMITED, f"A session may subscribe to at most {MAX_URIS} resources.")
        if subscription is None or subscription.task.done():
            subscription = Subscription(self.dispatcher.endpoint, {URIS: [uri]}, ctx, self.announce)
            self._subscriptions[uri] = subscription
        try:
            if not (await subscription.granted()).get(URIS):
                raise McpError(LEGACY_NOT_FOUND, f"{uri[:200]!r} is unknown, or has no updates to offer.", {"uri": uri})
        except BaseException:
            await self._unsubscribe(request, ctx)
            raise
        return {}

    async def _unsubscribe(self, request: Request, ctx: RequestContext) -> JsonObject:
        if subscription := self._subscriptions.pop(string_param(request.params, "uri"), None):
            subscription.cancel()
        return {}

    def announce(self, method: str, params: JsonObject) -> None:
        """Send a notification that belongs to no request, or keep its latest for when a stream opens."""
        if self.push:
            self.push(notification(method, params))
        elif len(self._unsent) < MAX_URIS:
            self._unsent[params.get("uri", method)] = notification(method, params)

    def attach(self, push: SendMessage) -> None:
        self.push = push
        unsent = self._unsent
        self._unsent = {}
        for message in unsent.values():
            push(message)
        self._follow_list_changes()

    async def ask(self, question: JsonObject, send: SendMessage) -> JsonObject:
        id = f"q{next(self._input_request_ids)}"
        params = question.get("params") or {}
        if params.get("mode") == "url":
            params = {"elicitationId": f"{self.id[-8:]}-{id}", **params}
        pending = asyncio.get_running_loop().create_future()
        self._input_requests[id] = pending
        send(messages.request(id, question["method"], params))
        try:
            reply = await asyncio.wait_for(pending, INPUT_TIMEOUT)
        except TimeoutError:
            raise McpError(LIMITED, f"The client did not answer within {INPUT_TIMEOUT:g} s.") from None
        finally:
            del self._input_requests[id]
            if pending.cancelled():
                send(notification(CANCELLED, {"requestId": id}))
        result = reply.get("result")
        if not isinstance(result, dict):
            raise McpError.from_wire(reply.get("error"))
        return result

    def close(self) -> None:
        self._closed = True
        self._cancel(list(self._calls))
        for subscription in filter(None, [self._list_changes, *self._subscriptions.values()]):
            subscription.cancel()
        while self.on_end:
            self.on_end.pop()()


_SESSION_METHODS = {
    "initialize": ServerSession._initialize,
    "ping": ServerSession._ping,
    "logging/setLevel": ServerSession._set_level,
    "resources/subscribe": ServerSession._subscribe,
    "resources/unsubscribe": ServerSession._unsubscribe,
    DISCOVER: ServerSession._modern_only,
    LISTEN: ServerSession._modern_only,
}
