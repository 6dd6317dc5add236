"""Listing and using what the servers offer. Each operation shows and does only what its caller may."""

import asyncio
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from toolbus.app.arguments import from_words
from toolbus.app.operations import operation
from toolbus.app.part import Part
from toolbus.catalog.entry import Entry
from toolbus.protocol.endpoint import Context, Request
from toolbus.protocol.errors import McpError, ToolError, UsageError, not_found
from toolbus.protocol.results import error_result
from toolbus.protocol.revisions import CALL, GET, PROMPT, READ, RESOURCE, TEMPLATE, TOOL, Kind
from toolbus.protocol.wire import Json


def described(entry: Entry) -> Json:
    return entry.shown() | {"id": entry.id, "server": entry.server, "tags": sorted(entry.tags)}


class Using(Part):
    async def _listed(self, kind: Kind, ctx: Context, server: str | None, tag: str | None, refresh: bool) -> list[Json]:
        pool, sees = self.node.pool, self.node.road.sees(ctx.caller)
        if server is not None and server not in pool.servers and sees is None:
            raise not_found("server", server, pool.servers)
        names = [name for name in pool.servers if server in (None, name)]
        await pool.settled(names)
        if refresh and sees is None:
            await asyncio.gather(*map(pool.recheck, names), return_exceptions=True)
        return [described(entry) for entry in self.node.catalog.entries(kind, sees, server, tag)]

    @operation("anyone")
    async def tools(
        self, ctx: Context, server: str | None = None, tag: str | None = None, refresh: bool = False
    ) -> list[Json]:
        """The tools, each with its `id`. `refresh` starts their servers, to check what was kept from earlier runs."""
        return await self._listed(TOOL, ctx, server, tag, refresh)

    @operation("anyone")
    async def prompts(
        self, ctx: Context, server: str | None = None, tag: str | None = None, refresh: bool = False
    ) -> list[Json]:
        """The prompts, each with its `id`."""
        return await self._listed(PROMPT, ctx, server, tag, refresh)

    @operation("anyone")
    async def resources(
        self, ctx: Context, server: str | None = None, tag: str | None = None, refresh: bool = False
    ) -> list[Json]:
        """The resources and then the templates, each with its `id`."""
        return [each for kind in (RESOURCE, TEMPLATE) for each in await self._listed(kind, ctx, server, tag, refresh)]

    async def _definition(self, kind: Kind, id: str, ctx: Context) -> Json:
        """Empty if the caller cannot have it. The road then says why, and the audit hears of it."""
        try:
            entry, sees = await self.node.road.resolve.find(kind, id, ctx), self.node.road.sees(ctx.caller)
        except McpError:
            return {}
        return entry.definition if sees is None or sees(entry) else {}

    @operation("anyone")
    async def call(
        self,
        ctx: Context,
        id: str,
        arguments: Json | None = None,
        words: list[str] | None = None,
        meta: Json | None = None,
    ) -> Json:
        """Call a tool, and return its MCP result. `words` are arguments as `key=value`, typed by its schema."""
        if words:
            try:
                arguments = from_words(id, (await self._definition(TOOL, id, ctx)).get("inputSchema", {}), words)
            except ToolError as error:
                return error_result(str(error))
        params = {"name": id, "arguments": arguments or {}} | ({"_meta": meta} if meta else {})
        return await self.node.road.handle(Request(CALL, params), ctx)

    @operation("anyone")
    async def read(self, ctx: Context, uri: str) -> Json:
        """Read a resource, by its URI or its id."""
        return await self.node.road.handle(Request(READ, {"uri": uri}), ctx)

    @operation("anyone")
    async def prompt(
        self, ctx: Context, id: str, arguments: Json | None = None, words: list[str] | None = None
    ) -> Json:
        """Fill in a prompt."""
        if words:
            names = [each["name"] for each in (await self._definition(PROMPT, id, ctx)).get("arguments", ())]
            try:
                arguments = from_words(id, {"properties": {name: {"type": "string"} for name in names}}, words)
            except ToolError as error:
                raise UsageError(str(error)) from None
        return await self.node.road.handle(Request(GET, {"name": id, "arguments": arguments or {}}), ctx)

    async def best_tools(self, ctx: Context, query: str, n: int) -> list[tuple[Entry, float]]:
        await self.node.pool.settled()
        boost: Mapping[str, float] = await self.node.agents.boost(ctx.caller, query)
        return await self.node.catalog.search(query, n, self.node.road.sees(ctx.caller), boost)

    @operation("anyone")
    async def search(self, ctx: Context, query: str, n: Annotated[int, Field(ge=1, le=1000)] = 10) -> list[Json]:
        """The tools that best suit a request, best first."""
        found = await self.best_tools(ctx, query, n)
        return [
            {"id": entry.id, "score": score, "description": entry.definition.get("description", "")}
            for entry, score in found
        ]
