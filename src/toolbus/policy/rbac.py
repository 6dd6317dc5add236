"""Role-based access control: what each caller may see and use. Deny wins, and a role allows only what it names."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from urllib.parse import unquote

from toolbus.auth.tokens import ApiTokens
from toolbus.catalog.catalog import Catalog, VisibilityFilter
from toolbus.catalog.entry import Entry, entry_of
from toolbus.catalog.overrides import problems_for_caller
from toolbus.policy.patterns import Patterns, condition
from toolbus.policy.settings import Role, Selection
from toolbus.protocol.endpoint import BackChannel, Caller, Handler, Request, RequestContext
from toolbus.protocol.errors import McpError, ToolError, UsageError
from toolbus.protocol.json import JsonObject
from toolbus.protocol.messages import object_param
from toolbus.protocol.outcome import Outcome
from toolbus.protocol.revisions import LISTEN, PROMPTS_GET, RESOURCE, TEMPLATE, TOOLS_CALL, UPDATED
from toolbus.server.bounded_schema import BoundedSchema

_BUILT_IN = {"owner": Role(allow=("*",), approver=True), "client": Role(allow=("*",))}
_MAX_CACHED_VERDICTS = 200_000
_ROLE_KEYS = ("allow", "deny")

# One item for each role that allows an entry, with the schemas that the arguments must then fit. Empty means denied.
Verdict = tuple[tuple[BoundedSchema, ...], ...]
_DENIED: Verdict = ()
_UNCONDITIONAL: Verdict = ((),)


class MaskedDenial(McpError):
    """A denial that the caller gets as "not found", so that hidden names stay hidden. The audit log has "denied"."""


class _CompiledRole:
    def __init__(self, at: str, role: Role, aliases: Mapping[str, str], keys: tuple[str, str] = _ROLE_KEYS) -> None:
        """For error messages, `at` is its place in the configuration, and `keys` are its names for allow and deny."""
        self.role = role
        self.allow = Patterns(role.allow, aliases, f"{at}.{keys[0]}", grant=True)
        self.deny = Patterns(role.deny, aliases, f"{at}.{keys[1]}")
        self.when = [
            (Patterns([pattern], aliases, f"{at}.when"), condition(schema, f"{at}.when.{pattern}"))
            for pattern, schema in role.when.items()
        ]

    def grants(self, entry: Entry) -> bool:
        return entry in self.allow and (not self.role.read_only or entry.read_only)

    def denies(self, entry: Entry) -> bool:
        if entry in self.deny:
            return True
        return entry.kind in (RESOURCE, TEMPLATE) and bool(self.deny.fits(entry.upstream_name))


class _Permissions:
    """What one set of roles allows. The verdict on each entry is cached."""

    def __init__(self, roles: list[_CompiledRole], catalog: Catalog) -> None:
        self._roles = roles
        self._catalog = catalog
        self._verdicts: dict[Entry, Verdict] = {}
        everything = any("*" in each.role.allow and not (each.role.read_only or each.when) for each in roles)
        self.allows_everything = everything and not any(each.role.deny for each in roles)

    def verdict(self, entry: Entry) -> Verdict:
        verdict = self._verdicts.get(entry)
        if verdict is not None:
            return verdict
        verdict = self._by_name(entry)
        if entry.kind is TEMPLATE or not entry.listed:  # These depend on what else their server lists.
            return _DENIED if not verdict or self._may_reach_hidden(entry) else verdict
        if len(self._verdicts) >= _MAX_CACHED_VERDICTS:  # The cache also holds entries that the catalog has replaced.
            self._verdicts.clear()
        self._verdicts[entry] = verdict
        return verdict

    def _by_name(self, entry: Entry) -> Verdict:
        if any(role.denies(entry) for role in self._roles):
            return _DENIED
        granting = [role for role in self._roles if role.grants(entry)]
        conditions = tuple(tuple(schema for patterns, schema in role.when if entry in patterns) for role in granting)
        return _UNCONDITIONAL if () in conditions else conditions

    def _may_reach_hidden(self, entry: Entry) -> bool:
        """Return whether a template or an unlisted URI might lead to a resource that these roles may not read.

        Only the server knows which spellings of a URI are the same, so a shared prefix is enough to refuse it.
        """
        listed = [each for kind in (RESOURCE, TEMPLATE) for each in self._catalog.entries(kind, server=entry.server)]
        hidden = [_stem(each.upstream_name) for each in listed if not self._by_name(each)]
        denied = [_stem(uri) for role in self._roles for uri in self._uris(role.deny, entry.server)]
        stems = [_stem(each.upstream_name) for each in listed if each.kind is TEMPLATE and each.id == entry.id]
        allowed = [_stem(uri) for role in self._roles for uri in self._uris(role.allow, entry.server)]
        stem = max([*stems, *filter(entry.upstream_name.casefold().startswith, allowed)], key=len, default="")
        if any(each.startswith(stem) for each in hidden + denied) or stem.startswith(tuple(denied)):
            return True
        return bool(hidden or denied or allowed) and ".." in unquote(unquote(entry.upstream_name))

    def _uris(self, patterns: Patterns, server: str) -> list[str]:
        """Return the patterns that may be URIs of one server, without the server's name."""
        uris = []
        for pattern in patterns.ids:
            first, _, rest = pattern.partition(":")
            if first != server and first in self._catalog.servers:
                continue
            uri = rest if first == server or ("*" in first and not rest.startswith("/")) else pattern
            if "/" in uri or "." in uri or (":" in rest and uri == rest):
                uris.append(uri)
        return uris


