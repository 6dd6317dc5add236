"""The tools of search mode: one finds the catalog's tools, and one calls them."""

import re
from collections.abc import Awaitable, Callable

from toolbus.catalog.entry import Entry
from toolbus.catalog.entry_search import SEARCH_KINDS, SearchKind
from toolbus.catalog.signatures import signature
from toolbus.gateway.gateway import Gateway
from toolbus.gateway.middleware.resolve import CallOfSearchResult
from toolbus.gateway.views.view import ViewTool
from toolbus.protocol.endpoint import Caller, Request, RequestContext
from toolbus.protocol.json import JsonObject, encode
from toolbus.protocol.results import text_result
from toolbus.protocol.revisions import TOOL, TOOLS_CALL

Search = Callable[[RequestContext, str, int, SearchKind], Awaitable[list[tuple[Entry, float]]]]

_MOST_NAMED = 100
_ID = re.compile(r"[\w-]{1,64}:[\w.-]{1,128}", re.ASCII)
_NOTHING = "Nothing matches. Try other words."
_SEARCH_TOOLS: JsonObject = {
    "name": "search_tools",
    "description": "Find tools for a whole task. Untyped parameters are strings. "
    "Give tool ids as the query for full schemas and result shapes.",
    "inputSchema": {
        "type": "object",
        "properties": {
            "query": {"type": "string"},
            "limit": {"type": "integer", "minimum": 1, "maximum": 100},
            "kind": {"enum": list(SEARCH_KINDS)},
            "full": {"type": "boolean"},
        },
        "required": ["query"],
        "additionalProperties": False,
    },
    "annotations": {"readOnlyHint": True},
}
_CALL_TOOL: JsonObject = {
    "name": "call_tool",
    "description": "Call a tool that search_tools found, with arguments that fit its input schema.",
    "inputSchema": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "arguments": {"type": "object"}},
        "required": ["name"],
        "additionalProperties": False,
    },
}


def search_tools(gateway: Gateway, search: Search) -> ViewTool:
    async def call(arguments: JsonObject, request: Request, ctx: RequestContext) -> JsonObject:
        query = arguments["query"]
        await gateway.wait_for_listings()
        if named := _named_tools(gateway, query, ctx.caller):
            return _definitions(named)
        matches = await search(ctx, query, int(arguments.get("limit", 10)), arguments.get("kind", "all"))
        found = [entry for entry, _ in matches]
        if arguments.get("full"):
            return _definitions(found)
        lines = [*_unknown_ids(gateway, query, ctx.caller), *map(signature, found)]
        return text_result("\n".join(lines) or _NOTHING)

    return ViewTool(_SEARCH_TOOLS, call)


def _named_tools(gateway: Gateway, query: str, caller: Caller) -> list[Entry]:
    """Return the tools that a query names, if it has only ids. A plain word, such as an alias, is searched for."""
    named = []
    for word in query.replace(",", " ").split(maxsplit=_MOST_NAMED):
        entry = gateway.lookup(TOOL, word) if ":" in word or "__" in word else None
        if entry is None or not entry.for_model or not gateway.is_visible(entry, caller):
            return []
        named.append(entry)
    return list(dict.fromkeys(named))


def _unknown_ids(gateway: Gateway, query: str, caller: Caller) -> list[str]:
    """If a query has only ids, say which are wrong. The matches that follow would otherwise look like the answer."""
    words = query.replace(",", " ").split(maxsplit=_MOST_NAMED)
    if not all(map(_ID.fullmatch, words)):
        return []
    return [f"There is no tool {word}." for word in words if not _named_tools(gateway, word, caller)]


def _definitions(entries: list[Entry]) -> JsonObject:
    by_kind: dict[str, list[JsonObject]] = {TOOL.field: []}
    for entry in entries:
        definition = entry.public_definition() | {"id": entry.id}
        if entry.returns:
            definition["returns"] = entry.returns
        by_kind.setdefault(entry.kind.field, []).append(definition)
    return text_result(encode(by_kind).decode()) | {"structuredContent": by_kind}


def call_tool(gateway: Gateway) -> ViewTool:
    async def call(arguments: JsonObject, request: Request, ctx: RequestContext) -> JsonObject:
        if gateway.is_only_for_apps(arguments["name"]):
            raise gateway.not_found(TOOL, arguments["name"], ctx.caller)
        inner = CallOfSearchResult(TOOLS_CALL, request.params | {"arguments": {}} | arguments, request.id)
        result = await gateway.handle(inner, ctx)
        request.target = inner.target  # Its server decides how large the result may be.
        return result

    return ViewTool(_CALL_TOOL, call)
