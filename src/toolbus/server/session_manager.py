"""The legacy HTTP sessions of one endpoint. They are limited in number, private to a caller, and end when idle."""

import asyncio
from collections import OrderedDict
from functools import partial
from itertools import islice
from time import monotonic

from toolbus.protocol.endpoint import Caller
from toolbus.protocol.errors import LIMITED
from toolbus.protocol.shares import Shares
from toolbus.server.asgi import HttpError
from toolbus.server.session import ServerSession
from toolbus.server.settings import HttpSettings

_MAX_EXAMINED = 200  # Sessions that are looked at to find an idle one, so that a full table costs a request little.


def _holder(caller: Caller) -> tuple[str, str, str | None]:
    """A session belongs to one caller at one address."""
    return caller.name, caller.account, caller.view


class SessionManager:
    def __init__(self, settings: HttpSettings) -> None:
        self._settings = settings
        self.open: dict[str, ServerSession] = {}
        self._idle_timers: dict[str, asyncio.TimerHandle] = {}
        self._shares = Shares(settings.max_sessions)
        self._by_account: dict[str, OrderedDict[str, ServerSession]] = {}  # The least recently used come first.

    def add(self, session: ServerSession) -> None:
        caller = session.caller
        if len(self.open) >= self._settings.max_sessions:
            replaced = self._to_replace(caller)
            if replaced is None:
                session.close()
                raise HttpError(503, "Too many sessions are open. Close one, or raise max_sessions.", code=LIMITED)
            replaced.close()
        self.open[session.id] = session
        self._shares.add(caller)
        self._by_account.setdefault(caller.account, OrderedDict())[session.id] = session
        session.on_end.append(partial(self._remove, session, caller))
        session.on_end.append(caller.on_revoked(session.close))
        self._check_after(self._settings.idle, session)

    def _remove(self, session: ServerSession, caller: Caller) -> None:
        del self.open[session.id]
        self._idle_timers.pop(session.id).cancel()
        self._shares.release(caller)
        held = self._by_account[caller.account]
        del held[session.id]
        if not held:
            del self._by_account[caller.account]

    def _to_replace(self, newcomer: Caller) -> ServerSession | None:
        """Clients seldom end their sessions. So the caller with the most loses one, or else the newcomer does."""
        donor = self._shares.donor(newcomer)
        held = self._by_account.get(donor or newcomer.account, OrderedDict())
        oldest = list(islice(held.values(), _MAX_EXAMINED))
        for session in oldest:
            if not (session.busy or session.push):
                return session
            held.move_to_end(session.id)  # It is in use, so the next search starts with others.
        return oldest[0] if donor else None

    def _end_when_idle(self, session: ServerSession) -> None:
        left = self._settings.idle - (0 if session.busy else monotonic() - session.last_heard)
        if left <= 0 and session.push and not self._settings.close_idle_streams:
            left = self._settings.idle
        if left <= 0:
            session.close()
        else:
            self._check_after(left, session)

    def _check_after(self, seconds: float, session: ServerSession) -> None:
        self._idle_timers[session.id] = asyncio.get_running_loop().call_later(seconds, self._end_when_idle, session)

    def find(self, id: str, caller: Caller) -> ServerSession:
        session = self.open.get(id)
        if session is None or (session.caller is not caller and _holder(session.caller) != _holder(caller)):
            raise HttpError(404, "Unknown session. Send `initialize` to open a new one.")
        session.caller = caller  # Its roles may have changed.
        self._by_account[caller.account].move_to_end(session.id)
        return session

    def close(self) -> None:
        for session in list(self.open.values()):
            session.close()
