"""The serving side of the tasks extension.

A task is one call, which keeps running here after its request has been answered. So it passes the middleware once, and
the task's result is what the middleware returned. `tasks/get` and the other methods never reach the endpoint.
"""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import datetime
from typing import Any

from toolbus._util.task_set import TaskSet
from toolbus.protocol.endpoint import BackChannel, Caller, Handler, Request, RequestContext
from toolbus.protocol.errors import INVALID_PARAMS, LIMITED, McpError, OutcomeUnknown
from toolbus.protocol.json import JsonObject
from toolbus.protocol.messages import string_param
from toolbus.protocol.outcome import Outcome
from toolbus.protocol.owned_ids import new_owned_id, new_owner, owner_of
from toolbus.protocol.revisions import TOOLS_CALL
from toolbus.protocol.shares import Shares
from toolbus.protocol.tasks import FINAL_STATUSES, TASKS_CANCEL, TASKS_GET, declares_tasks, tasks_required
from toolbus.server.input_required import check_input_responses
from toolbus.server.request_body import keep_counted
from toolbus.server.task_call import TaskCall, failed_with, task_state
from toolbus.server.task_store import StoredTask, TaskStore

log = logging.getLogger("toolbus.tasks")
MAX_RUNNING = 1000
_SYNC_INTERVAL = 0.5  # Seconds between exchanges with the store, while any task is running.
_STOP_TIMEOUT = 15.0


