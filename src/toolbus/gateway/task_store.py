"""The gateway's tasks in its database, so that every node can answer for them, also after a restart."""

import time

import sqlalchemy as sa

from toolbus.protocol.endpoint import Caller
from toolbus.protocol.json import JsonObject, decode, encode
from toolbus.protocol.owned_ids import new_owner
from toolbus.server.task_store import MAX_KEPT_PER_CALLER, SMALLEST_SIZE, StoredTask, TaskStore, counted_size
from toolbus.store.clock import retention_time
from toolbus.store.database import Store
from toolbus.store.tables import tasks

HEARTBEAT_INTERVAL = 3.0
ABANDONED_AFTER = 20.0  # Seconds without a heartbeat.
# Adding up a caller's tasks reads all of them. So old tasks are deleted only after some time or some more bytes, and
# enough are deleted to leave room for those bytes.
_DELETE_INTERVAL = 60.0
_DELETE_AFTER_BYTES = 2**20


class DatabaseTaskStore(TaskStore):
    retention = 86400.0

    def __init__(self, store: Store) -> None:
        self._store = store
        self._process = new_owner()
        self._next_heartbeat = 0.0
        # The database's clock, in seconds since 1970. The clocks of two nodes may differ.
        is_sqlite = store.engine.name == "sqlite"
        clock = "(julianday('now') - 2440587.5) * 86400" if is_sqlite else "extract(epoch from clock_timestamp())"
        self._now = sa.literal_column(f"({clock})", sa.Float)
        self._is_abandoned = tasks.c.process.is_not(None) & (tasks.c.heartbeat < self._now - ABANDONED_AFTER)
        self._is_ours = tasks.c.process == self._process
        self._next_deletion = 0.0
        self._finished_bytes: dict[str, int] = {}  # By account, since its old tasks were last deleted.
        # Building a statement takes longer than running it, so those that every task needs are built once.
        insert = store.insert(tasks).values(heartbeat=self._now)
        changed = {name: insert.excluded[name] for name in ("state", "size", "restart_params", "process", "heartbeat")}
        # If another process has taken the task over, the row is no longer ours to change.
        self._upsert = insert.on_conflict_do_update(index_elements=["id"], set_=changed, where=self._is_ours)
        self._select = sa.select(tasks, self._is_abandoned.label("abandoned")).where(tasks.c.id == sa.bindparam("id"))

    async def save(self, id: str, caller: Caller, task: StoredTask, *, finished: bool) -> None:
        state = encode(task.state)
        size = counted_size(state)
        row = {
            "id": id,
            "caller": task.caller,
            "account": caller.account,
            "state": state,
            "size": size,
            "restart_params": None if task.restart_params is None else encode(task.restart_params),
            "process": None if finished else self._process,
        }
        deletes_old = finished and self._is_deletion_due(caller.account, size)

        def work(connection: sa.Connection) -> None:
            connection.execute(self._upsert, row)
            if deletes_old:
                self._delete_old(connection, caller.account, id)

        await self._store.write_for(caller, work)

    def _is_deletion_due(self, account: str, size: int) -> bool:
        """Count a task that has finished."""
        if time.monotonic() >= self._next_deletion:
            self._next_deletion = time.monotonic() + _DELETE_INTERVAL
            self._finished_bytes.clear()
        earlier = self._finished_bytes.get(account)
        is_due = earlier is None or earlier + size > _DELETE_AFTER_BYTES
        self._finished_bytes[account] = 0 if is_due else (earlier or 0) + size
        return is_due

    def _delete_old(self, connection: sa.Connection, account: str, newest: str) -> None:
        expired = tasks.c.heartbeat < retention_time(connection) - self.retention
        connection.execute(tasks.delete().where(expired))
        is_kept = (tasks.c.account == account) & tasks.c.process.is_(None)
        held = connection.scalar(sa.select(sa.func.sum(tasks.c.size)).where(is_kept))
        excess = int(held or 0) + _DELETE_AFTER_BYTES - MAX_KEPT_PER_CALLER
        if excess <= 0:
            return
        oldest = sa.select(tasks.c.id, tasks.c.size).where(is_kept, tasks.c.id != newest).order_by(tasks.c.heartbeat)
        deleted = []
        for row in connection.execute(oldest.limit(excess // SMALLEST_SIZE + 1)).all():
            if excess > 0:
                deleted.append(row.id)
                excess -= row.size
        connection.execute(tasks.delete().where(tasks.c.id.in_(deleted)))

    async def load(self, id: str) -> StoredTask | None:
        row = await self._store.read(lambda connection: connection.execute(self._select, {"id": id}).first())
        if row is None:
            return None
        restart_params = decode(row.restart_params) if row.restart_params else None
        cancel_requested = "cancel" in decode(row.inbox or b"{}")
        return StoredTask(row.caller, decode(row.state), restart_params, bool(row.abandoned), cancel_requested)

    async def take_over(self, id: str) -> bool:
        claim = tasks.update().where(tasks.c.id == id, self._is_abandoned)
        return bool(await self._store.execute(claim.values(process=self._process, heartbeat=self._now)))

    async def post(self, id: str, caller: Caller, message: JsonObject) -> None:
        def work(connection: sa.Connection) -> None:
            stored = connection.scalar(sa.select(tasks.c.inbox).where(tasks.c.id == id).with_for_update())
            earlier = decode(stored or b"{}")
            responses = message.get("inputResponses", {}) | earlier.get("inputResponses", {})
            inbox = earlier | message | {"inputResponses": responses}
            connection.execute(tasks.update().where(tasks.c.id == id).values(inbox=encode(inbox)))

        await self._store.write_for(caller, work)

    async def collect(self, ids: list[str]) -> dict[str, JsonObject]:
        if time.monotonic() >= self._next_heartbeat:
            running = tasks.update().where(self._is_ours, tasks.c.id.in_(ids))
            await self._store.execute(running.values(heartbeat=self._now))
            self._next_heartbeat = time.monotonic() + HEARTBEAT_INTERVAL
        posted = sa.select(tasks.c.id, tasks.c.inbox).where(self._is_ours, tasks.c.inbox.is_not(None))
        if not await self._store.rows(posted):
            return {}

        def take(connection: sa.Connection) -> dict[str, JsonObject]:
            messages = {row.id: decode(row.inbox) for row in connection.execute(posted.with_for_update())}
            connection.execute(tasks.update().where(tasks.c.id.in_(messages)).values(inbox=None))
            return messages

        return await self._store.write(take)

    async def release(self) -> None:
        await self._store.execute(tasks.update().where(self._is_ours).values(heartbeat=self._now - ABANDONED_AFTER - 1))
