"""One configured server as an endpoint: its instances, its queue and its circuit breakers."""

import asyncio
import shlex
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any
from urllib.parse import quote

from toolbus._util.backoff import Backoff
from toolbus._util.task_set import TaskSet
from toolbus.client.secret_values import Secret
from toolbus.client.session import Connection
from toolbus.client.transport import Transport
from toolbus.protocol.apps import supports_apps
from toolbus.protocol.endpoint import OWNER, Caller, Request, RequestContext
from toolbus.protocol.errors import (
    McpError,
    TransportError,
    Unavailable,
)
from toolbus.protocol.json import JsonObject
from toolbus.protocol.limiter import ConcurrencyLimiter
from toolbus.protocol.revisions import LISTEN, MODERN, TOOLS_CALL
from toolbus.protocol.shares import Shares
from toolbus.store.database import StoreError
from toolbus.upstreams.breakers import Breakers
from toolbus.upstreams.caller_references import CallerValues
from toolbus.upstreams.instance import Instance
from toolbus.upstreams.listing import ListingWatcher, ServerListing
from toolbus.upstreams.masked_connection import masked_connection
from toolbus.upstreams.pool_context import PoolContext
from toolbus.upstreams.private_folders import private_environment, private_folder
from toolbus.upstreams.providers.base import ConnectContext
from toolbus.upstreams.server_errors import server_error, with_server_name
from toolbus.upstreams.settings import ServerSettings

_RESTART_BACKOFF = Backoff(1.0, 300.0)
_RECONNECT_BACKOFF = Backoff(1.0, 10.0)  # For a remote server that must stay connected.
Publish = Callable[[Any, ServerListing], Awaitable[None]]  # Takes a server and its new listing.
_REREAD_SECRETS = 10.0  # Seconds after which a secret that was changed on another node is noticed.
_NO_SECRET = "not-set"  # Stands for a secret that the owner lacks, in the instance that only reads the lists.


@dataclass
class _Owner:
    """The caller who has an instance of their own."""

    caller: Caller
    stop_watching_token: Callable[[], object]


def _only_tools(listing: ServerListing) -> ServerListing:
    """Leave out the parts of a listing that may hold a user's data."""
    return listing | {"prompts": [], "resources": [], "resourceTemplates": [], "instructions": None}


