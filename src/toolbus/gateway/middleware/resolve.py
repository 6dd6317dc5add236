"""Resolution: finding the catalog entry for the name in a request, and starting its server if that is needed."""

import asyncio
from collections.abc import Awaitable, Callable, Container

from toolbus._util.loop_budget import LoopBudget
from toolbus.catalog.apps import servers_by_tool_name
from toolbus.catalog.catalog import Catalog, VisibilityFilter
from toolbus.catalog.entry import Entry
from toolbus.catalog.names import wire_name, wire_prefix
from toolbus.protocol.apps import is_visible_to, supports_apps
from toolbus.protocol.endpoint import Caller, Handler, Request, RequestContext
from toolbus.protocol.errors import INVALID_PARAMS, McpError, Unavailable, not_found
from toolbus.protocol.json import JsonObject
from toolbus.protocol.messages import object_param, string_param
from toolbus.protocol.outcome import Outcome
from toolbus.protocol.revisions import (
    DIRECTORY_READ,
    KINDS,
    LISTEN,
    PROMPT,
    PROMPTS_GET,
    RESOURCE,
    RESOURCES_READ,
    SKILLS_GET,
    TEMPLATE,
    TOOL,
    TOOLS_CALL,
    Kind,
)
from toolbus.protocol.subscriptions import URIS
from toolbus.upstreams.pool import Pool

_KINDS = {
    TOOLS_CALL: TOOL,
    PROMPTS_GET: PROMPT,
    RESOURCES_READ: RESOURCE,
    SKILLS_GET: RESOURCE,
    DIRECTORY_READ: RESOURCE,
}
_suggestion_budget = LoopBudget()


def requested_name(request: Request) -> tuple[Kind, str]:
    """Return the kind and the name of what a request uses, as its caller wrote the name."""
    kind = _KINDS.get(request.method)
    if kind:
        return kind, string_param(request.params, kind.key)
    if request.method == LISTEN:
        return RESOURCE, request.params["notifications"][URIS][0]
    ref = object_param(request.params, "ref")
    if "name" in ref:
        return PROMPT, string_param(ref, "name")
    return TEMPLATE, string_param(ref, "uri")


class CallOfSearchResult(Request):
    """A call through `call_tool`. Its caller is an MCP client, but search has shown it ids."""


def sees_public_names(request: Request) -> bool:
    """An MCP client lists `server__name`. The library and the command line list ids, and their requests have no id."""
    return request.id is not None and not isinstance(request, CallOfSearchResult)


