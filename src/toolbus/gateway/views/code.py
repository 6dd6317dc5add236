"""The tool of code mode. It runs a script as its caller, and keeps one that needs an approval until that is given."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from toolbus.audit.middleware import TRACEPARENT
from toolbus.catalog.entry import Entry
from toolbus.gateway.gateway import Gateway
from toolbus.gateway.middleware.idempotency import IDEMPOTENCY_KEY
from toolbus.gateway.pipeline import Slot
from toolbus.gateway.scripts.paused import PausedScript, has_paused_scripts
from toolbus.gateway.scripts.state import CALL_TOOL, MAX_CODE, CallMustWait, Progress, ScriptCall, ScriptResult
from toolbus.gateway.views.view import NotFinished, ViewTool
from toolbus.protocol.endpoint import ApprovalWait, Request, RequestContext
from toolbus.protocol.errors import McpError, ToolError
from toolbus.protocol.json import JsonObject
from toolbus.protocol.messages import object_param
from toolbus.protocol.outcome import Outcome
from toolbus.protocol.results import Result, error_result, text_result
from toolbus.protocol.revisions import TOOL, TOOLS_CALL
from toolbus.store.database import Store, StoreError
from toolbus.telemetry.logs import trace_id
from toolbus.telemetry.spans import new_trace, span

TRACE = "toolbus/trace"  # In the result's `_meta`: the trace under which the audit has the script's calls.
_RUN_CODE: JsonObject = {
    "name": "run_code",
    "description": "Run Python, with basic modules. `await call_tool(id, {...})` returns data or raises ToolError. "
    "You get only prints and the last expression, so filter there.",
    "inputSchema": {
        "type": "object",
        "properties": {"code": {"type": "string", "maxLength": MAX_CODE}},
        "required": ["code"],
        "additionalProperties": False,
    },
}
_CALL_AGAIN = ", then make the same call again, with the same arguments"  # A script is sent again instead.
_PAUSED = "The script is paused. After the approval, send the same code again: it goes on, and repeats no call."


def run_code(gateway: Gateway, store: Store, max_result: int) -> ViewTool:
    """It is made again for each configuration."""
    had_paused_scripts = True

    async def may_be_paused() -> bool:
        """Without approvals no script can pause, so the store is asked only until it has none from earlier.

        Another node of a cluster may have other rules.
        """
        nonlocal had_paused_scripts
        if gateway.pipeline.has(Slot.APPROVE) or store.engine.name != "sqlite":
            had_paused_scripts = True
        elif had_paused_scripts:
            had_paused_scripts = await has_paused_scripts(store)
        return had_paused_scripts

    async def call(arguments: JsonObject, request: Request, ctx: RequestContext) -> JsonObject:
        code = arguments["code"]
        script = _ScriptRequest(gateway, store, code, request, ctx)
        result = await script.answer(CALL_TOOL in code and await may_be_paused())
        if max_result:
            result = await gateway.results.shorten(result, max_result, ctx.caller)
        return result | {"content": [*result["content"], *({"type": "text", "text": note} for note in script.notes)]}

    return ViewTool(_RUN_CODE, call, is_audited=True)


class _ScriptRequest:
    """One call of `run_code`."""

    def __init__(self, gateway: Gateway, store: Store, code: str, request: Request, ctx: RequestContext) -> None:
        self._gateway = gateway
        self._code = code
        self._record = request.record
        self._idempotency_key = object_param(request.params, "_meta").get(IDEMPOTENCY_KEY)
        self._ctx = ctx
        self._call_ctx = ctx
        self._paused = PausedScript(store, ctx.caller, code)
        self._approvals: list[ApprovalWait] = []
        self.notes: list[str] = []  # They follow the result, also if that is cut to a page.

    async def answer(self, may_be_paused: bool) -> JsonObject:
        saved = await self._paused.take() if may_be_paused else None
        has_trace = isinstance(self._ctx.trace, str) and TRACEPARENT.fullmatch(self._ctx.trace)
        progress = saved or Progress(self._ctx.trace if has_trace else new_trace())
        self._record.trace = str(trace_id(progress.trace))
        with span("tools/call run_code", progress.trace, {"gen_ai.tool.name": "run_code"}, "server") as current:
            # Progress and tasks belong to the whole script, not to one of its calls.
            self._call_ctx = replace(self._ctx, trace=current.trace, progress_token=None, task=None)
            result = await self._run(progress)
            while result.waits_for and await self._wait_for_approvals():
                result = await self._run(await self._paused.take_again())
            if result.error or result.waits_for:
                current.outcome = Outcome.ERROR if result.error else Outcome.WAITING
        meta = {TRACE: trace_id(progress.trace)}
        if result.waits_for:
            raise NotFinished(f"{_PAUSED}\n{result.text}", meta)
        self.notes = [] if result.error else result.notes
        return (error_result if result.error else text_result)(result.text) | {"_meta": meta}

    async def _run(self, progress: Progress) -> ScriptResult:
        """Run the script until it ends or pauses, and store which it did."""
        was_paused = progress.snapshot is not None
        self._approvals.clear()
        try:
            result = await self._gateway.scripts.run(
                self._code, self._ctx.caller, self._find, self._call, progress=progress
            )
        except (McpError, asyncio.CancelledError):
            if progress.snapshot is not None:  # It did not get a worker, so it is still paused.
                await asyncio.shield(self._paused.save(progress))
            raise
        if result.waits_for:
            try:
                await asyncio.shield(self._paused.save(progress))
                return result
            except (ToolError, StoreError) as error:
                reason = f"The script was stopped, because it needs an approval and cannot be paused. {error}"
                result = ScriptResult(progress, error=reason)
        if was_paused:
            with suppress(StoreError):  # The result matters more. The row expires.
                await self._paused.delete()
        return result

    async def _wait_for_approvals(self) -> bool:
        """The script is stored by now, so nothing is lost if the client gives up while it waits."""
        for wait in self._approvals:
            if not await wait(self._ctx):
                return False
        return True

    async def _find(self, name: str) -> Entry:
        entry = await self._gateway.find(TOOL, name, self._call_ctx)
        if not entry.for_model:
            raise self._gateway.not_found(TOOL, name, self._ctx.caller)
        return entry

    async def _call(self, call: ScriptCall) -> JsonObject:
        params: JsonObject = {"name": call.tool, "arguments": call.arguments}
        if self._idempotency_key not in (None, ""):
            params["_meta"] = {IDEMPOTENCY_KEY: f"{self._idempotency_key}/{call.number}"}
        approvals: list[ApprovalWait] = []
        request = Request(TOOLS_CALL, params, defer_approval=approvals.append)
        result = await self._gateway.handle(request, self._call_ctx)
        if approvals and not request.record.writes and result.get("isError"):
            self._approvals += approvals
            raise CallMustWait(Result(result).text.replace(_CALL_AGAIN, ""))
        return result
