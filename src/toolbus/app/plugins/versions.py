"""Tool versions: every list is compared with the last before it enters the catalog, and with toolbus.lock."""

import asyncio
import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Annotated

from toolbus.app.http_server import HttpServer
from toolbus.app.live_config import LiveConfig
from toolbus.app.operations import Constraint, operation
from toolbus.app.plugin import Plugin
from toolbus.app.plugins.agents import AgentsPlugin
from toolbus.app.server_set import ServerSet
from toolbus.catalog.catalog import Catalog
from toolbus.catalog.versions.diff import Change, Tools, changes, doubted
from toolbus.catalog.versions.history import Definitions, History
from toolbus.catalog.versions.lock import Lock, by_name
from toolbus.config import load
from toolbus.config.settings import Config
from toolbus.gateway.gateway import Gateway
from toolbus.protocol.endpoint import RequestContext
from toolbus.protocol.errors import McpError, Unavailable, UsageError, not_found
from toolbus.protocol.json import JsonObject, canonical, encode
from toolbus.protocol.revisions import TOOL
from toolbus.store.database import Store, StoreError
from toolbus.text.locking import exclusively
from toolbus.upstreams.pool import Pool

log = logging.getLogger("toolbus.catalog")
_POLL_INTERVAL = 5.0  # Seconds between checks of what other processes have accepted.
_MOST_NOTED = 20