class Tasks:
    def __init__(self, store: TaskStore | None = None) -> None:
        self._store = store or TaskStore()
        self._owner = new_owner()
        self._running: dict[str, TaskCall] = {}  # A task stays here until its end has been stored.
        self._shares = Shares(MAX_RUNNING)
        self._syncing = TaskSet()
        self._next_collection = 0.0
        self._interrupted: list[TaskCall] = []
        # Each gets the id of a task that was cancelled while no process ran it, and ends what that task has left.
        self.on_abandoned_cancel: list[Callable[[str, Caller], Awaitable[None]]] = []

    async def call(self, handle: Handler, request: Request, ctx: RequestContext) -> JsonObject:
        """Make a call, and return its result or the task that it has become."""
        call = TaskCall(new_owned_id(self._owner), handle, request, ctx, self._register)
        events: list[asyncio.Future[Any]] = [call.work, call.started]
        try:
            await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            call.cancel()
            raise
        if not call.started.done():
            return call.work.result()
        keep_counted(call.work)
        state = task_state(call.id, call.created, call.created, self._store.retention)
        return {"resultType": "task", **state}

    async def handle(self, handle: Handler, request: Request, ctx: RequestContext) -> JsonObject:
        """Answer `tasks/get`, `tasks/update` or `tasks/cancel`. `handle` makes the call of a restarted task."""
        if not declares_tasks(ctx.capabilities):
            raise tasks_required()
        id = string_param(request.params, "taskId")
        task = await self._find(id, ctx)
        if task.abandoned:
            task = await self._take_over(id, task, handle, request, ctx)
        if request.method == TASKS_GET:
            return task.state
        if request.method == TASKS_CANCEL:
            message: JsonObject = {"cancel": True}
        else:
            responses = check_input_responses(request.params.get("inputResponses"))
            open_keys = responses.keys() & task.state.get("inputRequests", {}).keys()
            message = {"inputResponses": {key: responses[key] for key in open_keys}}
        if id in self._running:
            _deliver(self._running[id], message)
        elif task.state["status"] not in FINAL_STATUSES:
            await self._store.post(id, ctx.caller, message)
        return {}

    async def _find(self, id: str, ctx: RequestContext) -> StoredTask:
        """Another caller's task gives the same error as one that does not exist."""
        task = None
        if id in self._running:
            task = self._snapshot(self._running[id])
        elif owner_of(id) and id.isprintable():
            task = await self._store.load(id)
        if task is None or task.caller != ctx.caller.name:
            raise McpError(INVALID_PARAMS, "Invalid params: you have no task with this taskId. It may have expired.")
        return task

    def _snapshot(self, call: TaskCall) -> StoredTask:
        can_restart = call.restartable and not call.work.done()
        return StoredTask(call.caller.name, call.state(self._store.retention), call.params if can_restart else None)

    async def _register(self, call: TaskCall) -> bool:
        """Store a task before its caller hears of it, and again each time that `start` changes it."""
        if call.started.done():
            await self._save(call)
            return True
        if call.id in self._running:  # Another part of the same call is storing it now.
            return False
        if not self._shares.take(call.caller):
            log.warning("%s has its share of the running tasks, so its call stays an ordinary one", call.caller.name)
            return False
        self._add(call)
        try:
            await self._save(call)
        except McpError as error:
            log.warning("a task could not be stored, so it stays an ordinary call: %s", error.message)
            self._remove(call)
            return False
        call.started.set_result(None)
        return True

    def _add(self, call: TaskCall) -> None:
        self._running[call.id] = call
        if all(each.done() for each in self._syncing):
            self._syncing.hold(asyncio.create_task(self._keep_in_sync(), context=contextvars.Context()))

    def _remove(self, call: TaskCall) -> None:
        if self._running.pop(call.id, None):
            self._shares.release(call.caller)

    async def _save(self, call: TaskCall) -> None:
        async with call.saving:
            if call.id not in self._running:
                return
            finished = call.work.done()
            call.unsaved = False
            try:
                await self._store.save(call.id, call.caller, self._snapshot(call), finished=finished)
            except BaseException:
                call.unsaved = True
                raise
            if finished:
                self._remove(call)

    async def _keep_in_sync(self) -> None:
        while self._running:
            works = [call.work for call in self._running.values()]
            await asyncio.wait(works, timeout=_SYNC_INTERVAL, return_when=asyncio.FIRST_COMPLETED)
            try:
                await self._sync()
            except McpError as error:
                log.warning("tasks could not be stored, which will be tried again: %s", error.message)
                await asyncio.sleep(_SYNC_INTERVAL * 4)

    async def _sync(self) -> None:
        messages = {}
        if time.monotonic() >= self._next_collection:  # The end of each task also leads here.
            self._next_collection = time.monotonic() + _SYNC_INTERVAL / 2
            messages = await self._store.collect(list(self._running))
        calls = list(self._running.values())
        for call in calls:
            _deliver(call, {"cancel": True} if call.is_overdue else messages.get(call.id, {}))
        for call in calls:
            if call.unsaved or call.work.done():
                await self._save(call)

    async def _take_over(
        self, id: str, task: StoredTask, handle: Handler, request: Request, ctx: RequestContext
    ) -> StoredTask:
        """Restart or end a task whose process has ended. A restarted call has the roles that its caller has now."""
        if not self._shares.allows(ctx.caller):
            raise McpError(LIMITED, "This caller has its share of the running tasks. Ask again when some have ended.")
        if not await self._store.take_over(id):
            return task
        created = datetime.fromisoformat(task.state["createdAt"]).timestamp()
        if task.restart_params is None:
            lost = OutcomeUnknown("Outcome unknown: the process that ran this task stopped before the task ended.")
            return await self._end(id, created, failed_with(lost), ctx.caller)
        if task.cancel_requested or request.method == TASKS_CANCEL:
            for callback in self.on_abandoned_cancel:
                await callback(id, ctx.caller)
            return await self._end(id, created, {"status": "cancelled"}, ctx.caller)
        again = Request(TOOLS_CALL, task.restart_params, request.id)
        call = TaskCall(id, handle, again, replace(ctx, channel=BackChannel(), headers=None), self._register)
        call.created = created
        call.started.set_result(None)
        self._shares.add(ctx.caller)
        self._add(call)
        return self._snapshot(call)

    async def _end(self, id: str, created: float, ending: JsonObject, caller: Caller) -> StoredTask:
        ended = StoredTask(caller.name, task_state(id, created, time.time(), self._store.retention) | ending)
        await self._store.save(id, caller, ended, finished=True)
        return ended

    def interrupt(self) -> None:
        """Stop the calls, because this process is ending. What the store says of them stays as it is."""
        for call in list(self._running.values()):
            if not call.work.done():
                self._remove(call)
                self._interrupted.append(call)
                # The audit records this outcome. The caller has not cancelled the call.
                call.work.cancel(Outcome.WAITING if call.restartable else Outcome.UNKNOWN)

    async def close(self) -> None:
        """Store the results that are not stored yet, and leave the other tasks to the next process."""
        self.interrupt()
        await self._syncing.stop()
        if self._interrupted:
            await asyncio.wait([call.work for call in self._interrupted], timeout=_STOP_TIMEOUT)
        try:
            for call in list(self._running.values()):
                await self._save(call)
            if self._interrupted:
                await self._store.release()
        except McpError as error:
            log.warning("tasks could not be stored: %s", error.message)


def _deliver(call: TaskCall, message: JsonObject) -> None:
    call.answer(message.get("inputResponses", {}))
    if message.get("cancel"):
        call.cancel()
