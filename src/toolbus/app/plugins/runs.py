"""Runs agents, and has the operations on runs and on learning. Only the owner sees other callers' runs."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from toolbus.agents.agent_options import ModelChoice
from toolbus.agents.chat.messages import Message
from toolbus.agents.runs.shown_questions import ShownQuestions, meant_question
from toolbus.app.arguments import from_words
from toolbus.app.http_server import HttpServer
from toolbus.app.operations import Constraint, Reason, operation
from toolbus.app.plugin import Plugin
from toolbus.app.plugins.approvals import ApprovalsPlugin
from toolbus.app.plugins.cluster import ClusterPlugin
from toolbus.app.plugins.policy import PolicyPlugin
from toolbus.auth.tokens import ApiTokens
from toolbus.catalog.catalog import Catalog
from toolbus.config.settings import Config
from toolbus.gateway.gateway import Gateway
from toolbus.gateway.middleware.fallback import equivalents
from toolbus.gateway.pipeline import Contribution
from toolbus.gateway.settings import Fallback
from toolbus.policy.approvals import approval_ids
from toolbus.protocol.endpoint import OWNER, Caller, RequestContext
from toolbus.protocol.errors import DENIED, McpError, UsageError
from toolbus.protocol.json import JsonObject
from toolbus.protocol.revisions import TOOL
from toolbus.store.database import Store

if TYPE_CHECKING:
    from toolbus.agents.definition import Definition
    from toolbus.agents.learning.learning import Learning
    from toolbus.agents.runs.approval_waker import Waker
    from toolbus.agents.runs.runner import Runner
    from toolbus.agents.runs.worker import ClusterRunner

ASK: JsonObject = {"name": "ask", "tools": ["*"], "orchestration": {"approve": ["writes"]}}
Environ = dict[str, str] | None


@dataclass
class RunnerSettings:
    """What the runner reads from the configuration. It is updated in place after each edit."""

    configured: Mapping[str, "Definition"] = field(default_factory=dict)
    fallbacks: dict[str, dict[str, Fallback]] = field(default_factory=dict)
    model: ModelChoice = None


class RunsPlugin(Plugin):
    def __init__(
        self,
        store: Store,
        catalog: Catalog,
        gateway: Gateway,
        tokens: ApiTokens,
        cluster: ClusterPlugin,
        policy: PolicyPlugin,
        approvals: ApprovalsPlugin,
    ) -> None:
        self._store = store
        self._shown_questions = ShownQuestions(store)
        self._catalog = catalog
        self._gateway = gateway
        self._tokens = tokens
        self._cluster = cluster
        self._policy = policy
        self._approvals = approvals
        self._is_serving = False
        self._waker: Waker | None = None
        self.settings = RunnerSettings()

    async def open(self) -> None:
        self._approvals.on_decision.append(self._wake_waiting_runs)

    async def configure(self, config: Config) -> Contribution | None:
        self.settings.model = config.settings.model
        self.settings.fallbacks = equivalents(config.settings)
        if not self.settings.fallbacks:
            return None
        await self.learning.of(OWNER.name)
        return Contribution(rank_fallbacks=self.learning.order)

    async def cancel_run_of_task(self, task_id: str, caller: Caller) -> None:
        from toolbus.agents.endpoint import cancel_run_of_task

        await cancel_run_of_task(self.runner, task_id, caller)

    def add_routes(self, http: HttpServer) -> None:
        self._is_serving = True

    async def serve(self, http: HttpServer) -> None:
        if self._cluster.has_queue:
            await self.cluster_runner.recover_orphans()

    async def _wake_waiting_runs(self) -> None:
        """Let the runs that wait for an approval try again."""
        if not self._is_serving:  # A command would exit just after it had started them.
            return
        if self._waker is None:
            from toolbus.agents.runs.approval_waker import Waker

            self._waker = Waker(self.runner, self._store)
        await self._waker.wake()

    @cached_property
    def learning(self) -> "Learning":
        from toolbus.agents.learning.learning import Learning

        return Learning(self._store)

    @cached_property
    def runner(self) -> "Runner":
        from toolbus.agents.runs.runner import Runner

        if not self._cluster.has_queue:
            return Runner(self._store, self._gateway, self._tokens, self.learning, self.settings)
        from toolbus.agents.runs.worker import ClusterRunner

        runner = ClusterRunner(self._store, self._gateway, self._tokens, self.learning, self.settings)
        runner.has_workers = self._cluster.has_workers
        return runner

    @property
    def cluster_runner(self) -> "ClusterRunner":
        """The runner, in a cluster that has a queue."""
        return cast("ClusterRunner", self.runner)

    async def close(self) -> None:
        if self._waker:
            await self._waker.close()
        if "runner" in vars(self):
            await self.runner.close()

    def _caller_filter(self, ctx: RequestContext) -> str | None:
        """The name of the caller whose runs this request may see, or None for all runs."""
        return None if self._policy.has_access(ctx.caller, "owner") else ctx.caller.name

    @operation("start_file", needs="owner")
    async def start_file(
        self,
        ctx: RequestContext,
        file: str | None = None,
        request: str = "",
        inputs: JsonObject | None = None,
        words: list[str] | None = None,
        id: str | None = None,
        review: bool = False,
        environ: Environ = None,
    ) -> JsonObject:
        """Begin a run of an agent file, and return at once. With none, it may use any tool, and asks before writes.

        `words` are inputs as `key=value`. `environ` has the model's variables, which are not kept.
        """
        from toolbus.agents.definition import read

        written = ASK if file is None else read(Path(file))
        path = "" if file is None else str(Path(file).absolute())
        return await self.begin(ctx, written, path, request, inputs, words, id, review, environ)

    async def begin(
        self,
        ctx: RequestContext,
        written: JsonObject,
        path: str,
        request: str,
        inputs: JsonObject | None,
        words: list[str] | None,
        id: str | None,
        review: bool,
        environ: Environ,
        message: Message | None = None,
    ) -> JsonObject:
        """Begin a run of an agent that is not configured. Only the owner may."""
        if review:
            written = written | {"orchestration": {**(written.get("orchestration") or {}), "review": True}}

        def typed(schema: JsonObject) -> JsonObject:
            open_ended = schema | {"additionalProperties": True}  # The runner says what is unknown.
            return (inputs or {}) | from_words("the agent", open_ended, words or [])

        id = await self.runner.start(_detached(ctx), written, request, typed, id, environ, path, message)
        return await self._show(ctx, id)

    @operation("runs", needs="anyone")
    async def runs(
        self,
        ctx: RequestContext,
        limit: Annotated[int, Constraint(ge=1, le=1000)] = 50,
        before: float | None = None,
        agent: str | None = None,
        state: Literal["running", "waiting", "stopped", "failed", "cancelled", "done"] | None = None,
    ) -> list[JsonObject]:
        """Runs, the latest first. For the next page, give the last one's `started` as `before`."""
        return await self.runner.run_store.page(self._caller_filter(ctx), limit, before, agent=agent, state=state)

    @operation("run", needs="anyone")
    async def run(
        self,
        ctx: RequestContext,
        id: str,
        since: int = 0,
        wait: Annotated[float, Constraint(ge=0, le=30)] = 0,
        peek: bool = False,
    ) -> JsonObject:
        """A run with its steps, whose `needs` make a graph, and its decisions.

        Give the last answer's `revision` as `since` to get only what has changed. `wait` is how many seconds to wait
        first, if it is running. With `peek`, its questions do not count as shown to the caller. See `decide`.
        """
        run = await self._show(ctx, id, since, wait)
        if not peek:
            await self._shown_questions.remember(run, ctx.caller.name)
        return run

    async def _show(self, ctx: RequestContext, id: str, since: int = 0, wait: float = 0) -> JsonObject:
        show = self.runner.run_store.show
        if not (wait and await self.runner.settled(id, wait)):
            run = await show(id, self._caller_filter(ctx), since)
            if not wait or run["state"] != "running":
                return run
            await asyncio.sleep(min(wait, 0.25))  # Another process has it.
        return await show(id, self._caller_filter(ctx), since)

    @operation("run_step", needs="anyone")
    async def run_step(self, ctx: RequestContext, id: str, step: str) -> JsonObject:
        """One step of a run, with its whole arguments and result."""
        await self.runner.run_store.find(id, self._caller_filter(ctx))
        return await self.runner.run_store.record(id, step)

    @operation("resume", needs="anyone")
    async def resume(
        self, ctx: RequestContext, id: str, environ: Environ = None, budget: JsonObject | None = None
    ) -> JsonObject:
        """Go on with a run that stopped, failed or waits, and return it at once.

        With `budget`, the owner raises the run's `steps`, `tokens`, `time` or `cost`.
        """
        return await self._resume(ctx, id, None, environ, budget)

    @operation("decide", needs="anyone")
    async def decide(
        self,
        ctx: RequestContext,
        id: str,
        verdict: Literal["approve", "edit", "reject", "done", "retry", "answer"],
        step: str | None = None,
        reason: Reason = "",
        value: Any = None,
        shown: str | None = None,
        environ: Environ = None,
        budget: JsonObject | None = None,
    ) -> JsonObject:
        """Answer one of a run's `waiting`, with one of its `choices`, and let the run go on.

        With `edit`, `value` is the new arguments or steps. With `done`, it may be the write's result as text.
        With `answer`, it is the answer to the model's question.
        The answer is refused if the run has gone on to another question than the one with this `shown`.
        Without `shown`, it is for the question that `run` last gave to this caller.
        """
        from toolbus.agents.runs.decisions import Decision

        run = await self._show(ctx, id)
        if run["state"] == "running" and not (run["waiting"] or step or shown):
            run = await self._first_question(ctx, id)
        known = await self._shown_questions.known_at_decision(run, ctx.caller.name)
        if shown:
            step = step or next((each["step"] for each in run["waiting"] if each.get("shown") == shown), None)
        else:
            step, shown = meant_question(run, known, verdict, step)
        decision = Decision(verdict, ctx.caller.name, step, reason, value, shown)
        if budget or not await self.runner.decide_while_running(ctx, id, decision):
            await self._show(ctx, id, wait=30)  # Another process may still be running other branches.
            await self._resume(ctx, id, decision, environ, budget)
        if step:
            await self._shown_questions.remember_decided(id, ctx.caller.name, step)
        questions = [each for each in run["waiting"] if each["step"] == step]
        await self._cancel_approvals(run, [each["why"] for each in questions if each["question"] == "approval"])
        return await self._show(ctx, id)

    async def _first_question(self, ctx: RequestContext, id: str) -> JsonObject:
        """Wait for a running run to ask. A decision that comes before any later question may be a repeat."""
        if await self._shown_questions.last(id, ctx.caller.name) is None:
            run = await self._show(ctx, id, wait=30)
            if run["waiting"] or run["state"] != "running":
                return run
        raise UsageError(f"The run {id!r} is running, and asks nothing now. See: toolbus runs {id}")

    async def _cancel_approvals(self, run: JsonObject, messages: list[str]) -> None:
        """Cancel the run's requests for approval that these messages name, as it no longer waits for them."""
        ids = [id for message in messages for id in approval_ids(message)]
        if ids:
            await self._approvals.store.cancel(ids, run["caller"])

    async def _resume(
        self, ctx: RequestContext, id: str, decision: Any, environ: Environ, budget: JsonObject | None
    ) -> JsonObject:
        if environ and self._caller_filter(ctx):
            raise McpError(DENIED, "Only the owner may set the model's variables.")
        if budget and self._caller_filter(ctx):
            raise McpError(DENIED, "Only the owner may raise a run's budget.")
        row = await self.runner.run_store.find(id, self._caller_filter(ctx))
        await self.runner.resume(_detached(ctx), row, decision, environ, budget)
        return await self._show(ctx, id)

    @operation("cancel", needs="anyone")
    async def cancel(self, ctx: RequestContext, id: str, reason: Reason = "") -> JsonObject:
        """End a run for good. A call that is in flight is cancelled, and may still have its effect."""
        row = await self.runner.run_store.find(id, self._caller_filter(ctx))
        if not await self.runner.run_store.cancel(id, ctx.caller.name, reason):
            raise UsageError(f"The run {id!r} is {row.state if row.state == 'cancelled' else 'done'} already.")
        await self.runner.stop(id)
        run = await self._show(ctx, id)
        unfinished = [step for step in run["steps"] if step["state"] in ("waiting", "interrupted")]
        await self._cancel_approvals(run, [step["summary"] for step in unfinished])
        return run

    @operation("interrupt", needs="anyone")
    async def interrupt(self, ctx: RequestContext, id: str) -> JsonObject:
        """Stop a run that this node is working on, so that it can be resumed."""
        await self.runner.run_store.find(id, self._caller_filter(ctx))
        await self.runner.stop(id)
        return await self._show(ctx, id)

    @operation("learned", needs="anyone")
    async def learned(self, ctx: RequestContext, limit: Annotated[int, Constraint(ge=1, le=2000)] = 50) -> JsonObject:
        """The caller's own latest requests with their tools and plans, which tools follow which, and reputations."""
        can_see = self._gateway.visibility(ctx.caller)

        def visible(id: str) -> bool:
            if can_see is None:
                return True
            entry = self._catalog.find(TOOL, id)
            return entry is not None and can_see(entry)

        return await self.learning.report(ctx.caller.name, limit, visible)

    @operation("forget", needs="anyone")
    async def forget(self, ctx: RequestContext) -> JsonObject:
        """Forget what the caller's runs have taught. For the owner: everyone's, and the tools' reputations."""
        await self.learning.reset(self._caller_filter(ctx))
        return {}


def _detached(ctx: RequestContext) -> RequestContext:
    """For a run that outlives the request which began it."""
    return RequestContext(ctx.caller, trace=ctx.trace)
