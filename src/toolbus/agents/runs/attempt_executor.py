"""Executes one attempt at a run: prepares the agent, keeps the heartbeat, and stores how the attempt ended."""

import asyncio
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from toolbus.agents.agent_options import ModelChoice
from toolbus.agents.chat.store import Conversations
from toolbus.agents.definition import Definition, parse
from toolbus.agents.execution import AgentExecution
from toolbus.agents.inference.access import ModelAccess
from toolbus.agents.inference.recording import Recording
from toolbus.agents.learning.learning import Learning
from toolbus.agents.llm.models import RECORDED, Model, Models, choose_all
from toolbus.agents.runs.attempt import Attempt, starter
from toolbus.agents.runs.budgets import budget_of, has_file
from toolbus.agents.runs.checkpoints import LeaseLost, StepLog
from toolbus.agents.runs.context import RunContext
from toolbus.agents.runs.decisions import waiting
from toolbus.agents.runs.executors import HEARTBEAT_INTERVAL
from toolbus.agents.runs.late_writes import LateWrites
from toolbus.agents.runs.store import RunStore
from toolbus.agents.toolset import Toolset
from toolbus.agents.workflow.graph import in_thread_if_large
from toolbus.auth.tokens import ApiTokens
from toolbus.gateway.gateway import Gateway
from toolbus.gateway.settings import Fallback
from toolbus.protocol.errors import UsageError
from toolbus.protocol.json import JsonObject, decode, encode
from toolbus.store.database import Store, StoreError
from toolbus.store.outages import despite_outage, is_outage
from toolbus.telemetry import agent_spans
from toolbus.telemetry.errors import reported


class RunnerConfig(Protocol):
    """The current configuration, which may change while the runner lives."""

    configured: Mapping[str, Definition]
    fallbacks: dict[str, dict[str, Fallback]]
    model: ModelChoice


class AttemptExecutor:
    def __init__(
        self,
        store: Store,
        gateway: Gateway,
        tokens: ApiTokens,
        learning: Learning,
        config: RunnerConfig,
        late_writes: LateWrites,
    ) -> None:
        self._store = store
        self._gateway = gateway
        self._tokens = tokens
        self._learning = learning
        self._config = config
        self._late_writes = late_writes
        self._run_store = RunStore(store)
        self._conversations = Conversations(store, self._run_store)
        self._models = Models()
        self.recording: Recording | None = None  # Set while a test case runs.

    async def execute(self, id: str, number: int, attempt: Attempt) -> None:
        """Whatever happens, the run does not stay `running`. Raises `LeaseLost` if another process has the run."""
        try:
            await self._execute(id, number, attempt)
        except LeaseLost:
            raise
        except Exception as error:
            release = partial(self._run_store.release, id, number, _explain(error))
            try:
                await release()
            except StoreError:
                self._late_writes.start_write(release)

    async def _execute(self, id: str, number: int, attempt: Attempt) -> None:
        step_log = StepLog(self._store, id, number)
        row = await despite_outage(partial(self._run_store.find, id))
        await step_log.load()
        execution = asyncio.create_task(self._outcome(row, step_log, attempt))
        attempt.execution = execution
        if attempt.stopping:
            execution.cancel()
        try:
            await _heartbeat_until_done(step_log, execution)
        finally:
            execution.cancel()
            await asyncio.wait([execution])
        outcome = {"state": "stopped"} if execution.cancelled() else execution.result()
        state = outcome.pop("state")
        save_end = partial(step_log.save_once, state=state, outcome=encode(outcome | step_log.usage))
        try:
            await despite_outage(save_end)
        except StoreError as error:
            if not is_outage(error):
                raise
            # The step log has results that the store lacks. Without them, a person would be asked about those writes.
            self._late_writes.start_write(save_end)
        if attempt.run:
            with suppress(StoreError):
                await attempt.run.learn(succeeded=state == "done")

    async def _outcome(self, row: Any, step_log: StepLog, attempt: Attempt) -> JsonObject:
        with agent_spans.run(row.agent, row.id, row.trace) as span:
            try:
                outcome = await self._execute_agent(decode(row.task), str(span.trace), step_log, attempt)
            except UsageError as error:
                outcome = {"state": "failed", "error": str(error)}
            except LeaseLost:
                raise
            except Exception as error:
                outcome = {"state": "stopped", "error": _explain(error)}
            span.outcome = outcome["state"]
            return outcome

    async def _execute_agent(self, task: JsonObject, trace: str, step_log: StepLog, attempt: Attempt) -> JsonObject:
        """If a branch was answered meanwhile, begin again as a resume would: finished steps come from the step log."""
        while True:
            execution = await self._prepare(task, trace, step_log, attempt)
            attempt.has_new_decision = False
            outcome = await execution.outcome()
            if outcome["state"] != "waiting" or not attempt.has_new_decision:
                return outcome

    async def _prepare(self, task: JsonObject, trace: str, step_log: StepLog, attempt: Attempt) -> AgentExecution:
        agent = await parse_definition(task["agent"])
        config = self._config
        ctx = replace(attempt.ctx, caller=starter(task["caller"], attempt.ctx.caller), trace=trace, headers=None)
        toolset = Toolset(self._gateway, ctx)
        await toolset.resolve(agent)
        budget = budget_of(agent, step_log)
        deadline = min(ctx.deadline or float("inf"), time.monotonic() + budget.time)
        others = {name: each.with_step_resources for name, each in config.configured.items()}
        ctx = replace(ctx, caller=await toolset.caller(agent, others, config.fallbacks), deadline=deadline)
        attempt.run = RunContext(
            step_log,
            self._gateway,
            ctx,
            request=task["request"],
            inputs=task["inputs"],
            tools=toolset.tools,
            fallbacks=config.fallbacks,
            settings=agent.orchestration,
            budget=budget,
            has_file=has_file(task, config.configured),
            on_error=agent.on_error,
            require_token=partial(self._tokens.require, ctx.caller),
            learning=self._learning if agent.orchestration.learn and not self.recording else None,
        )
        models = ModelAccess(attempt.run, self._models, partial(self.chosen_models, agent, attempt), self.recording)
        if models.is_configured:
            attempt.run.sample = models.sample
        attempt.run.streams = task.get("chat", False)
        earlier, attachments = await despite_outage(partial(self._conversations.context_of, task))
        return AgentExecution(agent, toolset, attempt.run, models, earlier, attachments)

    def chosen_models(self, agent: Definition, attempt: Attempt) -> list[Model]:
        if self.recording and self.recording.replaying:
            return [RECORDED]
        environ = {**os.environ, **attempt.environ}
        return choose_all(agent.model or environ.get("TOOLBUS_MODEL") or self._config.model, environ)

    async def close(self) -> None:
        await self._models.close()


async def parse_definition(raw_definition: JsonObject) -> Definition:
    return await in_thread_if_large(raw_definition, partial(parse, raw_definition))


async def _heartbeat_until_done(step_log: StepLog, execution: asyncio.Task[JsonObject]) -> None:
    while True:
        done, _ = await asyncio.wait([execution], timeout=HEARTBEAT_INTERVAL)
        if done:
            return
        with suppress(StoreError):
            await step_log.heartbeat(waiting(step_log))


def _explain(error: Exception) -> str:
    if is_outage(error):
        return f"{error} Resume the run when that is fixed."
    return reported(error, "The run could not go on").message
