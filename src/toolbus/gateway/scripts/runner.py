"""Runs a script: checks it, gives it a worker process, and makes its calls through the function that it is given."""

import asyncio
from contextlib import AsyncExitStack
from importlib import import_module
from typing import TYPE_CHECKING

from toolbus._util.task_set import TaskSet
from toolbus.gateway.scripts.settings import ScriptSettings
from toolbus.gateway.scripts.state import CallTool, FindTool, Progress, ScriptResult
from toolbus.protocol.endpoint import Caller
from toolbus.protocol.errors import LIMITED, McpError
from toolbus.protocol.json import JsonObject
from toolbus.protocol.limiter import ConcurrencyLimiter

if TYPE_CHECKING:
    from pydantic_monty import AsyncMonty

MAX_RUNNING = 16
MAX_WAITING = 200
_MAX_WAIT = 30  # Seconds.


class ScriptRunner:
    def __init__(self) -> None:
        self.settings = ScriptSettings()
        self._limiter = ConcurrencyLimiter(
            MAX_RUNNING, MAX_WAITING, lambda: McpError(LIMITED, "Too many scripts are running. Try again later.")
        )
        self._pool: AsyncMonty | None = None
        self._starting = asyncio.Lock()
        self._resetting = TaskSet()  # The workers that are on their way back to the pool.
        self._stack = AsyncExitStack()

    async def run(
        self,
        code: str,
        caller: Caller,
        find: FindTool,
        call: CallTool,
        *,
        inputs: JsonObject | None = None,
        progress: Progress | None = None,
    ) -> ScriptResult:
        """Run a script, whose `inputs` are its global variables. A script's failure is a result, not an exception.

        To go on with a paused script, pass its result's `progress`. Do that only once, or its writes are repeated.
        If no worker becomes free, this raises `McpError` before anything has run.
        """
        pool = self._pool or await self._start_pool()
        from toolbus.gateway.scripts.execution import Execution

        if not self._limiter.take(caller):
            await self._limiter.wait(caller, _MAX_WAIT)
        try:
            execution = Execution(self.settings, caller, find, call, progress or Progress())
            return await execution.run(pool, self._resetting, code, inputs or {})
        finally:
            self._limiter.release(caller)

    async def _start_pool(self) -> "AsyncMonty":
        async with self._starting:
            if self._pool is None:
                await asyncio.to_thread(import_module, "toolbus.gateway.scripts.execution")
                from pydantic_monty import AsyncMonty

                self._pool = await self._stack.enter_async_context(AsyncMonty(max_processes=MAX_RUNNING))
            return self._pool

    async def close(self) -> None:
        await asyncio.gather(*self._resetting, return_exceptions=True)
        await self._stack.aclose()