class VersionsPlugin(Plugin):
    def __init__(
        self,
        config: LiveConfig,
        store: Store,
        catalog: Catalog,
        pool: Pool,
        gateway: Gateway,
        servers: ServerSet,
        agents: AgentsPlugin,
    ) -> None:
        self._config = config
        self._store = store
        self._catalog = catalog
        self._pool = pool
        self._gateway = gateway
        self._servers = servers
        self._agents = agents
        self._lock = Lock()
        self._unlocked: dict[str, list[Change]] = {}  # For each locked server, how it differs from the lock.
        self._listed: dict[str, Tools] = {}  # For each locked server, the tools that were compared with the lock.
        self._reviewing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def open(self) -> None:
        self._history = History(self._store)
        self.standings = await self._history.standings()

    @property
    def _file(self) -> Path | None:
        return self._config.current.lock_file

    def _watched(self, server: str) -> bool:
        """Whether the server's tools are versioned."""
        settings = self._catalog.servers.get(server)
        return settings is not None and not settings.provider.is_builtin

    def _serves(self, server: str, tool: str) -> bool:
        """A server that is gone may still be in the lock."""
        settings = self._catalog.servers.get(server)
        return settings is None or settings.serves(tool)

    def _id(self, server: str, tool: str) -> str:
        """The lock and the history keep the server's own names. Users know a renamed tool by its new id."""
        settings = self._catalog.servers.get(server)
        return f"{server}:{settings.name_of(tool) if settings else tool}"

    async def configure(self, config: Config) -> None:
        self._lock = Lock.read(self._file)

    async def filter_listing(self, server: str, listing: JsonObject) -> JsonObject:
        if not self._watched(server):
            return listing
        async with self._reviewing[server]:  # Without the lock, an older list could overtake a newer one.
            listed = listing.get(TOOL.field, [])
            waiting = await self._record(server, listed)
            # For each tool, the new hints that nobody has accepted yet.
            claims = {each["tool"]: each["claims"] for each in waiting or () if each["claims"]}
            store_answered = waiting is not None
            if store_answered and not claims and not self._lock.covers(server):
                return listing
            live = await asyncio.to_thread(by_name, listed)
            # The catalog drops these too, and reports them.
            unusable = await asyncio.to_thread(_unusable, listed) if len(live) < len(listed) else []
            if self._lock.covers(server):
                tools, differences = await asyncio.to_thread(self._lock.admit, server, live)
                self._unlocked[server] = differences
                self._listed[server] = live
                return listing | {TOOL.field: tools + unusable, "held": _held(server, live, tools)}
            if not store_answered:
                return listing | {TOOL.field: [*map(doubted, live.values()), *unusable]}
            for name, hints in claims.items():
                live[name] = doubted(live[name], hints)
            return listing | {TOOL.field: [*live.values(), *unusable]}

    async def _record(self, server: str, listed: list[JsonObject]) -> list[Change] | None:
        """The changes that wait to be accepted, or None if the store cannot say."""
        digest = hashlib.sha256(encode(listed)).hexdigest()
        if server not in self.standings or self.standings[server].digest != digest:
            try:
                live = await asyncio.to_thread(by_name, listed)
                self.standings[server] = await self._history.record(server, digest, live)
            except StoreError as error:
                log.warning("no hint of the server %r is trusted for now: %s", server, error.message)
                self.standings.pop(server, None)
                return None
        return self.standings[server].waiting

    async def _readmit(self, servers: Iterable[str]) -> None:
        for server in list(servers):
            upstream = self._pool.servers.get(server)
            if upstream and upstream.listing is not None:
                await self._servers.admit(server, dict(upstream.listing))

    async def serve(self, http: HttpServer) -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL)
            await self._readmit(name for name in self._watched_servers() if name not in self.standings)
            if any(standing.waiting for standing in self.standings.values()):
                with suppress(StoreError):
                    await self._adopt_what_others_accepted()

    async def _adopt_what_others_accepted(self) -> None:
        """Another process may have accepted changes to the same list of tools."""
        stored = await self._history.standings()
        for server, theirs in stored.items():
            ours = self.standings.get(server)
            if ours and ours.digest == theirs.digest and ours != theirs:
                self.standings[server] = theirs
                await self._readmit([server])

    def _watched_servers(self) -> list[str]:
        return list(filter(self._watched, self._pool.servers))

    def _described(self, found: dict[str, list[Change]]) -> list[JsonObject]:
        """Each change with its tool's id, and the aliases and agents that it breaks."""
        users = {f"alias {alias}": {id} for alias, id in self._config.settings.aliases.items()}
        users |= {f"agent {agent}": ids for agent, ids in self._agents.tools_by_agent().items()}
        patterns = {user: [id for id in ids if "*" in id] for user, ids in users.items()}

        def uses(user: str, id: str) -> bool:
            return id in users[user] or any(fnmatchcase(id, pattern) for pattern in patterns[user])

        described = []
        for server, server_changes in found.items():
            for change in server_changes:
                if not self._serves(server, change["tool"]):
                    continue
                id = self._id(server, change["tool"])
                is_breaking = change["grade"] == "breaking"
                breaks = [user for user in users if uses(user, id)] if is_breaking else []
                described.append({"id": id, "server": server, **change, "breaks": breaks})
        return described

    def _waiting(self) -> list[JsonObject]:
        """What needs a person's approval: from `toolbus lock` if it is `locked`, or else from `toolbus versions`."""
        found = {}
        for server in self._watched_servers():
            if self._lock.covers(server):
                found[server] = [each for each in self._unlocked.get(server, ()) if each["grade"] != "compatible"]
            elif standing := self.standings.get(server):
                found[server] = standing.waiting
        described = self._described(found) if any(found.values()) else []
        return [each | {"locked": self._lock.covers(each["server"])} for each in described]

    async def _with_definitions(self, waiting: list[JsonObject]) -> list[JsonObject]:
        """Add each tool's definition `before` and `after`, whether callers get it now, and a fingerprint of both."""
        definitions = {}
        for server in {each["server"] for each in waiting}:
            if self._lock.covers(server):
                definitions[server] = Definitions(self._lock.servers.get(server, {}), self._listed[server])
            else:
                definitions[server] = await self._history.definitions(server)
        return await asyncio.to_thread(lambda: [_in_detail(each, definitions[each["server"]]) for each in waiting])

    async def status(self) -> JsonObject:
        waiting = self._waiting()
        notes = [_note(each) for each in waiting[:_MOST_NOTED]]
        if len(waiting) > _MOST_NOTED:
            notes.append(f"{len(waiting) - _MOST_NOTED} more tools have changed. See `toolbus versions`.")
        return {"changes": waiting, "change_notes": notes, "notes": notes}

    @operation("versions", needs="anyone")
    async def versions(
        self, ctx: RequestContext, tool: str | None = None, n: Annotated[int, Constraint(ge=1, le=10_000)] = 100
    ) -> JsonObject:
        """The changes `waiting` to be accepted, and the `history`, newest first. `tool` is an id or a server.

        Each has the definitions `before` and `after`. One that waits is `live` if callers get it already.
        """
        await self._pool.settled()
        can_see = self._gateway.visibility(ctx.caller)
        visible = {(entry.server, entry.upstream_name) for entry in self._catalog.entries(TOOL, can_see)}

        def chosen(server: str, name: str) -> bool:
            return tool in (None, server, self._id(server, name))

        def wanted(server: str, name: str) -> bool:
            return chosen(server, name) and (can_see is None or (server, name) in visible)

        history = await self._history.recent(self._watched_servers(), wanted, n)
        waiting = [each for each in self._waiting() if wanted(each["server"], each["tool"])]
        waiting = await self._with_definitions(waiting)
        if tool and not (history or waiting or any(chosen(*each) for each in visible)):
            raise not_found("tool", tool, (self._id(*each) for each in visible))
        return {
            "waiting": waiting if can_see is None else [each | {"breaks": []} for each in waiting],
            "history": [{"id": self._id(each["server"], each["tool"]), **each} for each in history],
        }

    @operation("accept_versions", needs="owner")
    async def accept_versions(
        self, ctx: RequestContext, tool: str | None = None, shown: str | None = None
    ) -> list[JsonObject]:
        """Accept the waiting changes of a tool, a server or all, and return them. Locked ones are left to `lock`.

        With a change's `shown`, accept only that change, even if it is locked. It is refused if the tool has changed
        again.
        """
        await self._pool.settled()
        # Taken first, so that a list which arrives from now on is not accepted unseen.
        digests = {server: standing.digest for server, standing in self.standings.items()}
        waiting = (await self.versions(ctx, tool, 1))["waiting"]
        if shown:
            return [await self._accept_shown(waiting, shown, digests)]
        accepted = [each for each in waiting if not each["locked"]]
        if waiting and not accepted:
            raise UsageError("These tools are in toolbus.lock. Accept their changes with `toolbus lock`.")
        for server in dict.fromkeys(each["server"] for each in accepted):
            names = {each["tool"] for each in accepted if each["server"] == server}
            await self._accept_unless_changed(server, names, digests.get(server))
        return accepted

    async def _accept_shown(self, waiting: list[JsonObject], shown: str, digests: dict[str, str]) -> JsonObject:
        change = next((each for each in waiting if each["shown"] == shown), None)
        if change is None and not waiting:
            raise UsageError("That change no longer waits. Someone has accepted it, or the server has taken it back.")
        if change is None:
            now = " ".join(f"{each['id']}: {_differences(each)}." for each in waiting[:_MOST_NOTED])
            raise UsageError(f"Nothing was accepted: the tool has changed again since it was shown. Now: {now}")
        server = change["server"]
        if change["locked"] and self._file:
            locking = partial(Lock.with_tool, server=server, name=change["tool"], definition=change["after"])
            self._lock = await asyncio.to_thread(Lock.update, self._file, locking)
            await self._accept(server, lambda name: name == change["tool"])
            await self._readmit([server])
        else:
            await self._accept_unless_changed(server, {change["tool"]}, digests.get(server))
        return change

    async def _accept_unless_changed(self, server: str, tools: set[str], digest: str | None) -> None:
        """`digest` is that of the tool list in which the changes were seen."""
        async with self._reviewing[server]:
            standing = await self._history.accept(server, digest or "", lambda name: name in tools)
            if standing.digest != digest:
                raise UsageError(f"The tools of {server} have just changed again. Review them with `toolbus versions`.")
            self.standings[server] = standing
        await self._readmit([server])

    async def _accept(self, server: str, wanted: Callable[[str], bool]) -> None:
        async with self._reviewing[server]:
            standing = self.standings.get(server)
            if standing and standing.waiting:
                self.standings[server] = await self._history.accept(server, standing.digest, wanted)

    async def _live(self, server: str) -> Tools:
        """Ask now: a server may have changed without saying so."""
        upstream = self._pool.servers[server]
        await self._pool.recheck(server, timeout=None)
        live = by_name((upstream.listing or {}).get("tools", []))
        return {name: tool for name, tool in live.items() if self._serves(server, name)}

    @operation("lock", needs="owner")
    async def lock(self, ctx: RequestContext, check: bool = False, server: str | None = None) -> JsonObject:
        """Compare the live tools with toolbus.lock and, unless `check`, accept them. `server` names just one."""
        file = self._file
        if file is None:
            raise UsageError("toolbus.lock lives beside a configuration file, and there is none. Run `toolbus init`.")
        if check and not file.exists():
            raise UsageError(f"There is no {file} to compare with. Write it with `toolbus lock`.")
        if server is not None and not self._watched(server):
            raise not_found("server to lock", server, self._watched_servers())
        lock = Lock.read(file)
        names = [server] if server else [name for name in self._watched_servers() if not check or lock.covers(name)]
        live: dict[str, Tools] = {}
        failures: dict[str, str] = {}

        async def ask(name: str) -> None:
            try:
                live[name] = await self._live(name)
            except McpError as error:
                failures[name] = error.message

        await asyncio.gather(*map(ask, names))
        lock = Lock.read(file)  # Starting the servers took time.
        gone = [] if server else [name for name in lock.servers if name not in names]
        path = self._config.current.path
        if gone and not check and path:
            present = await asyncio.to_thread(_servers_in, path)
            gone = [name for name in gone if name not in present]
        compared = (name for name in [*names, *gone] if name not in failures)
        found = self._described({name: changes(lock.servers.get(name, {}), live.get(name, {})) for name in compared})
        if not check:
            await self._save(file, gone, live, complete=server is None)
            for name in live:
                await self._accept(name, lambda _: True)
        breaks_the_lock = check and any(each["grade"] != "compatible" for each in found)
        ok = not failures and not breaks_the_lock
        count = sum(len(tools) for tools in live.values())
        return {"ok": ok, "file": str(file), "tools": count, "changes": found, "failures": failures}

    async def _save(self, file: Path, gone: list[str], live: dict[str, Tools], complete: bool = False) -> None:
        def change(lock: Lock) -> Lock:
            kept = {name: tools for name, tools in lock.servers.items() if name not in gone}
            return Lock(kept | live, lock.complete or complete)

        self._lock = await asyncio.to_thread(Lock.update, file, change)
        await self._readmit(self._watched_servers())

    async def lock_server(self, server: str) -> None:
        """Lock one server's tools as they are now, and leave every other server as it is."""
        report = await self.lock(RequestContext(), server=server)
        if report["failures"]:
            raise Unavailable(report["failures"][server])

    async def unlock_server(self, server: str) -> None:
        """Take a server out of the lock file."""
        file = self._file
        if file and server in Lock.read(file).servers:
            await self._save(file, [server], {})


