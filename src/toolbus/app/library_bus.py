"""`Bus`: the gateway as a library."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

from toolbus.app.node import Node
from toolbus.app.state import State
from toolbus.config import load, parse
from toolbus.config.settings import Config
from toolbus.gateway.middleware.idempotency import IDEMPOTENCY_KEY
from toolbus.protocol.apps import is_visible_to
from toolbus.protocol.endpoint import OWNER, BackChannel, Caller, Middleware, Request, RequestContext
from toolbus.protocol.errors import McpError, UsageError
from toolbus.protocol.json import JsonObject
from toolbus.protocol.results import Result, error_result
from toolbus.protocol.revisions import ELICIT, PROGRESS, PROMPTS_GET, RESOURCES_READ, TOOLS_CALL

Elicit = Callable[[JsonObject], Awaitable[JsonObject | None]]


@dataclass
class _Callbacks(BackChannel):
    on_progress: Callable[[JsonObject], object] | None
    elicit: Elicit | None

    def notify(self, method: str, params: JsonObject) -> None:
        if method == PROGRESS and self.on_progress:
            asyncio.get_running_loop().call_soon(self.on_progress, params)  # So that its errors break no connection.

    async def ask(self, questions: dict[str, JsonObject]) -> dict[str, JsonObject]:
        answers: dict[str, JsonObject] = {}
        for key, question in questions.items():
            content = await self.elicit(question["params"]) if self.elicit and question["method"] == ELICIT else None
            fields = (question.get("params") or {}).get("requestedSchema", {}).get("properties", {})
            defaults = {name: field["default"] for name, field in fields.items() if "default" in field}
            if content is None:
                answers[key] = {"action": "decline"}
            else:
                answers[key] = {"action": "accept", "content": defaults | content}
        return answers


class Bus:
    """Every configured server behind one object. Use it as `async with Bus.from_config(...) as bus`.

    A tool's own failure, and bad arguments, give a result with `is_error`. Anything else raises `McpError`.
    """

    def __init__(
        self, config: Config, middleware: Sequence[Middleware] = (), caller: Caller = OWNER, state: State | None = None
    ) -> None:
        if not isinstance(config, Config):
            raise UsageError("To make a bus from a file or a dict, use `Bus.from_config(...)`.")
        self._node = Node(config, state, middleware=middleware)
        self.caller = caller
        self._open = False

    @classmethod
    def from_config(
        cls,
        source: str | PathLike[str] | JsonObject = "toolbus.yaml",
        *,
        middleware: Sequence[Middleware] = (),
        caller: Caller = OWNER,
        state: str | PathLike[str] | None = None,
    ) -> Self:
        """Read a toolbus file, an MCP client's file, or a dict. Its calls are made as `caller`.

        `state` names the folder for its tokens, audit and runs, in place of the project's own under `TOOLBUS_HOME`.
        """
        config = parse(source, Path.cwd()) if isinstance(source, dict) else load(Path(source))
        return cls(config, middleware, caller, State(Path(state).expanduser().absolute()) if state else None)

    async def __aenter__(self) -> Self:
        await self._node.__aenter__()
        self._open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        await self._node.__aexit__()

    @property
    def node(self) -> Node:
        if not self._open:
            raise UsageError("The bus is not open. Use it inside `async with Bus.from_config(...) as bus:`.")
        return self._node

    def handle(self, request: Request, ctx: RequestContext) -> Awaitable[JsonObject]:
        """A `Bus` is an endpoint too."""
        return self.node.gateway.handle(request, ctx)

    async def call(
        self,
        id: str,
        arguments: JsonObject | None = None,
        *,
        idempotency_key: str | None = None,
        on_progress: Callable[[JsonObject], object] | None = None,
        elicit: Elicit | None = None,
    ) -> Result:
        """Call a tool. `elicit` gets a server's elicitation, and returns the form's content or None to decline."""
        params: JsonObject = {"name": id, "arguments": arguments or {}}
        if idempotency_key:
            params["_meta"] = {IDEMPOTENCY_KEY: idempotency_key}
        ctx = RequestContext(self.caller)
        if on_progress or elicit:
            ctx.channel = _Callbacks(on_progress, elicit)
            ctx.progress_token = 0
            ctx.capabilities = {"elicitation": {"form": {}, "url": {}}} if elicit else {}
        return Result(await self.handle(Request(TOOLS_CALL, params), ctx))

    async def call_all(self, calls: Iterable[tuple[str, JsonObject]]) -> list[Result]:
        """Make calls concurrently. Results keep their order. A failed call has `is_error`, and the others go on."""

        async def one(id: str, arguments: JsonObject) -> Result:
            try:
                return await self.call(id, arguments)
            except McpError as error:
                return Result(error_result(error.message), _meta={"toolbus/error": error.reply(None)["error"]})

        return await asyncio.gather(*(one(*call) for call in calls))

    async def read(self, uri: str) -> Result:
        """Read a resource, by its URI or its id."""
        return Result(await self.handle(Request(RESOURCES_READ, {"uri": uri}), RequestContext(self.caller)))

    async def prompt(self, id: str, arguments: JsonObject | None = None) -> Result:
        return Result(
            await self.handle(
                Request(PROMPTS_GET, {"name": id, "arguments": arguments or {}}), RequestContext(self.caller)
            )
        )

    async def operate(self, name: str, /, **arguments: Any) -> Any:
        """Run any operation of the admin API, such as `status` or `audit`."""
        return await self.node.operations(name, RequestContext(self.caller), arguments)

    async def tools(self, *, server: str | None = None, tag: str | None = None) -> list[JsonObject]:
        """Return the tools that a model may be given. Those that are only for an app are left out."""
        tools = await self.operate("tools", server=server, tag=tag)
        return [tool for tool in tools if is_visible_to("model", tool)]

    async def resources(self, *, server: str | None = None, tag: str | None = None) -> list[JsonObject]:
        return list(await self.operate("resources", server=server, tag=tag))

    async def prompts(self, *, server: str | None = None, tag: str | None = None) -> list[JsonObject]:
        return list(await self.operate("prompts", server=server, tag=tag))

    async def search(self, query: str, n: int = 10) -> list[JsonObject]:
        return list(await self.operate("search", query=query, n=n))
