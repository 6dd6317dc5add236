"""Copies a store that is in use to a new SQLite file, as it is at one moment."""

import sqlite3
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from toolbus.store.database import Store
from toolbus.store.tables import metadata

BATCH = 5000


def snapshot(source: Store, file: Path) -> None:
    """This blocks, but the store's writers do not wait for it."""
    if source.engine.name == "sqlite":
        with closing(sqlite3.connect(str(source.engine.url.database))) as reading:
            reading.execute("VACUUM INTO ?", [str(file)])
        return

    def copy(reading: sa.Connection, writing: sa.Connection) -> None:
        reading.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        for table in metadata.sorted_tables:
            copy_rows(reading, writing, table)

    with closing(Store(file)) as target:
        target.transact(lambda writing: source.transact(lambda reading: copy(reading, writing), writes=False))


def copy_rows(reading: sa.Connection, writing: sa.Connection, table: sa.Table) -> int:
    """Replace a table's rows with those of another database, and return their number."""
    count = 0
    writing.execute(table.delete())  # A trigger on an earlier table may have filled it.
    query = table.select().execution_options(yield_per=BATCH)
    for rows in reading.execute(query).mappings().partitions(BATCH):
        writing.execute(table.insert(), [dict(row) for row in rows])
        count += len(rows)
    return count