def _stem(uri: str) -> str:
    """Return the part before the first wildcard or variable."""
    return uri.partition("*")[0].partition("{")[0].casefold()


class Authorizer:
    """Applies the roles. `unknown` returns the error for a request whose target does not exist."""

    def __init__(self, catalog: Catalog, tokens: ApiTokens, unknown: Callable[[Request, Caller], McpError]) -> None:
        self._catalog = catalog
        self._tokens = tokens
        self._unknown = unknown
        self.configure({}, {}, {})

    def configure(self, roles: Mapping[str, Role], views: Mapping[str, Selection], aliases: Mapping[str, str]) -> None:
        if "owner" in roles:
            raise UsageError("roles.owner: that name is reserved for the owner. Call the role something else.")
        all_roles = _BUILT_IN | dict(roles)
        compiled = {name: _CompiledRole(f"roles.{name}", role, aliases) for name, role in all_roles.items()}
        selections = {name: self._selected_by(name, view, aliases) for name, view in views.items()}

        @lru_cache(1024)
        def permissions_of(names: tuple[str, ...]) -> _Permissions:
            return _Permissions([compiled[name] for name in names if name in compiled], self._catalog)

        self.roles = all_roles
        self._permissions_of = permissions_of
        self._views = selections

    def _selected_by(self, name: str, view: Selection, aliases: Mapping[str, str]) -> _Permissions:
        """A view selects entries as a role does, so that a template cannot reach a resource that it excludes."""
        role = Role(allow=view.include, deny=view.exclude)
        return _Permissions([_CompiledRole(f"views.{name}", role, aliases, ("include", "exclude"))], self._catalog)

    def _is_in_view(self, entry: Entry, view: str) -> bool:
        """A view that has been removed from the configuration has nothing."""
        selection = self._views.get(view)
        return selection is not None and (selection.allows_everything or bool(selection.verdict(entry)))

    def _is_within_reach(self, entry: Entry, caller: Caller) -> bool:
        """An agent's list of tools and a view each narrow what the roles allow."""
        if caller.only is not None and entry.id not in caller.only:
            return False
        return caller.view is None or self._is_in_view(entry, caller.view)

    def roles_of(self, caller: Caller) -> list[Role]:
        """Return the caller's roles, without those that the configuration no longer has."""
        return [self.roles[name] for name in caller.roles if name in self.roles]

    def visibility(self, caller: Caller) -> VisibilityFilter | None:
        """Return the filter for the entries that a caller may see, or None if it may see all of them."""
        permissions = self._permissions_of(caller.roles)
        if caller.only is None and caller.view is None and permissions.allows_everything:
            return None
        return lambda entry: self._is_within_reach(entry, caller) and bool(permissions.verdict(entry))

    def authorize(self, request: Request, ctx: RequestContext, call_next: Handler) -> Awaitable[JsonObject]:
        """The middleware for the `authorize` slot."""
        caller = ctx.caller
        entry = entry_of(request)
        permissions = self._permissions_of(caller.roles)
        verdict = _UNCONDITIONAL if permissions.allows_everything else permissions.verdict(entry)
        if not verdict or not self._is_within_reach(entry, caller):
            error = self._unknown(request, caller)
            raise MaskedDenial(error.code, error.message, error.data, outcome=error.outcome)
        if verdict is not _UNCONDITIONAL and request.method in (TOOLS_CALL, PROMPTS_GET):
            arguments = object_param(request.params, "arguments")
            if not any(all(schema.accepts_at_once(arguments) for schema in schemas) for schemas in verdict):
                return self._check_conditions_in_full(verdict, arguments, request, ctx, call_next)
        if request.method == LISTEN:
            ctx = replace(ctx, channel=FilteredChannel(ctx.channel, partial(self._can_see_uri, caller)))
        if caller.only is not None:
            return self._check_run_token(request, ctx, call_next)
        return call_next(request, ctx)

    async def _check_conditions_in_full(
        self, verdict: Verdict, arguments: JsonObject, request: Request, ctx: RequestContext, call_next: Handler
    ) -> JsonObject:
        await _check_conditions(verdict, entry_of(request), arguments, ctx.caller)
        if ctx.caller.only is not None:
            return await self._check_run_token(request, ctx, call_next)
        return await call_next(request, ctx)

    async def _check_run_token(self, request: Request, ctx: RequestContext, call_next: Handler) -> JsonObject:
        """A run's calls carry no token, so check that the token which started the run is still valid."""
        await self._tokens.require(ctx.caller)
        return await call_next(request, ctx)

    def _can_see_uri(self, caller: Caller, uri: str) -> bool:
        can_see = self.visibility(caller)
        entry = self._catalog.find(RESOURCE, uri)
        return can_see is None or (entry is not None and can_see(entry))


class FilteredChannel(BackChannel):
    """Drops the updates of resources that the caller may not see.

    A server may report any part of what was subscribed to, and the roles may change during a subscription.
    """

    def __init__(self, channel: BackChannel, can_see: Callable[[str], bool]) -> None:
        self._channel = channel
        self._can_see = can_see

    def notify(self, method: str, params: JsonObject) -> None:
        if method != UPDATED or self._can_see(str(params.get("uri"))):
            self._channel.notify(method, params)


async def _check_conditions(verdict: Verdict, entry: Entry, arguments: JsonObject, caller: Caller) -> None:
    problems: list[str] = []
    for schemas in verdict:
        found = []
        for schema in schemas:
            found += await problems_for_caller(schema, arguments, entry.override, caller.name)
        if not found:
            return
        problems = problems or found
    raise ToolError(
        "\n- ".join([f"You may not use {entry.id} with these arguments:", *problems]), outcome=Outcome.DENIED
    )
