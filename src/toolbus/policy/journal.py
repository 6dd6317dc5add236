"""A process's journal: lines that are in the operating system's hands, and so outlive it, once `append` returns.

It is a folder of numbered segments, with a lock beside it that the process holds for as long as it lives.
A segment starts as zeros and is mapped into memory, so a line costs no system call.
"""

import mmap
import os
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

_FIRST_SIZE, SEGMENT_SIZE = 2**14, 2**20  # A segment is folded in one transaction, which other writers wait for.
MOST_SEGMENTS = 2048  # That wait to be folded, as while the store is away.


def _take_lock(folder: Path) -> sqlite3.Connection | None:
    """SQLite's lock works on every platform, ends with its process, and is already imported."""
    with suppress(sqlite3.Error), ExitStack() as stack:
        lock = stack.enter_context(closing(sqlite3.connect(folder.with_suffix(".lock"), 0, check_same_thread=False)))
        lock.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE")
        stack.pop_all()
        return lock
    return None


class Journal:
    def __init__(self, parent: Path) -> None:
        self.folder = parent / secrets.token_hex(12)
        self._lock: sqlite3.Connection | None = None
        self._map: mmap.mmap | None = None
        self._segment = self._earlier = 0

    @property
    def written(self) -> int:
        """Bytes, in all segments."""
        return self._earlier + (0 if self._map is None else self._map.tell())

    @property
    def is_ready(self) -> bool:
        return self._map is not None

    def append(self, line: bytes) -> None:
        """Raises `OSError` if the line cannot be written."""
        try:
            if self._map is not None:
                self._map.write(line)
                return
        except ValueError:  # It does not fit.
            pass
        self.start_segment(len(line)).write(line)

    def start_segment(self, room: int = 0) -> mmap.mmap:
        self._close_segment()
        self._lock = self._lock or _take_lock(self.folder)
        if self._lock is None:
            raise OSError("its folder cannot be locked")
        self.folder.mkdir(mode=0o700, exist_ok=True)
        if len(segments(self.folder)) >= MOST_SEGMENTS:
            raise OSError("too much of it is waiting for the store")
        size = max(room, min(_FIRST_SIZE + self._earlier, SEGMENT_SIZE))
        with open(self.folder / str(self._segment + 1), "w+b", buffering=0) as file:
            if os.write(file.fileno(), bytes(size)) < size:  # So a full disk is an error here, not a signal later.
                raise OSError("the disk is full")
            self._map = mmap.mmap(file.fileno(), size)
        self._segment += 1
        return self._map

    def _close_segment(self) -> None:
        self._earlier, full, self._map = self.written, self._map, None
        if full is not None:
            full.close()

    def close(self) -> None:
        self._close_segment()
        if self._lock:
            self._lock.close()
        self.folder, self._lock = self.folder.with_name(secrets.token_hex(12)), None  # For a call that ends late.


def lines_in(folder: Path, segment: int, position: int = 0) -> bytes:
    """The whole lines from a position on. One that is half written has a NUL in it, or no end yet."""
    try:
        with open(folder / str(segment), "rb") as file:
            file.seek(position)
            data = file.read().partition(b"\0")[0]
    except FileNotFoundError:  # Another process has finished with it.
        return b""
    return data[: data.rfind(b"\n") + 1]


def segments(folder: Path) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(folder) if name.isdecimal())
    except FileNotFoundError:
        return []


def journals_in(parent: Path) -> Iterator[Path]:
    return (each for each in parent.glob("*") if each.is_dir())


def is_abandoned(folder: Path) -> bool:
    if lock := _take_lock(folder):
        lock.close()
    return lock is not None


def remove(folder: Path, before: int | None = None) -> None:
    """Remove the segments before one, or else the whole journal. Another process may be doing the same."""
    for number in segments(folder):
        if before is None or number < before:
            (folder / str(number)).unlink(missing_ok=True)
    if before is None:
        with suppress(OSError):
            folder.with_suffix(".lock").unlink(missing_ok=True)
            folder.rmdir()
