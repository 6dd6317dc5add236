"""Running a server as a process's main job: the fastest event loop there is, and a clean end on a signal."""

import asyncio
import gc
import signal
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
_GIVE_BACK_EVERY = 10
_LARGEST_REUSED_BLOCK = 2**25 - 2**13
_M_TRIM_THRESHOLD = -1  # Parameters of glibc's `mallopt`.
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def new_loop() -> asyncio.AbstractEventLoop:
    try:
        from uvloop import new_event_loop
    except ImportError:
        return asyncio.new_event_loop()
    return new_event_loop()


def run(main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(main)


def on_stop_signal(stop: Callable[[], object]) -> None:
    """Call `stop` on the first SIGTERM or Ctrl-C. A second one ends the process at once."""
    loop = asyncio.get_running_loop()
    signals = (signal.SIGINT, signal.SIGTERM)

    def stopping(*_: object) -> None:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(stop)

    if threading.current_thread() is threading.main_thread():
        for number in signals:
            signal.signal(number, stopping)


def share_one_heap() -> None:
    """Call this before any thread starts.

    glibc gives each thread a heap, and `malloc_trim` does not shrink those. Each thread that had once ingested the
    audit would keep about 10 MB.
    """
    if glibc := _glibc():
        glibc.mallopt(_M_ARENA_MAX, 1)


def tune_gc() -> None:
    """Call this after start-up. What is loaded by then stays, and calls make few cycles, so collect less often."""
    gc.freeze()
    gc.set_threshold(20_000, 1, 1)  # Failures do make some, so the older generations are collected promptly.
    tune_malloc()
    if glibc := _glibc():
        # Several large messages at once would make glibc shrink and grow the heap for each, and new pages are slow.
        glibc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BLOCK)
        glibc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def tune_malloc() -> None:
    """Make glibc reuse the memory of large messages, and return unused memory to the system from time to time."""
    # Once glibc has freed a block this large, it stops handing memory back and asking again for each large message.
    bytes(_LARGEST_REUSED_BLOCK)
    asyncio.get_running_loop().call_later(_GIVE_BACK_EVERY, _give_back_memory)


def _give_back_memory() -> None:
    """What glibc kept from a burst returns to the system."""
    if glibc := _glibc():
        glibc.malloc_trim(0)
        asyncio.get_running_loop().call_later(_GIVE_BACK_EVERY, _give_back_memory)


def _glibc() -> Any:
    """None where the C library is another one. Those have no such calls, and keep less memory."""
    with suppress(ImportError, OSError):
        import ctypes

        library = ctypes.CDLL("libc.so.6")
        return library if hasattr(library, "malloc_trim") else None
    return None
