"""Idempotency keys: a caller who lost a reply repeats the call with the same key, and gets the first result."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import sqlalchemy as sa

from toolbus._util.task_set import spawn
from toolbus.gateway.middleware.fallback import FallbackRequest
from toolbus.gateway.middleware.idempotency_quota import ReplyQuota
from toolbus.protocol.call_record import CallRecord
from toolbus.protocol.endpoint import BackChannel, Caller, Handler, Request, RequestContext
from toolbus.protocol.errors import (
    INTERNAL,
    INVALID_PARAMS,
    LIMITED,
    OUTCOME_UNKNOWN,
    McpError,
    OutcomeUnknown,
    ToolError,
)
from toolbus.protocol.json import JsonObject, canonical, decode, encode
from toolbus.protocol.outcome import Outcome
from toolbus.protocol.results import OUTCOME, error_result
from toolbus.protocol.revisions import PROGRESS, TOOLS_CALL
from toolbus.store.clock import retention_time
from toolbus.store.database import Store, StoreError
from toolbus.store.tables import replies

IDEMPOTENCY_KEY = "toolbus/idempotencyKey"
KEPT_FOR = 24 * 3600  # Seconds.
_NO_REPLY = (
    "Outcome unknown: a call with this idempotency key is still running or was interrupted. "
    "Check whether it took effect before you retry with a new key."
)
_NO_ROOM = "This caller has used its share of the replies kept for idempotency keys. The call was not sent. Try later."
_FAILED_AFTER_SENDING = (
    "The first call with this key was sent, and then failed inside the gateway. It is not sent again."
)


def _digest(*parts: object) -> str:
    return hashlib.sha256(canonical(parts)).hexdigest()


class _KeyedCall(BackChannel):
    """A keyed call in flight. Its progress and its input requests go to the caller that repeated it last."""

    task: asyncio.Task[JsonObject]

    def __init__(self, call: str) -> None:
        self.call = call
        self.is_kept = False  # Whether it has ended with a reply that its repeats get too.
        self._repeated: asyncio.Future[Any] = asyncio.Future()

    def join(self, ctx: RequestContext) -> Awaitable[JsonObject]:
        self._repeated.set_result(None)
        self._repeated = asyncio.Future()
        self._ctx = ctx
        # The call continues if its caller disconnects, because that caller may repeat it to get the reply.
        self._reply = asyncio.shield(self.task)
        return self._reply

    def notify(self, method: str, params: JsonObject) -> None:
        if self._reply.done():
            return
        if method == PROGRESS:
            self._ctx.progress(params)
        else:
            self._ctx.log(params)

    async def ask(self, questions: dict[str, JsonObject]) -> dict[str, JsonObject]:
        while True:
            asking = asyncio.create_task(self._ctx.ask(questions))
            try:
                await asyncio.wait([asking, self._repeated], return_when=asyncio.FIRST_COMPLETED)
                if asking.done():
                    return asking.result()
            finally:
                asking.cancel()


class Idempotency:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._quota = ReplyQuota(KEPT_FOR)
        self._running: dict[str, _KeyedCall] = {}

    def once(self, request: Request, ctx: RequestContext, call_next: Handler) -> Awaitable[JsonObject]:
        """The middleware for the `idempotency` slot."""
        meta = request.params.get("_meta")
        if (
            not meta
            or meta.get(IDEMPOTENCY_KEY) in (None, "")
            or request.method != TOOLS_CALL
            or isinstance(request, FallbackRequest)
        ):
            return call_next(request, ctx)
        # Each caller has its own keys. The key that goes upstream includes the caller, so that a gateway there
        # does not confuse two callers who chose the same key.
        key = _digest(ctx.caller.name, meta[IDEMPOTENCY_KEY])
        call = _digest(request.target.id, request.params.get("arguments") or {})
        if running := self._running.get(key):
            _require_same(call, running.call)
            return _repeat(running.join(ctx), running, request.record)
        running = _KeyedCall(call)
        self._running[key] = running
        keyed = replace(request, params=request.params | {"_meta": meta | {IDEMPOTENCY_KEY: key}}, is_relayed=False)
        running.task = spawn(self._first_reply(key, running, keyed, replace(ctx, channel=running), call_next))
        running.task.add_done_callback(lambda _: self._running.pop(key))
        return running.join(ctx)

    async def drain(self, seconds: float) -> None:
        """Let the calls that nobody waits for any more finish, so that their replies are kept."""
        if self._running:
            await asyncio.wait([running.task for running in self._running.values()], timeout=seconds)

    async def _first_reply(
        self, key: str, running: _KeyedCall, request: Request, ctx: RequestContext, call_next: Handler
    ) -> JsonObject:
        record = request.record
        claim = partial(self._claim, key=key, call=running.call, has_room=self._quota.allows(ctx.caller))
        if earlier := await self._store.write_for(ctx.caller, claim):
            _require_same(running.call, earlier.call)
            if earlier.reply is None:
                raise OutcomeUnknown(_NO_REPLY)
            record.replayed = True
            running.is_kept = True
            return _replay(decode(earlier.reply))
        try:
            result = await call_next(request, ctx)
            reply = encode({"result": result})
        except (Exception, asyncio.CancelledError) as error:
            reported = record.corrected(error) if isinstance(error, McpError | ToolError) else error
            if _may_be_sent_again(request):
                await self._release_key(key, record)
            else:
                running.is_kept = True
                await self._store_reply(key, encode(_failure_reply(reported, record)), ctx.caller)
            if reported is error:
                raise
            raise reported from None
        if result.get("isError") and not record.sent:  # Middleware refused it with a result.
            await self._release_key(key, record)
        else:
            running.is_kept = True
            await self._store_reply(key, reply, ctx.caller)
        return result

    def _claim(self, connection: sa.Connection, key: str, call: str, has_room: bool) -> sa.Row[Any] | None:
        """Claim the key. If an earlier call has claimed it, return that call's row."""
        connection.execute(replies.delete().where(replies.c.at < retention_time(connection) - KEPT_FOR))
        claim = self._store.insert(replies).values(key=key, call=call, at=time.time()).on_conflict_do_nothing()
        if connection.execute(claim.returning(replies.c.key)).first():
            if not has_room:
                raise McpError(LIMITED, _NO_ROOM)  # This rolls the claim back.
            return None
        return connection.execute(sa.select(replies).where(replies.c.key == key)).one()

    async def _store_reply(self, key: str, reply: bytes, caller: Caller) -> None:
        self._quota.add(caller, reply)
        with suppress(StoreError):  # A repeat then gets "outcome unknown", which is safe.
            await self._store.execute(replies.update().where(replies.c.key == key).values(reply=reply))

    async def _release_key(self, key: str, record: CallRecord) -> None:
        record.withdrawn = True  # Middleware may have left `call_next` running in a task of its own.
        with suppress(StoreError):
            await self._store.execute(replies.delete().where(replies.c.key == key))


