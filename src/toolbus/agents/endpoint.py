"""The configured agents as an MCP server, with a tool for each."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from toolbus.agents.chat.messages import MESSAGE, Message
from toolbus.agents.definition import Definition
from toolbus.agents.inputs import input_schema
from toolbus.agents.runs.context import RUN, SKIPPED, USAGE
from toolbus.catalog.entry import Entry
from toolbus.protocol.endpoint import Caller, Request, RequestContext
from toolbus.protocol.errors import UsageError, no_such_method, not_found
from toolbus.protocol.json import JsonObject, as_text, canonical
from toolbus.protocol.messages import object_param
from toolbus.protocol.outcome import Outcome
from toolbus.protocol.results import OUTCOME, error_result, text_result
from toolbus.protocol.revisions import DISCOVER, LISTEN, TOOL, TOOLS_CALL
from toolbus.protocol.subscriptions import SubscriptionHub, wanted
from toolbus.protocol.tasks import TaskControl
from toolbus.store.outages import despite_outage
from toolbus.text.settings_loader import build

if TYPE_CHECKING:
    from toolbus.agents.runs.runner import Runner

MAX_DEPTH = 5  # Of agents that call agents.
DETACH = "toolbus/detach"  # In a call's `_meta`: answer as soon as the run has begun.
_UNFINISHED = ("waiting", "stopped", "running")
_RUN_POLL_INTERVAL = 1.0


@dataclass
class AgentServer:
    agents: dict[str, Definition]
    raw_definitions: dict[str, JsonObject]
    runner: Callable[[], "Runner"] = field(compare=False, repr=False)
    step_tools: Callable[[], Awaitable[Mapping[str, Entry]]] = field(compare=False, repr=False)
    # The gateway's own hub, because an agent's inputs may change when the gateway's tools do.
    listeners: SubscriptionHub = field(compare=False, repr=False)

    async def handle(self, request: Request, ctx: RequestContext) -> JsonObject:
        if request.method == DISCOVER:
            return {"capabilities": {"tools": {"listChanged": True}}}
        if request.method == LISTEN:
            await self.listeners.listen(wanted(request), ctx)
        if request.method == TOOL.method:
            tools = await self.step_tools()
            return {"tools": [_as_tool(agent, tools) for agent in self.agents.values()]}
        if request.method != TOOLS_CALL:
            raise no_such_method(request.method)
        name = str(request.params.get("name"))
        if name not in self.agents:
            raise not_found("tool", name, self.agents)
        arguments = object_param(request.params, "arguments")
        meta = request.params.get("_meta") or {}
        # A view says what a client is offered. The agent works with its own tools, within the caller's roles.
        ctx = replace(ctx, caller=replace(ctx.caller, view=None))
        try:
            is_whole_call = request.id is not None  # If it is a part of a larger call, other parts may have run.
            if ctx.task and is_whole_call and not meta.get(DETACH) and await ctx.task.start(restartable=True):
                return await self._call_as_task(name, arguments, ctx, ctx.task)
            call = partial(self._call, name, arguments, meta, replace(ctx, task=None))
            if RUN in meta and not meta.get(DETACH):  # It is a step of another run, and a repeat joins the first.
                return await despite_outage(call)
            return await call()
        except UsageError as error:
            return error_result(str(error))

    async def _call_as_task(
        self, name: str, arguments: JsonObject, ctx: RequestContext, task: TaskControl
    ) -> JsonObject:
        """The task lasts as long as the run. The run's id comes from the task's, so a restart resumes the run."""
        id = _run_id_of(task.id)
        runner = self.runner()
        try:
            result = await self._call(name, arguments, {}, replace(ctx, task=None), id)
            run = await despite_outage(partial(runner.run_store.show, id))
            if run["state"] not in _UNFINISHED:
                return result
            await task.start(f"The run is unfinished, and may wait for a person: toolbus runs {id}", restartable=True)
            while run["state"] in _UNFINISHED:
                await asyncio.sleep(_RUN_POLL_INTERVAL)
                run = await despite_outage(partial(runner.run_store.show, id))
            return _with_run_id(run)
        except asyncio.CancelledError:
            if task.cancel_requested:
                await cancel_run_of_task(runner, task.id, ctx.caller)
            raise

    async def _call(
        self, name: str, arguments: JsonObject, meta: JsonObject, ctx: RequestContext, id: str | None = None
    ) -> JsonObject:
        if len(ctx.caller.via) >= MAX_DEPTH:
            raise UsageError(f"Agents may call agents only {MAX_DEPTH} deep: {' -> '.join([*ctx.caller.via, name])}.")
        runner = self.runner()
        if meta.get(DETACH):
            ctx = RequestContext(ctx.caller, trace=ctx.trace)  # The run outlives this request.
        elif RUN in meta:
            id = hashlib.sha256(canonical([ctx.caller.name, meta[RUN], name, arguments])).hexdigest()[:16]
        earlier = await runner.run_store.get(id, ctx.caller.name) if id else None
        if id and earlier:
            with suppress(UsageError):  # It is running or cancelled, as the result will say.
                await runner.resume(ctx, earlier)
        else:
            declared = self.agents[name].inputs
            inputs = {key: value for key, value in arguments.items() if key != "request" or key in declared}
            request = str(arguments.get("request", ""))
            message = build(Message, meta.get(MESSAGE), "", MESSAGE)
            id = await runner.start(ctx, self.raw_definitions[name], request, lambda _: inputs, id, message=message)
        if meta.get(DETACH):
            return text_result(f"The run {id} has begun.") | {"_meta": {RUN: id}}
        await runner.finish(id)
        return _with_run_id(await despite_outage(partial(runner.run_store.show, id)))


def _run_id_of(task_id: str) -> str:
    return hashlib.sha256(task_id.encode()).hexdigest()[:16]


async def cancel_run_of_task(runner: "Runner", task_id: str, caller: Caller) -> None:
    """End a task's run for good, if it has one."""
    id = _run_id_of(task_id)
    if await runner.run_store.cancel(id, caller.name, "Its task was cancelled."):
        await runner.stop(id)


