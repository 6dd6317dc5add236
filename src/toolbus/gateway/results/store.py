"""Large results in the database, so that any node can serve a handle. Each belongs to the user who made the call."""

import asyncio
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import sqlalchemy as sa

from toolbus.gateway.results.document import Document, is_paged
from toolbus.gateway.results.pages import Query, first_page, read_page
from toolbus.protocol.endpoint import Caller
from toolbus.protocol.errors import ToolError
from toolbus.protocol.json import JsonObject, encode
from toolbus.protocol.outcome import Outcome
from toolbus.protocol.results import Result
from toolbus.store.database import Store, StoreError
from toolbus.store.tables import results

KEEP = 3600  # Seconds.
MAX_BYTES_PER_CALLER = 256 * 2**20
MAX_BYTES = 2**30
_SMALLEST_COUNTED = 64 * 2**10  # This also limits the number of rows.
_NOT_STORED = "The call was made, but the rest of its result could not be stored."
PAGE_KEY = "toolbus/page"  # In `_meta`: the handle of the result that this page stands for.
_QUICK = 2**16  # Bytes of a result that is paged on the event loop. A thread would take longer than the work.

# Building a statement takes longer than running it.
_SELECT = sa.select(results.c.data, results.c.text, results.c.page_size).where(
    results.c.handle == sa.bindparam("handle"),
    results.c.user == sa.bindparam("user"),
    results.c.expires > sa.bindparam("now"),
)
_INSERT = results.insert()
_DELETE_EXPIRED = results.delete().where(results.c.expires <= sa.bindparam("now"))
_TOTALS = sa.select(results.c.account, sa.func.sum(results.c.size)).group_by(results.c.account)

T = TypeVar("T")


async def _compute(work: Callable[[], T], size: int) -> T:
    return work() if size <= _QUICK else await asyncio.to_thread(work)


class ResultStore:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def shorten(self, result: JsonObject, limit: int, caller: Caller) -> JsonObject:
        """Return a tool's result as it is, or its first page if a model would read more than `limit` bytes of it.

        Give it a result that has passed the pipeline, so that what is stored is already masked.
        """
        size = len(encode(result))
        if size <= limit:
            return result
        document = await _compute(partial(Document.of_result, result, limit), size)
        if document is None:
            return result
        handle = f"r{secrets.token_hex(6)}"
        page = await _compute(partial(first_page, document, handle, limit), size)
        try:
            await self._save(handle, document, limit, caller)
        except StoreError as error:  # An error result would make the model repeat a call that has succeeded.
            del page["handle"]
            page["note"] = f"{_NOT_STORED} {error.message}"
        media = [block for block in Result(result).content if not is_paged(block)]
        shortened = result | {
            "content": [{"type": "text", "text": encode(page).decode()}, *media],
            "_meta": (result.get("_meta") or {}) | {PAGE_KEY: page.get("handle")},
        }
        if "structuredContent" in result:
            shortened["structuredContent"] = page
        return shortened

    async def read(self, arguments: JsonObject, limit: int, caller: Caller) -> JsonObject:
        """Return a page that fits `limit` and the result's own limit. `arguments` must fit `READ_RESULT`."""
        document, own_limit = await self._load(arguments["handle"], caller)
        read = partial(read_page, document, Query.of_arguments(arguments), min(limit, own_limit))
        # Each field is looked for in each item, which takes long even in a small result.
        return await (asyncio.to_thread(read) if arguments.get("fields") else _compute(read, document.size))

    async def _load(self, handle: str, caller: Caller) -> tuple[Document, int]:
        wanted = {"handle": handle, "user": caller.user, "now": time.time()}
        row = await self._store.read(lambda connection: connection.execute(_SELECT, wanted).first())
        if row is None:
            raise ToolError(
                f"You have no stored result {handle!r}. A result is kept for an hour, or until newer ones need its "
                "space. Call the tool again, if that is safe.",
                outcome=Outcome.NOT_FOUND,
            )
        return Document(row.data, row.text), row.page_size

    async def _save(self, handle: str, document: Document, limit: int, caller: Caller) -> None:
        size = max(document.size, _SMALLEST_COUNTED)
        row = {"handle": handle, "user": caller.user, "account": caller.account, "size": size, "page_size": limit}

        def work(connection: sa.Connection) -> None:
            now = time.time()
            connection.execute(_DELETE_EXPIRED, {"now": now})
            _make_room(connection, caller.account, size)
            connection.execute(_INSERT, row | {"expires": now + KEEP, "data": document.data, "text": document.text})

        await self._store.write_for(caller, work)


def _make_room(connection: sa.Connection, account: str, size: int) -> None:
    """Delete the caller's oldest results while it is over its share, and then those of whoever holds the most."""
    held = {name: int(total) for name, total in connection.execute(_TOTALS)}
    while held.get(account) and held[account] + size > MAX_BYTES_PER_CALLER:
        _delete_oldest(connection, account, held)
    while held and sum(held.values()) + size > MAX_BYTES:
        _delete_oldest(connection, max(held, key=held.__getitem__), held)


def _delete_oldest(connection: sa.Connection, account: str, held: dict[str, int]) -> None:
    oldest = sa.select(results.c.handle).where(results.c.account == account).order_by(results.c.expires).limit(1)
    delete = results.delete().where(results.c.handle == oldest.scalar_subquery())
    freed = connection.scalar(delete.returning(results.c.size))
    if freed is None:  # Another node has deleted it meanwhile.
        del held[account]
    else:
        held[account] -= freed
