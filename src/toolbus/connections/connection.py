"""The adapter towards upstreams: an open link as an endpoint. `modern.py` and `legacy.py` supply each era."""

from pathlib import Path
from typing import Protocol

from toolbus.connections.calls import Calls
from toolbus.connections.link import Call
from toolbus.connections.settings import ServerSettings
from toolbus.protocol.endpoint import Context, Endpoint
from toolbus.protocol.revisions import CALL, TARGET_FIELD, TOOLBUS_VERSION
from toolbus.protocol.wire import Json

CLIENT = {"name": "toolbus", "version": TOOLBUS_VERSION}


class Connection(Endpoint, Protocol):
    """A server that is ready for requests."""

    hello: Json  # Its `capabilities`, `serverInfo`, `instructions` and `protocolVersion`.

    @property
    def calls(self) -> Calls | None:
        """None in our own process, where there is nothing to supervise."""


class Era:
    """What the two eras' adapters share."""

    hello: Json

    def __init__(self, calls: Calls, settings: ServerSettings) -> None:
        self.calls, self._settings = calls, settings
        self._callers: set[str] = set()
        uris = (root if "://" in root else Path(root).absolute().as_uri() for root in settings.roots)
        self._roots = {"roots": [{"uri": uri} for uri in uris]} if settings.roots else None

    def _meta(self, method: str, params: Json, ctx: Context) -> Json:
        meta = {**params["_meta"]} if "_meta" in params else {}
        if ctx.trace:  # Only a caller's request has one.
            if len(self._callers) < 2:
                self._callers.add(ctx.caller.name)
            meta["traceparent"] = ctx.trace
        if method == CALL or ctx.progress_token is not None:  # Progress extends a timeout, whoever is watching.
            meta["progressToken"] = self.calls.last_id + 1
        return meta

    def _whose(self) -> Call | None:
        """The call that a message is about, when the transport does not say. None unless that is certain.

        It is if only one call is at work, or all are one client's, which can tell its own calls apart.
        """
        waiting = [call for call in self.calls.waiting.values() if call.method in TARGET_FIELD]
        at_work = [*waiting, *(call for call in self.calls.abandoned.values() if call.method in TARGET_FIELD)]
        clients = {
            (call.ctx.caller.name, call.ctx.session or self._settings.scope != "shared" or call) for call in at_work
        }
        return min(waiting, key=lambda call: call.asking) if waiting and len(clients) == 1 else None

    def _log(self, params: Json, call: Call | None) -> None:
        """A server logs outside calls too, so a line that is tied to none is passed on only while it has one user."""
        if call := call or (self._whose() if len(self._callers) < 2 else None):
            call.ctx.log(params)
