"""The table of runs: which process holds each run, and how the admin operations show it."""

import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from toolbus.agents.runs.checkpoints import usage_of
from toolbus.agents.runs.executors import is_alive, store_clock, this_executor
from toolbus.protocol.errors import UsageError, not_found
from toolbus.protocol.json import JsonObject, decode, encode
from toolbus.store.clock import retention_time
from toolbus.store.database import Store
from toolbus.store.tables import run_records, runs, shown_questions

KEPT_FOR = 90 * 86400
OVER = ("done", "cancelled")
_SUMMARY_COLUMNS = [column for column in runs.c if column.name not in ("task", "outcome")]
_LARGEST_LISTED_TASK = 2**16  # Bytes. A list of runs leaves out the inputs of a larger one.
_SMALL_TASK = sa.case((sa.func.length(runs.c.task) <= _LARGEST_LISTED_TASK, runs.c.task)).label("task")


def state_of(row: Any) -> str:
    """A run whose process has died is `stopped`."""
    return "stopped" if row.state == "running" and not is_alive(row) else str(row.state)


def _summary(row: Any) -> JsonObject:
    state = state_of(row)
    known = {"id": row.id, "agent": row.agent, "caller": row.caller, "request": row.title, "state": state}
    times = {"started": row.started, "ended": None if state == "running" else row.seen}
    task = getattr(row, "task", None)
    inputs = {"inputs": decode(task)["inputs"]} if task else {}
    known |= {"conversation": row.conversation, "turn": row.turn}
    return known | times | inputs | {"trace": row.trace.split("-")[1]}


