"""Writes about runs that the store could not take. Each is made as soon as the store is back."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from toolbus._util.task_set import TaskSet
from toolbus.agents.runs.checkpoints import LeaseLost
from toolbus.store.database import StoreError
from toolbus.store.outages import despite_outage


class LateWrites(TaskSet):
    def start_write(self, write: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        async def keep_trying() -> None:
            with suppress(LeaseLost, StoreError):
                await despite_outage(write, forever=True)

        return self.start(keep_trying())
