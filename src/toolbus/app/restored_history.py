"""Keeps a restore from forgetting what was done after the backup was made. What is forgotten may be done again."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from toolbus.agents.runs.store import OVER
from toolbus.audit.ingest import ingest_spool
from toolbus.audit.spool import journals_in
from toolbus.protocol.json import encode
from toolbus.store import tables
from toolbus.store.database import Store
from toolbus.store.snapshot import BATCH, copy_rows
from toolbus.store.tables import audit, journals, runs

_RUNS = (runs, tables.run_records, tables.shown_questions)
_CALLS = (tables.replies, tables.tasks, tables.paused_scripts, tables.results)
_AMOUNTS_USED = (tables.usage, tables.quotas, tables.spending, tables.holds, tables.charges)
_MAY_HAVE_GONE_ON = "It was restored from a backup, and may have gone on after that was made. Check before you resume."


def ingest_journals(store: Store, folder: Path) -> None:
    """Give a state folder's store the calls that are only in its journals."""
    for journal in journals_in(folder / "journal"):
        ingest_spool(store, journal)


def keep_history(newer: Store, copy: Path) -> None:
    """Give a copy the runs, calls and amounts of a newer state. Its audit gets the rows of both."""

    def work(reading: sa.Connection, writing: sa.Connection) -> None:
        for table in (*_RUNS, *_CALLS, *_AMOUNTS_USED):
            copy_rows(reading, writing, table)
        # A cluster's other nodes still have their journals. Each must be read on from where the newer store stopped.
        for progress in reading.execute(journals.select()).mappings().all():
            writing.execute(store.upsert(journals, **progress))
        calls = audit.select().order_by(audit.c.at, audit.c.id).execution_options(yield_per=BATCH)
        last_id = writing.scalar(sa.select(sa.func.max(audit.c.id))) or 0
        for rows in reading.execute(calls).mappings().partitions(BATCH):
            _merge_calls(writing, rows, last_id)

    with closing(Store(copy / "store.db")) as store:
        ingest_journals(store, copy)
        store.transact(lambda writing: newer.transact(lambda reading: work(reading, writing), writes=False))


def _merge_calls(connection: sa.Connection, rows: Sequence[sa.RowMapping], last_id: int) -> None:
    """`rows` are in the order of their times. The copy's own rows are those up to `last_id`."""
    same_period = audit.c.at.between(rows[0]["at"], rows[-1]["at"])
    compared = audit.c["id", "at", "trace", "micros", "count"]
    own = sa.select(*compared).where(same_period, audit.c.id + 0 <= last_id)  # "+ 0" avoids its index.
    known = {(row["at"], row["trace"]): row for row in connection.execute(own).mappings()}
    missing = []
    for row in rows:
        same = known.get((row["at"], row["trace"]))
        if same is None:
            missing.append({**row, "id": None})
        elif _is_outdated(same, row):
            ending = {name: row[name] for name in ("outcome", "micros", "count")}
            connection.execute(audit.update().where(audit.c.id == same["id"]).values(ending))
    if missing:
        connection.execute(audit.insert(), missing)


def _is_outdated(own: sa.RowMapping, newer: sa.RowMapping) -> bool:
    """Whether the copy was made while the call was in flight, or while the refusal was still being repeated."""
    has_ended_since = own["micros"] is None and newer["micros"] is not None
    return bool(has_ended_since or own["count"] < newer["count"])


def stop_unfinished_runs(copy: Path) -> list[str]:
    """Without a newer state, nobody knows how far they got. So none may go on by itself. Return their ids."""
    stop = runs.update().where(runs.c.state == "running")
    unfinished = sa.select(runs.c.id).where(runs.c.state.not_in(OVER)).order_by(runs.c.started)

    def work(connection: sa.Connection) -> list[str]:
        connection.execute(stop.values(state="stopped", outcome=encode({"error": _MAY_HAVE_GONE_ON})))
        return list(connection.scalars(unfinished))

    with closing(Store(copy / "store.db")) as store:
        return store.transact(work)
