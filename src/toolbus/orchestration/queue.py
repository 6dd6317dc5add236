"""The DBOS queue by which nodes hand runs to workers. Every method blocks."""

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, EnqueueOptions, error

from toolbus.orchestration import durable
from toolbus.protocol.errors import Unavailable
from toolbus.store.database import Store

QUEUE = "runs"
_LOOK_EVERY = 0.1


class RunQueue:
    def __init__(self, store: Store) -> None:
        self._client = DBOSClient(
            system_database_engine=store.engine, serializer=durable.AsJson(), lazy=True, retry_connection_errors=False
        )

    def put(self, run: str, number: int) -> None:
        options = EnqueueOptions(queue_name=QUEUE, workflow_name="attempt", app_version=durable.VERSION)
        try:
            self._client.enqueue(options, run, number)
        except (error.DBOSException, sa.exc.SQLAlchemyError) as cause:
            raise Unavailable("The queue of runs cannot be written.") from cause

    def listen(self, host: durable.Host, concurrency: int) -> None:
        durable.queues.append(QUEUE)
        host.open()
        # DBOS keeps these settings with the queue, so they hold for every worker.
        DBOS.register_queue(QUEUE, worker_concurrency=concurrency, polling_interval_sec=_LOOK_EVERY)

    def stop_listening(self, drain: float) -> None:
        DBOS.destroy(workflow_completion_timeout_sec=round(drain))

    def close(self) -> None:
        self._client.destroy()
