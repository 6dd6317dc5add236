"""Reading and parsing a request's body within the memory budget. Every route that takes a body reads it here."""

import asyncio
from contextvars import ContextVar
from io import BytesIO
from time import monotonic, thread_time
from typing import Any

from toolbus.protocol import messages
from toolbus.protocol.endpoint import Caller
from toolbus.protocol.errors import LIMITED
from toolbus.protocol.json import MAX_MESSAGE
from toolbus.protocol.memory_cost import LEAST_COST_OF_BYTE, MOST_COST_OF_BYTE, Cost
from toolbus.server.asgi import HttpError, Receive, Scope
from toolbus.server.connection_table import CONNECTIONS
from toolbus.server.memory_budget import SMALL, MemoryAccount, MemoryBudget
from toolbus.server.pacing import Pacer

# Keys that we add to an ASGI scope.
BODY = "toolbus.body"  # The request's `Body`, for the routes that are not MCP's.
AFTER_PARSING = "toolbus.after_parsing"  # Middleware's async function of the bytes and the message. It may raise.

TINY = 4096  # A body up to this length is not examined. It is counted as if it were all structure.
_COST_OF_TINY_BYTE = 32
_MEDIUM = 2**18  # A body up to this length is parsed first and measured afterwards, while memory is plentiful.
_DENSE = 2**21  # Bytes of structure from which a message is parsed in a thread.
_SLOWEST = 2**18  # Bytes a second, below which a large body gives up its room to requests that wait.
_GRACE = 5.0  # Seconds before that rate is required.
_SLOW_TO_HANDLE = 2**23  # The cost from which the work that follows parsing is timed too.
_NOT_TIMED = 512  # Parsing this many bytes takes no longer than the rest of a call, whatever they hold.
MUST_WAIT = object()

_current: ContextVar["Body | None"] = ContextVar("body", default=None)


