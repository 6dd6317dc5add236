"""Tasks that nobody awaits."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that may never be awaited. asyncio does not log its exception."""
    task = asyncio.create_task(work)
    ignore_failure(task)
    return task


def ignore_failure(task: asyncio.Task[Any]) -> None:
    """Keep asyncio from logging the task's exception if nobody reads it."""
    task.add_done_callback(lambda _: task.cancelled() or task.exception())


class TaskSet(set[asyncio.Task[Any]]):
    """Holds each task until it ends. The event loop alone would not keep it alive."""

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        return self.hold(asyncio.create_task(work))

    def hold(self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        self.add(task)
        task.add_done_callback(self.discard)
        return task

    async def stop(self) -> None:
        """Cancel them all, and wait until they have ended."""
        for task in self:
            task.cancel()
        await asyncio.gather(*self, return_exceptions=True)


def is_being_cancelled() -> bool:
    """Whether the current task was asked to stop. If not, a `CancelledError` in it is a failure like any other."""
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0
