"""One instance of a server: started on demand, watched, and started again after a crash."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Awaitable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from time import monotonic
from typing import Any, Protocol

from toolbus._util.backoff import Backoff
from toolbus.client import startup_progress
from toolbus.client.http import NeedsCredentials
from toolbus.client.session import Connection
from toolbus.client.transport import Transport
from toolbus.protocol.endpoint import OWNER, Caller
from toolbus.protocol.errors import McpError, Unavailable, UsageError
from toolbus.telemetry.errors import reported
from toolbus.upstreams import health
from toolbus.upstreams.breakers import Breakers
from toolbus.upstreams.listing import ListingWatcher
from toolbus.upstreams.settings import ServerSettings

log = logging.getLogger("toolbus.connections")
_START_BACKOFF = Backoff(0.2, 30.0)
_MAX_WAIT_FOR_RESTART = 1.0  # Seconds. If the next start is later than this, a call is refused at once.
_FAILURES_FOR_A_HANG = 6  # A start that times out counts as this many, so that no caller waits for it again soon.
_MAX_FAILURES = 20
_STABLE_AFTER = 10.0  # Seconds of running after which a crash no longer lengthens the backoff.


class _StartTimeout(TimeoutError):
    """A start was given up. The message says why."""


class InstanceHost(Protocol):
    """What an instance needs from the `Upstream` that it belongs to."""

    name: str
    settings: ServerSettings
    breaker: Breakers

    @property
    def start_slots(self) -> asyncio.Semaphore: ...

    def connect(self, instance: "Instance") -> AbstractAsyncContextManager[Connection]: ...

    def watch_listing(self, instance: "Instance", connection: Connection) -> ListingWatcher: ...

    def on_change(self, instance: "Instance") -> None: ...


class Instance:
    watcher: ListingWatcher  # Of its latest connection.

    def __init__(self, server: InstanceHost, caller: Caller | None = None) -> None:
        self._server = server
        self.caller = caller or OWNER  # Whose files and secrets it has.
        self.owner = caller.name if caller else ""  # The name of the caller who owns it, if it is not shared.
        self.is_named_users = self.caller.user != OWNER.name
        self.secrets: dict[str, str] = {}  # The caller's own that it is given, by name.
        self.secrets_due = 0.0  # When to read them from the store again.
        self.shows_apps = True  # False if it serves one session, whose client does not support MCP Apps.
        self.dropped = False  # Its server has forgotten it, so it must not start again.
        self.connection: Connection | None = None  # Set while it takes calls.
        self.transport: Transport | None = None
        self.calls = 0  # In flight, subscriptions included.
        self.served = False  # Whether it may now hold state that a caller relies on.
        self.last_used = monotonic()
        self.failures = 0
        self.starts = 0
        self.problem: str | None = None  # Why it last failed, until it is up again.
        self.settled = asyncio.Event()  # It is up, has failed, or is taking too long to wait for.
        self._next_start = 0.0
        self._starting: asyncio.Future[Connection] | None = None
        self._overdue: asyncio.Future[None]  # The latest start has lasted longer than a caller should wait.
        self._stopping = asyncio.Event()
        self._supervisor: asyncio.Task[None] | None = None

    @property
    def state(self) -> str:
        if self.connection:
            return "running"
        if self._starting:
            return "starting"
        return "failed" if self.problem else "idle"

    @property
    def unused(self) -> bool:
        return not (self._starting or self.calls)

    def ready(self) -> Awaitable[Connection]:
        """Return its connection, once it has started. Raises `Unavailable`."""
        wait = self._next_start - monotonic()
        if wait > _MAX_WAIT_FOR_RESTART and not self.connection:
            raise Unavailable(self.problem or "is restarting", {"retryAfter": wait})
        return self._wait_for(self.start(), self._overdue)

    async def _wait_for(self, started: asyncio.Future[Connection], overdue: asyncio.Future[None]) -> Connection:
        if not started.done():
            either: list[asyncio.Future[Any]] = [started, overdue]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not started.done():
            problem = "is still starting, and may be downloading. Try again soon, or see `toolbus logs`"
            raise Unavailable(problem, {"retryAfter": 5, "starting": True})
        return started.result()

    def live_connection(self) -> Connection | None:
        return None if self.transport and self.transport.ended.done() else self.connection

    def start(self) -> asyncio.Future[Connection]:
        if self.connection and not self.live_connection():
            self._forget_connection()
        if self._starting is None:
            loop = asyncio.get_running_loop()
            self._starting = loop.create_future()
            self._starting.add_done_callback(lambda started: started.exception())  # Perhaps nobody else reads it.
            self._overdue = loop.create_future()
            self._stopping = asyncio.Event()
            supervise = self._supervise(self._supervisor, self._starting, self._stopping)
            # The empty context keeps the task out of the trace of the call that caused the start.
            self._supervisor = asyncio.create_task(supervise, context=contextvars.Context())
        return self._starting

    def stop(self) -> asyncio.Task[None] | None:
        """Take no more calls, and stop. The returned task is done once everything is cleaned up."""
        self._stopping.set()
        if self._supervisor and self._starting and not self._starting.done():
            self._starting.set_exception(Unavailable("was stopped"))
            self._supervisor.cancel()
        self._forget_connection()
        self._next_start = 0.0
        self.failures = 0
        self.settled.set()
        return self._supervisor

    def _forget_connection(self) -> None:
        self.connection = None
        self._starting = None

    async def _supervise(
        self, previous: asyncio.Task[None] | None, started: asyncio.Future[Connection], stopping: asyncio.Event
    ) -> None:
        """Start the server once, and watch it until it fails or is stopped."""
        if previous and not self._server.settings.provider.is_remote:
            await asyncio.wait([previous])  # The old process must be gone before the new one starts.
        await asyncio.sleep(self._next_start - monotonic())
        try:
            async with AsyncExitStack() as stack:
                connection = await self._open(stack)
                began = monotonic()
                self.connection = connection
                self.problem = None
                self.served = False
                self.last_used = began
                started.set_result(connection)
                self._server.on_change(self)
                if reason := await self._watch(connection, stopping):
                    if monotonic() - began > _STABLE_AFTER:
                        self.failures = 0
                    self._failed(started, reason)
                    await _last_calls(connection)
        except Exception as error:
            if started.done():
                reported(error, f"The server {self._server.name!r} did not stop cleanly")
                return
            timed_out = isinstance(error, TimeoutError)
            if timed_out:
                self.failures = max(self.failures, _FAILURES_FOR_A_HANG)
            is_running = isinstance(error, NeedsCredentials)
            self._failed(started, str(error) if is_running else f"did not start: {self._explain(error)}")
            started.set_exception(Unavailable(self.problem or "", {"retryAfter": None} if timed_out else None))

    async def _open(self, stack: AsyncExitStack) -> Connection:
        server = self._server
        slots = server.start_slots
        if server.settings.problem:
            raise UsageError(server.settings.problem)
        await slots.acquire()
        self.transport = None
        self.starts += 1
        stalled = asyncio.create_task(health.until_stalled(lambda: self.transport.pid if self.transport else None))
        stalled.add_done_callback(lambda _: slots.release())
        stalled.add_done_callback(lambda _: self.settled.set())
        loop = asyncio.get_running_loop()
        timeout = server.settings.start_timeout
        overdue = self._overdue
        timers = [
            loop.call_later(timeout, stalled.cancel),  # A slow start gives its slot to the next server.
            loop.call_later(max(2 * timeout, server.settings.call_timeout), overdue.set_result, None),
        ]
        try:
            async with self._while_it_progresses(timeout):
                connection = await stack.enter_async_context(server.connect(self))
                if connection.dispatcher:
                    connection.dispatcher.transport.name = server.name
                self.watcher = server.watch_listing(self, connection)
                stack.callback(self.watcher.stop)
                await self.watcher.start()
        finally:
            stalled.cancel()
            for timer in timers:
                timer.cancel()
        if overdue.done():  # The calls that were refused meanwhile were no failures of the server.
            server.breaker.reset()
        return connection

    @asynccontextmanager
    async def _while_it_progresses(self, timeout: float) -> AsyncIterator[None]:
        async def give_up() -> str:
            reason = await startup_progress.until_stuck(
                lambda: self.transport, timeout, startup_progress.MAX_TIMEOUTS * timeout
            )
            deadline.reschedule(0)
            return reason

        try:
            async with asyncio.timeout(None) as deadline:
                watch = asyncio.create_task(give_up())
                try:
                    yield
                finally:
                    watch.cancel()
        except TimeoutError:
            if deadline.expired():
                raise _StartTimeout(watch.result()) from None
            raise

    def _explain(self, error: Exception) -> str:
        if isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:  # From a mounted server's lifespan.
            return self._explain(error.exceptions[0])
        if isinstance(error, _StartTimeout):
            tail = self.transport.stderr_tail() if self.transport else ""
            return f"{error}. If it is only slow, raise `start_timeout`{tail}"
        if isinstance(error, McpError | UsageError):
            return str(error)
        return reported(error, f"{type(error).__name__}: {error}").message

    async def _watch(self, connection: Connection, stopping: asyncio.Event) -> str | None:
        """Wait until the connection ends. Return the reason if it failed, and None if it was stopped."""
        settings = self._server.settings
        dispatcher = connection.dispatcher
        if dispatcher is None:
            await stopping.wait()
            return None
        watches: list[asyncio.Future[Any]] = []
        if not settings.provider.in_process:
            watches.append(asyncio.create_task(health.until_hung(connection, dispatcher, settings)))
        if dispatcher.transport.pid and (settings.memory or settings.cpu):
            watches.append(asyncio.create_task(health.until_over_limit(dispatcher.transport.pid, settings)))
        stop: asyncio.Future[Any] = asyncio.create_task(stopping.wait())
        try:
            await asyncio.wait([*watches, stop, dispatcher.transport.ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (*watches, stop):
                task.cancel()
        for watch in watches:
            if watch.done():
                dispatcher.transport.fail_all(watch.result())
        return None if stopping.is_set() else dispatcher.transport.ended.result()

    def _failed(self, started: asyncio.Future[Connection], reason: str) -> None:
        log.warning("the server %r %s", self._server.name, reason)
        self._next_start = monotonic() + _START_BACKOFF.delay(self.failures)
        self.problem = reason
        self.failures = min(self.failures + 1, _MAX_FAILURES)
        if self._starting is started:
            self._forget_connection()
            self._server.on_change(self)
        self.settled.set()


async def _last_calls(connection: Connection) -> None:
    """Wait for the calls in flight. Over HTTP each has its own request, which may still get a response."""
    if connection.dispatcher is None:
        return
    replies = [call.reply for call in connection.dispatcher.waiting.values() if call.timeout]
    if replies:
        await asyncio.wait(replies)
