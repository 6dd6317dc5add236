"""`Agent`: runs an agent file from Python."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

from toolbus.agents.chat.messages import Message
from toolbus.agents.definition import read
from toolbus.app.library_bus import Bus
from toolbus.app.library_chat import Chat, Files, read_attachments
from toolbus.app.run_result import RunResult, result_of
from toolbus.protocol.endpoint import RequestContext
from toolbus.protocol.json import JsonObject

Source = Bus | str | PathLike[str] | JsonObject


@dataclass(frozen=True)
class Agent:
    """`bus` is an open `Bus`, or the configuration of one to open for each run."""

    written: JsonObject
    bus: Source
    file: str = ""
    # By run: the questions that this object returned after a decision. They count as shown only for this object, so
    # that a program that is run again does not answer them.
    _returned: dict[str, list[JsonObject]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def from_file(cls, path: str | PathLike[str], bus: Source = "toolbus.yaml") -> Self:
        return cls(read(Path(path)), bus, str(Path(path).absolute()))

    async def run(
        self,
        request: str = "",
        inputs: JsonObject | None = None,
        *,
        id: str | None = None,
        conversation: str | None = None,
        attach: Files = (),
    ) -> RunResult:
        """Run until it ends, or waits for a person. `conversation` is the id of an earlier run to continue from."""
        message = Message(conversation, read_attachments(attach))
        async with self._open() as bus:
            return await result_of(bus, await self._begin(bus, inputs, id, request, message))

    @asynccontextmanager
    async def chat(self, conversation: str | None = None, inputs: JsonObject | None = None) -> AsyncIterator[Chat]:
        """Start a conversation, or continue the one with this id. Use it as `async with agent.chat() as chat`."""
        async with self._open() as bus:
            yield Chat(bus, partial(self._begin, bus, inputs, None), conversation)

    async def _begin(self, bus: Bus, inputs: JsonObject | None, id: str | None, request: str, message: Message) -> str:
        ctx = RequestContext(bus.caller)
        if message.conversation and (answered := await bus.node.chat.answer_question(ctx, message, request)):
            return str(answered["id"])
        runner = bus.node.runs.runner
        return await runner.start(ctx, self.written, request, lambda _: inputs or {}, id, None, self.file, message)

    async def resume(
        self, id: str, verdict: str | None = None, *, budget: JsonObject | None = None, **decision: Any
    ) -> RunResult:
        """Go on with a run. With a verdict, the other arguments are those of the `decide` operation.

        `budget` raises limits of the run, as in `{"steps": 500, "time": "1h"}`.
        """
        async with self._open() as bus:
            if verdict:
                return await self._decide(bus, id, {"verdict": verdict, "budget": budget, **decision})
            await bus.operate("resume", id=id, budget=budget)
            return await result_of(bus, id)

    async def _decide(self, bus: Bus, id: str, decision: JsonObject) -> RunResult:
        returned = self._returned.pop(id, None)
        current = await bus.operate("run", id=id, peek=True)
        if returned == current["waiting"]:
            await bus.operate("run", id=id)
        await bus.operate("decide", id=id, **decision)
        result = await result_of(bus, id, peek=True)
        if result["waiting"]:
            self._returned[id] = result["waiting"]
        return result

    def _open(self) -> AbstractAsyncContextManager[Bus]:
        return nullcontext(self.bus) if isinstance(self.bus, Bus) else Bus.from_config(self.bus)
