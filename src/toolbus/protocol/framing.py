"""Cutting a stream of bytes into lines, and lines into server-sent events."""

import re

from toolbus.protocol.json import MAX_MESSAGE

_SHORT_CHUNK = 2**14
_USUAL_START = re.compile(rb"(?:event: message\r?\n)?data: ")


class Lines:
    """Feed it chunks; it returns the lines that they complete.

    `None` stands for a line past the limit. It comes as soon as the limit is passed, and the line's rest is skipped.
    """

    def __init__(self, limit: int = MAX_MESSAGE) -> None:
        self._limit = limit
        self._parts: list[bytes] = []
        self.unfinished = 0  # The size of the line that has not ended yet.

    def feed(self, chunk: bytes) -> list[bytes | None]:
        # `split` is quicker for many short lines. It looks at one byte at a time, so `find` is quicker for long ones.
        if not self.unfinished and len(chunk) <= min(_SHORT_CHUNK, self._limit) and chunk.endswith(b"\n"):
            return [*chunk[:-1].split(b"\n")]
        lines: list[bytes | None] = []
        start = 0
        while (end := chunk.find(b"\n", start)) >= 0:
            line = chunk[start:end]
            if self.unfinished <= self._limit:
                if self.unfinished:
                    line = b"".join([*self._parts, line])
                lines.append(line if len(line) <= self._limit else None)
            self._parts = []
            self.unfinished = 0
            start = end + 1
        if start < len(chunk) and self.unfinished <= self._limit:
            self.unfinished += len(chunk) - start
            self._parts.append(chunk[start:])
            if self.unfinished > self._limit:
                self._parts.clear()
                lines.append(None)
        return lines


class Events:
    """Feed it chunks of an event stream; it returns `(event, data)`. Raises `ValueError` past the limit."""

    def __init__(self, limit: int = MAX_MESSAGE) -> None:
        self._limit = limit
        self.last_id: str | None = None  # Of the last event that arrived whole.
        self.retry: float | None = None  # Seconds that the server asks us to wait before reconnecting.
        self.reconnect()

    def reconnect(self) -> None:
        """Forget an event that was cut off: the server sends it again."""
        self._lines = Lines(self._limit + len(b"data: "))
        self._id = self.last_id
        self._event = b""
        self._after_return = False
        self._is_between_events = True
        self._data: bytes | None = None  # The event's first line of data.
        self._more = bytearray()  # Its other lines, each after a line end.

    def feed(self, chunk: bytes) -> list[tuple[str, bytes]]:
        if not chunk:
            return []
        if self._is_between_events and len(chunk) <= self._limit and (data := only_message(chunk)):
            return [("message", data)]
        skip = self._after_return and chunk.startswith(b"\n")
        self._after_return = chunk.endswith(b"\r")
        if skip or b"\r" in chunk:
            chunk = chunk[skip:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        events = []
        for line in self._lines.feed(chunk):
            if line is None:
                raise self._too_large()
            if line:
                self._field(line)
                continue
            if self._data is not None:
                data = self._data + self._more if self._more else self._data
                events.append((self._event.decode(errors="replace") or "message", data))
                self._more.clear()
            self._event = b""
            self._data = None
            self.last_id = self._id
        if self._size() + self._lines.unfinished > self._limit + len(b"data: "):
            raise self._too_large()
        self._is_between_events = chunk.endswith(b"\n\n") and not self._after_return
        return events

    def _size(self) -> int:
        return len(self._data or b"") + len(self._more)

    def _too_large(self) -> ValueError:
        return ValueError(f"an event is over {self._limit} bytes")

    def _field(self, line: bytes) -> None:
        if line.startswith(b"data: "):  # The other way would copy a long line twice.
            name = b"data"
            value = line[len(b"data: ") :]
        else:
            name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
            value = value.removeprefix(b" ")
        if name == b"data":
            if self._data is None:
                self._data = value
            else:
                self._more += b"\n" + value
            if self._size() > self._limit:
                raise self._too_large()
        elif name == b"event":
            self._event = value
        elif name == b"id" and b"\0" not in value:
            self._id = value.decode(errors="replace")
        elif name == b"retry" and value.isdigit() and len(value) < 10:
            self.retry = int(value) / 1000


def only_message(stream: bytes) -> bytes | None:
    """The data, if this is one whole message with one line of data and no id. Most replies arrive like that."""
    start = _USUAL_START.match(stream)
    end = b"\r\n\r\n" if stream.endswith(b"\r\n\r\n") else b"\n\n"
    if start is None or not stream.endswith(end):
        return None
    data = stream[start.end() : -len(end)]
    return data if data.find(b"\n") < 0 and data.find(b"\r") < 0 else None


def event(data: bytes, name: bytes = b"message") -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name, data)
