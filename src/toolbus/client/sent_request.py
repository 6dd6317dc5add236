"""A request that was sent without a task. Most responses arrive whole, and then no task is ever needed."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from contextvars import copy_context

from toolbus.client.http_client import Response, is_event_stream
from toolbus.client.http_connection import ClientConnection
from toolbus.client.http_pool import ConnectionPool
from toolbus.protocol.framing import only_message

Exchange = AbstractAsyncContextManager[Response]


class RequestOnConnection:
    """The `SentRequest` of `OriginClient`."""

    __slots__ = ("_connection", "_context", "_pool", "_resume", "on_message", "on_other")

    on_message: Callable[[bytes], None]
    on_other: Callable[[], None]

    def __init__(self, pool: ConnectionPool, connection: ClientConnection, resume: Callable[[], Exchange]) -> None:
        self._pool = pool
        self._connection: ClientConnection | None = connection
        self._resume = resume
        self._context = copy_context()  # A connection's own context is that of the call which opened it.
        connection.on_progress = self._check

    def _check(self, connection: ClientConnection) -> None:
        if connection.is_waiting_for_body():
            return
        connection.on_progress = None
        message = _whole_message(connection)
        if message is None:
            self._context.run(self.on_other)
        else:
            self._connection = None
            self._pool.release(connection)
            self._context.run(self.on_message, message)
        del self.on_message, self.on_other  # They refer to this object, which would make a reference cycle.

    def exchange(self) -> Exchange:
        self._connection = None
        return self._resume()

    def cancel(self) -> None:
        if connection := self._connection:
            self._connection = None
            if connection.on_progress:
                connection.on_progress = None
                del self.on_message, self.on_other
            self._pool.release(connection)


def _whole_message(connection: ClientConnection) -> bytes | None:
    headers = connection.headers
    if connection.status != 200 or "set-cookie" in headers or "content-encoding" in headers:
        return None
    body = connection.whole_body()
    return only_message(body) if body is not None and is_event_stream(headers) else body
