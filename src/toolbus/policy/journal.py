"""A process's journal: lines that are in the operating system's hands, and so outlive it, once `append` returns.

It is a folder of numbered segments, with a lock beside it that the process holds for as long as it lives.
"""

import os
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

SEGMENT_SIZE = 8 * 2**20
MOST_SEGMENTS = 256  # That wait to be folded, as while the store is away.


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
        self.written = 0  # Bytes, in all segments.
        self._lock: sqlite3.Connection | None = None
        self._file, self._segment, self._full_at = -1, 0, 0

    @property
    def is_ready(self) -> bool:
        return self.written < self._full_at

    def append(self, line: bytes) -> None:
        """Raises `OSError` if the line is not wholly written."""
        if self.written >= self._full_at:
            self.start_segment()
        try:
            if os.write(self._file, line) < len(line):
                raise OSError("the disk is full")
        except OSError:
            self._full_at = 0  # Nothing may follow a torn line.
            raise
        self.written += len(line)

    def start_segment(self) -> None:
        self._lock = self._lock or _take_lock(self.folder)
        if self._lock is None:
            raise OSError("its folder cannot be locked")
        self.folder.mkdir(mode=0o700, exist_ok=True)
        if len(segments(self.folder)) >= MOST_SEGMENTS:
            raise OSError("too much of it is waiting for the store")
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
        file = os.open(self.folder / str(self._segment + 1), flags, 0o600)
        self._close_segment()
        self._file = file
        os.write(file, b"\n")  # A full disk still has room for an empty file.
        self._segment, self._full_at = self._segment + 1, self.written + SEGMENT_SIZE

    def _close_segment(self) -> None:
        if self._file >= 0:
            os.close(self._file)
        self._file, self._full_at = -1, 0

    def close(self) -> None:
        self._close_segment()
        if self._lock:
            self._lock.close()
        self.folder, self._lock = self.folder.with_name(secrets.token_hex(12)), None  # For a call that ends late.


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
