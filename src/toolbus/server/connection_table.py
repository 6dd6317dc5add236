"""A port's open connections and who holds each, so that nobody can use up the process's file descriptors.

A connection is anonymous until a request on it has passed authentication. Anonymous connections are closed first.
"""

import asyncio
import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from itertools import islice
from typing import Protocol

from toolbus.protocol.endpoint import Caller
from toolbus.protocol.errors import LIMITED
from toolbus.server.asgi import HttpError
from toolbus.telemetry.logs import Sampled

CONNECTIONS = "toolbus.connections"  # The key of the table in an ASGI scope, for the routes that are not MCP's.
MAX_DESCRIPTORS = 2**16
MAX_ANONYMOUS = 8192
AFTER_REVOCATION = 1.0  # Seconds that a request stays open, so that the caller can be told why it ends.
MAX_HEADER_BYTES = 2**24  # Of all the connections whose headers are unusually large.


class Connection(Protocol):
    def is_idle(self) -> bool:
        """Whether it has no request in flight and no reply left to send."""

    def current_request(self) -> object:
        """The request in flight, or None."""

    def abort(self) -> None: ...


def raise_descriptor_limit() -> int:
    """Raise the process's soft limit toward its hard limit, and return it."""
    if sys.platform == "win32":
        return MAX_DESCRIPTORS
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return MAX_DESCRIPTORS
    for wanted in (MAX_DESCRIPTORS, hard, 10_240):  # macOS may allow only the last, whatever its hard limit says.
        if soft < wanted <= MAX_DESCRIPTORS:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return wanted
    return min(soft, MAX_DESCRIPTORS)


def capacity_for(descriptors: int) -> int:
    """How many connections to accept. The other descriptors are for the store, the journal and the upstreams."""
    reserved = max(descriptors // 4, min(descriptors // 2, 1024))
    return descriptors - reserved


class ConnectionTable:
    """A connection is known by its client's address, as in an ASGI scope. Every table has the oldest first."""

    def __init__(self) -> None:
        self.capacity = MAX_DESCRIPTORS
        self.owners: dict[Hashable, Caller] = {}
        self._stop_watching: dict[Hashable, Callable[[], object]] = {}
        self._open: dict[Hashable, Connection] = {}
        self._anonymous: dict[Hashable, None] = {}
        self._by_owner: dict[str, dict[Hashable, None]] = {}
        self._large_headers: dict[Hashable, int] = {}
        self._log = Sampled("toolbus.http")

    def opened(self, address: Hashable, connection: Connection) -> None:
        self._evict(address)  # One client address can reach two of our addresses, and the table holds only one.
        if self._anonymous and (len(self._open) >= self.capacity or len(self._anonymous) >= MAX_ANONYMOUS):
            self._evict(next(iter(self._anonymous)))
        self._open[address] = connection
        self._anonymous[address] = None

    def closed(self, address: Hashable, connection: Connection) -> None:
        if self._open.get(address) is connection:
            del self._open[address]
            self._large_headers.pop(address, None)
            self._forget_owner(address)

    def identify(self, address: Hashable, caller: Caller) -> None:
        """Note who sent a request. If the port is full, the caller with the most connections gives one up."""
        if self.owners.get(address) is caller or address not in self._open:
            return
        # New connections always have room to send their first request.
        if address in self._anonymous and len(self.owners) >= self.capacity * 7 // 8:
            self._make_room(caller.account)
        self._forget_owner(address)
        self.owners[address] = caller
        self._by_owner.setdefault(caller.account, {})[address] = None
        self._stop_watching[address] = caller.on_revoked(lambda: self._note_revoked(address, caller))

    def _note_revoked(self, address: Hashable, caller: Caller) -> None:
        request = self._open[address].current_request()
        asyncio.get_running_loop().call_later(AFTER_REVOCATION, self._end_revoked, address, caller, request)

    def _end_revoked(self, address: Hashable, caller: Caller, request: object) -> None:
        """A later request is not this caller's. It may renew the token, or be another user's through a proxy."""
        if self.owners.get(address) is not caller:
            return
        if request is not None and self._open[address].current_request() is request:
            self._evict(address, "because its token was revoked or has expired")
        else:
            self._forget_owner(address)
            self._anonymous[address] = None

    def account_of(self, address: Hashable) -> str:
        """Whose share a connection uses. Anonymous connections have one together."""
        owner = self.owners.get(address)
        return owner.account if owner else ""

    def _make_room(self, account: str) -> None:
        most = max(self._by_owner.values(), key=len)
        own = self._by_owner.get(account, {})
        to_shrink = most if len(most) > len(own) + 1 or not own else own
        idle = next((address for address in islice(to_shrink, 1000) if self._open[address].is_idle()), None)
        if idle is None and (to_shrink is own or len(to_shrink) == 1):
            problem = f"The port is full, and you have {len(own)} connections in use. Close some, and try again."
            raise HttpError(503, problem, [(b"retry-after", b"1"), (b"connection", b"close")], LIMITED)
        self._evict(idle or next(iter(to_shrink)))

    def holds_headers(self, address: Hashable, size: int) -> None:
        """Count headers that are unusually large. Anyone can send them, with no token."""
        if address in self._open:
            self._large_headers[address] = size
        while sum(self._large_headers.values()) > MAX_HEADER_BYTES:
            self._evict(max(self._large_headers, key=self._large_headers.__getitem__))

    def _forget_owner(self, address: Hashable) -> None:
        self._anonymous.pop(address, None)
        owner = self.owners.pop(address, None)
        if owner is not None:
            self._stop_watching.pop(address)()
            del self._by_owner[owner.account][address]
            if not self._by_owner[owner.account]:
                del self._by_owner[owner.account]

    def _evict(self, address: Hashable, reason: str = "to free its place") -> None:
        if connection := self._open.get(address):
            if self._log.wanted():
                self._log.write(f"a connection was closed {reason}", caller=self.account_of(address) or None)
            self.closed(address, connection)
            connection.abort()
