"""`max_result` for one view. It wraps the view from outside the pipeline, so it stores only what is already masked."""

from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from typing import Self

from toolbus.catalog.entry import Entry, entry_of
from toolbus.gateway.gateway import Gateway
from toolbus.gateway.results.output_schema import allowing_a_page
from toolbus.gateway.results.pages import READ_RESULT
from toolbus.gateway.views.settings import ViewSettings
from toolbus.gateway.views.view import ViewTool
from toolbus.protocol.apps import supports_apps
from toolbus.protocol.endpoint import Endpoint, Request, RequestContext
from toolbus.protocol.json import MAX_MESSAGE, JsonObject, encode
from toolbus.protocol.results import text_result
from toolbus.protocol.revisions import TOOL, TOOLS_CALL
from toolbus.upstreams.settings import ServerSettings

DEFAULT_MAX_RESULT = 20 * 2**10  # In the search and code modes.


@dataclass(frozen=True)
class ResultLimits:
    """The limits in one view, in bytes. 0 is no limit."""

    default: int
    by_server: Mapping[str, int]

    @classmethod
    def of(cls, view: ViewSettings, top_level: float | None, servers: Mapping[str, ServerSettings]) -> Self:
        """A view's and a server's own limits replace the top level's. If both have one, the smaller applies."""
        of_mode = 0 if view.mode == "direct" else DEFAULT_MAX_RESULT
        default = next(limit for limit in (view.max_result, top_level, of_mode) if limit is not None)
        by_server = {
            name: int(min(filter(None, (server.max_result, view.max_result)), default=0))
            for name, server in servers.items()
            if server.max_result is not None
        }
        return cls(int(default), by_server)

    def __bool__(self) -> bool:
        return bool(self.default or any(self.by_server.values()))


def read_result(gateway: Gateway) -> ViewTool:
    async def call(arguments: JsonObject, request: Request, ctx: RequestContext) -> JsonObject:
        return text_result(encode(await gateway.results.read(arguments, MAX_MESSAGE, ctx.caller)).decode())

    # Every conversation pays for the description, and few need it. So a first page explains the arguments.
    return ViewTool(READ_RESULT | {"description": "Read on in a large result."}, call, is_audited=True)


class PagedResults:
    """An endpoint that replaces a large result of a server's tool with its first page."""

    def __init__(self, view: Endpoint, gateway: Gateway, limits: ResultLimits) -> None:
        self._view = view
        self._gateway = gateway
        self._limits = limits

    def handle(self, request: Request, ctx: RequestContext) -> Awaitable[JsonObject]:
        if request.method == TOOLS_CALL:
            return self._call(request, ctx)
        if request.method == TOOL.method:
            return self._list_tools(request, ctx)
        return self._view.handle(request, ctx)

    def _limit_for(self, entry: Entry | None, ctx: RequestContext) -> int:
        if entry is None:
            return self._limits.default
        is_for_app = entry.views or not entry.for_model
        if is_for_app and supports_apps(ctx.capabilities):  # An app shows the result, and cannot read pages.
            return 0
        return self._limits.by_server.get(entry.server, self._limits.default)

    async def _call(self, request: Request, ctx: RequestContext) -> JsonObject:
        result = await self._view.handle(request, ctx)
        limit = self._limit_for(entry_of(request), ctx) if request.target else 0
        return await self._gateway.results.shorten(result, limit, ctx.caller) if limit else result

    async def _list_tools(self, request: Request, ctx: RequestContext) -> JsonObject:
        result = await self._view.handle(request, ctx)
        return result | {"tools": [self._listed(tool, ctx) for tool in result["tools"]]}

    def _listed(self, tool: JsonObject, ctx: RequestContext) -> JsonObject:
        if "outputSchema" in tool and self._limit_for(self._gateway.lookup(TOOL, tool["name"]), ctx):
            return tool | {"outputSchema": allowing_a_page(tool["outputSchema"])}
        return tool