class Upstream:
    def __init__(
        self, name: str, settings: ServerSettings, context: PoolContext, publish: Publish, listing: ServerListing | None
    ) -> None:
        self.name = name
        self.settings = settings
        self.context = context
        self.listing = listing
        self.listing_is_fresh = False  # False while the listing comes from the cache.
        self.log = context.logs / f"{quote(name, safe='')[:200]}.log"
        self.breaker = Breakers()
        self.limiter = ConcurrencyLimiter(settings.concurrency, settings.queue, self._busy_error)
        self.shared = Instance(self)  # The owner's. If the owner has one of their own too, it only reads the lists.
        self.instances: dict[object, Instance] = {None: self.shared}
        self._publish = publish
        self._publishing = asyncio.Lock()
        self._instance_shares = Shares(context.settings.max_copies)
        self._owners: dict[object, _Owner] = {}
        self._login_per_caller = bool(settings.login and settings.login.per_caller)
        self._secret_names = settings.caller_secrets
        self._needs_own_credentials = self._login_per_caller or bool(self._secret_names)
        self._own_for_everyone = settings.scope in ("caller", "session") or self._needs_own_credentials
        self._own_for_named_users = settings.provider.is_child or bool(settings.caller_keys)
        self._may_have_sessions = settings.provider.is_remote and not settings.peer
        self._scoped = settings.scope != "shared" or self._login_per_caller
        self._restart: asyncio.TimerHandle | None = None
        self._closed = False
        self._tasks = TaskSet()  # `stop` waits for these.

    @property
    def healthy(self) -> bool:
        return not self.breaker.is_down and (self.shared.state != "failed" or bool(self._secret_names))

    @property
    def start_slots(self) -> asyncio.Semaphore:
        return self.context.start_slots

    async def handle(self, request: Request, ctx: RequestContext) -> JsonObject:
        """Pass the circuit breaker, wait for a slot, start the caller's instance if it is not running, and send."""
        caller = ctx.caller
        instance = self._instance_for(ctx) if self._scoped else self.shared
        connection = None
        began = None  # When the call got its slot.
        instance.calls += 1
        try:
            if self._secret_names:
                await self._require_secrets(instance)
            if request.method != LISTEN:  # A subscription stays open for a long time, so it takes no slot.
                if self.breaker.failing:
                    self.breaker.admit(caller)
                if not self.limiter.take(caller):
                    await self.limiter.wait(caller, self.settings.call_timeout)
                began = monotonic()
            connection = instance.live_connection() or await self._started(instance)
            if request.method == TOOLS_CALL:
                instance.served = True
            result = await connection.handle(request, ctx)
        except McpError as error:
            raise self._failed(error, request, caller, connection, began) from None
        finally:
            if began is not None:
                self.limiter.release(caller)
            instance.calls -= 1
            instance.last_used = monotonic()
        instance.failures = 0
        if self.breaker.failing:
            self.breaker.succeeded(caller)
        return result

    def _failed(
        self, error: McpError, request: Request, caller: Caller, connection: Connection | None, began: float | None
    ) -> McpError:
        """Count a failure against the server, unless we refused the call ourselves. Return the caller's error."""
        if connection is not None:
            has_transport = connection.dispatcher is not None or self.settings.provider.is_remote
            if not (has_transport and isinstance(error, TransportError)):
                error = server_error(self.name, self.settings, error, request)
        may_be_signed_out = self._needs_own_credentials and isinstance(error, Unavailable)
        if began is not None and not may_be_signed_out:
            self.breaker.record(error, began, caller)
        return with_server_name(self.name, error) if isinstance(error, TransportError) else error

    def _busy_error(self) -> Unavailable:
        load = f"{self.limiter.active} calls are in flight and {self.limiter.queued} are waiting"
        return Unavailable(f"is busy: {load}. Try again soon, or raise its `concurrency` or `queue`", {"retryAfter": 1})

    def _started(self, instance: Instance) -> Awaitable[Connection]:
        if self._closed or instance.dropped:
            raise Unavailable("was stopped")
        return instance.ready()

    def _instance_for(self, ctx: RequestContext) -> Instance:
        """Return the instance of this caller or session, which is made on first use."""
        session = ctx.session if self.settings.scope == "session" else None
        key = session or ctx.caller.user
        if key in self.instances:
            return self.instances[key]
        if not self._gets_own_instance(ctx.caller):
            return self.shared
        for unused in [other for other, instance in self.instances.items() if other and instance.unused]:
            self._drop(unused)
        shares = self._instance_shares
        shares.limit = self.context.settings.max_copies
        if not shares.take(ctx.caller):
            held = f"{shares.used} copies, {shares.held.get(ctx.caller.account, 0)} of them this caller's"
            refusal = Unavailable(f"already has {held}. Set its `idle`, or raise pool.max_copies")
            raise with_server_name(self.name, refusal)
        self._owners[key] = _Owner(ctx.caller, ctx.caller.on_revoked(lambda: self._drop(key)))
        instance = Instance(self, ctx.caller)
        self.instances[key] = instance
        if session:
            instance.shows_apps = supports_apps(ctx.capabilities)
            session.on_end.append(lambda: self._drop(key))
        return instance

    def _gets_own_instance(self, caller: Caller) -> bool:
        if self._own_for_everyone:
            return True
        if caller.user == OWNER.name:
            return False
        if self._own_for_named_users:
            return True
        return self._may_have_sessions and (self.listing or {}).get("protocolVersion") != MODERN

    async def _require_secrets(self, instance: Instance) -> None:
        """Read its caller's secrets if that is due, and stop it if they have changed. Raises if one is not set."""
        if monotonic() < instance.secrets_due:
            return
        try:
            secrets = await self.context.secrets(instance.caller, self._secret_names)
        except StoreError:
            if not instance.connection:
                raise
            secrets = instance.secrets
        if instance.secrets and secrets != instance.secrets:
            instance.stop()
        instance.secrets = secrets
        if missing := [name for name in self._secret_names if name not in secrets]:
            fix = self._how_to_set(missing[0], instance)
            raise Unavailable(f"needs your own secret {' and '.join(map(repr, missing))}. {fix}", {"retryAfter": None})
        instance.secrets_due = monotonic() + _REREAD_SECRETS

    def _how_to_set(self, secret: str, instance: Instance) -> str:
        command = f"toolbus secret set {secret}"
        if not instance.is_named_users:
            return f"Set it on the console's Account page, or with `{command}`"
        remote = f"{command} -c {self.context.gateway_url()} --header 'Authorization: Bearer YOUR_TOKEN'"
        fix = f"Set it on the console's Account page, or with `{remote}`"
        if instance.caller.name.startswith("oidc:"):  # One whose client got its token from an issuer may have none.
            by_owner = f"{command} --caller {shlex.quote(instance.caller.name)}"
            fix += f". If you can do neither, ask the owner to run `{by_owner}`"
        return fix

    def secret_changed(self, caller: Caller) -> None:
        """Stop this user's instances, so that their next call starts one with their secrets as they are now."""
        for instance in self.instances.values():
            if instance.caller.user == caller.user:
                instance.secrets_due = 0
                instance.stop()

    def secrets_given(self, ctx: RequestContext) -> tuple[str, ...]:
        """The caller's own secrets that their instance has. They are known once a call has reached it."""
        session = ctx.session if self.settings.scope == "session" else None
        instance = self.instances.get(session or ctx.caller.user)
        return tuple(instance.secrets.values()) if instance else ()

    def _drop(self, key: object) -> None:
        if owner := self._owners.pop(key, None):
            owner.stop_watching_token()
            self._instance_shares.release(owner.caller)
        instance = self.instances.pop(key, None)
        if instance:
            instance.dropped = True
            if supervisor := instance.stop():
                self._tasks.hold(supervisor)

    @asynccontextmanager
    async def connect(self, instance: Instance) -> AsyncIterator[Connection]:
        def on_transport(transport: Transport) -> None:
            instance.transport = transport

        context = ConnectContext(
            client=replace(self.settings.for_client, apps=instance.shows_apps),
            log=self.log,
            last_listing=self.listing or {},
            credentials=lambda: self.context.credentials(self.name, self.settings, instance.owner),
            data_folder=lambda prefix: self.context.directory(f"{prefix}-{quote(self.name, safe='')}"),
            on_transport=on_transport,
        )
        settings = self.settings
        has_private_home = instance.is_named_users and settings.provider.is_child
        async with AsyncExitStack() as stack:
            if has_private_home or settings.caller_keys:
                folder = private_folder(self.context.directory("users"), instance.caller.user, self.name)
                if instance is self.shared and self._secret_names:
                    instance.secrets = await self.context.secrets(OWNER, self._secret_names)
                secrets = dict.fromkeys(self._secret_names, _NO_SECRET) | instance.secrets
                name = instance.caller.name if instance.is_named_users else OWNER.name
                settings = settings.filled_with(CallerValues(name, folder / "data", secrets))
                context = replace(context, private_folder=folder)
            if has_private_home and not settings.sandbox:  # A sandbox has its own home, and shares no package cache.
                # It is not in the state folder, because programs make sockets in it, whose paths must be short.
                temporary = Path(tempfile.mkdtemp(prefix="toolbus-"))
                stack.push_async_callback(asyncio.to_thread, shutil.rmtree, temporary, ignore_errors=True)
                settings = replace(settings, env=private_environment(folder, temporary, settings.env))
                context = replace(context, temporary_folder=temporary)
            own = instance.secrets.values()
            given = [*settings.given_secrets(), *(Secret("", value, is_certain=True) for value in own)]
            context = replace(context, secrets=tuple(given))
            yield await stack.enter_async_context(masked_connection(settings.provider.connect, context))

    def watch_listing(self, instance: Instance, connection: Connection) -> ListingWatcher:
        async def publish(listing: ServerListing) -> None:
            # What one caller's sign-in, files or calls add to their own instance must not be shown to everyone.
            is_private = instance.owner and (self._login_per_caller or instance.connection or instance.is_named_users)
            if is_private and self._lists_need_a_user and not instance.connection:
                listing = _only_tools(listing)
                is_private = False
            if not is_private:
                # If this were cancelled, the listing would count as known but never reach the catalog.
                await asyncio.shield(self._tasks.start(self._adopt(listing)))

        return ListingWatcher(connection, self.listing or {}, publish)

    @property
    def _lists_need_a_user(self) -> bool:
        """Whether the server has refused to start without a secret that the owner does not have."""
        return bool(self.shared.problem) and len(self.shared.secrets) < len(self._secret_names)

    async def _adopt(self, listing: ServerListing) -> None:
        async with self._publishing:  # An instance that finds nothing new must still wait for the catalog.
            if listing != self.listing and not self._closed:
                self.listing = listing
                await self._publish(self, listing)
        self.listing_is_fresh = True

    def on_change(self, instance: Instance) -> None:
        """An instance has started or failed."""
        if instance.connection:
            self.context.on_open()
        elif instance is self.shared and not self._closed:
            self._restart_if_needed()

    def _restart_if_needed(self) -> None:
        """Restart the shared instance if someone would miss it. Otherwise its next call starts it."""
        settings = self.settings
        provider = settings.provider
        needed = self.listing is None or settings.stays_up or (self.shared.served and provider.is_child)
        if not needed or settings.problem:
            return
        self.shared.served = False
        backoff = _RECONNECT_BACKOFF if settings.stays_up and provider.is_remote else _RESTART_BACKOFF
        delay = backoff.delay(self.shared.failures - 1)  # The first restart is immediate.
        if self._restart:
            self._restart.cancel()
        self._restart = asyncio.get_running_loop().call_later(delay, self.shared.start)

    def warm(self) -> None:
        """Start it if we know nothing of it yet, or if it is meant to be running."""
        if self.shared.state == "idle" and (self.listing is None or self.settings.stays_up):
            self.shared.start()

    async def settled(self) -> None:
        await self.shared.settled.wait()

    async def check(self, ctx: RequestContext | None = None) -> None:
        """Make sure that the server is running, so that its listing is fresh. Raises `Unavailable`."""
        try:
            await self._started(self.shared)
        except TransportError as error:
            if not self._lists_need_a_user:
                raise with_server_name(self.name, error) from None
            if ctx is None:
                fix = f"It may need a real secret to list its tools: run `toolbus secret set {self._secret_names[0]}`"
                raise with_server_name(self.name, Unavailable(f"{error.message}\n{fix}", error.data)) from None
            await self._start_own(self._instance_for(ctx))

    async def reread_listing(self) -> None:
        """What the server is made from has changed. Each running instance reads it again. Raises `McpError`."""
        running = [instance for instance in self.instances.values() if instance.connection]
        if not self.shared.connection:
            self.shared.stop()  # An earlier failure is no reason to wait now.
            await self.check()
        for instance in running:
            await instance.watcher.refresh()

    async def _start_own(self, instance: Instance) -> None:
        instance.calls += 1
        try:
            await self._require_secrets(instance)
            await self._started(instance)
        except TransportError as error:
            raise with_server_name(self.name, error) from None
        finally:
            instance.calls -= 1

    async def stop(self) -> None:
        """Stop every instance now. The next call starts one again."""
        if self._restart:
            self._restart.cancel()
        self.breaker.reset()
        supervisors = [instance.stop() for instance in self.instances.values()]
        unfinished = [*filter(None, supervisors), *self._tasks]
        if unfinished:
            await asyncio.wait(unfinished)

    async def close(self, drain: float = 0) -> None:
        """Stop permanently, once the calls in flight have finished or `drain` seconds have passed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(drain):
                while self.limiter.active:
                    await asyncio.sleep(0.02)
        self._closed = True
        await self.stop()

    def status(self) -> JsonObject:
        instances = self.instances.values()
        listing = self.listing or {}
        running = [instance for instance in instances if instance.connection]
        problem = self.shared.problem
        if running:  # A remote server counts as running even while its calls fail.
            problem = self.breaker.problem if self.settings.provider.is_remote else None
        return {
            "name": self.name,
            "state": "running" if running else self.shared.state,
            "problem": problem,
            "transport": listing.get("transport"),
            "protocol": listing.get("protocolVersion"),
            "info": listing.get("serverInfo"),
            "pids": [instance.transport.pid for instance in running if instance.transport and instance.transport.pid],
            "copies": len(running),
            "starts": sum(instance.starts for instance in instances),
            "active": self.limiter.active,
            "queued": self.limiter.queued,
            "breaker": self.breaker.state,
        }
