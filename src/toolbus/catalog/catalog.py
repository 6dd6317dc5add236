"""The catalog: everything that every server lists, found in constant time and listed in a stable order."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from toolbus.catalog.apps import has_app, servers_by_tool_name
from toolbus.catalog.entry import Entry
from toolbus.catalog.entry_search import EntrySearch
from toolbus.catalog.implied import usable_skills, with_implied
from toolbus.catalog.names import prefixed_uri, unprefixed_uri, wire_name, wire_prefix
from toolbus.catalog.normalize import definitions, entries, without_displaced
from toolbus.protocol.apps import APP_SCHEME
from toolbus.protocol.extensions import SKILLS, extension_settings
from toolbus.protocol.json import JsonObject
from toolbus.protocol.revisions import KINDS, RESOURCE, SKILL, TEMPLATE, TOOL, Kind
from toolbus.protocol.skills import SKILL_SCHEME
from toolbus.upstreams.settings import ServerSettings

VisibilityFilter = Callable[[Entry], bool]  # Whether one caller may know of an entry.
_SHORT_LIST = 3  # Longer listings are read in a thread, because one item may take up to 25 ms to read.


class _ParsedList(NamedTuple):
    entries: list[Entry]
    problems: list[str]  # Why some items were left out.


_Lists = dict[Kind, _ParsedList]


class _Search(NamedTuple):
    sources: list["KindIndex"]  # What it is built from.
    entries: EntrySearch


class KindIndex:
    """All the entries of one kind, at one moment."""

    def __init__(self, kind: Kind, entries: list[Entry], aliases: Mapping[str, str]) -> None:
        self.kind = kind
        self.entries = entries
        self.by_name: dict[str, Entry] = {}  # By public name, id or alias.
        self.claims: dict[str, list[Entry]] = {}  # By the URI that their servers know.
        if kind in (RESOURCE, TEMPLATE):
            self._name_by_uri()
        else:
            self._name_by_prefix()
        self.by_name |= {entry.id: entry for entry in entries}
        self._add_aliases(aliases)

    def _add_aliases(self, aliases: Mapping[str, str]) -> None:
        declared = [(alias, entry) for entry in self.entries for alias in entry.declared("aliases") if ":" not in alias]
        claims = Counter(alias for alias, _ in declared)
        # A server cannot take over a name by declaring it: ids and the configured aliases come first.
        named = {alias: entry for alias, entry in declared if claims[alias] == 1}
        named |= {f"{entry.server}:{alias}": entry for alias, entry in declared}
        named = {alias: entry for alias, entry in named.items() if alias not in aliases}
        known = named | self.by_name
        self.by_name = known | {alias: known[id] for alias, id in aliases.items() if id in known and alias not in known}

    def _name_by_prefix(self) -> None:
        for entry in sorted(self.entries, key=lambda entry: not entry.settings.prefix):
            prefix = wire_prefix(entry.server)
            public_name = wire_name(prefix if entry.settings.prefix else "", entry.name)
            name = entry.name
            while public_name in self.by_name:
                public_name = wire_name(prefix, name)
                name += "."  # If that is taken too, a different input gives a different digest.
            entry.public_name = public_name
            self.by_name[public_name] = entry
        for entry in self.entries:
            if not entry.settings.prefix:  # A client gets this name if an app uses the bare one.
                self.by_name.setdefault(wire_name(wire_prefix(entry.server), entry.name), entry)

    def _name_by_uri(self) -> None:
        for entry in self.entries:
            self.claims.setdefault(entry.upstream_name, []).append(entry)
        shared = {uri for uri, claimants in self.claims.items() if len(claimants) > 1}
        added = shared
        while added:  # A server cannot take over another's resource by listing its prefixed URI.
            prefixed = {prefixed_uri(entry.server, uri) for uri in added for entry in self.claims[uri]}
            added = (prefixed & self.claims.keys()) - shared
            shared = shared | added
        for entry in self.entries:
            uri = entry.upstream_name
            entry.public_name = prefixed_uri(entry.server, uri) if uri in shared else uri
            self.by_name[entry.public_name] = entry


def _parse_listing(server: str, settings: ServerSettings | None, listing: JsonObject) -> _Lists:
    lists: _Lists = {}
    for kind in KINDS:
        usable, problems = definitions(kind, listing.get(kind.field, []))
        if kind is TOOL and settings and settings.overrides:
            usable, displaced = without_displaced(settings, usable)
            problems += displaced
        lists[kind] = _ParsedList(entries(server, settings, kind, usable) if settings else [], problems)
    if settings:
        skills, problems = usable_skills(listing.get(SKILL.field, []))
        listed = lists[RESOURCE]
        resources = with_implied(
            server,
            settings,
            listed.entries,
            tools=lists[TOOL].entries,
            templates=lists[TEMPLATE].entries,
            skills=skills,
        )
        lists[RESOURCE] = _ParsedList(resources, listed.problems + problems)
        for kind in (RESOURCE, TEMPLATE):
            served = [entry for entry in lists[kind].entries if settings.serves_resource(entry.upstream_name)]
            lists[kind] = _ParsedList(served, lists[kind].problems)
    return lists


def _differ(old: Entry, new: Entry) -> bool:
    keys = ("definition", "original", "settings", "implied", "group_names")
    return any(getattr(old, key) != getattr(new, key) for key in keys)


class Catalog:
    def __init__(self, on_change: Callable[[Kind], object], cache: Path | None = None) -> None:
        self._on_change = on_change
        self._cache = cache
        self.servers: dict[str, ServerSettings] = {}
        self.listings: dict[str, JsonObject] = {}
        self.problems: dict[str, list[str]] = {}  # By server: what it lists that cannot be served.
        self.uri_conflicts: set[str] = set()  # Servers with a URI or template that another server lists too.
        self.app_tool_names: dict[str, set[str]] = {}  # By bare name: the servers with an app that have it.
        self._app_servers: set[str] = set()
        self.aliases: Mapping[str, str] = {}
        self._entries: dict[Kind, dict[str, list[Entry]]] = {kind: {} for kind in KINDS}
        self._newest: dict[str, JsonObject] = {}  # By server: the listing that is being read.
        self._indexes: dict[str, KindIndex] = {}
        self._searches: dict[tuple[str, ...], _Search] = {}  # By the kinds that each covers.

    def configure(self, servers: dict[str, ServerSettings], aliases: Mapping[str, str]) -> None:
        """Set which servers there are, in their order. Their listings are set by `update`."""
        self.servers = servers
        self.aliases = aliases
        for server in self.listings.keys() - servers.keys():
            self.update(server, {})
            del self.listings[server]
            del self.problems[server]
        self._indexes.clear()

    async def admit(self, server: str, listing: JsonObject) -> None:
        """Like `update`, but long lists are read in a thread. A newer listing of the same server replaces this one."""
        settings = self.servers[server]
        self._newest[server] = listing
        read = partial(_parse_listing, server, settings, listing)
        is_short = sum(len(listing.get(kind.field, [])) for kind in KINDS) <= _SHORT_LIST
        lists = read() if is_short else await asyncio.to_thread(read)
        if self._newest.get(server) is not listing or server not in self.servers:
            return
        if self.servers[server] != settings:
            await self.admit(server, listing)
        else:
            self._replace(server, listing, lists)

    def update(self, server: str, listing: JsonObject) -> None:
        self._replace(server, listing, _parse_listing(server, self.servers.get(server), listing))

    def _replace(self, server: str, listing: JsonObject, lists: _Lists) -> None:
        self._newest.pop(server, None)
        self.listings[server] = listing
        self.problems[server] = []
        for kind, by_server in self._entries.items():
            new = lists[kind].entries
            self.problems[server] += lists[kind].problems
            old = by_server.get(server, [])
            if len(old) != len(new) or any(map(_differ, old, new)):
                by_server[server] = new
                self._indexes.pop(kind.field, None)
                if kind in (RESOURCE, TEMPLATE):
                    addressed = (entry for each in (RESOURCE, TEMPLATE) for entry in self.index(each).entries)
                    self.uri_conflicts = {
                        entry.server for entry in addressed if entry.public_name != entry.upstream_name
                    }
                self._on_change(kind)
        self._update_apps(server)

    def _update_apps(self, changed: str) -> None:
        """One server's change can give another server's view a prefix, and that server's tools must follow."""
        self._app_servers.discard(changed)
        if has_app(self.entries(TOOL, server=changed), self.entries(RESOURCE, server=changed)):
            self._app_servers.add(changed)
        self.app_tool_names = servers_by_tool_name({server: self.listings[server] for server in self._app_servers})
        has_moved = False
        for server in self._app_servers:
            for tool in self.entries(TOOL, server=server):
                views = {uri: self.public_uri(server, uri) for uri in tool.views}
                has_moved = has_moved or views != tool.views
                tool.views = views
        if has_moved:
            self._on_change(TOOL)

    def public_uri(self, server: str, uri: str) -> str:
        """Return the URI under which callers reach one server's resource, whether it is listed or not."""
        entry = self.find(RESOURCE, uri)
        if entry is not None and entry.server == server and entry.upstream_name == uri:
            return uri
        return prefixed_uri(server, uri)

    def index(self, kind: Kind) -> KindIndex:
        """Return the index of one kind. It is built again after each change, when it is first needed."""
        index = self._indexes.get(kind.field)
        if index is None:
            ordered = [entry for server in self.servers for entry in self._entries[kind].get(server, ())]
            index = KindIndex(kind, ordered, self.aliases)
            self._indexes[kind.field] = index
        return index

    def find(self, kind: Kind, name: str) -> Entry | None:
        """Return the entry with this id, public name, URI or alias."""
        entry = self.index(kind).by_name.get(name)
        if entry is None and kind is RESOURCE:
            return self._by_uri(name)
        return entry

    def entries(
        self, kind: Kind, can_see: VisibilityFilter | None = None, server: str | None = None, tag: str | None = None
    ) -> list[Entry]:
        found: Iterable[Entry] = self.index(kind).entries
        if server is not None:
            found = self._entries[kind].get(server, ())
        if tag is not None:
            found = (entry for entry in found if tag in entry.tags or tag in entry.declared("tags"))
        return list(filter(can_see, found))

    def _by_uri(self, uri: str) -> Entry | None:
        """Find a resource that is not listed under this URI: a template's, or one that a tool's result linked to."""
        servers = [
            name
            for name, listing in self.listings.items()
            if "resources" in (listing.get("capabilities") or {}) or self._entries[RESOURCE].get(name)
        ]
        bare = uri
        for server in servers:
            unprefixed = unprefixed_uri(server, uri)
            if unprefixed is not None:
                servers = [server]
                bare = unprefixed
                break
        listed = [each for each in self.index(RESOURCE).claims.get(bare, ()) if each.server in servers]
        if listed:
            return listed[0] if len(listed) == 1 else None

        templates = [each for server in servers for each in self.entries(TEMPLATE, server=server)]
        matching = [each for each in templates if each.template.match(bare) is not None]
        if matching:
            servers = list({each.server for each in matching})
        elif len(servers) > 1:
            servers = self._likely_servers(bare, [*self.entries(RESOURCE), *templates])
        if len(servers) != 1:
            return None
        [server] = servers
        if not self.servers[server].serves_resource(bare):
            return None
        id = matching[0].id if matching else f"{server}:{bare}"
        return Entry(RESOURCE, server, id, {"uri": bare}, self.servers[server], uri, listed=False)

    def _likely_servers(self, uri: str, known: list[Entry]) -> list[str]:
        """Return the servers that have URIs like this one. Views and skills share a scheme, so the host decides."""
        start = f"{uri.partition(':')[0]}:"
        if uri.startswith((APP_SCHEME, SKILL_SCHEME)):
            start = "/".join(uri.split("/")[:3]) + "/"
        servers = {entry.server for entry in known if entry.upstream_name.startswith(start)}
        if not servers and uri.startswith(SKILL_SCHEME):  # A server need not list its skills.
            return [
                server
                for server, listing in self.listings.items()
                if extension_settings(listing.get("capabilities"), SKILLS) is not None
            ]
        return list(servers)

    async def search(
        self,
        query: str,
        n: int = 10,
        can_see: VisibilityFilter | None = None,
        boost: Mapping[str, float] | None = None,
        kinds: tuple[Kind, ...] = (TOOL,),
    ) -> list[tuple[Entry, float]]:
        """Return the entries of these kinds that best match a query, among those that a caller may see."""
        sources = [index for index in map(self.index, kinds) if index.entries]
        key = tuple(index.kind.field for index in sources)
        search = self._searches.get(key)
        if search is None or search.sources != sources:
            entries = [entry for index in sources for entry in index.entries]
            search = self._searches[key] = _Search(sources, EntrySearch(entries, self._cache))
        return await search.entries.find(query, n, can_see, boost)
