"""Runs in a cluster. A node queues them while there are workers, and anyone goes on with those whose process died.

Whoever takes a run first claims its next attempt, so a run that is queued twice or taken over is still held once.
"""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import sqlalchemy as sa

from toolbus.agents.runner import MAX_RUNS, PULSE, Attempt, Runner, starter
from toolbus.orchestration.journal import Journal, Superseded
from toolbus.orchestration.ledger import LEASE, executor_id, state_of
from toolbus.protocol.endpoint import Caller, Context
from toolbus.protocol.errors import McpError, UsageError
from toolbus.protocol.wire import decode, encode
from toolbus.store.database import StoreError
from toolbus.store.tables import runs

MOST_RESCUES = 5  # A run that has outlived this many processes may be what ends them.
QUEUE_AGAIN_AFTER = 10.0  # Seconds, doubling. DBOS gives nobody else what a dead worker took and never claimed.
_RESCUER = Caller("(cluster)")
_NOBODY = {"executor": "/0/0", "seen": 0}
_QUIET = 3 * PULSE  # Containers may share a host's name and not its processes, so a missing process is not enough.


class ClusterRunner(Runner):
    has_workers: Callable[[], bool]
    _is_worker = _closing = False

    async def _carry(self, id: str, number: int) -> None:
        attempt = self._attempts[id, number]
        # A command's own model variables are secrets that the store never holds.
        if self._is_worker or attempt.environ or not self.has_workers():
            return await super()._carry(id, number)
        with suppress(McpError):  # If it could not be queued, it is taken up below.
            await self._enqueue(id, number, attempt.ctx.caller)
            await self._until_taken(id, number, attempt)
        if not attempt.stopping and (claimed := await self._claim(id, number)):
            return await self._as(id, claimed, attempt, super()._carry)
        await self._follow(id, attempt)

    async def _enqueue(self, id: str, number: int, resumer: Caller) -> None:
        if number > 1:  # The worker knows only what is in the store.
            task = decode((await self.ledger.find(id)).task)
            task["caller"] = asdict(starter(task["caller"], resumer))
            await self._store.execute(runs.update().where(runs.c.id == id).values(task=encode(task)))
        await self._put(id, number)

    async def _put(self, id: str, number: int) -> None:
        await asyncio.to_thread((await self._durable()).put, id, number)

    async def _until_taken(self, id: str, number: int, attempt: Attempt) -> None:
        """Hold a queued run, for as long as there is a worker that might take it."""
        journal, pause, began, due = Journal(self._store, id, number), 0.05, time.monotonic(), QUEUE_AGAIN_AFTER
        with suppress(Superseded):
            while self.has_workers() and not attempt.stopping:
                await asyncio.sleep(pause := min(pause * 1.5, PULSE))
                await journal.save(seen=time.time())
                if time.monotonic() - began > due:
                    due *= 2
                    await self._put(id, number)

    async def _follow(self, id: str, attempt: Attempt) -> None:
        """Wait for a run that is elsewhere. Stopping it stops it there, but this node's own end does not."""
        going, pause = (runs.c.id == id, runs.c.state == "running"), 0.02
        while not attempt.stopping:
            with suppress(StoreError):
                if not await self._store.rows(sa.select(runs.c.id).where(*going)):
                    return
            await asyncio.sleep(pause := min(pause * 1.2, PULSE))
        if not self._closing:
            with suppress(StoreError):
                await self._store.execute(runs.update().where(*going).values(state="stopped"))

    async def _claim(self, id: str, number: int) -> int | None:
        with suppress(McpError, UsageError):
            row = await self.ledger.find(id)
            if (row.attempt, row.state) == (number, "running"):
                return await self.ledger.claim(row)
        return None

    async def _as(self, id: str, number: int, attempt: Attempt, work: Callable[[str, int], Any]) -> None:
        self._attempts[id, number] = attempt
        try:
            await work(id, number)
        finally:
            del self._attempts[id, number]

    async def execute(self, id: str, number: int) -> None:
        if (id, number) in self._attempts:
            await super().execute(id, number)
        elif claimed := await self._claim(id, number):  # It comes from the queue.
            attempt = Attempt(Context(_RESCUER), carrying=asyncio.current_task())
            await self._as(id, claimed, attempt, super().execute)
            if not self._closing:
                await self._prune()

    async def take_work(self, concurrency: int) -> None:
        """From now on, take runs from the queue. An agent that one of them calls runs here too."""
        self._is_worker = True
        await asyncio.to_thread((await self._durable()).listen, concurrency)

    async def drain(self, seconds: float) -> None:
        """Take no more, and give the runs in hand their time."""
        self._closing = True
        await asyncio.to_thread((await self._durable()).stop_listening, seconds)

    async def rescue(self) -> None:
        """Go on with every run that has lost its process, until cancelled."""
        while True:
            await asyncio.sleep(PULSE)
            if self._is_worker or not self.has_workers():
                quiet = runs.c.state == "running", runs.c.seen < time.time() - _QUIET
                with suppress(StoreError):
                    for row in await self._store.rows(sa.select(runs).where(*quiet).limit(MAX_RUNS)):
                        await self._rescue(row)

    async def _rescue(self, row: Any) -> None:
        ours = self._attempts.get((row.id, row.attempt))
        if (ours and ours.working) or (state_of(row) == "running" and time.time() - row.seen < LEASE):
            return
        unchanged = runs.update().where(runs.c.id == row.id, runs.c.seen == row.seen, runs.c.state == "running")
        rescues = sum(each["by"] == _RESCUER.name for each in (await self.ledger.show(row.id))["decisions"])
        if rescues >= MOST_RESCUES:
            outcome = encode({"error": f"Its process has died {rescues + 1} times. Resume it once you know why."})
            await self._store.execute(unchanged.values(state="stopped", outcome=outcome))
        elif await self._store.execute(unchanged.values(_NOBODY)):
            with suppress(UsageError, McpError, Superseded):  # Another was quicker, or we have no room.
                if (row := await self.ledger.find(row.id)).state == "running":
                    await self.resume(Context(_RESCUER), row)

    async def close(self) -> None:
        """What a worker has in hand is left for the others."""
        self._closing, ids = True, [id for id, _ in self._attempts]
        await super().close()
        if self._is_worker and ids:
            ours = runs.c.id.in_(ids), runs.c.state == "stopped", runs.c.executor == executor_id(os.getpid())
            with suppress(StoreError):
                await self._store.execute(runs.update().where(*ours).values(state="running", outcome=None, **_NOBODY))