async def _repeat(reply: Awaitable[JsonObject], running: _KeyedCall, record: CallRecord) -> JsonObject:
    """Wait for the reply to a repeat that came while the first call was in flight."""
    try:
        return await reply
    finally:
        record.replayed = running.is_kept


def _may_be_sent_again(request: Request) -> bool:
    """An idempotent write of a fallback does not count, because the repeat might go to the original tool."""
    return all(send.target.idempotent and send.target.id == request.target.id for send in request.record.writes)


def _failure_reply(error: BaseException, record: CallRecord) -> JsonObject:
    """Return the reply that the repeats of a failed call get."""
    if isinstance(error, ToolError):
        return {"result": error_result(str(error)) | {"_meta": {OUTCOME: error.outcome}}}
    if not isinstance(error, McpError):  # The message of any other exception is for the log alone.
        outcome = record.failure(Outcome.FAILED)
        error = McpError(OUTCOME_UNKNOWN if outcome is Outcome.UNKNOWN else INTERNAL, _FAILED_AFTER_SENDING)
    return error.reply(None) | {"outcome": error.outcome}


def _replay(reply: JsonObject) -> JsonObject:
    if "error" in reply:
        error = McpError.from_wire(reply["error"])
        error.outcome = Outcome(reply.get("outcome", error.outcome))
        raise error
    result: JsonObject = reply["result"]
    return result | {"_meta": (result.get("_meta") or {}) | {"toolbus/replayed": True}}


def _require_same(call: str, earlier: str) -> None:
    if call != earlier:
        raise McpError(
            INVALID_PARAMS, f"This {IDEMPOTENCY_KEY} was used for another tool or other arguments. Use a new one."
        )
