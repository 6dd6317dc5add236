"""Starting, resuming and stopping the runs of one gateway."""

import asyncio
import contextvars
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from toolbus._util.task_set import TaskSet
from toolbus.agents.chat.messages import Message
from toolbus.agents.chat.store import Continuation, Conversations
from toolbus.agents.execution import check
from toolbus.agents.inputs import input_schema, with_defaults
from toolbus.agents.learning.learning import Learning
from toolbus.agents.runs.attempt import Attempt, account_of
from toolbus.agents.runs.attempt_executor import AttemptExecutor, RunnerConfig, parse_definition
from toolbus.agents.runs.budgets import raise_budget
from toolbus.agents.runs.checkpoints import LeaseLost, StepLog
from toolbus.agents.runs.decisions import Decision, check_edit, doubt_interrupted_writes, reset_for_retry, waiting
from toolbus.agents.runs.executors import HEARTBEAT_INTERVAL, QUIET, is_remote
from toolbus.agents.runs.late_writes import LateWrites
from toolbus.agents.runs.store import OVER, RunStore, state_of
from toolbus.agents.toolset import Toolset
from toolbus.agents.workflow.graph import in_thread_if_large
from toolbus.audit.middleware import TRACEPARENT
from toolbus.auth.tokens import ApiTokens
from toolbus.gateway.gateway import Gateway
from toolbus.protocol.endpoint import RequestContext
from toolbus.protocol.errors import LIMITED, McpError, UsageError
from toolbus.protocol.json import JsonObject, decode, encode
from toolbus.protocol.revisions import TOOL
from toolbus.store.database import Store, StoreError
from toolbus.telemetry.spans import new_trace

MAX_RUNS = 512  # In flight or queued, in one node. A caller is refused once it has as many as are still free.
MAX_REQUEST = 1_000_000
STOPPING = 10.0  # Seconds that an attempt gets to record that it stopped. It cannot while the store is unreachable.
_PRUNE_EVERY = 3600


