"""An open transport as an endpoint. `stateless.py` and `handshake.py` implement the protocol revisions."""

import logging
from pathlib import Path
from typing import Protocol

from toolbus._version import TOOLBUS_VERSION
from toolbus.client.dispatcher import RequestDispatcher
from toolbus.client.settings import ClientSettings
from toolbus.client.transport import PendingRequest
from toolbus.protocol.endpoint import OWNER, Endpoint, RequestContext
from toolbus.protocol.json import JsonObject
from toolbus.protocol.revisions import MODERN, TARGET_FIELD, TOOLS_CALL
from toolbus.protocol.tasks import TASKS_RESULT
from toolbus.telemetry import span_attributes, spans

log = logging.getLogger("toolbus.connections")
CLIENT_INFO = {"name": "toolbus", "version": TOOLBUS_VERSION}
_OWNERS_CLIENT = "client"  # The caller that has the `client` token is the owner, in an MCP client.
_CALLS = {*TARGET_FIELD, TASKS_RESULT}  # The requests during which a server may log or ask for input.


def is_toolbus(info: object) -> bool:
    """Whether a `clientInfo` or a `serverInfo` is that of a toolbus gateway."""
    return isinstance(info, dict) and info.get("name") == CLIENT_INFO["name"]


class Connection(Endpoint, Protocol):
    """A server that is ready for requests."""

    server_info: JsonObject  # Its `capabilities`, `serverInfo`, `instructions` and `protocolVersion`.

    @property
    def dispatcher(self) -> RequestDispatcher | None:
        """None in our own process, where there is nothing to supervise."""


class BaseClientSession:
    """What the sessions of all protocol revisions share."""

    server_info: JsonObject

    def __init__(self, dispatcher: RequestDispatcher, settings: ClientSettings) -> None:
        self.dispatcher = dispatcher
        self._settings = settings
        self._users: set[str] = set()  # Who has used this connection. Two are enough to know that it is shared.
        self._warnings: set[str] = set()
        uris = (root if "://" in root else Path(root).absolute().as_uri() for root in settings.roots)
        self._roots = {"roots": [{"uri": uri} for uri in uris]} if settings.roots else None

    def _meta(self, method: str, params: JsonObject, ctx: RequestContext) -> JsonObject:
        meta = {**params["_meta"]} if "_meta" in params else {}
        if len(self._users) < 2 and (method in TARGET_FIELD or ctx.trace):  # Our own requests have no trace.
            self._users.add(OWNER.name if ctx.caller.name == _OWNERS_CLIENT else ctx.caller.name)
        if ctx.trace:
            meta["traceparent"] = ctx.trace
            if spans.exporter:
                self._describe_in_span(ctx.trace)
        if method == TOOLS_CALL or ctx.progress_token is not None:  # Progress extends a timeout, whoever is watching.
            meta["progressToken"] = self.dispatcher.last_id + 1
        return meta

    def _describe_in_span(self, trace: str) -> None:
        transport = self.dispatcher.transport
        attributes = span_attributes.sent_to(transport.url, transport.version or MODERN, self.dispatcher.last_id + 1)
        spans.add_to_client_span(trace, attributes)

    def _owning_call(self) -> PendingRequest | None:
        """The call that a message is about, when the transport does not say. None unless that is certain.

        A server may go on working after a call has ended, so nothing is certain once it has had a second user.
        With one user, it is certain if only one call is in flight, or if all belong to one client,
        which can tell them apart.
        """
        if len(self._users) > 1:
            return None
        waiting = [call for call in self.dispatcher.waiting.values() if call.method in _CALLS]
        in_flight = [*waiting, *(call for call in self.dispatcher.abandoned.values() if call.method in _CALLS)]
        if not waiting or len(set(map(self._client_of, in_flight))) > 1:
            return None
        return min(reversed(waiting), key=lambda call: call.input_requests)  # A server usually asks early in a call.

    def _client_of(self, call: PendingRequest) -> object:
        """A value that is equal for the calls of one client."""
        ctx = call.ctx
        # A modern request does not say which client sent it, but a user's own token shows that one person sent it.
        has_own_token = ctx.headers is not None and ctx.caller.credential is not None
        is_from_one_person = has_own_token or not self._settings.shared
        return ctx.caller.name, ctx.session or is_from_one_person or call

    def _log(self, params: JsonObject, call: PendingRequest | None) -> None:
        if call := call or self._owning_call():
            call.ctx.log(params)
        elif len(self._users) > 1:
            self._warn_once(f"sent a log message that was not passed on. {self._why_unknown('message')}")

    def _why_unknown(self, what: str) -> str:
        """Why `_owning_call` found no call, and the fix."""
        unknown = f"toolbus cannot tell whose call this {what} belongs to"
        if len(self._users) > 1:
            return f"{unknown}, as several users share this server. Give it `scope: caller` in the configuration."
        if any(call.method in _CALLS for call in self.dispatcher.waiting.values()):
            return f"{unknown}, as several calls are in flight. Give the server `scope: caller` or `scope: session`."
        return f"{unknown}, as no call is in flight. The server must ask before it answers the call."

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warnings:
            self._warnings.add(problem)
            log.warning("the server %r %s", self.dispatcher.transport.name, problem)