class Resolver:
    def __init__(
        self,
        catalog: Catalog,
        pool: Pool,
        visibility: Callable[[Caller], VisibilityFilter | None],
        tools_with_fallbacks: Container[str],
    ) -> None:
        self._catalog = catalog
        self._pool = pool
        self._visibility = visibility
        self._tools_with_fallbacks = tools_with_fallbacks

    def resolve(self, request: Request, ctx: RequestContext, call_next: Handler) -> Awaitable[JsonObject]:
        """The middleware for the `resolve` slot. It sets `request.target`."""
        kind, name = requested_name(request)
        entry = self._catalog.find(kind, name)
        if (
            name in self._catalog.app_tool_names
            and kind is TOOL
            and (entry is None or self.is_contested(entry, name, ctx))
        ):
            return self._resolve_bare_name(name, request, ctx, call_next)
        if entry is not None:
            upstream = self._pool.servers.get(entry.server)
            if upstream and upstream.listing_is_fresh:
                request.target = entry
                return call_next(request, ctx)
        return self._resolve_after_start(kind, name, request, ctx, call_next)

    def is_contested(self, entry: Entry, name: str, ctx: RequestContext) -> bool:
        """Return whether another server's app, in this client, may use this tool's name for a tool of its own."""
        app_servers = self._catalog.app_tool_names.get(name, set())
        return name != entry.id and bool(app_servers - {entry.server}) and supports_apps(ctx.capabilities)

    async def _resolve_bare_name(
        self, name: str, request: Request, ctx: RequestContext, call_next: Handler
    ) -> JsonObject:
        """An app calls a tool by the name that its server knows. The request does not say which app sent it.

        A server counts even if the caller may not use this tool of it. Otherwise a denied call would reach another
        server. It does not count if the caller may use nothing of it, because then its app cannot be open.
        """
        await self._pool.settled()
        named = self._catalog.find(TOOL, name)
        app_servers = self._catalog.app_tool_names.get(name, set())
        servers = app_servers | {named.server} if named else app_servers
        if not supports_apps(ctx.capabilities):  # The call may be a model's, and meant for any server.
            servers = servers | servers_by_tool_name(self._catalog.listings).get(name, set())
        if len(servers) > 1:
            servers = {server for server in servers if self.may_start(server, ctx.caller)}
        if len(servers) != 1:
            raise self._ambiguous(name, servers, ctx.caller, sees_public_names(request))
        [server] = servers
        tools = self._catalog.entries(TOOL, server=server)
        entry = next((tool for tool in tools if tool.upstream_name == name), None)  # An app knows of no rename.
        if entry is None or not is_visible_to("app", entry.definition):
            raise self.unknown(TOOL, name, ctx.caller, sees_public_names(request))
        return await self._resolve_after_start(TOOL, entry.id, request, ctx, call_next)

    def _ambiguous(self, name: str, servers: set[str], caller: Caller, public_names: bool) -> McpError:
        visible = self._catalog.entries(TOOL, self._visibility(caller))
        tools = [entry for entry in visible if entry.server in servers and entry.upstream_name == name]
        if len(tools) < 2:
            return self.unknown(TOOL, name, caller, public_names)
        # A server without a prefix lists the very name that is refused here.
        names = [tool.public_name if public_names and tool.public_name != name else tool.id for tool in tools]
        message = f"Several servers have a tool {name!r}, so the call was not sent. Call one of: {', '.join(names)}."
        return McpError(INVALID_PARAMS, message, outcome=Outcome.NOT_FOUND)

    async def _resolve_after_start(
        self, kind: Kind, name: str, request: Request, ctx: RequestContext, call_next: Handler
    ) -> JsonObject:
        if kind is TOOL and self._server_named_in(name) is None and self._catalog.find(kind, name) is None:
            await self._wait_for_first_listings(kind, name)
            if name in self._catalog.app_tool_names:  # Its server was still starting.
                return await self.resolve(request, ctx, call_next)
        try:
            request.target = await self.find(kind, name, ctx, sees_public_names(request))
        except Unavailable as error:
            id = self._without_alias(name)
            if kind is not TOOL or id not in self._tools_with_fallbacks:
                raise
            # A placeholder lets the call pass the checks and reach the tool's fallbacks.
            server, _, tool = id.partition(":")
            definition = {"name": tool, "inputSchema": {}}
            settings = self._catalog.servers[server]
            request.target = Entry(TOOL, server, id, definition, settings, unavailable_reason=error.message)
        return await call_next(request, ctx)

    async def find(self, kind: Kind, name: str, ctx: RequestContext, public_names: bool = False) -> Entry:
        """Return the entry as its server describes it now. A listing cached by an earlier run may be out of date."""
        cached = self._catalog.find(kind, name)
        server = cached.server if cached else (self._server_named_in(name) or self._only_unlisted_server())
        upstream = None if server is None else self._pool.servers.get(server)
        failure = None
        if server is None:
            await self._wait_for_first_listings(kind, name)
        elif upstream and not upstream.listing_is_fresh and self.may_start(server, ctx.caller):
            try:
                await upstream.check(ctx)
            except Unavailable as error:
                if self._pool.servers.get(server) is not upstream:  # A configuration change has replaced it.
                    return await self.find(kind, name, ctx, public_names)
                failure = error
        elif upstream:
            await self._pool.settled([server])

        entry = self._catalog.find(kind, name)
        if entry is None and kind is TEMPLATE:
            entry = self._catalog.find(RESOURCE, name)
        if entry is None:
            raise failure or self.unknown(kind, name, ctx.caller, public_names)
        return entry

    def may_start(self, server: str, caller: Caller) -> bool:
        """A caller may start a server, and see its errors, only if it might be allowed to use that server."""
        can_see = self._visibility(caller)
        settings = self._catalog.servers.get(server)
        if can_see is None or settings is None:
            return True
        known = [entry for kind in KINDS for entry in self._catalog.entries(kind, server=server)]
        if known:
            return any(can_see(entry) for entry in known)
        return can_see(Entry(PROMPT, server, f"{server}:*", {"name": "*"}, settings))

    def _without_alias(self, name: str) -> str:
        return self._catalog.aliases.get(name, name)

    def _server_named_in(self, name: str) -> str | None:
        name = self._without_alias(name)
        for server in self._pool.servers:
            if name.startswith((f"{server}:", wire_prefix(server))):
                return server
        return None

    def _only_unlisted_server(self) -> str | None:
        """With one server that has no prefix, every name is meant for it. If it cannot be listed, that is the error."""
        if len(self._pool.servers) != 1:
            return None
        [upstream] = self._pool.servers.values()
        return None if upstream.settings.prefix or upstream.listing else upstream.name

    async def _wait_for_first_listings(self, kind: Kind, name: str) -> None:
        """The name has no server prefix, so any server without a prefix that has not been listed yet might have it."""
        await self._pool.settled()
        unlisted = [
            upstream
            for upstream in self._pool.servers.values()
            if not upstream.settings.prefix and not upstream.listing_is_fresh
        ]
        if unlisted and self._catalog.find(kind, name) is None:
            await asyncio.gather(*(upstream.check() for upstream in unlisted), return_exceptions=True)

    def unknown(self, kind: Kind, name: str, caller: Caller, public_names: bool = False) -> McpError:
        """Return the error for a name that does not exist. It suggests only names that the caller may use."""
        can_see = self._visibility(caller)
        if kind is TOOL and can_see is None:
            reason = self._why_held_by_lock(name)
            if reason is not None:
                return McpError(INVALID_PARAMS, reason, outcome=Outcome.NOT_FOUND)
        # Each suggestion reads the whole catalog, so a flood of wrong names gets errors without suggestions.
        if _suggestion_budget.is_spent:
            return not_found(kind.noun, name)
        with _suggestion_budget:
            visible = self._catalog.entries(kind, can_see)
            return not_found(kind.noun, name, _names_to_suggest(kind, name, visible, public_names))

    def _why_held_by_lock(self, name: str) -> str | None:
        """Return why the lock file keeps this tool out of the catalog, if it does."""
        server = self._server_named_in(name)
        if server is None:
            return None
        held: dict[str, str] = self._catalog.listings.get(server, {}).get("held", {})
        for id, reason in held.items():
            tool = self._catalog.servers[server].name_of(id.partition(":")[2])
            if self._without_alias(name) in (f"{server}:{tool}", wire_name(wire_prefix(server), tool)):
                return reason
        return None


def _names_to_suggest(kind: Kind, name: str, visible: list[Entry], public_names: bool) -> list[str]:
    visible = [entry for entry in visible if entry.for_model]
    if kind is RESOURCE:
        # When several servers list the same URI, each one is served under a prefixed URI.
        prefixed = [entry.public_name for entry in visible if entry.upstream_name == name and entry.public_name != name]
        if prefixed:
            return prefixed
    use_public_names = public_names or "__" in name or "://" in name
    return [entry.public_name if use_public_names else entry.id for entry in visible]