def _servers_in(path: Path) -> set[str]:
    """The servers in the file now. Another command may have added and locked one since this process read it."""
    with exclusively(path):
        return {name for name, server in load(path).settings.servers.items() if not server.provider.is_builtin}


def _held(server: str, live: Tools, admitted: list[JsonObject]) -> dict[str, str]:
    """For each tool that the lock keeps from callers, its id and the message that says so."""
    names = live.keys() - {tool["name"] for tool in admitted}
    why = "is held, as toolbus.lock does not allow it. See `toolbus lock --check`."
    return {f"{server}:{name}": f"{server}:{name} {why}" for name in names}


def _in_detail(change: JsonObject, definitions: Definitions) -> JsonObject:
    before = definitions.before.get(change["tool"])
    after = definitions.after.get(change["tool"])
    shown = hashlib.sha256(canonical([change["id"], change["differences"], before, after])).hexdigest()[:16]
    is_live = not change["locked"] or after is None
    return change | {"before": before, "after": after, "live": is_live, "shown": shown}


def _differences(change: JsonObject) -> str:
    return "; ".join(each["what"][:200] for each in change["differences"])


def _note(change: JsonObject) -> str:
    first = change["differences"][0]["what"]
    said = f"{change['id']} has changed ({change['grade']}): {first[:200]}."
    if change["breaks"]:
        said += f" This breaks {', '.join(change['breaks'])}."
    if change["locked"]:
        effect = "It keeps its locked text" if change["grade"] == "reworded" else "It is held"
        return f"{said} {effect}. Review it with `toolbus lock --check`, and accept it with `toolbus lock`."
    if change["claims"]:
        said += f" Its new {' and '.join(change['claims'])} is not trusted yet."
    return f"{said} Review it with `toolbus versions`, and accept it with `toolbus versions --accept`."


def _unusable(listed: list[JsonObject]) -> list[JsonObject]:
    return [tool for tool in listed if not by_name([tool])]
