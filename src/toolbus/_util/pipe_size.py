"""Giving a pipe room for large messages. They then pass with fewer switches between the two processes."""

import asyncio
import sys
from contextlib import suppress

USUAL_SIZE = 2**16
_LARGE_SIZE = 2**18


def enlarge(transport: asyncio.BaseTransport) -> None:
    """Call this only for a pipe that needs it: Linux limits the room of all the pipes of one user."""
    pipe = transport.get_extra_info("pipe")
    if sys.platform == "linux" and pipe and not transport.is_closing():
        import fcntl

        with suppress(OSError):  # That limit is reached, or this is a socket or a terminal.
            if fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) < _LARGE_SIZE:
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _LARGE_SIZE)
