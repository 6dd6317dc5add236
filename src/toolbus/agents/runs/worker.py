"""Runs in a cluster. A node queues them while there are workers, and another process resumes those whose own died.

A process claims a run's next attempt before it executes it, so a run that is queued twice still has one executor.

DBOS hands out the runs and limits each worker. Its recovery (3.9) cannot replace ours, for three reasons:
- It does not detect dead processes. At launch it recovers its own executor id, and `recover_workflows` must be told
  the ids of the others. So the heartbeats stay, as does queueing again a run that was dequeued but never claimed.
- It knows only the runs that were queued. Runs that a node executes itself, and agents that agents call, are not
  among them. Its `max_recovery_attempts` would not count those either.
- It works only where DBOS is launched, and a cluster may have no worker.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib import import_module
from itertools import count
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from toolbus._util.backoff import Backoff
from toolbus.agents.runs.attempt import Attempt, starter
from toolbus.agents.runs.checkpoints import LeaseLost, StepLog
from toolbus.agents.runs.executors import HEARTBEAT_INTERVAL, LEASE, NOBODY, QUIET, is_alive, is_remote, this_executor
from toolbus.agents.runs.runner import Runner
from toolbus.protocol.endpoint import Caller, RequestContext
from toolbus.protocol.errors import McpError, UsageError
from toolbus.protocol.json import decode, encode
from toolbus.store.clock import retention_time
from toolbus.store.database import StoreError
from toolbus.store.outages import despite_outage
from toolbus.store.tables import runs

if TYPE_CHECKING:
    from toolbus.agents.runs.queue import RunQueue

MAX_RECOVERIES = 5  # If this many processes died while executing a run, the run may be the cause.
QUEUE_AGAIN_AFTER = 10.0  # Seconds until an unclaimed run is first queued again. The time then doubles.
_HOLD = Backoff(0.075, HEARTBEAT_INTERVAL)  # Between the heartbeats of a queued run.
_POLL = Backoff(0.02, HEARTBEAT_INTERVAL)  # Between looks at a run that another process has.
_POLLS_PER_DELAY = 4  # The delay grows slowly, so that the end of a short run is noticed soon.
_CLUSTER = Caller("(cluster)")
_NO_EXECUTOR = {"executor": NOBODY, "seen": 0}


def _poll_delays() -> Iterator[float]:
    for polls in count():
        yield _POLL.delay(1 + polls // _POLLS_PER_DELAY)


class ClusterRunner(Runner):
    has_workers: Callable[[], bool]
    _is_worker = False
    _closing = False
    _run_queue: "RunQueue | None" = None

    async def _queue(self) -> "RunQueue":
        if self._run_queue is None:  # DBOS takes long to import, and the gateway must keep serving.
            module = await asyncio.to_thread(import_module, "toolbus.agents.runs.queue")
            self._run_queue = self._run_queue or module.RunQueue(self._store, self._take_from_queue)
        return self._run_queue

    async def _prune(self) -> None:
        await super()._prune()
        if self._is_worker and self._run_queue and not self._closing:
            now = await self._store.write(retention_time)
            await asyncio.gather(self._run_queue.prune(now), return_exceptions=True)

    async def _execute_or_queue(self, id: str, number: int) -> None:
        attempt = self._attempts[id, number]
        # A command's own model variables are secrets that the store never holds.
        if self._is_worker or attempt.environ or self.executor.recording or not self.has_workers():
            return await self.execute(id, number)
        with suppress(McpError, UsageError):  # If it could not be queued, it is executed here.
            await self._enqueue(id, number, attempt.ctx.caller)
            await self._until_taken(id, number, attempt)
        if not attempt.stopping and (claimed := await self._claim(id, number)):
            return await self._execute_as(id, claimed, attempt)
        await self._follow(id, attempt)

    async def _enqueue(self, id: str, number: int, resumer: Caller) -> None:
        if number > 1:  # The worker knows only what is in the store.
            task = decode((await self.run_store.find(id)).task)
            task["caller"] = asdict(starter(task["caller"], resumer))
            await self._store.execute(runs.update().where(runs.c.id == id).values(task=encode(task)))
        await self._put(id, number)

    async def _put(self, id: str, number: int) -> None:
        account = self._attempts[id, number].account
        await asyncio.to_thread((await self._queue()).put, id, number, account)

    async def _until_taken(self, id: str, number: int, attempt: Attempt) -> None:
        """Hold a queued run, for as long as there is a worker that might take it."""
        step_log = StepLog(self._store, id, number)
        began = time.monotonic()
        requeue = Backoff(QUEUE_AGAIN_AFTER)
        times_queued = 1
        polls = 0
        with suppress(LeaseLost):
            while self.has_workers() and not attempt.stopping:
                polls += 1
                await asyncio.sleep(_HOLD.delay(polls))
                with suppress(McpError):  # It keeps its place in the queue while the store is unreachable.
                    await step_log.heartbeat(waiting=[])
                    if time.monotonic() - began > requeue.delay(times_queued):
                        times_queued += 1
                        await self._put(id, number)

    async def _follow(self, id: str, attempt: Attempt) -> None:
        """Wait for a run that another process has. A stop reaches that process, unless this node is shutting down."""
        is_running = sa.and_(runs.c.id == id, runs.c.state == "running")
        delays = _poll_delays()
        while not attempt.stopping:
            with suppress(StoreError):
                if not await self._store.rows(sa.select(runs.c.id).where(is_running)):
                    return
            await asyncio.sleep(next(delays))
        if not self._closing:
            stop = runs.update().where(is_running).values(state="stopped")
            with suppress(StoreError):
                await despite_outage(partial(self._store.execute, stop))

    async def _claim(self, id: str, number: int) -> int | None:
        async def claim() -> int | None:
            row = await self.run_store.find(id)
            if row.attempt != number or row.state != "running":
                return None
            return await self.run_store.claim(row)

        with suppress(McpError, UsageError):
            return await despite_outage(claim)
        return None

    async def _execute_as(self, id: str, number: int, attempt: Attempt) -> None:
        self._attempts[id, number] = attempt
        try:
            await self.execute(id, number)
        finally:
            del self._attempts[id, number]

    async def _take_from_queue(self, id: str, number: int) -> None:
        if claimed := await self._claim(id, number):
            await self._execute_as(id, claimed, Attempt(RequestContext(_CLUSTER), task=asyncio.current_task()))

    async def take_work(self, concurrency: int) -> None:
        """From now on, take runs from the queue. An agent that one of them calls runs here too."""
        self._is_worker = True
        await asyncio.to_thread((await self._queue()).listen, concurrency)

    async def drain(self, seconds: float) -> None:
        """Take no more runs, and wait up to `seconds` for those in flight."""
        self._closing = True
        await asyncio.to_thread((await self._queue()).stop_listening, seconds)

    async def recover_orphans(self) -> None:
        """Resume every run whose process has died, until cancelled.

        Silence is measured by watching a run's heartbeat stay the same, so no clock's setting matters.
        """
        first_seen: dict[tuple[str, float], float] = {}  # When we first read each heartbeat, by run and heartbeat.
        while True:
            await asyncio.sleep(HEARTBEAT_INTERVAL)
            asked = time.monotonic()
            try:
                rows = await self.run_store.running() if self._is_worker or not self.has_workers() else []
                now = time.monotonic()
                if now - asked > QUIET:  # The store stalled, perhaps for everyone.
                    first_seen = {}
                first_seen = {(row.id, row.seen): first_seen.get((row.id, row.seen), now) for row in rows}
                for row in rows:
                    if self._is_orphan(row, silence=now - first_seen[row.id, row.seen]):
                        await self._recover(row)
            except StoreError:  # Time in which nobody could write a heartbeat does not count.
                first_seen = {}

    def _is_orphan(self, row: Any, silence: float) -> bool:
        ours = self._attempts.get((row.id, row.attempt))
        if ours and ours.execution:
            return False
        if row.executor == NOBODY or silence >= LEASE:
            return True
        # Containers may share a host's name and not its processes, so a missing process is not enough.
        return silence >= QUIET and not is_remote(row.executor) and not is_alive(row)

    async def _recover(self, row: Any) -> None:
        unchanged = runs.update().where(runs.c.id == row.id, runs.c.seen == row.seen, runs.c.state == "running")
        recoveries = sum(each["by"] == _CLUSTER.name for each in (await self.run_store.show(row.id))["decisions"])
        if recoveries >= MAX_RECOVERIES:
            outcome = encode({"error": f"Its process has died {recoveries + 1} times. Resume it once you know why."})
            await self._store.execute(unchanged.values(state="stopped", outcome=outcome))
        elif await self._store.execute(unchanged.values(_NO_EXECUTOR)):
            with suppress(UsageError, McpError, LeaseLost):  # Another process was first, or we have no free slot.
                row = await self.run_store.find(row.id)
                if row.state == "running":
                    await self.resume(RequestContext(_CLUSTER), row)

    async def close(self) -> None:
        """Stop this process's runs. A worker marks its own as orphans, so that another process resumes them."""
        self._closing = True
        ids = [id for id, _ in self._attempts]
        await super().close()
        if self._is_worker and ids:
            ours = runs.c.id.in_(ids), runs.c.state == "stopped", runs.c.executor == this_executor()
            with suppress(StoreError):
                await self._store.execute(
                    runs.update().where(*ours).values(state="running", outcome=None, **_NO_EXECUTOR)
                )
