"""Folding journals into the store, by whichever process comes to them.

A journal's position moves in the transaction that takes its lines, so each line is taken exactly once.
The database parses the lines itself, in one statement, and the event loop keeps the interpreter meanwhile.
"""

import logging
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sa

from toolbus.policy.journal import is_abandoned, lines_in, remove, segments
from toolbus.policy.recording import FIELDS
from toolbus.protocol.revisions import CALL
from toolbus.store.database import Store
from toolbus.store.tables import audit, journals, marks, usage

log = logging.getLogger("toolbus.policy")
DAY = 86_400_000_000


def fold(store: Store, folder: Path) -> None:
    """Take all that a journal holds now. This blocks."""
    abandoned = is_abandoned(folder)  # Asked first: one that is abandoned now gets no more lines.
    last = max(segments(folder), default=0)
    goal, reached = (last, len(lines_in(folder, last))), (0, 0)
    while reached < goal:
        earlier, reached = reached, store.transact(lambda connection: _step(store, connection, folder))
        remove(folder, before=reached[0])
        if reached == earlier:  # Another process has removed it.
            break
    if abandoned:
        remove(folder, before=last + 1)
        store.transact(lambda connection: _conclude(store, connection, folder.name))
        remove(folder)


def _progress(connection: sa.Connection, name: str) -> sa.Row[Any] | None:
    # One fold at a time in a cluster, so that ids become visible in order and a follower misses none.
    connection.execute(sa.select(marks.c.name).where(marks.c.name == "audit").with_for_update())
    return connection.execute(sa.select(journals).where(journals.c.name == name)).first()


def _step(store: Store, connection: sa.Connection, folder: Path) -> tuple[int, int]:
    saved = _progress(connection, folder.name)
    segment, position, begun = (saved.segment, saved.position, saved.begun) if saved else (0, 0, b"")
    for number in (each for each in segments(folder) if each >= segment):
        segment, position = number, position if number == segment else 0
        if data := lines_in(folder, segment, position):
            ended, begun = _pair(begun + data)
            _insert(store, connection, ended)
            position += len(data)
            connection.execute(
                store.upsert(journals, name=folder.name, segment=segment, position=position, begun=begun)
            )
            break
    return segment, position


def _pair(data: bytes) -> tuple[list[bytes], bytes]:
    """The lines of calls that ended, and the intents that are still open."""
    ended, begun = [], {}
    for line in data.split(b"\n"):
        number, _, rest = line.partition(b",")
        if rest.startswith(b"null"):
            begun[number] = line
        elif line:
            begun.pop(number, None)
            ended.append(line)
    return ended, b"".join(line + b"\n" for line in begun.values())


def _conclude(store: Store, connection: sa.Connection, name: str) -> None:
    """The writes that a dead process had sent may or may not have run."""
    if progress := _progress(connection, name):
        _insert(store, connection, [line.replace(b"null", b'"unknown"', 1) for line in progress.begun.splitlines()])
        connection.execute(journals.delete().where(journals.c.name == name))


def _insert(store: Store, connection: sa.Connection, lines: list[bytes]) -> None:
    if not lines:
        return
    if not _is_json(array := b"[%b]" % b",".join(lines)):  # As after a power cut.
        log.error("the audit's journal is damaged, and the lines that cannot be read are left out")
        array = b"[%b]" % b",".join(line for line in lines if line.startswith(b"[") and _is_json(line))
    text = array.replace(rb"\u0000", rb"\ufffd").decode(errors="replace")  # PostgreSQL's text cannot hold a NUL.
    newest = connection.scalar(sa.select(sa.func.max(audit.c.id))) or 0
    connection.execute(_add_rows(connection.dialect.name), {"lines": text})
    connection.execute(_add_usage(store, newest))


def _is_json(data: bytes) -> bool:
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except ValueError:
        return False
    return True


@cache
def _add_rows(dialect: str) -> sa.Executable:
    each = sa.text("json_each(:lines)" if dialect == "sqlite" else "jsonb_array_elements(CAST(:lines AS jsonb))")
    field = "json_extract(value, '$[{}]')" if dialect == "sqlite" else "value ->> {}"
    columns: dict[str, sa.ColumnElement[Any]] = {
        name: sa.cast(sa.literal_column(field.format(index)), audit.c[name].type)
        for index, name in enumerate(FIELDS)
        if name in audit.c
    }
    if dialect == "postgresql":  # It refuses an index entry over 2,704 bytes, and one entry has a caller and a tool.
        for name in ("caller", "tool", "sent_to"):
            whole = columns[name]
            columns[name] = sa.case((sa.func.octet_length(whole) > 1200, sa.func.left(whole, 300)), else_=whole)
    return audit.insert().from_select(list(columns), sa.select(*columns.values()).select_from(each))


def _add_usage(store: Store, after: int) -> Any:
    keys = [audit.c.at // sa.literal_column(str(DAY), sa.BigInteger), audit.c.caller, audit.c.sent_to]
    sums = {
        "calls": sa.func.count(),
        "ok": sa.func.count().filter(audit.c.outcome == "ok"),
        "micros": sa.func.coalesce(sa.func.sum(audit.c.micros), 0),
    }
    new = sa.select(*keys, *sums.values()).where(
        audit.c.id > after, audit.c.method == CALL, audit.c.sent_to.is_not(None)
    )
    insert = store.insert(usage).from_select(["day", "caller", "tool", *sums], new.group_by(*keys))
    added = {name: usage.c[name] + insert.excluded[name] for name in sums}
    return insert.on_conflict_do_update(index_elements=list(usage.primary_key), set_=added)
