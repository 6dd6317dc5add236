"""The pool: every configured server, started when needed and stopped when that is safe."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic
from weakref import WeakKeyDictionary

from toolbus._util.task_set import TaskSet
from toolbus.protocol.errors import McpError, TransportError, Unavailable
from toolbus.protocol.json import JsonObject
from toolbus.store.database import Store
from toolbus.upstreams.instance import Instance
from toolbus.upstreams.listing import ListingCache, ServerListing
from toolbus.upstreams.load_balancer import LoadBalancer
from toolbus.upstreams.pool_context import PoolContext
from toolbus.upstreams.settings import PoolSettings, ServerSettings
from toolbus.upstreams.upstream import Upstream

log = logging.getLogger("toolbus.connections")
Member = Upstream | LoadBalancer
_LONGEST_WAIT = 20.0  # Seconds that a list waits for servers that are starting for the first time.


def _restart_settings(settings: ServerSettings) -> ServerSettings:
    """Return only the settings whose change requires a restart. Replicas can be added and removed without one."""
    replicas = ("",) if settings.provider.is_replicated else ()
    return replace(settings, prefix=True, validate=True, tags=(), include=(), exclude=(), hints={}, replicas=replicas)


async def _until_started(server: Member) -> None:
    """Wait for a start to end, though it takes longer than a call would wait."""
    while True:
        try:
            return await server.check()
        except Unavailable as error:
            if not (error.data and error.data.get("starting")):
                raise
        await asyncio.sleep(0.1)


async def _reread(server: Upstream) -> None:
    try:
        await server.reread_listing()
    except McpError as error:
        log.warning("the server %r keeps its earlier tools: %s", server.name, error.message)


class Pool:
    """`on_listing` is called with a server's listing whenever it is read, taken from the cache or changed."""

    def __init__(
        self,
        settings: PoolSettings,
        store: Store,
        directory: Callable[[str], Path],
        on_listing: Callable[[str, JsonObject], Awaitable[None]],
    ) -> None:
        self.servers: dict[str, Member] = {}
        self.context = PoolContext(settings, directory("logs"), directory, self._trim_soon)
        self._listings = ListingCache(store)
        self._on_listing = on_listing
        # Each server whose listing was given to `on_listing`, with that listing.
        self.published: WeakKeyDictionary[Member, ServerListing] = WeakKeyDictionary()
        self._retiring: dict[asyncio.Task[None], Member] = {}
        self._watched: dict[Upstream, str] = {}  # Each with the fingerprint that it had last.
        self._rereading = TaskSet()
        self._sweeper = asyncio.create_task(self._sweep())

    async def apply(self, servers: dict[str, ServerSettings], review_all: bool = True) -> None:
        """Make these the servers. Those that are unchanged are not touched, and no call in flight is dropped.

        With `review_all`, their listings go to `on_listing` again, because the rules for them may have changed.
        """
        old = self.servers
        kept = {
            name
            for name in old
            if name in servers and _restart_settings(old[name].settings) == _restart_settings(servers[name])
        }
        new = {name: settings for name, settings in servers.items() if name not in kept}
        recalled = await self._listings.recall(new)
        self.servers = {
            name: old[name] if name in kept else self._upstream(name, settings, recalled.get(name))
            for name, settings in servers.items()
        }
        self._watched = {
            server: self._watched.get(server) or server.settings.fingerprint()
            for server in self.servers.values()
            if isinstance(server, Upstream) and server.settings.provider.is_watched
        }
        for name in old.keys() - kept:
            task = asyncio.create_task(old[name].close(old[name].settings.max_call_time))
            self._retiring[task] = old[name]
            task.add_done_callback(self._retiring.pop)
        for name, upstream in list(self.servers.items()):
            changed = name in new or upstream.settings != servers[name]
            upstream.settings = servers[name]
            listing = upstream.listing
            if listing is not None and (review_all or changed):
                await self._on_listing(name, dict(listing))
                self.published[upstream] = listing

    def _upstream(self, name: str, settings: ServerSettings, listing: ServerListing | None) -> Member:
        member_type = LoadBalancer if settings.provider.is_replicated else Upstream
        return member_type(name, settings, self.context, self._publish, listing)

    def warm(self) -> None:
        for upstream in self.servers.values():
            upstream.warm()

    async def settled(self, names: Iterable[str] | None = None) -> None:
        """Wait for the servers whose listings are unknown, except any that shows no sign of coming up."""
        self.warm()
        wanted = self.servers if names is None else {name: self.servers[name] for name in names}
        unknown = [each for each in wanted.values() if each not in self.published]
        if not unknown:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT):
                for upstream in unknown:
                    await upstream.settled()

    async def recheck(self, name: str, timeout: float | None = 10) -> None:
        """Read a server's listing again, and start the server if necessary. Raises `McpError`."""
        server = self.servers[name]
        running = [instance for instance in server.instances.values() if instance.connection and not instance.owner]
        await _until_started(server)
        try:
            async with asyncio.timeout(timeout):
                await asyncio.gather(*(instance.watcher.refresh() for instance in running if instance.connection))
        except (TransportError, TimeoutError) as error:
            reason = str(error) or f"did not list its tools in {timeout} s. If it is not busy, restart it"
            raise Unavailable(f"The server {name!r} {reason}") from None

    async def _publish(self, upstream: Member, listing: ServerListing) -> None:
        if self.servers.get(upstream.name) is upstream:
            await self._on_listing(upstream.name, dict(listing))
            self.published[upstream] = listing
            if not upstream.settings.provider.in_process:  # Those start quickly, and their code may change.
                await self._listings.keep(upstream.name, listing)

    def _trim(self, most: int) -> None:
        """Close unused connections that are past their `idle` time, and all but `most` of those without state."""
        closable: list[Instance] = []
        for server in self.servers.values():
            if server.settings.provider.in_process or server.settings.stays_up:
                continue
            for instance in [
                instance for instance in server.instances.values() if instance.connection and not instance.calls
            ]:
                idle = server.settings.idle
                if idle is None and instance.is_named_users:
                    idle = self.context.settings.user_idle
                # Users may be more than `max_open`, and they must not keep closing each other's connections.
                is_worth_keeping = instance.is_named_users or (instance.transport and instance.transport.stateful)
                if idle is not None and monotonic() - instance.last_used >= max(idle, 0.1):
                    instance.stop()
                elif not (instance.served and is_worth_keeping):
                    closable.append(instance)
        closable.sort(key=lambda instance: instance.last_used, reverse=True)
        for instance in closable[most:]:
            instance.stop()

    def _trim_soon(self) -> None:
        # Not at once: the call that caused the start must be sent first.
        asyncio.get_running_loop().call_later(0.05, self._trim, self.context.settings.max_open)

    def _reread_changed(self) -> None:
        for server, before in self._watched.items():
            self._watched[server] = server.settings.fingerprint()
            if self._watched[server] != before:
                self._rereading.start(_reread(server))

    async def _sweep(self) -> None:
        swept = monotonic()
        while True:
            settings = self.context.settings
            await asyncio.sleep(min(1.0, settings.sweep))
            self._reread_changed()
            due = monotonic() - swept >= settings.sweep
            if due:
                swept = monotonic()
            if due or any(each.settings.idle is not None for each in self.servers.values()):
                self._trim(settings.max_idle if due else settings.max_open)

    async def close(self, drain: float = 0) -> None:
        self._sweeper.cancel()
        await self._rereading.stop()
        await asyncio.gather(*(each.close(drain) for each in [*self.servers.values(), *self._retiring.values()]))
        for task in list(self._retiring):
            task.cancel()
