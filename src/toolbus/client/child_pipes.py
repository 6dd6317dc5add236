"""Starting a child process whose stderr is a real pipe.

uvloop gives a child sockets, as Node.js does. They carry large messages more quickly than pipes, so stdin and stdout
keep them. But on Linux a program cannot open a socket by name, and many scripts log with `echo hello > /dev/stderr`.
"""

import asyncio
import os
import sys
from collections.abc import Sequence
from typing import Any

STDIN = 0
STDOUT = 1
STDERR = 2
Pipes = Sequence[Any]  # The transports of our ends, by the child's file descriptor.


class _StderrReader(asyncio.Protocol):
    """Reports the pipe's events as the event loop reports those of the pipes that it makes for a child."""

    def __init__(self, child: asyncio.SubprocessProtocol) -> None:
        self._child = child

    def data_received(self, data: bytes) -> None:
        self._child.pipe_data_received(STDERR, data)

    def connection_lost(self, error: Exception | None) -> None:
        self._child.pipe_connection_lost(STDERR, error)


async def start_child(
    child: asyncio.SubprocessProtocol, command: Sequence[str], **options: Any
) -> tuple[asyncio.SubprocessTransport, Pipes]:
    """Like `loop.subprocess_exec`. The caller must close the process and each of the pipes."""
    loop = asyncio.get_running_loop()
    if sys.platform == "win32":  # There the loop makes real pipes, and it cannot watch any others.
        process, _ = await loop.subprocess_exec(lambda: child, *command, **options)
        return process, [process.get_pipe_transport(fd) for fd in (STDIN, STDOUT, STDERR)]
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb", 0) as childs_end:
        stderr, _ = await loop.connect_read_pipe(lambda: _StderrReader(child), os.fdopen(reading, "rb", 0))
        # If the child cannot be started, closing its end also ends our reader.
        process, _ = await loop.subprocess_exec(lambda: child, *command, stderr=childs_end, **options)
    return process, [process.get_pipe_transport(STDIN), process.get_pipe_transport(STDOUT), stderr]
