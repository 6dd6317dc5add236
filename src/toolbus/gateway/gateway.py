"""The gateway as an endpoint. Every use of a tool, prompt or resource goes through its one pipeline."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from functools import partial

from toolbus.catalog.catalog import Catalog, VisibilityFilter
from toolbus.catalog.entry import Entry
from toolbus.catalog.names import wire_name, wire_prefix
from toolbus.client.session import is_toolbus
from toolbus.gateway.masked_skills import MaskedSkills
from toolbus.gateway.middleware.convert import convert
from toolbus.gateway.middleware.fallback import Fallbacks, equivalents
from toolbus.gateway.middleware.idempotency import Idempotency
from toolbus.gateway.middleware.resolve import Resolver
from toolbus.gateway.middleware.validate import validate
from toolbus.gateway.pipeline import INNER_SLOTS, OUTER_SLOTS, Contribution, Pipeline, Slot
from toolbus.gateway.results.store import ResultStore
from toolbus.gateway.router import Router
from toolbus.gateway.scripts.runner import ScriptRunner
from toolbus.gateway.settings import GatewaySettings
from toolbus.gateway.skills import Skills
from toolbus.gateway.subscriptions import listen
from toolbus.policy.patterns import Patterns
from toolbus.protocol.apps import APP_SETTINGS, supports_apps
from toolbus.protocol.endpoint import Caller, Request, RequestContext
from toolbus.protocol.errors import DENIED, McpError, ToolError, no_such_method
from toolbus.protocol.extensions import APPS, SKILLS
from toolbus.protocol.json import JsonObject
from toolbus.protocol.messages import page
from toolbus.protocol.results import OUTCOME, error_result
from toolbus.protocol.revisions import (
    COMPLETE,
    DIRECTORY_READ,
    DISCOVER,
    LISTEN,
    LISTS,
    PROMPTS_GET,
    RESOURCES_READ,
    SKILL,
    SKILLS_GET,
    TOOL,
    TOOLS_CALL,
    Kind,
)
from toolbus.protocol.subscriptions import SubscriptionHub
from toolbus.store.database import Store
from toolbus.upstreams.pool import Pool
from toolbus.upstreams.settings import ServerSettings

_CALL_METHODS = frozenset({TOOLS_CALL, PROMPTS_GET, RESOURCES_READ, COMPLETE})
# Middleware in any other slot is given results that have been parsed whole.
_SLOTS_THAT_READ_NO_RESULT = {
    *(Slot.AUDIT, Slot.RESOLVE, Slot.OVERRIDE, Slot.CONVERT, Slot.AUTHORIZE, Slot.IDEMPOTENCY),
    *(Slot.RATE_LIMIT, Slot.VALIDATE, Slot.QUOTA, Slot.APPROVE, Slot.AUDIT_INTENT, Slot.LIST),
}
# Servers come and go, so the gateway declares every capability that any of them might have.
_CAPABILITIES = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "completions": {},
    "logging": {},
}


def _with_callers_name(message: str, request: Request) -> str:
    """Middleware names a tool by its id, but a model knows only the name that it used."""
    name = request.params.get("name")
    if request.target is None or not isinstance(name, str):
        return message
    return message.replace(request.target.id, name, 1)


class Gateway:
    """One endpoint for all the servers. Other packages use its methods, and do not touch the catalog or the pool."""

    def __init__(self, catalog: Catalog, pool: Pool, store: Store, listeners: SubscriptionHub) -> None:
        self._catalog = catalog
        self._pool = pool
        self._listeners = listeners
        self._idempotency = Idempotency(store)
        self.results = ResultStore(store)
        self.scripts = ScriptRunner()
        self._subscribed: Counter[str] = Counter()
        self.configure(GatewaySettings(), ())

    def configure(self, settings: GatewaySettings, contributions: Iterable[Contribution]) -> None:
        """Build the pipeline. This happens when the configuration changes, never during a call."""
        # The gateway's own middleware needs the plugins' hooks, so the contributions are merged once without it.
        plugins = Pipeline(contributions)
        resolver = Resolver(self._catalog, self._pool, plugins.visibility, equivalents(settings))
        fallbacks = Fallbacks(settings, plugins.rank_fallbacks, lambda request, ctx: from_resolve(request, ctx))
        built_in = Contribution(
            {
                Slot.RESOLVE: resolver.resolve,
                Slot.CONVERT: convert,
                Slot.IDEMPOTENCY: self._idempotency.once,
                Slot.VALIDATE: validate,
                Slot.FALLBACK: fallbacks if settings.fallbacks else None,
            },
            extensions={APPS: APP_SETTINGS, SKILLS: {"directoryRead": True}},
        )
        self.pipeline = Pipeline([built_in, *plugins.contributions])
        readers = (each for each in self.pipeline.contributions if not each.allows_relaying)
        filled = {slot for each in readers for slot, found in each.middleware.items() if found}
        self.reads_results = not filled <= _SLOTS_THAT_READ_NO_RESULT
        from_resolve = self.pipeline.chain(INNER_SLOTS, Router(self._pool, self._catalog).route)
        self._handle_call = self.pipeline.chain(OUTER_SLOTS, from_resolve)
        self._handle_list = self.pipeline.chain([Slot.LIST], self._list)
        self.resolver = resolver
        masked = MaskedSkills(self._catalog, self._pool, self.pipeline)
        self.skills = Skills(self._catalog, self._pool, resolver, plugins.visibility, self._handle_call, masked)
        self._page_size = settings.page_size
        self.scripts.settings = settings.scripts

    async def handle(self, request: Request, ctx: RequestContext) -> JsonObject:
        if request.method not in _CALL_METHODS:
            return await self._list_or_discover(request, ctx)
        try:
            return await self._handle_call(request, ctx)
        except ToolError as error:
            if request.method != TOOLS_CALL:
                raise McpError(DENIED, str(error), outcome=error.outcome) from None
            return error_result(_with_callers_name(str(error), request)) | {"_meta": {OUTCOME: error.outcome}}

    async def call(
        self, name: str, arguments: JsonObject, ctx: RequestContext, meta: JsonObject | None = None
    ) -> JsonObject:
        """Call a tool through the whole pipeline."""
        params: JsonObject = {"name": name, "arguments": arguments}
        if meta:
            params["_meta"] = meta
        return await self.handle(Request(TOOLS_CALL, params), ctx)

    async def find(self, kind: Kind, name: str, ctx: RequestContext) -> Entry:
        """Return an entry as its server describes it now. This may start the server.

        An entry that the caller may not see raises the same `McpError` as one that does not exist.
        """
        entry = await self.resolver.find(kind, name, ctx)
        if not self.is_visible(entry, ctx.caller):
            raise self.not_found(kind, name, ctx.caller)
        return entry

    def lookup(self, kind: Kind, name: str) -> Entry | None:
        """Return an entry as it was last listed. This starts no server, and does not check who may see it."""
        return self._catalog.find(kind, name)

    def is_only_for_apps(self, name: str) -> bool:
        """Return whether this is the name of an app-only tool, or a bare name that only an app would use."""
        entry = self._catalog.find(TOOL, name)
        return not entry.for_model if entry else name in self._catalog.app_tool_names

    def not_found(self, kind: Kind, name: str, caller: Caller, public_names: bool = False) -> McpError:
        """Return the error for a name that does not exist, or that the caller may not see."""
        return self.resolver.unknown(kind, name, caller, public_names)

    async def wait_for_listings(self) -> None:
        """Wait for the servers that are still starting, so that `visible` includes their entries."""
        await self._pool.settled()

    def may_start(self, server: str, caller: Caller) -> bool:
        """Whether the caller might be allowed to use this server, even if its lists are not known yet."""
        return self.resolver.may_start(server, caller)

    def healthy_servers(self) -> set[str]:
        return {name for name, upstream in self._pool.servers.items() if upstream.healthy}

    def server_settings(self, server: str) -> ServerSettings | None:
        return self._catalog.servers.get(server)

    def visibility(self, caller: Caller) -> VisibilityFilter | None:
        """Return the filter for the entries that a caller may see, or None if it may see all of them."""
        return self.pipeline.visibility(caller)

    def is_visible(self, entry: Entry, caller: Caller) -> bool:
        can_see = self.visibility(caller)
        return can_see is None or can_see(entry)

    def visible(self, kind: Kind, caller: Caller, server: str | None = None, tag: str | None = None) -> list[Entry]:
        """Return the entries to offer to a caller's model. This does not wait for servers that are still starting."""
        entries = self._catalog.entries(kind, self.visibility(caller), server, tag)
        return [entry for entry in entries if entry.for_model and not entry.implied]

    async def search(
        self,
        query: str,
        caller: Caller,
        limit: int = 10,
        *,
        among: Container[str] | None = None,
        boost: Mapping[str, float] | None = None,
    ) -> list[tuple[Entry, float]]:
        """Return the visible tools that best match a query, with their scores. `among` limits them to some ids."""
        can_see = self.visibility(caller)
        if among is None:
            return await self._catalog.search(query, limit, can_see, boost)

        def is_candidate(entry: Entry) -> bool:
            return entry.id in among and (can_see is None or can_see(entry))

        return await self._catalog.search(query, limit, is_candidate, boost)

    async def drain(self, seconds: float) -> None:
        """Wait for calls with an idempotency key whose callers have left, so that their replies are stored."""
        await self._idempotency.drain(seconds)

    async def _list_or_discover(self, request: Request, ctx: RequestContext) -> JsonObject:
        if request.method in LISTS:
            return await self._handle_list(request, ctx)
        if request.method == LISTEN:
            return await listen(request, ctx, self._listeners, self._handle_call, self._subscribed)
        if request.method in (SKILL.method, SKILLS_GET, DIRECTORY_READ):
            return await self._handle_skills(request, ctx)
        if request.method == DISCOVER:
            capabilities = _CAPABILITIES | {"extensions": self.pipeline.extensions}
            return {"capabilities": capabilities, **self._instructions(ctx)}
        raise no_such_method(request.method)

    async def _handle_skills(self, request: Request, ctx: RequestContext) -> JsonObject:
        try:
            if request.method == SKILLS_GET:
                return await self.skills.get(request, ctx)
            if request.method == DIRECTORY_READ:
                return await self.skills.read_directory(request, ctx)
        except ToolError as error:
            raise McpError(DENIED, str(error), outcome=error.outcome) from None
        skills = await self.skills.visible(ctx)
        definitions = [self.pipeline.render_skill(skill, ctx) for skill in skills]
        return page(SKILL.field, definitions, request.params, self._page_size)

    def _render(self, entry: Entry, ctx: RequestContext) -> JsonObject:
        definition = self.pipeline.render_entry(entry, ctx)
        if entry.kind is TOOL and self.resolver.is_contested(entry, entry.public_name, ctx):
            return definition | {"name": wire_name(wire_prefix(entry.server), entry.name)}
        return definition

    async def list_among(self, among: Patterns, request: Request, ctx: RequestContext) -> JsonObject:
        """Answer a list request with only some of the entries that the caller may see."""
        return await self.pipeline.chain([Slot.LIST], partial(self._list, among=among))(request, ctx)

    async def _list(self, request: Request, ctx: RequestContext, among: Patterns | None = None) -> JsonObject:
        kind = LISTS[request.method]
        await self._pool.settled()
        if kind is TOOL and supports_apps(ctx.capabilities):  # Such a client keeps app-only tools from its model.
            entries = self._catalog.entries(kind, self.visibility(ctx.caller))
        else:
            entries = self.visible(kind, ctx.caller)
        if among is not None:  # An app calls its app-only tools by itself, so they stay.
            entries = [entry for entry in entries if entry in among or not entry.for_model]
        result = page(kind.field, entries, request.params, self._page_size)
        definitions = [self._render(entry, ctx) for entry in result[kind.field]]
        return result | {kind.field: definitions}

    def _instructions(self, ctx: RequestContext) -> JsonObject:
        """Join the instructions of the servers that have a tool which the caller may see."""
        sections = []
        for server, listing in self._catalog.listings.items():
            text = listing.get("instructions")
            if not isinstance(text, str) or not text:
                continue
            # Gateways that list each other would repeat each other's instructions without end.
            if is_toolbus(ctx.client) and is_toolbus(listing.get("serverInfo")):
                continue
            if self.visible(TOOL, ctx.caller, server):
                sections.append(f"## {server}\n{text}")
        return {"instructions": "\n\n".join(sections)} if sections else {}
