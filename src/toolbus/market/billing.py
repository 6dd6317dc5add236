"""Priced calls. The price is held before a call is sent, and then the hold becomes a charge or is given back.

Both steps are transactions in the store, so a budget binds every call in flight, in every process.
"""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

import sqlalchemy as sa

from toolbus.market.money import millionths, written
from toolbus.market.settings import Subscription
from toolbus.protocol.endpoint import Caller, Context, Handler, Middleware, Request
from toolbus.protocol.errors import LIMITED, McpError
from toolbus.protocol.revisions import CALL
from toolbus.protocol.wire import Json
from toolbus.store.database import Store, StoreError
from toolbus.store.market_tables import charges, holds, spending

log = logging.getLogger("toolbus.market")
_RETRY = 1.0


def this_month() -> str:
    return f"{datetime.now(UTC):%Y-%m}"


class Accounts:
    """`budget` gives a caller's in millionths, or None."""

    def __init__(self, store: Store, budget: Callable[[Caller], int | None]) -> None:
        self._store, self._budget, self._closing = store, budget, False
        self._settling: set[asyncio.Task[None]] = set()

    def before(self, stage: Middleware, subscriptions: Mapping[str, Subscription]) -> Middleware:
        """The stage, with priced calls billed around it."""
        prices = {
            server: {tool: millionths(price) for tool, price in terms.prices.items()}
            for server, terms in subscriptions.items()
        }

        def billing(request: Request, ctx: Context, onward: Handler) -> Awaitable[Json]:
            entry = request.target
            if (its := prices.get(entry.server)) and request.method == CALL and (price := _price(its, entry.key)):
                terms = subscriptions[entry.server]
                charge = {"month": this_month(), "caller": ctx.caller.name, "tool": entry.id, "price": price}
                charge |= {"publisher": terms.publisher, "listing": terms.listing, "version": terms.version}
                return self._billed(charge, self._budget(ctx.caller), partial(stage, request, ctx, onward))
            return stage(request, ctx, onward)

        return billing

    async def _billed(self, charge: Json, budget: int | None, send: Callable[[], Awaitable[Json]]) -> Json:
        id, earned = secrets.token_hex(16), False
        holding = asyncio.create_task(self._store.write(partial(self._hold, id, charge, budget)))
        try:
            await asyncio.shield(holding)
            result = await send()
            earned = not result.get("isError")
            return result
        finally:
            tried = asyncio.Event()
            task = asyncio.create_task(self._see_settled(holding, partial(self._settle, id, charge, earned), tried))
            self._settling.add(task)
            task.add_done_callback(self._settling.discard)
            await tried.wait()

    async def _see_settled(
        self, holding: Awaitable[None], settle: Callable[[sa.Connection], None], tried: asyncio.Event
    ) -> None:
        """This outlives a call that is cancelled, and a store that is away."""
        try:
            with suppress(StoreError):  # The hold may have been made all the same.
                await holding
            while True:
                try:
                    return await self._store.write(settle)
                except StoreError as error:
                    if self._closing:
                        return log.error("the price of a call stays held: %s", error.message)
                tried.set()
                await asyncio.sleep(_RETRY)
        except McpError:  # It was over budget, so nothing is held.
            pass
        finally:
            tried.set()

    def _hold(self, id: str, charge: Json, budget: int | None, connection: sa.Connection) -> None:
        price = charge["price"]
        spent = self._spend(connection, charge, price)
        if budget is not None and spent > budget:
            left = f"{written(max(budget - spent + price, 0))} of this month's budget of {written(budget)} is left"
            raise McpError(LIMITED, f"{charge['tool']} costs {written(price)}, and {left}.")
        connection.execute(holds.insert(), {"id": id, **{key: charge[key] for key in ("month", "caller", "price")}})

    def _settle(self, id: str, charge: Json, earned: bool, connection: sa.Connection) -> None:
        if not connection.execute(holds.delete().where(holds.c.id == id)).rowcount:
            return  # So a repeat is harmless.
        if earned:
            self._add(connection, charges.c.calls, 1, charge)
        else:
            self._spend(connection, charge, -charge["price"])

    def _spend(self, connection: sa.Connection, charge: Json, amount: int) -> int:
        return self._add(connection, spending.c.amount, amount, {key: charge[key] for key in ("month", "caller")})

    def _add(self, connection: sa.Connection, column: sa.Column[int], amount: int, key: Json) -> int:
        insert = self._store.insert(column.table).values({**key, column.name: amount})
        upsert = insert.on_conflict_do_update(index_elements=list(key), set_={column.name: column + amount})
        return int(connection.execute(upsert.returning(column)).scalar_one())

    async def statement(self, month: str, wanted: Callable[[str, str | None], bool]) -> Json:
        """`wanted` is asked about each subscriber and publisher. Amounts are exact decimal text."""
        query = sa.select(charges).where(charges.c.month == month).order_by(*charges.primary_key)
        rows = [row for row in await self._store.rows(query) if wanted(row.caller, row.publisher)]
        subscribers, publishers, held = Counter[str](), Counter[str](), Counter[str]()
        for row in rows:
            subscribers[row.caller] += row.price * row.calls
            publishers[row.publisher] += row.price * row.calls
        for hold in await self._store.rows(sa.select(holds).where(holds.c.month == month)):
            if wanted(hold.caller, None):
                held[hold.caller] += hold.price
        lines = [
            {"subscriber": row.caller}
            | {key: getattr(row, key) for key in ("publisher", "listing", "version", "tool", "calls")}
            | {"price": written(row.price), "amount": written(row.price * row.calls)}
            for row in rows
        ]
        sums = {"subscribers": subscribers, "publishers": publishers, "held": held}
        totals = {key: {who: written(amount) for who, amount in each.items()} for key, each in sums.items()}
        return {"month": month, "lines": lines, **totals, "total": written(subscribers.total())}

    async def close(self) -> None:
        self._closing = True
        await asyncio.gather(*self._settling)


def _price(prices: Mapping[str, int], tool: str) -> int:
    return prices.get(tool, prices.get("*", 0))