class Body:
    """The memory that one request holds. Call `release` when the request has been answered."""

    __slots__ = ("_account", "_arriving", "_copies", "_memory", "_parsed")

    def __init__(self, memory: MemoryBudget) -> None:
        self._memory = memory
        self._account: MemoryAccount | None = None
        self._arriving = 0
        self._parsed = 0
        self._copies = 0  # The part of `_parsed` that is free again once the message has been passed on.

    def parse_at_once(self, caller: str, data: bytes) -> Any:
        """The quick way for most calls. Returns the message, or `MUST_WAIT` if the data has to go through `read`."""
        memory = self._memory
        if len(data) > TINY:
            return self._parse_and_measure(caller, data) if len(data) <= _MEDIUM else MUST_WAIT
        account = memory.account(caller)
        # The flat rate is too high for most messages, so a caller with many in flight has them examined.
        if account.parsed > SMALL and (account.parsed > memory.share // 4 or memory.used > memory.for_large):
            return MUST_WAIT
        is_timed = len(data) > _NOT_TIMED
        if is_timed and account.pacer.is_over_share:
            return MUST_WAIT
        self._account = account
        self._parsed = len(data) * _COST_OF_TINY_BYTE
        memory.count(account, 0, self._parsed)
        memory.recent_callers.note(caller)
        return _parse_and_charge(data, account.pacer) if is_timed else messages.parse(data)

    def _parse_and_measure(self, caller: str, data: bytes) -> Any:
        memory = self._memory
        pacer = memory.account(caller).pacer
        if pacer.is_over_share or not memory.has_plenty_for(len(data) * MOST_COST_OF_BYTE):
            return MUST_WAIT
        message = _parse_and_charge(data, pacer)
        cost = Cost.of_parsed(data, message)
        account = memory.account(caller, large=cost.total > SMALL)
        self._hold_parsed(caller, account, cost)
        if cost.total >= _SLOW_TO_HANDLE:
            account.pacer.charge_rest_of_iteration()
        return message

    async def read(
        self, scope: Scope, receive: Receive, caller: str, limit: int = MAX_MESSAGE, data: bytes | None = None
    ) -> Any:
        """The parsed body. `data` is the whole of it, if that has been received already."""
        cost = Cost()
        if data is None:
            data = await self._receive(scope, receive, caller, limit, cost)
        if not data and BODY in scope:  # An operation without arguments needs no body.
            data = b"{}"
        self.release()
        message = self.parse_at_once(caller, data)
        if message is MUST_WAIT:
            cost.feed(data[cost.length :])
            message = await self._parse_counted(caller, data, cost)
        if AFTER_PARSING in scope:
            await scope[AFTER_PARSING](data, message)
        return message

    async def read_bytes(self, scope: Scope, receive: Receive, caller: str, limit: int) -> bytes:
        return await self._receive(scope, receive, caller, limit, Cost())

    async def _receive(self, scope: Scope, receive: Receive, caller: str, limit: int, cost: Cost) -> bytes:
        declared = dict(scope["headers"]).get(b"content-length", b"")
        length = int(declared) if declared.isdigit() else 0
        data = BytesIO()  # Unlike a bytearray, it becomes bytes without a copy.
        received = 0
        began = monotonic()
        while True:
            needed = max(length, received)
            if needed > limit:
                raise _too_long(limit)
            if needed > max(self._arriving, TINY):
                self._check_cost(needed * LEAST_COST_OF_BYTE)
                await self._reserve(caller, needed if length else self._guess_length(needed, limit))
                began = monotonic()
            event = await receive()
            if event["type"] != "http.request":
                raise HttpError(400, "The request ended early.")
            chunk = event.get("body", b"")
            received += data.write(chunk)
            if received > _MEDIUM:
                cost.feed(chunk if cost.length else data.getvalue())
            if received > limit:
                raise _too_long(limit)
            self._check_cost(cost.total)
            if not event.get("more_body"):
                return data.getvalue()
            if self._memory.waiting and monotonic() - began > _GRACE + received / _SLOWEST:
                raise HttpError(408, "The request arrives too slowly while others wait for memory. Send it again.")

    def _guess_length(self, received: int, limit: int) -> int:
        """The room for a body whose length was not declared."""
        if received * LEAST_COST_OF_BYTE <= SMALL:
            return SMALL // LEAST_COST_OF_BYTE
        return min(limit, self._memory.for_large // LEAST_COST_OF_BYTE)

    async def _reserve(self, caller: str, length: int) -> None:
        self.release()  # Requests that wait while they hold room could wait for each other.
        account = self._memory.account(caller, large=length * LEAST_COST_OF_BYTE > SMALL)
        await self._memory.room_to_receive(account, length)
        self._hold(account, length, 0)

    def _check_cost(self, cost: int) -> None:
        if cost > self._memory.for_large:
            problem = (
                f"This request would take over {self._memory.for_large // 2**20} MiB of memory to handle. "
                "Send less at a time, or raise `http.memory`."
            )
            raise HttpError(413, problem, code=LIMITED)

    async def _parse_counted(self, caller: str, data: bytes, cost: Cost) -> Any:
        self._check_cost(cost.total)
        account = self._memory.account(caller, large=cost.total > SMALL)
        self._hold(account, len(data), 0)
        await self._memory.room_to_parse(account, len(data), cost.total)
        self._hold_parsed(caller, account, cost)
        async with account.pacer:
            return await _parse_timed(data, cost, account.pacer)

    def _hold_parsed(self, caller: str, account: MemoryAccount, cost: Cost) -> None:
        self._hold(account, 0, cost.total)
        self._copies = cost.total - cost.parsed
        _current.set(self)
        if cost.total <= SMALL:
            self._memory.recent_callers.note(caller)

    def _hold(self, account: MemoryAccount, arriving: int, parsed: int) -> None:
        self._memory.count(account, arriving - self._arriving, parsed - self._parsed)
        self._account = account
        self._arriving = arriving
        self._parsed = parsed

    def release(self, _: object = None) -> None:
        if self._account:
            self._memory.count(self._account, -self._arriving, -self._parsed)
            self._account = None
            self._arriving = 0
            self._parsed = 0
            self._copies = 0

    def hand_to(self, task: asyncio.Future[Any], *, passed_on: bool = False) -> None:
        """Count the message until a task ends, because the task keeps it after the request has been answered."""
        if not self._account:
            return
        kept = Body(self._memory)
        kept._hold(self._account, 0, self._parsed - (self._copies if passed_on else 0))
        task.add_done_callback(kept.release)
        self.release()


async def read_json(scope: Scope, receive: Receive, caller: Caller | None, limit: int = MAX_MESSAGE) -> Any:
    """The parsed body, for a route that is not MCP's. Requests that have no caller yet share one account."""
    if caller:
        scope[CONNECTIONS].identify(scope.get("client"), caller)
    return await scope[BODY].read(scope, receive, caller.account if caller else "", limit)


async def read_bytes(scope: Scope, receive: Receive, limit: int) -> bytes:
    """A small body that need not be JSON, from a sender who has not been authenticated."""
    body: Body = scope[BODY]
    return await body.read_bytes(scope, receive, "", limit)


def keep_counted(task: asyncio.Future[Any]) -> None:
    """Count the current request's message, if it is a large one, until a suspended call ends."""
    if body := _current.get():
        body.hand_to(task, passed_on=True)


async def _parse_timed(data: bytes, cost: Cost, pacer: Pacer) -> Any:
    """Parse a message, and charge its caller for the time.

    A large message is also charged for the rest of this iteration of the loop, in which it is validated, audited and
    passed on. That takes longer than the parsing.
    """
    if cost.structure >= _DENSE:
        # The parser lets the loop run at each float that it reads, and floats are the slowest values.
        message = await asyncio.to_thread(_parse_and_charge, data, pacer)
        pacer.charge_rest_of_iteration()
        return message
    if cost.total >= _SLOW_TO_HANDLE:
        pacer.charge_rest_of_iteration()
        return messages.parse(data)
    return _parse_and_charge(data, pacer)


def _parse_and_charge(data: bytes, pacer: Pacer) -> Any:
    began = thread_time()
    try:
        return messages.parse(data)
    finally:
        pacer.charge_since(began)


def _too_long(limit: int) -> HttpError:
    size = f"{limit // 2**20} MiB" if limit >= 2**20 else f"{limit // 2**10} KiB"
    return HttpError(413, f"A request may be at most {size}.")
