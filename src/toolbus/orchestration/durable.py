"""Each attempt at a run is a DBOS workflow, which is what lets a queue hand runs to other processes.

Its steps are checkpointed in the journal and not as DBOS steps, which are replayed by position and run again if they
were cut off. The workflow is synchronous and hands over to the node's loop, since an async one would replace that
loop's thread pool. DBOS is one to a process, so several open buses share the first one's.
"""

import asyncio
import contextvars
import json
import os
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSConfig, EnqueueOptions, Serializer, SetWorkflowID, error

from toolbus.orchestration.ledger import KEPT_FOR, executor_id
from toolbus.protocol.errors import Unavailable
from toolbus.server.kit.threads import Threads
from toolbus.store.database import Store

VERSION = "1"  # Unless it is pinned, any edit to the code strands the runs that are queued.
QUEUE = "runs"
_LOOK_EVERY = 0.1
_hosts: dict[int, "Host"] = {}
_launching = threading.Lock()
_database: list[str] = []


class AsJson(Serializer):
    def serialize(self, data: Any) -> str:
        return json.dumps(data, default=repr)

    def deserialize(self, serialized_data: str) -> Any:
        return json.loads(serialized_data)

    def name(self) -> str:
        return "json"


def _connect(file: str) -> sqlite3.Connection:
    """As the store does. DBOS's own way waits for the disk several times in each run."""
    connection = sqlite3.connect(file, timeout=30, check_same_thread=False)
    connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL")
    return connection


def _launch(store: Store, queues: list[str]) -> None:
    """Start DBOS on the store's PostgreSQL, or on a SQLite file beside the store's."""
    url = store.engine.url
    if store.engine.name == "sqlite":
        url = url.set(database=str(Path(str(url.database)).with_name("workflows.db")))
    address = url.render_as_string(hide_password=False)
    if _database == [address]:
        return
    config: DBOSConfig = {
        "name": "toolbus",
        "system_database_url": address,
        "executor_id": executor_id(os.getpid()),  # Processes that share an id take over each other's live runs.
        "application_version": VERSION,
        "serializer": AsJson(),
        "notification_listener_polling_interval_sec": 0.05,  # Stopping waits for this.
        "log_level": "CRITICAL",
    }
    if store.engine.name == "sqlite":
        config["db_engine_kwargs"] = {"creator": partial(_connect, str(url.database))}
    if _database:
        DBOS.destroy()
    DBOS(config=config)
    DBOS.listen_queues(queues)
    store.transact(lambda _: DBOS.launch())  # SQLite's write lock keeps two first launches from migrating at once.
    _database[:] = [address]


@DBOS.workflow(name="attempt")
def attempt(run: str, number: int, host: int = 0) -> None:
    """Carry a run as far as it will go, on the given bus of this process or else on its first."""
    chosen = _hosts.get(host) or next(iter(_hosts.values()))
    work = chosen.execute(run, number)
    # A context of its own, lest an agent that this one calls be taken for a step of this workflow.
    contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, chosen.loop).result()


class Host:
    """One bus's use of DBOS. The methods that are not async may block."""

    def __init__(self, store: Store, execute: Callable[[str, int], Coroutine[Any, Any, None]]) -> None:
        self._store, self.execute, self.loop = store, execute, asyncio.get_running_loop()
        # Daemons, since DBOS waits without end for a database that is away. The runner limits how many there are.
        self._threads = Threads("toolbus-run", sys.maxsize)

    def _open(self, *queues: str) -> None:
        with _launching:
            if not _hosts:
                _launch(self._store, list(queues))
            _hosts[id(self)] = self

    async def carry(self, run: str, number: int) -> None:
        def work() -> None:
            self._open()
            with SetWorkflowID(f"{run}#{number}.{os.urandom(4).hex()}"):
                attempt(run, number, id(self))

        await self._threads.run(work)

    async def prune(self) -> None:
        def work() -> None:
            before = datetime.fromtimestamp(time.time() - KEPT_FOR, UTC).isoformat()
            if old := DBOS.list_workflows(end_time=before, limit=10_000, load_input=False, load_output=False):
                DBOS.delete_workflows([each.workflow_id for each in old])

        await self._threads.run(work)

    @cached_property
    def _client(self) -> DBOSClient:
        engine = self._store.engine  # It only borrows this, so it has nothing to close.
        return DBOSClient(system_database_engine=engine, serializer=AsJson(), lazy=True, retry_connection_errors=False)

    def put(self, run: str, number: int) -> None:
        """Queue an attempt for a worker."""
        options = EnqueueOptions(queue_name=QUEUE, workflow_name="attempt", app_version=VERSION)
        try:
            self._client.enqueue(options, run, number)
        except (error.DBOSException, sa.exc.SQLAlchemyError) as cause:
            raise Unavailable("The queue of runs cannot be written.") from cause

    def listen(self, concurrency: int) -> None:
        self._open(QUEUE)
        # DBOS keeps these settings with the queue, so they hold for every worker.
        DBOS.register_queue(QUEUE, worker_concurrency=concurrency, polling_interval_sec=_LOOK_EVERY)

    def stop_listening(self, drain: float) -> None:
        DBOS.destroy(workflow_completion_timeout_sec=round(drain))

    def close(self) -> None:
        _hosts.pop(id(self), None)
