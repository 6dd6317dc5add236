"""One HTTP response: plain JSON if the reply comes first, otherwise an event stream with its own bounded queue."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from toolbus._util.deadlines import TICK
from toolbus.protocol.framing import event
from toolbus.protocol.json import encode
from toolbus.server.asgi import HeaderList, HttpError, respond
from toolbus.server.auth import HttpGuard
from toolbus.server.exchange import Exchange
from toolbus.server.line_pipe import MAX_BACKLOG
from toolbus.server.memory_budget import MemoryBudget

_WORTH_JOINING = 2**20  # Bytes up to which joining messages into one write saves more than it costs.
_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class HttpResponder:
    """Most calls are answered at once, so it starts no task until something is pushed or it is watched."""

    def __init__(
        self, exchange: Exchange, guard: HttpGuard, memory: MemoryBudget | None = None, account: str = ""
    ) -> None:
        self._exchange = exchange
        self._guard = guard
        self._memory = memory
        self._account = account
        self.on_disconnect: Callable[[], object] | None = None
        self.closed = False
        self.backlog = 0  # Bytes that wait for the reader.
        self._writer: asyncio.Task[None] | None = None
        self._watcher: asyncio.Task[None] | None = None

    def push(self, message: Any) -> None:
        """Queue a message. A reader that has fallen far behind loses notifications, never a reply or a request."""
        if self._writer is None or self.backlog < MAX_BACKLOG or type(message) is list or "id" in message:
            self.write(event(encode(message)))

    def write(self, data: bytes) -> None:
        if self.closed:
            return
        if self._writer is None:
            accepted = self._exchange.head.headers.get(b"accept", b"*/*")
            if b"text/event-stream" not in accepted and b"*/*" not in accepted:
                return
            self._queue: list[bytes] = []
            self._sending: list[bytes] = []
            self._sending_size = 0
            self._wake = asyncio.Event()
            self._writer = asyncio.create_task(self._write_queue())
            self._writer.add_done_callback(self._caught_up)
        self._queue.append(data)
        self.backlog += len(data)
        self._wake.set()
        if self._sending and self._memory:  # The writer is waiting for the client to read.
            self._memory.fell_behind(self, self._account, self._sending_size + self.backlog)

    def _caught_up(self, _: object = None) -> None:
        if self._memory:
            self._memory.caught_up(self)

    def abort(self) -> None:
        """End a stream whose client is not reading, because its memory is needed."""
        self._queue.clear()
        self._sending.clear()
        self.disconnect()

    async def _write_queue(self) -> None:
        headers = self._exchange.head.headers
        with suppress(OSError):
            await self._exchange.send({"type": "http.response.start", "status": 200, "headers": _STREAM})
            try:
                while self._queue or not self.closed:
                    await self._wake.wait()
                    self._wake.clear()
                    await self._guard.authenticate(headers)  # A stream must not outlive its token.
                    await self._send_queued()
            except HttpError:
                self.disconnect()
            await self._exchange.send({"type": "http.response.body", "body": b""})

    async def _send_queued(self) -> None:
        self._sending = self._queue if self.backlog > _WORTH_JOINING else [b"".join(self._queue)]
        self._sending_size = self.backlog
        self._queue = []
        self.backlog = 0
        for data in self._sending:
            await self._exchange.send({"type": "http.response.body", "body": data, "more_body": True})
        self._sending = []
        if not self._queue:
            self._caught_up()

    def watch(self, heartbeat: float) -> None:
        """From now on, notice a caller that leaves, and keep a quiet stream alive."""
        self._watcher = asyncio.create_task(self._watch(heartbeat))

    async def _watch(self, heartbeat: float) -> None:
        while True:
            try:
                async with asyncio.timeout(heartbeat):
                    while (await self._exchange.receive())["type"] != "http.disconnect":
                        await asyncio.sleep(TICK)  # Some middleware hands back the body for ever, without waiting.
                return self.disconnect()
            except TimeoutError:
                self.write(b": heartbeat\n\n")

    def disconnect(self) -> None:
        if not self.closed:
            self.closed = True
            if self.on_disconnect:
                self.on_disconnect()

    def finish_at_once(self, reply: Any) -> bool:
        """The quick way to end the usual response, with status 200. After False, call `finish`."""
        if reply is None or self._writer or self._watcher or not self._exchange.reply_json(reply):
            return False
        self.closed = True
        return True

    async def finish(self, reply: Any, status: int = 200, headers: HeaderList = ()) -> None:
        """End the response, with a reply or without."""
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None  # Its traceback refers to this object, which would make a reference cycle.
        if self._writer is None:
            self.closed = True
            return await respond(self._exchange.send, 202 if reply is None else status, reply, headers)
        if reply is not None:
            self.push(reply)
        self.closed = True
        self._wake.set()
        await self._writer
