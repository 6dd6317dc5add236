"""The operations on conversations. Each caller, the owner too, has only its own."""

import asyncio
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from toolbus.agents.chat.messages import MESSAGE, Attachment, Message
from toolbus.app.operations import Constraint, operation
from toolbus.app.plugin import Plugin
from toolbus.app.plugins.agents import AgentsPlugin
from toolbus.app.plugins.policy import PolicyPlugin
from toolbus.app.plugins.runs import ASK, Environ, RunsPlugin
from toolbus.protocol.endpoint import RequestContext
from toolbus.protocol.errors import DENIED, McpError, UsageError
from toolbus.protocol.json import JsonObject, decode

_POLL_INTERVAL = 0.05  # Seconds.
Count = Annotated[int, Constraint(ge=1, le=200)]


class ChatPlugin(Plugin):
    def __init__(self, runs: RunsPlugin, agents: AgentsPlugin, policy: PolicyPlugin) -> None:
        self._runs = runs
        self._agents = agents
        self._policy = policy

    @operation("chat", needs="anyone")
    async def chat(
        self,
        ctx: RequestContext,
        request: str,
        conversation: str | None = None,
        agent: str | None = None,
        attachments: tuple[Attachment, ...] = (),
        inputs: JsonObject | None = None,
        stream: bool = True,
        file: str | None = None,
        words: list[str] | None = None,
        id: str | None = None,
        review: bool = False,
        environ: Environ = None,
    ) -> JsonObject:
        """Send a message, and return its run at once. Follow that with `chat_events`.

        It starts a conversation with a configured `agent`, or continues a `conversation`. If that waits with a
        question, the message is the answer. The owner may give a `file` instead, or neither to use every tool.
        `words`, `id`, `review` and `environ` are as in `start_file`.
        """
        from toolbus.agents.chat.store import given_inputs
        from toolbus.agents.definition import read

        message = Message(conversation, attachments, chat=stream)
        written = ASK
        path = ""
        if conversation:
            if answered := await self.answer_question(ctx, message, request, environ):
                return answered
            row = await self._runs.runner.conversations.latest_run(conversation, ctx.caller.name)
            task = await asyncio.to_thread(decode, row.task)
            written = task["agent"]
            path = task.get("file", "")
            if "file" not in task and not file:
                agent = agent or row.agent
                inputs = given_inputs(task) | (inputs or {})  # The gateway checks for the required ones.
        if agent:
            if file or words or id or review:
                raise UsageError("`file`, `words`, `id` and `review` do not go with a configured agent. Use `inputs`.")
            return await self._agents.begin(ctx, agent, request, inputs, {MESSAGE: asdict(message)})
        if not self._policy.has_access(ctx.caller, "owner"):
            raise McpError(DENIED, "Only the owner may chat without `agent`. The operation `agents` lists yours.")
        if file:
            written = read(Path(file))
            path = str(Path(file).absolute())
        return await self._runs.begin(ctx, written, path, request, inputs, words, id, review, environ, message)

    async def answer_question(
        self, ctx: RequestContext, message: Message, text: str, environ: Environ = None
    ) -> JsonObject | None:
        """If the conversation waits with a question, answer it and return its run."""
        if not text.strip():
            raise UsageError("The message is empty. Say what you want done.")
        row = await self._runs.runner.conversations.latest_run(str(message.conversation), ctx.caller.name)
        waiting = decode(row.outcome)["waiting"] if row.state == "waiting" else ()
        asked = next((each for each in waiting if each["question"] == "answer"), None)
        if asked is None:
            return None
        if message.attachments:
            raise UsageError("The agent waits for an answer in words. Attach the files to your next message.")
        question = {"step": asked["step"], "shown": asked["shown"]}
        return await self._runs.decide(ctx, row.id, "answer", value=text, environ=environ, **question)

    @operation("chat_events", needs="anyone")
    async def chat_events(
        self, ctx: RequestContext, id: str, since: int = 0, wait: Annotated[float, Constraint(ge=0, le=30)] = 0
    ) -> JsonObject:
        """A run of a conversation, with the `events` that changed after the revision `since`.

        An event is a piece of `text`, a `call` or the user's `answer`, and replaces an earlier one with its `id`.
        Questions and approvals are in `waiting`.
        While the run is running, this waits up to `wait` seconds for a change.
        """
        runner = self._runs.runner
        end = time.monotonic() + wait
        while True:
            run = await runner.conversations.events(id, ctx.caller.name, since)
            if run["revision"] > since or run["state"] != "running" or time.monotonic() >= end:
                return run
            if not await runner.settled(id, _POLL_INTERVAL):
                await asyncio.sleep(4 * _POLL_INTERVAL)  # Another process has it.

    @operation("conversations", needs="anyone")
    async def conversations(
        self, ctx: RequestContext, limit: Count = 50, before: float | None = None
    ) -> list[JsonObject]:
        """The caller's conversations, the latest first. For the next page, give the last `updated` as `before`."""
        return await self._runs.runner.conversations.page(ctx.caller.name, limit, before)

    @operation("conversation", needs="anyone")
    async def conversation(
        self, ctx: RequestContext, id: str, limit: Count = 50, before: int | None = None
    ) -> JsonObject:
        """The latest `turns`, each as `chat_events` gives it. For earlier ones, give a `turn` as `before`."""
        return await self._runs.runner.conversations.show(id, ctx.caller.name, limit, before)