def _with_run_id(run: JsonObject) -> JsonObject:
    result = _as_result(run)
    usage = {"tokens": run["tokens"] or [0, 0], "cost": run["cost"]}
    return result | {"_meta": result.get("_meta", {}) | {RUN: run["id"], SKIPPED: run["skipped"], USAGE: usage}}


def _as_tool(agent: Definition, tools: Mapping[str, Entry]) -> JsonObject:
    schema = input_schema(agent, tools)
    request = {"request": {"type": "string", "description": "What you want done."}}
    tool: JsonObject = {
        "name": agent.name,
        "description": agent.description or f"An agent that uses {', '.join(agent.tool_names[:20]) or 'no tools'}.",
        "inputSchema": schema | {"properties": request | schema["properties"]},
    }
    if agent.output_schema and agent.output_schema.get("type") == "object":
        tool["outputSchema"] = agent.output_schema
    return tool


def _as_result(run: JsonObject) -> JsonObject:
    was_interrupted = run["state"] == "failed" and any(step["state"] == "interrupted" for step in run["steps"])
    if was_interrupted or run["state"] in _UNFINISHED:
        text = f"The agent's run is unfinished, so do not start it again. A person can: toolbus resume {run['id']}"
        return error_result(text) | {"_meta": {OUTCOME: Outcome.WAITING}}
    if run["state"] != "done":
        return error_result(f"The agent's run {run['id']} is {run['state']}. {run['error'] or ''}")
    output = run["output"]
    result = text_result(as_text(output))
    if run["skipped"]:
        skipped = "\n".join(f"Skipped {each['step']}: {each['reason']}" for each in run["skipped"])
        result["content"] += text_result(skipped)["content"]
    return result | ({"structuredContent": output} if isinstance(output, dict) else {})
