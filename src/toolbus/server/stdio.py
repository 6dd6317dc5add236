"""Serving over this process's stdin and stdout."""

import asyncio
import os
import socket
import stat
import sys
import threading
from contextlib import suppress
from typing import Any

from toolbus._util.task_set import TaskSet
from toolbus.protocol import messages
from toolbus.protocol.endpoint import OWNER, Caller
from toolbus.protocol.errors import LIMITED, McpError
from toolbus.protocol.memory_cost import would_exceed
from toolbus.server.dispatcher import Dispatcher
from toolbus.server.line_pipe import MAX_BACKLOG, LinePipe
from toolbus.server.memory_budget import usable_memory
from toolbus.server.session import ServerSession
from toolbus.telemetry import span_attributes, spans


def claim_stdio() -> tuple[int, int]:
    """Take stdin and stdout for the protocol, so that neither a stray `print` nor a child can touch them."""
    claimed = os.dup(0), os.dup(1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout.flush()  # What was printed earlier, and is still buffered, now goes to stderr too.
    sys.stdout = sys.stderr
    return claimed


class _Stdout(asyncio.BaseProtocol):
    """Tells the pipe when the client is behind in reading."""

    def __init__(self, pipe: LinePipe) -> None:
        self._pipe = pipe

    def pause_writing(self) -> None:
        self._pipe.pause_writing()

    def resume_writing(self) -> None:
        self._pipe.resume_writing()


class StdioServer:
    """Serves one client, of any protocol revision. `claimed` is what `claim_stdio` returned."""

    def __init__(self, dispatcher: Dispatcher, claimed: tuple[int, int], caller: Caller = OWNER) -> None:
        self._dispatcher = dispatcher
        self._claimed = claimed
        self._pipe = LinePipe(self._on_line)
        self._tasks = TaskSet()
        self._copier: threading.Thread | None = None
        self.session = ServerSession(dispatcher, caller, self._send)
        self.session.backlog = lambda: self._pipe.backlog

    async def serve(self, drain: float = 30) -> None:
        """Serve until stdin ends or this is cancelled. Calls in flight then get `drain` seconds to be answered."""
        await self._connect()
        try:
            await asyncio.shield(self._pipe.ended)
        finally:
            await asyncio.sleep(0)  # Requests that came with the end of the input start first.
            self._dispatcher.end_subscriptions()
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=drain)
            self.session.close()
            self._dispatcher.close()
            await self._disconnect(drain)

    def _on_line(self, line: bytes | None) -> None:
        self._tasks.start(self._answer(line))

    async def _answer(self, line: bytes | None) -> None:
        if spans.exporter:
            span_attributes.received_over_stdio()
        try:
            if line is None:
                raise messages.too_large()
            if would_exceed(line, usable_memory()):
                raise McpError(LIMITED, "This message would take more memory than there is. Send less at a time.")
            message = messages.parse(line)
            del line  # It may be large, and the call may be long.
            reply = await self.session.receive(message, self._send)
        except McpError as error:
            reply = self._dispatcher.error_response(None, error)
        if reply is not None:
            self._pipe.send(reply)

    def _send(self, message: Any) -> None:
        if "id" in message or self._pipe.backlog < MAX_BACKLOG:
            self._pipe.send(message)

    async def _connect(self) -> None:
        loop = asyncio.get_running_loop()
        (source, sink) = self._claimed
        kinds = {stat.S_IFMT(os.fstat(descriptor).st_mode) for descriptor in self._claimed}
        if sys.platform != "win32" and kinds <= {stat.S_IFIFO, stat.S_IFSOCK}:
            writer, _ = await loop.connect_write_pipe(lambda: _Stdout(self._pipe), os.fdopen(sink, "wb", 0))
            await loop.connect_read_pipe(lambda: self._pipe, os.fdopen(source, "rb", 0))
            self._pipe.writer = writer
            return
        # An event loop cannot watch a file, a terminal or a Windows pipe, so threads carry those over a socket.
        ours, theirs = socket.socketpair()
        threading.Thread(target=_copy_in, args=(source, theirs), daemon=True).start()
        self._copier = threading.Thread(target=_copy_out, args=(theirs, sink), daemon=True)
        self._copier.start()
        await loop.connect_accepted_socket(lambda: self._pipe, ours)

    async def _disconnect(self, timeout: float) -> None:
        self._pipe.flush()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._pipe.backlog:
                    await asyncio.sleep(0.01)
        self._pipe.close()
        if self._copier:
            await asyncio.to_thread(self._copier.join, timeout)


def _copy_in(source: int, to: socket.socket) -> None:
    with suppress(OSError):
        while data := os.read(source, 2**16):
            to.sendall(data)
        to.shutdown(socket.SHUT_WR)


def _copy_out(source: socket.socket, to: int) -> None:
    with suppress(OSError), open(to, "wb") as sink:
        while data := source.recv(2**16):
            sink.write(data)
            sink.flush()
