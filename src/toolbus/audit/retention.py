"""Deleting the audit's rows, causes and past approvals when they are too old or too many."""

import json
from collections.abc import Mapping

import sqlalchemy as sa

from toolbus.audit.ingest import lock_audit
from toolbus.policy.settings import DEFAULT_KEEP, DEFAULT_MAX_ROWS, AuditSettings
from toolbus.store.clock import retention_time
from toolbus.store.database import Store
from toolbus.store.tables import approvals, audit, audit_shares, causes, marks

_BATCH_SIZE = 10_000  # Rows in one transaction, which other writers wait for.
_COLLECTED_WITHIN = 3600  # Seconds in which a waiting call may still read its expired approval.


def prune(store: Store, settings: AuditSettings) -> None:
    """Delete everything that is past the limits. This blocks."""
    while store.transact(lambda connection: _delete_some(store, connection, settings)):
        pass


def _delete_some(store: Store, connection: sa.Connection, settings: AuditSettings) -> int:
    lock_audit(connection)
    keep = _limit(store, connection, "audit.keep", settings.keep, DEFAULT_KEEP)
    max_rows = _limit(store, connection, "audit.max_rows", settings.max_rows, DEFAULT_MAX_ROWS)
    now = retention_time(connection)
    oldest = max(now - keep, 0)
    connection.execute(
        approvals.delete().where(approvals.c.created < oldest, approvals.c.expires < now - _COLLECTED_WITHIN)
    )
    connection.execute(causes.delete().where(causes.c.at < int(oldest * 1e6)))
    expired = sa.select(audit.c.id).where(audit.c.at < int(oldest * 1e6)).order_by(audit.c.at).limit(_BATCH_SIZE)
    return _delete(connection, expired) or _delete_surplus(connection, int(max_rows))


def _limit(store: Store, connection: sa.Connection, name: str, stated: float | None, default: float) -> float:
    """Return the limit in force. A default never deletes what an earlier configuration asked to keep.

    The setting may be missing only because the configuration file is half saved, or is a different file.
    """
    saved = connection.scalar(sa.select(marks.c.value).where(marks.c.name == name))
    earlier = json.loads(saved) if saved else 0
    if stated is None:
        return float(max(earlier, default))
    if stated != earlier:
        connection.execute(store.upsert(marks, name=name, value=json.dumps(stated)))
    return stated


def _delete_surplus(connection: sa.Connection, max_rows: int) -> int:
    if (connection.scalar(sa.select(sa.func.sum(audit_shares.c.held))) or 0) <= max_rows:
        return 0
    connection.execute(audit_shares.delete().where(audit_shares.c.held == 0))
    held = {row.holder: row.held for row in connection.execute(sa.select(audit_shares))}
    deleted = 0
    for holder, count in surplus(held, max_rows).items():
        deleted += _delete(connection, _oldest_of(holder, min(count, _BATCH_SIZE - deleted)))
        if deleted >= _BATCH_SIZE:
            break
    return deleted


def surplus(held: Mapping[str, int], max_rows: int) -> dict[str, int]:
    """Return how many rows each holder loses. All get an equal share, and unused shares are divided among the rest."""
    losses = {}
    room = max_rows
    for served, holder in enumerate(sorted(held, key=held.__getitem__)):
        kept = min(held[holder], room // (len(held) - served))
        room -= kept
        if kept < held[holder]:
            losses[holder] = held[holder] - kept
    return losses


def _oldest_of(holder: str, count: int) -> sa.Select[tuple[int]]:
    """Select the oldest rows of a holder and of the callers that it named as a peer. Each kind has its own index."""

    def oldest(column: sa.Column[str]) -> sa.Select[tuple[int, int]]:
        # Given `=`, PostgreSQL would read by time alone, through all the older rows of other callers.
        theirs = sa.select(audit.c.id, audit.c.at).where(column.between(holder, holder))
        return theirs.order_by(column, audit.c.at).limit(count)

    own = oldest(audit.c.caller).where(audit.c.peer.is_(None))
    named = oldest(audit.c.peer)
    both = sa.union_all(own.subquery().select(), named.subquery().select()).subquery()
    return sa.select(both.c.id).order_by(both.c.at).limit(count)


def _delete(connection: sa.Connection, ids: sa.Select[tuple[int]]) -> int:
    found = connection.scalars(ids).all()
    if found:  # With a list, PostgreSQL looks each row up. With a subquery, it may read the whole table.
        connection.execute(audit.delete().where(audit.c.id.in_(found)))
    return len(found)
