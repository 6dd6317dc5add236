"""The audit: when journals are folded into the store, how long rows stay, and questions about them."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from toolbus.policy.folding import fold
from toolbus.policy.journal import Journal, journals_in
from toolbus.policy.recording import Recorder
from toolbus.policy.settings import AuditSettings
from toolbus.policy.times import from_micros, to_micros
from toolbus.protocol.errors import Unavailable
from toolbus.protocol.wire import Json, decode
from toolbus.store.database import Store, StoreError
from toolbus.store.tables import NOT_OK, audit, marks

log = logging.getLogger("toolbus.policy")
# While the journal grows by more than `_BUSY` bytes a second, folding waits, up to a backlog or a delay.
_BUSY, _MOST_BACKLOG, _LONGEST_DELAY = 2**18, 2**27, 60
_PRUNED_AT_ONCE = 10_000


class Audit:
    def __init__(self, store: Store, folder: Path, key: str) -> None:
        self._store, self._folder, self._journal = store, folder, Journal(folder)
        self.recorder, self._settings = Recorder(self._journal, key.encode()), AuditSettings()
        self.problem: str | None = None  # Why the last fold failed.
        self._folding, self._folded, self._folded_at = asyncio.Lock(), -1, time.monotonic()
        self._background = asyncio.create_task(self._keep_folding())

    @classmethod
    async def open(cls, store: Store, folder: Path) -> "Audit":
        [(key,)] = await store.rows(sa.select(marks.c.value).where(marks.c.name == "audit"))
        return cls(store, folder, key)

    def configure(self, settings: AuditSettings) -> None:
        self._settings, self.recorder.keeps_values = settings, settings.values

    async def fold(self) -> None:
        """Bring the store up to date with every journal on this disk, of live processes and dead ones."""
        async with self._folding:
            written = self._journal.written
            try:
                await asyncio.to_thread(self._fold_and_prune)
            except OSError as error:
                raise Unavailable(f"The audit's journal cannot be read: {error}.") from None
            self._folded, self._folded_at, self.problem = written, time.monotonic(), None

    def _fold_and_prune(self) -> None:
        for folder in journals_in(self._folder):
            fold(self._store, folder)
        oldest = audit.c.at < int((time.time() - self._settings.keep) * 1e6)
        surplus = audit.c.id <= sa.select(sa.func.max(audit.c.id)).scalar_subquery() - self._settings.max_rows
        for condition in (oldest, surplus):
            self._prune(sa.select(audit.c.id).where(condition))

    def _prune(self, ids: sa.Select[Any]) -> None:
        delete = audit.delete().where(audit.c.id.in_(ids.limit(_PRUNED_AT_ONCE).correlate(None)))
        while self._store.transact(lambda connection: connection.scalar(ids.limit(1)), writes=False):
            self._store.transact(lambda connection: connection.execute(delete))

    async def _keep_folding(self) -> None:
        while True:
            before = self._journal.written
            await asyncio.sleep(1)
            backlog, busy = self._journal.written - self._folded, self._journal.written - before > _BUSY
            overdue = time.monotonic() - self._folded_at > _LONGEST_DELAY
            if overdue or backlog > (_MOST_BACKLOG if busy else 0):
                try:
                    await self.fold()
                except Exception as error:  # Whatever it is, `status` must tell of it, and the next try may do.
                    if not self.problem:
                        log.warning("the audit stays in its journal for now: %s", error)
                    self.problem = str(error)

    async def close(self) -> None:
        self._background.cancel()
        self._journal.close()
        if self._journal.written:
            with suppress(StoreError, Unavailable):  # Whoever comes next folds it.
                await self.fold()

    async def rows(
        self,
        equal: dict[str, str],
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        before: int | None = None,
        after: int | None = None,
        without: tuple[str, ...] = (),
        limit: int = 100,
    ) -> list[Json]:
        """The latest calls first, from before the row `before`; or those stored after the row `after`, in order."""
        await self.fold()
        # Adding nothing to a column keeps the database off its index, where another is sure to be better.
        led = "trace" in equal or after is not None
        at = audit.c.at + 0 if led else audit.c.at
        query = sa.select(audit).limit(limit)
        for name, value in equal.items():
            column = audit.c[name] + "" if led and name != "trace" else audit.c[name]
            if name == "tool" and "*" in value:
                query = query.where(_like(column, value) if led else column.in_(_tools_like(value)))
            else:
                query = query.where(column == value)
        if equal.get("outcome", "ok") != "ok":
            query = query.where(NOT_OK)
        if without:
            query = query.where(audit.c.outcome.not_in(without))
        if since:
            query = query.where(at >= to_micros(since))
        if until:
            query = query.where(at < to_micros(until))
        if before is not None:
            edge = sa.select(audit.c.at).where(audit.c.id == before).correlate(None).scalar_subquery()
            query = query.where(at <= edge, (audit.c.at + 0 < edge) | (audit.c.id + 0 < before))
        if after is None:
            query = query.order_by(at.desc(), audit.c.id.desc())
        else:
            query = query.where(audit.c.id > after).order_by(audit.c.id)
        return [_shown(row) for row in await self._store.rows(query)]

    async def newest(self) -> int:
        """The id of the row that was stored last."""
        await self.fold()
        [(id,)] = await self._store.rows(sa.select(sa.func.max(audit.c.id)))
        return id or 0


def _like(column: sa.ColumnElement[str], pattern: str) -> sa.ColumnElement[bool]:
    return column.like(pattern.replace("/", "//").replace("%", "/%").replace("_", "/_").replace("*", "%"), "/")


def _tools_like(pattern: str) -> sa.Select[Any]:
    """Hops along the index from one tool's name to the next, so a pattern that matches little reads little."""
    names, later = sa.select(sa.func.min(audit.c.tool).label("tool")).cte("names", recursive=True), audit.alias()
    following = sa.select(sa.func.min(later.c.tool)).where(later.c.tool > names.c.tool).scalar_subquery()
    names = names.union_all(sa.select(following).where(names.c.tool.is_not(None)))
    return sa.select(names.c.tool).where(_like(names.c.tool, pattern))


def _shown(row: sa.Row[Any]) -> Json:
    return {
        "id": row.id,
        "time": from_micros(row.at).isoformat(timespec="microseconds"),
        "caller": row.caller,
        "via": decode(row.via.encode()) if row.via else [],
        "method": row.method,
        "tool": row.tool,
        "outcome": row.outcome,
        "ms": None if row.micros is None else row.micros / 1000,
        "trace": row.trace,
        "arguments": decode(row.arguments.encode()),
        "answered_by": None if row.sent_to == row.tool else row.sent_to,
        "approved_by": row.approved_by,
        "replayed": bool(row.replayed),
    }
