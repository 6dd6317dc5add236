"""Agents on the bus, their runs, and what those teach. A caller sees its own runs, and the owner everyone's."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from toolbus.app.arguments import from_words
from toolbus.app.operations import operation
from toolbus.app.part import Part
from toolbus.app.settings import Config
from toolbus.bus.fallback import equivalents
from toolbus.catalog.entry import Entry
from toolbus.connections.settings import ServerSettings
from toolbus.protocol.endpoint import OWNER, Caller, Context, Request
from toolbus.protocol.errors import DENIED, McpError, UsageError
from toolbus.protocol.results import Result
from toolbus.protocol.revisions import CALL, TOOL
from toolbus.protocol.wire import Json

if TYPE_CHECKING:
    from toolbus.agents.definition import Definition
    from toolbus.agents.runner import Runner
    from toolbus.app.serving import Service
    from toolbus.orchestration.learning import Learning

SERVER = "agents"
LONGEST_CALL = 86400
_ASK: Json = {"name": "ask", "tools": ["*"], "orchestration": {"approve": ["writes"]}}
Environ = dict[str, str] | None


class Agents(Part):
    configured: Mapping[str, "Definition"] = {}
    _serving = False
    _broken_edit: str | None = None

    async def apply(self, config: Config) -> None:
        self.node.extra_servers[SERVER] = self._server(config) if config.settings.agents else {}
        self.configured = next((each.options.agents for each in self.node.extra_servers[SERVER].values()), {})
        if self.wake not in self.node.governance.on_decision:
            self.node.governance.on_decision.append(self.wake)
        self.fallbacks = equivalents(config.settings)
        if self.fallbacks:
            await self.learning.of(OWNER.name)
            self.node.stages.order = self.learning.order

    def _server(self, config: Config) -> dict[str, ServerSettings]:
        from toolbus.agents.definition import parse, read
        from toolbus.agents.endpoint import AgentServer

        if SERVER in config.settings.servers:
            raise UsageError(f"Agents are served under the name {SERVER!r}. Give that server another name.")
        written: dict[str, Json] = {}
        for file in _files(config):
            agent = read(file)
            if written.setdefault(agent["name"], agent) is not agent:
                raise UsageError(f"{file}: another agent has the name {agent['name']!r}. Rename one.")
        endpoint = AgentServer({name: parse(each, "") for name, each in written.items()}, written, lambda: self.runner)
        patient: Json = {"call_timeout": LONGEST_CALL, "max_call_time": LONGEST_CALL}  # Each has its own budget.
        return {SERVER: ServerSettings(builtin="agents", options=endpoint, **patient)}

    @cached_property
    def learning(self) -> "Learning":
        from toolbus.orchestration.learning import Learning

        return Learning(self.node.store)

    @cached_property
    def runner(self) -> "Runner":
        from toolbus.agents.runner import Runner

        needs = self.node.store, self.node.road, self.learning, self
        if not self.node.cluster.has_queue:
            return Runner(*needs)
        from toolbus.agents.workers import ClusterRunner

        runner = ClusterRunner(*needs)
        runner.has_workers = self.node.cluster.has_workers
        return runner

    @property
    def model(self) -> Any:
        return self.node.config.settings.model

    def agent_of(self, entry: Entry) -> "Definition | None":
        return self.configured.get(entry.key) if entry.server == SERVER else None

    async def serve(self, service: "Service") -> None:
        """Take up edits to the agents' files."""
        self._serving, saved = True, self._saved()
        while True:
            await asyncio.sleep(1)
            if saved != (saved := self._saved()):
                try:
                    await self.node.reconfigure(self.node.config)
                    self._broken_edit = None
                except UsageError as error:
                    self._broken_edit = f"An edit to an agent is not in force. {error}"

    def _saved(self) -> list[float]:
        return [file.stat().st_mtime if file.exists() else 0 for file in _files(self.node.config)]

    async def report(self) -> Json:
        return {"notes": [self._broken_edit]} if self._broken_edit else {}

    async def close(self) -> None:
        if "runner" in vars(self):
            await self.runner.close()

    async def boost(self, caller: Caller, query: str) -> Mapping[str, float]:
        """What history says for each tool, for this caller's request."""
        return await self.learning.boost(caller.name, query)

    def tools_by_agent(self) -> dict[str, set[str]]:
        """The ids that each configured agent lists, with aliases followed, and patterns beside their matches."""
        catalog, aliases = self.node.catalog, self.node.config.settings.aliases

        def ids(name: str) -> list[str]:
            if "*" in name:
                return [name, *(entry.id for entry in catalog.entries(TOOL) if fnmatchcase(entry.id, name))]
            return [entry.id if (entry := catalog.find(TOOL, name)) else aliases.get(name, name)]

        return {name: {id for each in agent.tool_names for id in ids(each)} for name, agent in self.configured.items()}

    async def examine(self) -> list[Json]:
        findings = []
        for name, agent in self.configured.items():
            from toolbus.agents.toolbox import Toolbox

            try:
                await Toolbox(self.node.road, Context()).fill(agent)
            except UsageError as error:
                findings.append({"subject": f"{SERVER}:{name}", "ok": False, "cause": str(error)})
        return findings

    async def wake(self) -> None:
        """An approver has spoken: let the runs that wait for one try again."""
        if not self._serving:  # A command that is about to exit would only begin them.
            return
        ledger = self.runner.ledger
        for run in await ledger.page(None, 200, state="waiting"):
            if any(each["question"] == "approval" for each in (await ledger.show(run["id"]))["waiting"]):
                with suppress(UsageError, McpError):  # Someone else has resumed it, or can.
                    await self.runner.resume(Context(Caller("(approval)")), await ledger.find(run["id"]))

    def _whose(self, ctx: Context) -> str | None:
        return None if self.node.operations.stands(ctx.caller, "owner") else ctx.caller.name

    @operation("anyone")
    async def agents(self, ctx: Context) -> list[Json]:
        """The configured agents that the caller may run, each as its tool."""
        return await self.node.using.tools(ctx, server=SERVER) if self.configured else []

    @operation("anyone")
    async def start(self, ctx: Context, agent: str, request: str = "", inputs: Json | None = None) -> Json:
        """Begin a run of a configured agent, and return it at once."""
        arguments = ({"request": request} if request else {}) | (inputs or {})
        params = {"name": f"{SERVER}:{agent.removeprefix(f'{SERVER}:')}", "arguments": arguments}
        result = Result(await self.node.road.handle(Request(CALL, params | {"_meta": {"toolbus/detach": True}}), ctx))
        if result.is_error:
            raise UsageError(result.text)
        return await self.run(ctx, result["_meta"]["toolbus/run"])

    @operation("owner")
    async def start_file(
        self,
        ctx: Context,
        file: str | None = None,
        request: str = "",
        inputs: Json | None = None,
        words: list[str] | None = None,
        id: str | None = None,
        review: bool = False,
        environ: Environ = None,
    ) -> Json:
        """Begin a run of an agent file, and return at once. With none, it may use any tool, and asks before writes.

        `words` are inputs as `key=value`. `environ` has the model's variables, which are not kept.
        """
        from toolbus.agents.definition import read

        written = _ASK if file is None else read(Path(file))
        if review:
            written = written | {"orchestration": {**(written.get("orchestration") or {}), "review": True}}

        def typed(schema: Json) -> Json:
            open_ended = schema | {"additionalProperties": True}  # The runner says what is unknown.
            return (inputs or {}) | from_words("the agent", open_ended, words or [])

        return await self.run(ctx, await self.runner.start(_detached(ctx), written, request, typed, id, environ))

    @operation("anyone")
    async def runs(
        self,
        ctx: Context,
        limit: Annotated[int, Field(ge=1, le=1000)] = 50,
        before: float | None = None,
        agent: str | None = None,
        state: Literal["running", "waiting", "stopped", "failed", "cancelled", "done"] | None = None,
    ) -> list[Json]:
        """Runs, the latest first. For the next page, give the last one's `started` as `before`."""
        return await self.runner.ledger.page(self._whose(ctx), limit, before, agent=agent, state=state)

    @operation("anyone")
    async def run(self, ctx: Context, id: str, since: int = 0, wait: Annotated[float, Field(ge=0, le=30)] = 0) -> Json:
        """A run with its steps, whose `needs` make a graph, and its decisions.

        Give the last answer's `revision` as `since` to get only what has changed. `wait` is how many seconds to wait
        first, if it is running.
        """
        show = self.runner.ledger.show
        if not (wait and await self.runner.settled(id, wait)):
            run = await show(id, self._whose(ctx), since)
            if not wait or run["state"] != "running":
                return run
            await asyncio.sleep(min(wait, 0.25))  # Another process has it.
        return await show(id, self._whose(ctx), since)

    @operation("anyone")
    async def run_step(self, ctx: Context, id: str, step: str) -> Json:
        """One step of a run, with its whole arguments and result."""
        await self.runner.ledger.find(id, self._whose(ctx))
        return await self.runner.ledger.record(id, step)

    @operation("anyone")
    async def resume(self, ctx: Context, id: str, environ: Environ = None) -> Json:
        """Go on with a run that stopped, failed or waits, and return it at once."""
        return await self._resume(ctx, id, None, environ)

    @operation("anyone")
    async def decide(
        self,
        ctx: Context,
        id: str,
        verdict: Literal["approve", "edit", "reject", "done", "retry"],
        step: str | None = None,
        reason: Annotated[str, Field(max_length=2000)] = "",
        value: Any = None,
        environ: Environ = None,
    ) -> Json:
        """Answer one of a run's `waiting`, with one of its `choices`, and let the run go on.

        With `edit`, `value` is the new arguments or steps. With `done`, it may be the write's result as text.
        """
        from toolbus.agents.deciding import Decision

        await self.run(ctx, id, wait=30)  # Other branches may still be at work.
        return await self._resume(ctx, id, Decision(verdict, ctx.caller.name, step, reason, value), environ)

    async def _resume(self, ctx: Context, id: str, decision: Any, environ: Environ) -> Json:
        if environ and self._whose(ctx):
            raise McpError(DENIED, "Only the owner may set the model's variables.")
        await self.runner.resume(_detached(ctx), await self.runner.ledger.find(id, self._whose(ctx)), decision, environ)
        return await self.run(ctx, id)

    @operation("anyone")
    async def cancel(self, ctx: Context, id: str, reason: Annotated[str, Field(max_length=2000)] = "") -> Json:
        """End a run for good. A call that is in flight is cancelled, and may still have its effect."""
        row = await self.runner.ledger.find(id, self._whose(ctx))
        if not await self.runner.ledger.cancel(id, ctx.caller.name, reason):
            raise UsageError(f"The run {id!r} is {row.state if row.state == 'cancelled' else 'done'} already.")
        await self.runner.stop(id)
        return await self.run(ctx, id)

    @operation("anyone")
    async def interrupt(self, ctx: Context, id: str) -> Json:
        """Stop a run that this node is working on, so that it can be resumed."""
        await self.runner.ledger.find(id, self._whose(ctx))
        await self.runner.stop(id)
        return await self.run(ctx, id)

    @operation("anyone")
    async def learned(self, ctx: Context, limit: Annotated[int, Field(ge=1, le=2000)] = 50) -> Json:
        """The caller's own latest requests with their tools and plans, which tools follow which, and reputations."""
        sees, find = self.node.road.sees(ctx.caller), self.node.catalog.find

        def visible(id: str) -> bool:
            return sees is None or bool((entry := find(TOOL, id)) and sees(entry))

        return await self.learning.report(ctx.caller.name, limit, visible)

    @operation("anyone")
    async def forget(self, ctx: Context) -> Json:
        """Forget what the caller's runs have taught. For the owner: everyone's, and the tools' reputations."""
        await self.learning.reset(self._whose(ctx))
        return {}


def _files(config: Config) -> list[Path]:
    return [config.folder / Path(file).expanduser() for file in config.settings.agents]


def _detached(ctx: Context) -> Context:
    """For a run that outlives the request which began it."""
    return Context(ctx.caller, trace=ctx.trace)
