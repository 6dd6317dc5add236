"""A view as an endpoint. It decides what a client's list of tools holds, and answers the calls of its own tools.

It does not decide what a client may use: the pipeline narrows every request to the view in `ctx.caller.view`.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from toolbus.gateway.gateway import Gateway
from toolbus.gateway.middleware.convert import converted_arguments
from toolbus.gateway.pipeline import Slot
from toolbus.policy.patterns import Patterns
from toolbus.protocol.endpoint import Request, RequestContext
from toolbus.protocol.errors import McpError, ToolError
from toolbus.protocol.json import JsonObject
from toolbus.protocol.messages import object_param
from toolbus.protocol.outcome import Outcome
from toolbus.protocol.results import OUTCOME, error_result
from toolbus.protocol.revisions import DISCOVER, TOOL, TOOLS_CALL
from toolbus.server.bounded_schema import BoundedSchema

_BOUNDS = {"minimum", "maximum", "maxLength", "maxItems", "additionalProperties"}


class NotFinished(ToolError):
    """A call that must be made again later. It is raised, not returned, so that the audit gets its outcome."""

    def __init__(self, message: str, meta: JsonObject) -> None:
        super().__init__(message, outcome=Outcome.WAITING)
        self.meta = meta | {OUTCOME: self.outcome}


@dataclass(frozen=True)
class ViewTool:
    """A tool that a view answers itself, such as `search_tools`."""

    definition: JsonObject
    call: Callable[[JsonObject, Request, RequestContext], Awaitable[JsonObject]]
    """Gets the checked arguments, and returns an MCP result. A `ToolError` becomes an error result."""
    is_audited: bool = False  # Whether its calls have rows of their own in the audit.

    @cached_property
    def schema(self) -> BoundedSchema:
        return BoundedSchema(self.definition["inputSchema"])

    @cached_property
    def listing(self) -> JsonObject:
        """The definition without its bounds. Every conversation would pay for them, and an error names them too."""
        schema = self.definition["inputSchema"]
        properties = {name: _without_bounds(each) for name, each in schema["properties"].items()}
        return self.definition | {"inputSchema": _without_bounds(schema) | {"properties": properties}}


def _without_bounds(schema: JsonObject) -> JsonObject:
    return {keyword: value for keyword, value in schema.items() if keyword not in _BOUNDS}


class View:
    """Lists its own tools, and the catalog's tools that are `pinned`. If that is None, it lists all of them."""

    def __init__(
        self,
        gateway: Gateway,
        tools: Sequence[ViewTool],
        pinned: Patterns | None = None,
        instructions: str | None = None,
    ) -> None:
        self._gateway = gateway
        self._tools = {tool.definition["name"]: tool for tool in tools}
        self._pinned = pinned
        self._instructions = instructions

    def handle(self, request: Request, ctx: RequestContext) -> Awaitable[JsonObject]:
        if request.method == TOOLS_CALL:
            tool = self._tools.get(str(request.params.get("name")))
            if tool:
                return self._call_own(tool, request, ctx)
        elif request.method == TOOL.method:
            return self._list_tools(request, ctx)
        elif request.method == DISCOVER and self._instructions:
            return self._discover(request, ctx)
        return self._gateway.handle(request, ctx)

    async def _discover(self, request: Request, ctx: RequestContext) -> JsonObject:
        return await self._gateway.handle(request, ctx) | {"instructions": self._instructions}

    async def _list_tools(self, request: Request, ctx: RequestContext) -> JsonObject:
        if self._pinned is None:
            result = await self._gateway.handle(request, ctx)
        elif self._pinned:
            result = await self._gateway.list_among(self._pinned, request, ctx)
        else:  # Nothing is pinned, so there is no need to wait for servers that are starting.
            result = {"tools": []}
        is_first_page = request.params.get("cursor") is None
        own = [tool.listing for tool in self._tools.values()] if is_first_page else []
        others = [tool for tool in result["tools"] if tool["name"] not in self._tools]
        return result | {"tools": own + others}

    async def _call_own(self, tool: ViewTool, request: Request, ctx: RequestContext) -> JsonObject:
        # The request's headers repeat this tool's arguments, so they say nothing about the calls that it makes.
        own_ctx = replace(ctx, headers=None)

        async def answer(request: Request, _: RequestContext) -> JsonObject:
            arguments = object_param(request.params, "arguments")
            if not tool.schema.accepts_at_once(arguments):
                arguments = converted_arguments(arguments, tool.definition["inputSchema"])
                await tool.schema.check_arguments(tool.definition["name"], arguments, ctx.caller.name)
            return await tool.call(arguments, request, own_ctx)

        try:
            return await self._gateway.pipeline.chain([Slot.AUDIT] if tool.is_audited else [], answer)(request, ctx)
        except NotFinished as error:
            return error_result(str(error)) | {"_meta": error.meta}
        except ToolError as error:
            return error_result(str(error))
        except McpError as error:
            if error.outcome not in (Outcome.INVALID, Outcome.NOT_FOUND):
                raise
            return error_result(str(error))
