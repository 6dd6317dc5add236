"""A listening port that can be opened, drained and opened again."""

import asyncio
import errno
import socket
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from toolbus.protocol.errors import UsageError
from toolbus.server.connection_table import capacity_for, raise_descriptor_limit
from toolbus.server.exchange import ExchangeHandler
from toolbus.server.http import HttpApp
from toolbus.server.http_connection import HttpConnection, Port

if TYPE_CHECKING:
    from ssl import SSLContext

    from toolbus.server.tls import RenewableCertificate

_KEEP_ALIVE = 75  # Longer than clients and proxies keep a connection, so that they close first and lose no request.
_LINGER = 0.5
_BACKLOG = 2048


class HttpListener:
    """`handle` gets every request. It is `app.handle`, or middleware around that."""

    def __init__(self, app: HttpApp, handle: ExchangeHandler) -> None:
        self.app = app
        self.number = app.settings.port
        idle_timeout = app.settings.idle if app.settings.close_idle_streams else _KEEP_ALIVE
        self._port = Port(handle, app.memory, app.connections, idle_timeout, copy_context())
        self._listening: tuple[asyncio.Server, socket.socket] | None = None
        self._tls: SSLContext | None = None
        self.certificate_digest: str | None = None
        self.certificate: RenewableCertificate | None = None
        if app.settings.tls:
            from toolbus.server import tls

            self.certificate = tls.RenewableCertificate(app.settings.tls)
            self._tls = self.certificate.first.context
            self.certificate_digest = self.certificate.first.digest

    @property
    def url(self) -> str:
        """The address for a client on this machine, without the route."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.app.settings.host, self.app.settings.host)
        if ":" in host:
            host = f"[{host}]"
        scheme = "https" if self.app.settings.tls else "http"
        return f"{scheme}://{host}:{self.number}{self.app.prefix}"

    @property
    def connections(self) -> int:
        return len(self._port.connections)

    async def open(self) -> None:
        """Listen. If the system refuses, raise a `UsageError` with the system's error as its cause."""
        host = self.app.settings.host
        self.app.connections.capacity = capacity_for(raise_descriptor_limit())
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, self.number), family=family, backlog=_BACKLOG)
        except (OSError, OverflowError) as error:
            taken = getattr(error, "errno", None) == errno.EADDRINUSE
            reason = "it is in use. Stop what uses it, or choose another port" if taken else str(error)
            if isinstance(error, PermissionError):
                reason = "the system refused. Choose a port above 10000; on HarmonyOS the application must also "
                reason += "declare ohos.permission.INTERNET"
            raise UsageError(f"Cannot listen on {host}:{self.number}: {reason}.") from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Accepted sockets inherit it.
        listener.setblocking(False)
        self.number = listener.getsockname()[1]
        self._port.is_draining = False
        self._port.context = copy_context()
        server = await asyncio.get_running_loop().create_server(
            partial(HttpConnection, self._port), sock=listener, backlog=_BACKLOG, ssl=self._tls
        )
        self._listening = server, listener

    def _stop_listening(self) -> list[socket.socket]:
        """Close the port, and return the connections that waited in the system's queue.

        Closing would reset those. Their clients may have sent a call already, and could not tell that it never ran.
        """
        if self._listening is None:
            return []
        server, listener = self._listening
        self._listening = None
        queued = []
        with suppress(OSError):  # The queue is empty.
            for _ in range(_BACKLOG):
                connection, _address = listener.accept()
                queued.append(connection)
        server.close()
        return queued

    async def _serve(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        timeout = _LINGER if self._tls else None  # A client that stalls in the TLS handshake has sent no call.
        async with asyncio.timeout(timeout):
            await loop.connect_accepted_socket(partial(HttpConnection, self._port), connection, ssl=self._tls)

    async def close(self) -> None:
        """Stop listening, and give calls in flight their time to finish. Sessions survive, for the next `open`."""
        port = self._port
        queued = self._stop_listening()
        # If we close a connection that a client is about to use, it cannot tell whether that call ran. So each reply
        # now says `Connection: close`, and a connection that stays idle gets a refusal before it is closed.
        port.is_draining = True
        for connection in port.connections:
            connection.is_draining = True
        close_idle_at = monotonic() + _LINGER
        with suppress(TimeoutError):
            async with asyncio.timeout(self.app.settings.drain):
                await asyncio.gather(*map(self._serve, queued), return_exceptions=True)
                await asyncio.sleep(0.01)  # Connections that were just accepted get their turn.
                while port.connections or port.tasks:
                    if monotonic() > close_idle_at:
                        for connection in list(port.connections):
                            connection.close_unless_busy()
                    await self.app.end_streams()
                    await asyncio.sleep(0.01)
        for task in port.tasks.values():
            task.cancel()
        for connection in list(port.connections):
            connection.abort()
