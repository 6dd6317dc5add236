"""One script in a Monty worker, from its start or its last pause until it ends or pauses again.

The interpreter stops at each `call_tool`, and whenever the script can only wait. Calls are tasks of this process, so
they can be cancelled. When all remaining calls must wait, the interpreter's state is saved and the worker is free.
"""

import asyncio
import re
from contextlib import AsyncExitStack
from typing import Any

import pydantic_monty as monty
from msgspec import Raw

from toolbus._util.task_set import TaskSet, spawn
from toolbus.gateway.results.shape import shape_of
from toolbus.gateway.scripts.check import CheckFailed, check_script
from toolbus.gateway.scripts.program import HOST_FUNCTION, Program
from toolbus.gateway.scripts.settings import ScriptSettings
from toolbus.gateway.scripts.state import (
    CallMustWait,
    CallTool,
    FindTool,
    Progress,
    ScriptCall,
    ScriptResult,
    Write,
)
from toolbus.gateway.scripts.values import for_transfer, parsed, script_data, value_of
from toolbus.protocol.endpoint import Caller
from toolbus.protocol.errors import McpError, ToolError
from toolbus.protocol.json import MAX_MESSAGE, JsonObject, as_text, encode
from toolbus.protocol.outcome import NOT_RUN, Outcome
from toolbus.protocol.results import MORE_PAGES, OUTCOME, Result

MAX_CALLS_IN_FLIGHT = 20
MAX_PRINTED = 2**20  # Bytes.
_MAX_SLEEPS = 1000
_MAX_OTHER_STOPS = 100_000  # For sleeps and for looking up names.
_ARGUMENTS_SHOWN = 160  # Characters.
_MESSAGE_SHOWN = 2000  # Characters. After a longer message, a first page would not show the writes.
_FRAMES_SHOWN = 3
_PAGE_ARGUMENT = re.compile("page|cursor|offset|after|token|start|skip|since|marker|next", re.IGNORECASE)
_SHAPES_SHOWN = 3
_SHAPE_SHOWN = 1000  # Bytes.
_WRONG_SHAPE = (KeyError, IndexError, TypeError, AttributeError)  # What a script raises if it misreads a result.
_MODULES = "json, re, math, datetime, collections, itertools, functools, statistics, decimal, csv, base64 and asyncio"
_FUTURE: monty.ExternalFuture = {"future": ...}


class _Stopped(Exception):
    """The script must end, for a reason that it cannot catch."""


