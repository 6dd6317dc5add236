"""Messages over a pair of pipes, one a line: our own stdio, or a child's."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, cast

from toolbus._util.pipe_size import USUAL_SIZE, enlarge
from toolbus.protocol.framing import Lines
from toolbus.protocol.json import encode
from toolbus.protocol.pieces import PIECE, Piece, TextPiece, pieces_of

MAX_BACKLOG = 16 * 2**20  # Bytes waiting for a reader, past which notifications are dropped.
_LARGE = 2**15


class LinePipe(asyncio.Protocol):
    """Hands each line to `on_line` (`None` for one that is too long), and joins the messages of one loop turn.

    Large messages are encoded only as fast as they are read. For that, the writer's protocol must pass on
    `pause_writing` and `resume_writing`.
    """

    def __init__(self, on_line: Callable[[bytes | None], object]) -> None:
        self._on_line = on_line
        self._lines = Lines()
        self._loop = asyncio.get_running_loop()
        self._queued: list[bytes] = []
        self._pieces: deque[Piece] = deque()  # They wait for the writer. Meanwhile, `_queued` is empty.
        self._pieces_size = 0
        self._expects_large = False  # Looking for long texts in every message would slow the small ones.
        self._is_paused = False
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self.writer: asyncio.WriteTransport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.writer = cast(asyncio.WriteTransport, transport)  # One-way pipes: the owner sets this afterwards.

    def data_received(self, data: bytes) -> None:
        for line in self._lines.feed(data):
            if line is None or (line and not line.isspace()):
                self._on_line(line)

    def eof_received(self) -> bool:
        if not self.ended.done():
            self.data_received(b"\n")
            self.ended.set_result(None)
        return True  # The other side may still be reading.

    def connection_lost(self, error: Exception | None) -> None:
        self.eof_received()

    @property
    def backlog(self) -> int:
        return 0 if self.writer.is_closing() else self.writer.get_write_buffer_size() + self._pieces_size

    def send(self, message: Any) -> None:
        if self._expects_large:
            return self._send_pieces(pieces_of(message))
        data = encode(message)
        if len(data) > _LARGE:  # Joining it to others would only copy it.
            self.flush()
            return self._send_pieces([data])
        if not self._queued:
            self._loop.call_soon(self.flush)
        self._queued.append(data)

    def flush(self) -> None:
        queued = self._queued
        self._queued = []
        if queued and not self.writer.is_closing():
            self.writer.write(b"\n".join([*queued, b""]))

    def _send_pieces(self, pieces: list[Piece]) -> None:
        size = sum(map(len, pieces))
        if size > USUAL_SIZE:
            enlarge(self.writer)
        self._pieces += [*pieces, b"\n"]
        self._pieces_size += size + 1
        self._write_pieces()
        self._expects_large = size > PIECE or bool(self._pieces)

    def _write_pieces(self) -> None:
        while self._pieces and not self._is_paused and not self.writer.is_closing():
            self.writer.writelines(self._take_pieces())
        if self.writer.is_closing():
            self._pieces.clear()

    def _take_pieces(self) -> list[bytes | memoryview]:
        """Enough for one write."""
        taken = []
        size = 0
        while self._pieces and (size < PIECE or len(self._pieces[0]) < _LARGE):
            piece = self._pieces.popleft()
            size += len(piece)
            taken.append(piece.encoded() if isinstance(piece, TextPiece) else piece)
        self._pieces_size -= size
        return taken

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._loop.call_soon(self._write_pieces)

    def close(self) -> None:
        """Close the writer, which first sends all that waits."""
        self.flush()
        while self._pieces and not self.writer.is_closing():
            self.writer.writelines(self._take_pieces())
        self.writer.close()