class Runner:
    def __init__(
        self, store: Store, gateway: Gateway, tokens: ApiTokens, learning: Learning, config: RunnerConfig
    ) -> None:
        self._store = store
        self._gateway = gateway
        self._config = config
        self.run_store = RunStore(store)
        self.conversations = Conversations(store, self.run_store)
        self._attempts: dict[tuple[str, int], Attempt] = {}
        self._environs: dict[str, Mapping[str, str]] = {}  # Of the latest runs, for a resume that brings none.
        self._beginning: list[str] = []  # The accounts of the attempts that are being written to the store.
        self._late_writes = LateWrites()
        self.executor = AttemptExecutor(store, gateway, tokens, learning, config, self._late_writes)
        self._prune_at = float("-inf")

    async def start(
        self,
        ctx: RequestContext,
        raw_definition: JsonObject,
        request: str,
        inputs: Callable[[JsonObject], JsonObject],
        id: str | None = None,
        environ: Mapping[str, str] | None = None,
        file: str | None = None,
        message: Message | None = None,
    ) -> str:
        """Validate the agent and its inputs, begin a run, and return its id.

        `inputs` receives the schema of the inputs, and returns their values.
        `file` is the agent's path. It is empty if there is none, and None for a configured agent.
        """
        agent = await parse_definition(raw_definition)
        attempt = Attempt(ctx, environ or {})
        if id is not None and not re.fullmatch(r"\w[\w.-]{0,99}", id):
            raise UsageError("A run's id must be 1 to 100 letters, digits, dots, _ or -.")
        if len(request) > MAX_REQUEST:
            raise UsageError(f"The request is longer than {MAX_REQUEST:,} characters. Put the bulk in a resource.")
        message = message or Message()
        if agent.steps is not None and message != Message():
            raise UsageError(f"{agent.name} is a workflow, which takes no attachment and holds no conversation.")
        before = Continuation(None)
        if message.conversation:
            before = await self.conversations.continuation(message.conversation, ctx.caller.name)
        toolset = Toolset(self._gateway, ctx)
        await toolset.resolve(agent.with_step_resources)
        schema = await in_thread_if_large(raw_definition, partial(input_schema, agent, toolset.named[TOOL]))
        given = await with_defaults(agent, schema, before.inputs_for(schema) | inputs(schema), ctx.caller.name)
        await check(agent, toolset, request, given)
        if agent.needs_model:
            self.executor.chosen_models(agent, attempt)
        elif not agent.model:
            attempt.environ = {}
        task = {"agent": raw_definition, "request": request, "inputs": given, "caller": asdict(ctx.caller)}
        if file is not None:
            task["file"] = file
        task |= before.task_keys(message)
        trace = ctx.trace if TRACEPARENT.fullmatch(ctx.trace or "") else new_trace()
        id = id or os.urandom(5).hex()
        conversation = before.conversation or (id if message.chat else None)
        attempt.account = account_of(task)
        with self._reserve_slot(id, 1, attempt):
            await self.run_store.add(id, task, str(trace), conversation, before.turn)
            self._begin(id, 1, attempt)
        return id

    async def resume(
        self,
        ctx: RequestContext,
        row: Any,
        decision: Decision | None = None,
        environ: Mapping[str, str] | None = None,
        budget: JsonObject | None = None,
    ) -> None:
        """Resume a run, with a person's decision if there is one. A run that is done is left unchanged."""
        state = state_of(row)
        if state == "done" and not decision:
            return
        if state in (*OVER, "running"):
            raise UsageError(f"The run {row.id!r} is {state}. See: toolbus runs {row.id}")
        if await self.conversations.has_later_turn(row):
            raise UsageError(f"The conversation went on after the run {row.id!r}. Ask again in a new message.")
        # A jump of the database's clock makes a live executor look dead, but only until its next heartbeat.
        may_be_alive = row.state == "running" and is_remote(row.executor)
        if may_be_alive:
            await asyncio.sleep(QUIET)
        step_log = StepLog(self._store, row.id, row.attempt + 1)
        await step_log.load()
        outcome = decode(row.outcome or b"{}")
        decided = None
        if decision:
            doubt_interrupted_writes(step_log)
            await self._check(decision, step_log, ctx)
            decided = decision.apply(step_log)
        reset_for_retry(step_log, outcome.get("retry", ()))
        if not decision:
            step_log.decide(None, "resume", outcome.get("error") or f"It was {state}.", ctx.caller.name)
        task = decode(row.task)
        agent = await parse_definition(task["agent"])
        await raise_budget(agent, task, step_log, self._config.configured, budget or {}, ctx.caller.name)
        environ = {**self._environs.get(row.id, {}), **(environ or {})} if agent.needs_model or agent.model else {}
        attempt = Attempt(ctx, environ, account=account_of(task))
        with self._reserve_slot(row.id, step_log.attempt, attempt):
            number = await self.run_store.claim(row, if_silent=may_be_alive)
            if decided and decided.kind == "plan" and decided.state == "failed":
                return await step_log.save(state="cancelled", outcome=encode({"error": decided.summary}))
            await step_log.save()
            self._begin(row.id, number, attempt)

    async def decide_while_running(self, ctx: RequestContext, id: str, decision: Decision) -> bool:
        """Answer a branch that waits while others run. It goes on when they have ended or wait too.

        Return False if this process is not executing the run, or if the question is about its whole plan.
        """
        for attempt in self._attempts_of(id):
            if attempt.run is None or attempt.execution is None:
                continue
            step_log = attempt.run.step_log
            if not waiting(step_log) or decision.subject(step_log).kind == "plan":
                continue
            await self._check(decision, step_log, ctx)
            if not attempt.execution.done():
                decision.apply(step_log)
                attempt.has_new_decision = True
                with suppress(LeaseLost):  # The attempt has just ended, and has saved the decision itself.
                    await step_log.heartbeat(waiting(step_log))
                return True
        return False

    async def _check(self, decision: Decision, step_log: StepLog, ctx: RequestContext) -> None:
        record = decision.subject(step_log)
        tool = self._gateway.lookup(TOOL, record.tool) if record.tool else None
        if decision.verdict == "edit" and tool:
            await check_edit(tool, decision.value, ctx)

    def _accounts(self) -> list[str]:
        """The account of each run that is in flight or queued here."""
        by_run = {id: attempt.account for (id, _), attempt in self._attempts.items()}
        return [*by_run.values(), *self._beginning]

    @contextmanager
    def _reserve_slot(self, id: str, number: int, attempt: Attempt) -> Iterator[None]:
        """Count an attempt against `MAX_RUNS` while it is being written to the store."""
        accounts = self._accounts()
        own = accounts.count(attempt.account)
        if own >= MAX_RUNS - len(accounts):
            cause = f"{len(accounts)} runs are going already, and the caller has its share of them ({own})."
            raise McpError(LIMITED, f"{cause} Try again when some have ended.")
        self._beginning.append(attempt.account)
        try:
            yield
        except (StoreError, asyncio.CancelledError):  # The write may have succeeded even so.
            self._beginning.append(attempt.account)  # It keeps its slot until we know.
            releasing = self._late_writes.start_write(partial(self._release_unless_begun, id, number))
            releasing.add_done_callback(lambda _: self._beginning.remove(attempt.account))
            raise
        finally:
            self._beginning.remove(attempt.account)

    async def _release_unless_begun(self, id: str, number: int) -> None:
        await asyncio.sleep(HEARTBEAT_INTERVAL)  # A cancelled write may still be on its way to the store.
        row = await self.run_store.get(id)
        if row and row.state == "running" and not self._attempts_of(id):
            await self.run_store.release(id, number, "It was interrupted as it began.")

    def _begin(self, id: str, number: int, attempt: Attempt) -> None:
        self._attempts[id, number] = attempt
        if attempt.environ:
            self._environs[id] = attempt.environ
            if len(self._environs) > MAX_RUNS:
                oldest = next(iter(self._environs))
                del self._environs[oldest]
        attempt.task = asyncio.create_task(self._execute_or_queue(id, number), context=contextvars.Context())
        attempt.task.add_done_callback(lambda _: self._attempts.pop((id, number), None))

    async def _execute_or_queue(self, id: str, number: int) -> None:
        await self.execute(id, number)

    async def execute(self, id: str, number: int) -> None:
        """Execute an attempt that this process holds."""
        try:
            await self.executor.execute(id, number, self._attempts[id, number])
        except LeaseLost:
            return
        if time.monotonic() >= self._prune_at:
            self._prune_at = time.monotonic() + _PRUNE_EVERY
            with suppress(StoreError):
                await self._prune()

    async def _prune(self) -> None:
        await self.run_store.prune()

    def _attempts_of(self, id: str | None) -> list[Attempt]:
        """This process's attempts at one run or, if `id` is None, at all runs."""
        return [attempt for (run, _), attempt in self._attempts.items() if id in (None, run)]

    def _tasks_of(self, id: str | None) -> list[asyncio.Task[None]]:
        return [attempt.task for attempt in self._attempts_of(id) if attempt.task]

    async def settled(self, id: str, timeout: float | None) -> bool:
        """Wait up to `timeout` for this process's attempt at a run to end. Return False if it has none."""
        tasks = self._tasks_of(id)
        if tasks:
            await asyncio.wait(tasks, timeout=timeout)
        return bool(tasks)

    async def finish(self, id: str) -> None:
        """Wait for this process's attempt at a run. Cancelling the wait stops the run."""
        try:
            await self.settled(id, None)
        finally:
            await self.stop(id)

    async def stop(self, id: str | None = None) -> None:
        """Interrupt this process's attempt at a run, or all of its attempts. The runs can be resumed."""
        for attempt in self._attempts_of(id):
            attempt.stopping = True
            if attempt.execution:
                attempt.execution.cancel()
        if tasks := self._tasks_of(id):
            await asyncio.wait(tasks, timeout=STOPPING)

    async def close(self) -> None:
        await self.stop()
        if self._late_writes:
            await asyncio.wait(self._late_writes, timeout=QUIET)
        await TaskSet([*self._late_writes, *self._tasks_of(None)]).stop()
        await self.executor.close()
