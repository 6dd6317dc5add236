"""Why the latest calls failed. An error's text may quote arguments, so it is kept apart from the audit, encrypted."""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import sqlalchemy as sa

from toolbus.protocol.call_record import CallRecord
from toolbus.store.cipher import Cipher
from toolbus.store.database import Store
from toolbus.store.tables import causes

LONGEST = 1000  # Characters.
KEPT_FOR_A_CALLER = 100
MOST_UNSAVED_CALLERS = 200


class Cause(NamedTuple):
    trace: str
    at: int  # The call's time, in microseconds.
    text: str


class Causes:
    """The causes that are not stored yet. Each caller has its own share, so that it cannot push out another's."""

    def __init__(self) -> None:
        self._by_account: dict[str, deque[Cause]] = {}  # The account that failed last is at the end.

    def add(self, account: str, record: CallRecord, text: str) -> None:
        own = self._by_account.pop(account, None) or deque(maxlen=KEPT_FOR_A_CALLER)
        own.append(Cause(record.trace, record.at, text[:LONGEST]))
        self._by_account[account] = own
        if len(self._by_account) > MOST_UNSAVED_CALLERS:
            del self._by_account[next(iter(self._by_account))]

    def by_account(self) -> dict[str, list[Cause]]:
        return {account: list(own) for account, own in self._by_account.items()}

    def forget(self, saved: Mapping[str, Sequence[Cause]]) -> None:
        for account, theirs in saved.items():
            own = self._by_account.get(account, deque())
            while own and own[0] in theirs:
                own.popleft()
            if not own:
                self._by_account.pop(account, None)


class CauseStore:
    def __init__(self, store: Store, cipher: Cipher, unsaved: Causes) -> None:
        self._store = store
        self._cipher = cipher
        self._unsaved = unsaved
        self._save_lock = asyncio.Lock()

    async def save(self) -> None:
        """Store the new causes. After an error they stay in memory for the next try."""
        async with self._save_lock:
            new = self._unsaved.by_account()
            if new:
                rows = await asyncio.to_thread(self._encrypted, new)
                await self._store.write(partial(self._insert, rows))
                self._unsaved.forget(new)

    def _encrypted(self, new: Mapping[str, Sequence[Cause]]) -> list[dict[str, object]]:
        rows: list[dict[str, object]] = []
        for account, own in new.items():
            for trace, at, text in own:
                valid_text = text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair.
                sealed = self._cipher.encrypt(f"{trace}/{at}", valid_text)
                rows.append({"trace": trace, "at": at, "account": account, "sealed": sealed})
        return rows

    def _insert(self, rows: list[dict[str, object]], connection: sa.Connection) -> None:
        connection.execute(self._store.insert(causes).on_conflict_do_nothing(), rows)
        for account in {row["account"] for row in rows}:
            theirs = causes.c.account == account
            newest_first = sa.select(causes.c.at).where(theirs).order_by(causes.c.at.desc())
            newest_surplus = connection.scalar(newest_first.offset(KEPT_FOR_A_CALLER).limit(1))
            if newest_surplus is not None:
                connection.execute(causes.delete().where(theirs, causes.c.at <= newest_surplus))

    async def of_trace(self, trace: str) -> dict[int, str | None]:
        """Return the causes by the times of their calls."""
        unsaved = self._unsaved.by_account().values()
        texts: dict[int, str | None] = {each.at: each.text for own in unsaved for each in own if each.trace == trace}

        def read(connection: sa.Connection) -> dict[int, str | None]:
            rows = connection.execute(sa.select(causes).where(causes.c.trace == trace)).all()
            return {row.at: self._cipher.decrypt(f"{trace}/{row.at}", row.sealed) for row in rows}

        return texts | await self._store.read(read)
