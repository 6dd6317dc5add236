"""Idempotency keys: a caller who lost a reply repeats the call with the same key, and gets the first result."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from toolbus.bus.fallback import ANSWERED_BY, StandIn
from toolbus.protocol.endpoint import Channel, Context, Handler, Request
from toolbus.protocol.errors import INVALID_PARAMS, McpError, OutcomeUnknown, ToolError
from toolbus.protocol.revisions import CALL, PROGRESS
from toolbus.protocol.tasks import unwatched
from toolbus.protocol.wire import Json, canonical, decode, encode
from toolbus.store.database import Store, StoreError
from toolbus.store.tables import replies

KEY = "toolbus/idempotencyKey"
KEPT_FOR = 24 * 3600
_NEVER_RAN = ("unavailable", "denied", "limited", "waiting", "invalid", "not_found")


def _digest(*parts: object) -> str:
    return hashlib.sha256(canonical(parts)).hexdigest()


class _Running(Channel):
    """A keyed call in flight. Its progress and its questions go to whoever repeated it last."""

    task: asyncio.Task[Json]

    def __init__(self, call: str) -> None:
        self.call = call
        self._repeated: asyncio.Future[Any] = asyncio.Future()

    def join(self, ctx: Context) -> Awaitable[Json]:
        self._repeated.set_result(None)
        self._ctx, self._repeated = ctx, asyncio.Future()
        self._reply = asyncio.shield(self.task)  # It goes on if its caller hangs up: that is how a reply gets lost.
        return self._reply

    def notify(self, method: str, params: Json) -> None:
        if not self._reply.done():
            (self._ctx.progress if method == PROGRESS else self._ctx.log)(params)

    async def ask(self, questions: dict[str, Json]) -> dict[str, Json]:
        while True:
            asking = asyncio.create_task(self._ctx.ask(questions))
            try:
                await asyncio.wait([asking, self._repeated], return_when=asyncio.FIRST_COMPLETED)
                if asking.done():
                    return asking.result()
            finally:
                asking.cancel()


class Once:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._running: dict[str, _Running] = {}

    def __call__(self, request: Request, ctx: Context, onward: Handler) -> Awaitable[Json]:
        meta = request.params.get("_meta")
        if not meta or meta.get(KEY) in (None, "") or request.method != CALL or isinstance(request, StandIn):
            return onward(request, ctx)
        # Keys are each caller's own. The one that goes upstream says so too, lest a bus there mix them up.
        key = _digest(ctx.caller.name, meta[KEY])
        call = _digest(request.target.id, request.params.get("arguments") or {})
        if (running := self._running.get(key)) is None:
            running = self._running[key] = _Running(call)
            request.params = request.params | {"_meta": meta | {KEY: key}}
            own = replace(ctx, channel=running)
            running.task = unwatched(self._first_reply(key, call, request, own, onward))
            running.task.add_done_callback(lambda _: self._running.pop(key))
        _require_same(call, running.call)
        return running.join(ctx)

    async def drain(self, seconds: float) -> None:
        """Let the calls that nobody waits for any more finish, so that their replies are kept."""
        if self._running:
            await asyncio.wait([running.task for running in self._running.values()], timeout=seconds)

    async def _first_reply(self, key: str, call: str, request: Request, ctx: Context, onward: Handler) -> Json:
        if earlier := await self._store.write(lambda connection: self._claim(connection, key, call)):
            _require_same(call, earlier.call)
            if earlier.reply is None:
                raise OutcomeUnknown("Outcome unknown: the first call with this key began, and has left no reply yet.")
            reply: Json = decode(earlier.reply)
            if "error" in reply:
                raise McpError.from_wire(reply["error"])
            result: Json = reply["result"]
            return result | {"_meta": (result.get("_meta") or {}) | {"toolbus/replayed": True}}
        try:
            result = await onward(request, ctx)
        except (McpError, ToolError) as error:
            from_fallback = isinstance(error, McpError) and ANSWERED_BY in str(error.data)
            if error.outcome in _NEVER_RAN or (request.target.idempotent and not from_fallback):
                await self._settle(key, None)
            elif isinstance(error, McpError):
                await self._settle(key, error.reply(None))
            raise
        await self._settle(key, {"result": result})
        return result

    def _claim(self, connection: sa.Connection, key: str, call: str) -> sa.Row[Any] | None:
        """Take the key, or return the row of whoever did."""
        connection.execute(replies.delete().where(replies.c.at < time.time() - KEPT_FOR))
        claim = self._store.insert(replies).values(key=key, call=call, at=time.time()).on_conflict_do_nothing()
        if connection.execute(claim.returning(replies.c.key)).first():
            return None
        return connection.execute(sa.select(replies).where(replies.c.key == key)).one()

    async def _settle(self, key: str, reply: Json | None) -> None:
        """Keep the reply, or free the key. If the store fails, a repeat hears "outcome unknown", which is safe."""
        change = replies.delete() if reply is None else replies.update().values(reply=encode(reply))
        with suppress(StoreError):
            await self._store.execute(change.where(replies.c.key == key))


def _require_same(call: str, earlier: str) -> None:
    if call != earlier:
        raise McpError(INVALID_PARAMS, f"This {KEY} was used for another tool or other arguments. Use a new one.")
