"""Starting a child process whose stdin, stdout and stderr are real pipes.

uvloop would give it sockets. On Linux a program cannot open those by name, as `echo hello > /dev/stderr` does.
"""

import asyncio
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from toolbus._util.pipe_size import USUAL_SIZE, enlarge

STDIN = 0
STDOUT = 1
STDERR = 2
Pipes = Sequence[Any]  # The transports of our ends, by the child's file descriptor.


class _Pipe(asyncio.Protocol):
    """Reports a pipe's events as the event loop reports those of the pipes that it makes for a child."""

    def __init__(self, child: asyncio.SubprocessProtocol, fd: int) -> None:
        self._child = child
        self._fd = fd

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        if len(data) == USUAL_SIZE and self._fd == STDOUT:  # The pipe was full.
            enlarge(self._transport)
        self._child.pipe_data_received(self._fd, data)

    def pause_writing(self) -> None:
        self._child.pause_writing()

    def resume_writing(self) -> None:
        self._child.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self._child.pipe_connection_lost(self._fd, error)


async def start_child(
    child: asyncio.SubprocessProtocol, command: Sequence[str], **options: Any
) -> tuple[asyncio.SubprocessTransport, Pipes]:
    """Like `loop.subprocess_exec`. The caller must close the process and each of the pipes."""
    loop = asyncio.get_running_loop()
    if sys.platform == "win32":  # There the loop makes real pipes, and it cannot watch any others.
        process, _ = await loop.subprocess_exec(lambda: child, *command, **options)
        return process, [process.get_pipe_transport(fd) for fd in (STDIN, STDOUT, STDERR)]
    with ExitStack() as childs_ends, ExitStack() as on_failure:
        pipes = []
        for fd, name in enumerate(("stdin", "stdout", "stderr")):
            pipe, options[name] = await _open_pipe(child, fd)
            childs_ends.callback(os.close, options[name])
            on_failure.callback(pipe.close)
            pipes.append(pipe)
        process, _ = await loop.subprocess_exec(lambda: child, *command, **options)
        on_failure.pop_all()
        return process, pipes


async def _open_pipe(child: asyncio.SubprocessProtocol, fd: int) -> tuple[asyncio.BaseTransport, int]:
    """Return the transport of our end, and the file descriptor of the child's end."""
    loop = asyncio.get_running_loop()
    reading, writing = os.pipe()
    pipe: asyncio.BaseTransport
    try:
        if fd == STDIN:
            pipe, _ = await loop.connect_write_pipe(lambda: _Pipe(child, fd), os.fdopen(writing, "wb", 0))
            return pipe, reading
        pipe, _ = await loop.connect_read_pipe(lambda: _Pipe(child, fd), os.fdopen(reading, "rb", 0))
        return pipe, writing
    except BaseException:
        os.close(reading if fd == STDIN else writing)
        raise