class RunStore:
    """Where a method takes `caller`, it sees only that caller's runs. With None it sees all runs."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._clock = store_clock(store)

    def _select(self, *columns: Any) -> Any:
        """`state_of` needs the store's time beside each row."""
        return sa.select(*columns, self._clock.label("now"))

    async def add(self, id: str, task: JsonObject, trace: str, conversation: str | None = None, turn: int = 1) -> None:
        """Insert a new run. This process holds its first attempt."""
        names = {"agent": task["agent"]["name"], "caller": task["caller"]["name"]}
        row = names | {"id": id, "title": task["request"][:200].replace("\0", ""), "trace": trace, "task": encode(task)}
        row |= {"conversation": conversation, "turn": turn}
        held = {"state": "running", "attempt": 1, "executor": this_executor(), "started": time.time()}
        try:
            await self._store.execute(runs.insert().values(seen=self._clock), row | held)
        except sa.exc.IntegrityError:
            if turn > 1 and not await self.get(id):
                raise UsageError("The conversation has just got another message. Wait for its answer.") from None
            raise UsageError(f"There is a run {id!r} already. Choose another id, or: toolbus resume {id}") from None

    async def get(self, id: str, caller: str | None = None) -> Any:
        query = _of_caller(self._select(runs), caller).where(runs.c.id == id)
        rows = await self._store.rows(query)
        return rows[0] if rows else None

    async def find(self, id: str, caller: str | None = None) -> Any:
        if row := await self.get(id, caller):
            return row
        raise not_found("run", id, [each["id"] for each in await self.page(caller, 200)])

    async def claim(self, row: Any, *, if_silent: bool = False) -> int:
        """Take a run for this process, and return the attempt's number. Of two that try at once, one is refused.

        With `if_silent`, a heartbeat since `row` was read refuses it too.
        """
        held = {"attempt": row.attempt + 1, "executor": this_executor(), "seen": self._clock}
        unchanged = [runs.c.id == row.id, runs.c.attempt == row.attempt, runs.c.state == row.state]
        if if_silent:
            unchanged.append(runs.c.seen == row.seen)
        if not await self._store.execute(runs.update().where(*unchanged).values(state="running", outcome=None, **held)):
            raise UsageError(f"Someone else has just resumed the run {row.id!r}. See: toolbus runs {row.id}")
        return int(row.attempt + 1)

    async def release(self, id: str, attempt: int, error: str) -> None:
        """Mark an attempt as stopped, if the store says that this process holds it."""
        ours = runs.c.id == id, runs.c.attempt == attempt, runs.c.executor == this_executor()
        stop = runs.update().where(*ours, runs.c.state == "running")
        await self._store.execute(stop.values(state="stopped", outcome=encode({"error": error}), seen=time.time()))

    async def running(self) -> Sequence[Any]:
        """Every run that is stored as running, whether or not its executor is alive."""
        return await self._store.rows(self._select(*_SUMMARY_COLUMNS).where(runs.c.state == "running"))

    async def waiting(self) -> dict[str, list[JsonObject]]:
        """What every waiting run waits for, by the run's id, the latest run first."""
        query = sa.select(runs.c.id, runs.c.outcome).where(runs.c.state == "waiting").order_by(runs.c.started.desc())

        def work(connection: sa.Connection) -> dict[str, list[JsonObject]]:
            return {
                row.id: [{"question": each["question"], "why": each["why"]} for each in decode(row.outcome)["waiting"]]
                for row in connection.execute(query)
            }

        return await self._store.read(work)

    async def cancel(self, id: str, by: str, reason: str) -> bool:
        outcome = encode({"error": f"Cancelled by {by}{f': {reason}' if reason else '.'}"})
        facts = {"key": "!cancel", "kind": "decision", "position": 2**31, "state": "done", "started": time.time()}
        decision = {"facts": encode(facts | {"outcome": "cancel", "summary": reason, "by": by}), "body": b"{}"}
        ending = runs.update().where(runs.c.id == id, runs.c.state.not_in(OVER))

        def work(connection: sa.Connection) -> bool:
            cancel = ending.values(state="cancelled", outcome=outcome, seen=time.time())
            ended = connection.execute(cancel).rowcount
            if ended:
                connection.execute(run_records.insert(), decision | {"run": id, "key": "!cancel", "revision": 2**30})
            return bool(ended)

        return await self._store.write(work)

    async def page(
        self,
        caller: str | None,
        limit: int,
        before: float | None = None,
        agent: str | None = None,
        state: str | None = None,
    ) -> list[JsonObject]:
        query = _of_caller(self._select(*_SUMMARY_COLUMNS, _SMALL_TASK), caller).order_by(runs.c.started.desc())
        if before is not None:
            query = query.where(runs.c.started < before)
        if agent:
            query = query.where(runs.c.agent == agent)
        if state is None:
            queries = [query.limit(limit)]
        else:
            # Only `state_of` can tell whether a run that is stored as running has stopped, so those get no LIMIT.
            queries = [query.where(runs.c.state == "running")] if state in ("running", "stopped") else []
            if state != "running":
                queries.append(query.where(runs.c.state == state).limit(limit))

        def work(connection: sa.Connection) -> list[JsonObject]:
            found = {row.id: _summary(row) for each in queries for row in connection.execute(each)}
            wanted = [run for run in found.values() if state in (None, run["state"])]
            return sorted(wanted, key=lambda run: run["started"], reverse=True)[:limit]

        return await self._store.read(work)

    async def show(self, id: str, caller: str | None = None, since: int = 0) -> JsonObject:
        """A run, with the records that changed after the revision `since`. Without `since`, it has its `inputs` too."""
        columns = [*_SUMMARY_COLUMNS, runs.c.outcome] if since else [runs]
        head = _of_caller(self._select(*columns), caller).where(runs.c.id == id)
        changed = sa.select(run_records.c.revision, run_records.c.facts)
        changed = changed.where(run_records.c.run == id, run_records.c.revision > since)
        row, rows = await self._store.read(lambda db: (db.execute(head).first(), db.execute(changed).all()))
        row = row or await self.find(id, caller)
        run = _summary(row)
        records = sorted((decode(each.facts) for each in rows), key=lambda facts: facts["position"])
        for record in records:
            if record["state"] == "running" and run["state"] != "running":
                record["state"] = "interrupted"
        return run | {
            "revision": max((each.revision for each in rows), default=since),
            "steps": [_step(each) for each in records if each["kind"] not in ("decision", "note")],
            "decisions": [_decision(each) for each in records if each["kind"] == "decision"],
            "output": None,
            "error": None,
            "skipped": [],
            "waiting": [],
            **({"tokens": None, "cost": None} if since else usage_of(records)),
            **decode(row.outcome or b"{}"),
        }

    async def record(self, id: str, key: str) -> JsonObject:
        """One step, with its whole arguments and result."""
        ours = sa.select(run_records).where(run_records.c.run == id)
        for row in await self._store.rows(ours.where(run_records.c.key == key)):
            return _step(decode(row.facts)) | dict(decode(row.body))
        raise not_found("step", key, [each["id"] for each in (await self.show(id))["steps"]])

    async def prune(self) -> None:
        oldest = await self._store.write(retention_time) - KEPT_FOR
        old = runs.c.started < oldest, runs.c.seen < oldest
        for table in (run_records, shown_questions):
            await self._store.execute(table.delete().where(table.c.run.in_(sa.select(runs.c.id).where(*old))))
        await self._store.execute(runs.delete().where(*old))


def _of_caller(query: Any, caller: str | None) -> Any:
    return query if caller is None else query.where(runs.c.caller == caller)


def _step(facts: JsonObject) -> JsonObject:
    return {"id": facts["key"]} | {key: value for key, value in facts.items() if key not in ("key", "by", "about")}


def _decision(facts: JsonObject) -> JsonObject:
    decision = {"step": facts.get("about"), "decision": facts["outcome"], "reason": facts["summary"]}
    return decision | {"by": facts["by"], "at": facts["started"]}