class Execution:
    def __init__(
        self, settings: ScriptSettings, caller: Caller, find: FindTool, call: CallTool, progress: Progress
    ) -> None:
        self._settings = settings
        self._caller = caller
        self._find = find
        self._call = call
        self._progress = progress
        self._printed = monty.CollectString(MAX_PRINTED)
        self._in_flight = asyncio.Semaphore(MAX_CALLS_IN_FLIGHT)
        self._tasks: dict[int, asyncio.Task[monty.ExternalSettledResult]] = {}  # By the interpreter's id.
        self._sizes = {id: len(encode(call.arguments)) for id, call in progress.unanswered.items()}
        self._waiting: dict[int, str] = {}  # Why each call must wait.
        self._latest: dict[str, Any] = {}  # The latest results, by tool.
        self._last_calls: dict[str, int] = {}  # The number of the last call for each list.

    async def run(self, pool: monty.AsyncMonty, background: TaskSet, code: str, inputs: JsonObject) -> ScriptResult:
        settings = self._settings
        program = Program(code)
        limits: monty.ResourceLimits = {
            "max_feed_duration_secs": settings.compute,
            "max_memory": int(settings.memory),
            "max_suspensions": 3 * settings.calls + _MAX_OTHER_STOPS,
        }
        try:
            async with asyncio.timeout(settings.timeout):
                async with AsyncExitStack() as stack:
                    checkout = pool.checkout(limits=limits, os_policy={"sleep": "call_host"})
                    session = await stack.enter_async_context(checkout)
                    result = await self._drive(await self._start(session, code, program, inputs), program)
                    background.start(stack.pop_all().aclose())  # The result need not wait while the worker is reset.
                    return result
        except TimeoutError:
            error = f"The script was stopped after {settings.timeout:g} s, which is its time limit."
        except (_Stopped, CheckFailed) as stop:
            error = str(stop)
        except monty.MontyError as failure:
            error = f"The script failed: {await self._describe(failure, program)}"
        finally:
            self._progress.printed += self._printed.output
            await self._cancel_tasks()
        return ScriptResult(self._progress, error=error)

    async def _cancel_tasks(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _start(
        self, session: monty.AsyncMontySession, code: str, program: Program, inputs: JsonObject
    ) -> monty.AsyncSnapshot:
        saved = self._progress.snapshot
        if saved is not None:
            self._progress.snapshot = None
            return await session.load_snapshot(saved, print_callback=self._printed)
        *preparations, text = await check_script(code, program, self._find, self._caller, inputs)
        for preparation in preparations:
            await session.feed_run(preparation)
        return await session.feed_start(text, inputs=inputs, print_callback=self._printed)

    async def _drive(self, state: monty.AsyncSnapshot, program: Program) -> ScriptResult:
        while not isinstance(state, monty.MontyComplete):
            if isinstance(state, monty.AsyncFunctionSnapshot):
                state = await self._answer(state, program)
            elif isinstance(state, monty.AsyncNameLookupSnapshot):
                state = await state.resume_auto()
            elif results := await self._next_results():
                state = await state.resume(results)
            else:
                self._progress.snapshot = state.dump()
                return ScriptResult(self._progress, waits_for=tuple(dict.fromkeys(self._waiting.values())))
        try:
            return ScriptResult(self._progress, await script_data(state.output))
        except ValueError as error:
            raise _Stopped(f"The script ran to its end, but its result cannot be returned: {error}.") from None

    async def _answer(self, state: monty.AsyncFunctionSnapshot, program: Program) -> monty.AsyncSnapshot:
        if state.function_name == "asyncio.sleep":
            if len(self._tasks) >= self._settings.calls + _MAX_SLEEPS:
                raise _Stopped("The script was stopped, because too many of its tasks sleep at the same time.")
            self._tasks[state.call_id] = spawn(asyncio.sleep(state.args[0], {"return_value": None}))
            return await state.resume(_FUTURE)
        if state.function_name == "time.sleep":
            await asyncio.sleep(state.args[0])
            return await state.resume({"return_value": None})
        if state.function_name != HOST_FUNCTION:  # Monty refuses files, the environment and unknown functions.
            return await state.resume_auto()
        try:
            await self._add_call(state.call_id, *state.args)
        except (TypeError, ValueError) as error:
            return await state.resume({"exception": TypeError(str(error))})
        # A result in place of a future saves one exchange with the worker.
        is_only_call = program.is_sequential and len(self._progress.unanswered) == 1 and not self._tasks
        if is_only_call and (results := await self._next_results()):
            return await state.resume(results[state.call_id])
        return await state.resume(_FUTURE)

    async def _add_call(self, id: int, name: Any, arguments: Any) -> None:
        arguments = await script_data(arguments)
        if isinstance(arguments, Raw):
            arguments = await asyncio.to_thread(parsed, arguments)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise TypeError('Write it as call_tool("server:tool", {"name": value}).')
        if self._progress.calls >= self._settings.calls:
            raise _Stopped(f"The script was stopped, because it may make only {self._settings.calls:,} calls.")
        self._sizes[id] = len(name) + len(encode(arguments))
        if sum(self._sizes.values()) > MAX_MESSAGE:
            raise _Stopped(
                f"The script was stopped, because its open calls have over {MAX_MESSAGE >> 20} MB of arguments."
            )
        self._progress.calls += 1
        self._progress.unanswered[id] = ScriptCall(self._progress.calls, name, arguments)

    async def _next_results(self) -> dict[int, monty.ExternalSettledResult]:
        """Start the new calls, and wait until some have ended. Return nothing if all that are left must wait."""
        unanswered = self._progress.unanswered
        for id, call in unanswered.items():
            if id not in self._tasks and id not in self._waiting:
                self._tasks[id] = spawn(self._make_call(call))
        results: dict[int, monty.ExternalSettledResult] = {}
        while self._tasks and not results:
            await asyncio.wait(self._tasks.values(), return_when=asyncio.FIRST_COMPLETED)
            for id in [id for id, task in self._tasks.items() if task.done()]:
                try:
                    results[id] = self._tasks.pop(id).result()
                    unanswered.pop(id, None)
                    self._sizes.pop(id, None)
                except CallMustWait as reason:
                    self._waiting[id] = str(reason)
        return results

    async def _make_call(self, call: ScriptCall) -> monty.ExternalSettledResult:
        writes = self._progress.writes
        try:
            async with self._in_flight:
                entry = await self._find(call.tool)
                if not entry.read_only:  # It is noted first, so that a call that is cancelled is in the list too.
                    writes[call.number] = Write(entry.id, _abridged(as_text(call.arguments), _ARGUMENTS_SHOWN))
                result = await self._call(ScriptCall(call.number, entry.id, call.arguments))
        except CallMustWait:
            writes.pop(call.number, None)
            raise
        except (ToolError, McpError) as error:
            return self._failed(call, str(error), error.outcome)
        if result.get("isError"):
            outcome = (result.get("_meta") or {}).get(OUTCOME)
            return self._failed(call, Result(result).text, str(outcome))
        if call.number in writes:
            writes[call.number].status = "done"
        value = value_of(result)
        self._remember(entry.id, value)
        self._note_pages(entry.id, call, result)
        return {"return_value": for_transfer(value)}

    def _remember(self, tool: str, value: Any) -> None:
        self._latest.pop(tool, None)
        self._latest[tool] = value
        if len(self._latest) > _SHAPES_SHOWN:
            del self._latest[next(iter(self._latest))]

    def _note_pages(self, tool: str, call: ScriptCall, result: JsonObject) -> None:
        """Only the script sees a result, so the model is told if a list's last page that it read has a next one."""
        unread = self._progress.unread_pages
        has_more = (result.get("_meta") or {}).get(MORE_PAGES)
        listed = {name: value for name, value in call.arguments.items() if not _PAGE_ARGUMENT.search(name)}
        key = f"{tool} {_abridged(as_text(listed), _ARGUMENTS_SHOWN)}"
        if self._last_calls.get(key, 0) > call.number:  # Pages that are asked for together may come in any order.
            return
        self._last_calls[key] = call.number
        unread.pop(key, None)
        if has_more:
            unread[key] = _abridged(Result(content=Result(result).content[-1:]).text, _MESSAGE_SHOWN)

    def _failed(self, call: ScriptCall, message: str, outcome: str) -> monty.ExternalSettledResult:
        writes = self._progress.writes
        if outcome == Outcome.WAITING:  # Such as an agent whose run waits. Its earlier steps may have written.
            outcome = Outcome.UNKNOWN
        if outcome in NOT_RUN:
            writes.pop(call.number, None)
        elif call.number in writes and outcome != Outcome.UNKNOWN:
            writes[call.number].status = "failed"
        named = message if call.tool in message else f"{call.tool}: {message}"
        return {"exception": RuntimeError(named)}

    async def _describe(self, error: monty.MontyError, program: Program) -> str:
        if not isinstance(error, monty.MontyRuntimeError | monty.MontySyntaxError):
            return str(error)
        cause = error.exception()
        message = _abridged(error.display("type-msg"), _MESSAGE_SHOWN)
        if message.startswith("TimeoutError: feed time limit"):
            message = f"its own code ran for {self._settings.compute:g} s, which is its time limit."
        elif isinstance(cause, ModuleNotFoundError):
            message += f". Scripts have {_MODULES}."
        lines = [line for frame in error.traceback() if (line := program.described_line(frame.filename, frame.line))]
        shapes = await asyncio.to_thread(self._shapes) if isinstance(cause, _WRONG_SHAPE) else []
        return "\n".join([message, *lines[-_FRAMES_SHOWN:], *shapes])

    def _shapes(self) -> list[str]:
        latest = list(self._latest.items())
        return [f"{tool} returned {shape_of(Raw(encode(value)), _SHAPE_SHOWN)}" for tool, value in latest]


def _abridged(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}..."
