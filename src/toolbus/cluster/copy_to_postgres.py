"""Copies a store from SQLite to PostgreSQL, completely or not at all. The SQLite file is not changed."""

from collections.abc import Mapping

import sqlalchemy as sa

from toolbus.cluster.shared_values import secret_mark
from toolbus.protocol.errors import UsageError
from toolbus.store.database import Store
from toolbus.store.snapshot import copy_rows
from toolbus.store.tables import marks, metadata

# A node writes to these tables as soon as it starts, so rows in them do not mean that the database is in use.
_REPLACEABLE = {marks.name, "offers", "tool_lists", "tool_changes", "console_spent", "audit_shares"}


class NotEmpty(UsageError):
    """The target database is in use."""


def move(source: Store, target: Store, secrets: Mapping[str, str]) -> dict[str, int]:
    """Copy every table and the secrets, and return each table's number of rows. This blocks."""

    def copy(reading: sa.Connection, writing: sa.Connection) -> dict[str, int]:
        _lock_and_require_empty(writing)
        counts = {table.name: _copy(reading, writing, table) for table in metadata.sorted_tables}
        for name, value in secrets.items():
            writing.execute(target.upsert(marks, name=secret_mark(name), value=value))
        return counts

    try:
        # The write lock on the source stops other commands from adding rows that would not be copied.
        return source.transact(lambda reading: target.transact(lambda writing: copy(reading, writing)))
    except sa.exc.IntegrityError as error:
        raise UsageError(f"Nothing was moved, as PostgreSQL refused a row: {error.orig}") from None


def _lock_and_require_empty(writing: sa.Connection) -> None:
    for table in metadata.sorted_tables:
        writing.execute(sa.text(f'LOCK TABLE "{table.name}"'))
        if table.name in _REPLACEABLE:
            writing.execute(table.delete())
        elif writing.execute(table.select().limit(1)).first():
            raise NotEmpty(f"Nothing was moved: that database already has rows in {table.name}. Use an empty one.")


def _copy(reading: sa.Connection, writing: sa.Connection, table: sa.Table) -> int:
    count = copy_rows(reading, writing, table)
    if (serial := table.autoincrement_column) is not None:  # New rows must be numbered after the old.
        sequence = sa.func.pg_get_serial_sequence(table.name, serial.name)
        writing.execute(sa.select(sa.func.setval(sequence, sa.func.max(serial))))
    return count
