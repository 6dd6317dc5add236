"""A trace as a tree, put together from the audit and the runs' step logs. It needs no collector."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Annotated

import sqlalchemy as sa

from toolbus._util.times import to_micros
from toolbus.agents.settings import SERVER
from toolbus.app.operations import Constraint, operation
from toolbus.app.plugin import Plugin
from toolbus.app.plugins.audit import AuditPlugin
from toolbus.app.plugins.runs import RunsPlugin
from toolbus.audit.causes import CauseStore
from toolbus.protocol.endpoint import OWNER, RequestContext
from toolbus.protocol.errors import UsageError
from toolbus.protocol.json import JsonObject
from toolbus.store.cipher import Cipher
from toolbus.store.database import Store, StoreError
from toolbus.store.tables import runs

MOST_CALLS = 2000
MOST_RUNS = 50
_NEAR = 86400  # Runs are indexed by time, so they are looked for within this many seconds of a trace's calls.
_SLACK = 0.001


def _span(id: str, kind: str, name: str, start: float, end: float, outcome: str, **more: object) -> JsonObject:
    span = {"id": id, "parent": None, "kind": kind, "name": name, "start": start, "ms": (end - start) * 1000}
    return span | {"outcome": outcome, **more}


def _of_call(row: JsonObject, cause: str | None) -> JsonObject:
    start = datetime.fromisoformat(row["time"]).timestamp()
    end = start + (row["ms"] or 0) / 1000
    return _span(f"call/{row['id']}", "call", row["tool"], start, end, row["outcome"], call=row, cause=cause)


def _of_run(run: JsonObject) -> list[JsonObject]:
    end = run["ended"] or time.time()
    id = f"run/{run['id']}"
    spans = [_span(id, "run", run["agent"], run["started"], end, run["state"], run=run["id"], summary=run["error"])]
    for step in (step for step in run["steps"] if step["started"] and step["kind"] in ("step", "model")):
        times = (step["started"], step["ended"] or end)
        outcome = step["outcome"] or step["state"]
        more = {"parent": id, "run": run["id"]} | {key: step[key] for key in ("tool", "summary", "tokens")}
        spans.append(_span(f"{id}/{step['id']}", step["kind"], step["id"], *times, outcome, **more))
    return spans


def _starts_within(outer: JsonObject, inner: JsonObject) -> bool:
    return bool(-_SLACK <= inner["start"] - outer["start"] <= outer["ms"] / 1000 + _SLACK)


def _link_children(parents: list[JsonObject], children: list[JsonObject], key: str, prefix: str = "") -> None:
    """Put each child under a parent that names it and was running when it began. A parent gets at most one child."""
    free: defaultdict[str, list[JsonObject]] = defaultdict(list)
    for parent in parents:
        free[parent[key]].append(parent)
    for child in children:
        named = free[prefix + child["name"]]
        at = next((at for at, parent in enumerate(named) if _starts_within(parent, child)), None)
        if at is not None:
            child["parent"] = named.pop(at)["id"]


def tree(spans: list[JsonObject]) -> list[JsonObject]:
    """The spans by their start, each with its `parent`."""
    spans = sorted(spans, key=lambda span: span["start"])
    calls, steps, agents = ([span for span in spans if span["kind"] == kind] for kind in ("call", "step", "run"))
    _link_children(steps, calls, "tool")
    _link_children(calls, agents, "name", f"{SERVER}:")
    for call in calls:  # What an agent reads before its first step, or tried before it was resumed.
        if call["parent"] is None and call["call"]["via"]:
            around = (run for run in reversed(agents) if _starts_within(run, call) and run["parent"] != call["id"])
            call["parent"] = next((run["id"] for run in around if call["call"]["via"][-1].endswith(run["name"])), None)
    return spans


class TracesPlugin(Plugin):
    def __init__(self, store: Store, key: Callable[[], str], audit: AuditPlugin, runs: RunsPlugin) -> None:
        self._store = store
        self._audit = audit
        self._runs = runs
        self._causes = CauseStore(store, Cipher(key), audit.log.recorder.causes)

    async def open(self) -> None:
        self._saving = asyncio.create_task(self._save_causes_periodically())

    async def close(self) -> None:
        self._saving.cancel()
        await self._save_causes()

    async def _save_causes_periodically(self) -> None:
        while True:
            await asyncio.sleep(1)
            await self._save_causes()

    async def _save_causes(self) -> None:
        with suppress(StoreError, UsageError):  # The audit reports a store or a state folder that cannot be written.
            await self._causes.save()

    @operation("trace", needs="anyone")
    async def trace(self, ctx: RequestContext, id: Annotated[str, Constraint(pattern="^[0-9a-f]{32}$")]) -> JsonObject:
        """A trace's runs, steps, model calls and calls, as `spans` that name their `parent`. `cut` says that there
        were too many. A failed call has its `cause`. All but the owner get only their own."""
        rows = await self._audit.audit(ctx, trace=id, limit=MOST_CALLS)
        causes = await self._causes.of_trace(id)
        spans = [_of_call(row, causes.get(to_micros(datetime.fromisoformat(row["time"])))) for row in rows]
        query = sa.select(runs.c.id).where(runs.c.trace.like(f"00-{id}-%")).order_by(runs.c.started).limit(MOST_RUNS)
        if spans:
            query = query.where(runs.c.started.between(spans[-1]["start"] - _NEAR, spans[0]["start"] + _NEAR))
        if ctx.caller != OWNER:
            query = query.where(runs.c.caller == ctx.caller.name)
        found = await self._store.rows(query)
        for (run,) in found:
            spans += _of_run(await self._runs.run(ctx, run, peek=True))
        return {"id": id, "spans": tree(spans), "cut": len(rows) == MOST_CALLS or len(found) == MOST_RUNS}
