"""The end of the pipeline. It sends a call to its server, records each send, and retries only when that is safe."""

import asyncio
import logging
from collections.abc import Awaitable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

from toolbus._util.backoff import Backoff
from toolbus.catalog.catalog import Catalog
from toolbus.catalog.entry import Entry, entry_of
from toolbus.catalog.names import prefixed_uri
from toolbus.protocol.apps import APP_SCHEME, view_uris, with_view_uris
from toolbus.protocol.call_record import Send
from toolbus.protocol.endpoint import BackChannel, Request, RequestContext
from toolbus.protocol.errors import METHOD_NOT_FOUND, McpError, OutcomeUnknown, ToolError, Unavailable
from toolbus.protocol.json import JsonObject, packed_length
from toolbus.protocol.outcome import OK, Outcome
from toolbus.protocol.revisions import ACKNOWLEDGED, COMPLETE, LISTEN, RESOURCES_READ, UPDATED
from toolbus.protocol.subscriptions import URIS, covers
from toolbus.upstreams.pool import Pool

log = logging.getLogger("toolbus.bus")
MAX_TRIES = 3
LARGEST_REPEATED = 4 * 2**20  # Bytes. A larger request may be what ended its server, and would do so again.
_MAY_BE_TOO_LARGE = "The request was over 4 MiB, which may be more than the server accepts. Send less at a time."
_RETRY_BACKOFF = Backoff(initial=0.1, jitter=0.5)


class Router:
    """Sends a request to its server, under the name that the server knows."""

    def __init__(self, pool: Pool, catalog: Catalog) -> None:
        self._pool = pool
        self._catalog = catalog

    async def route(self, request: Request, ctx: RequestContext) -> JsonObject:
        entry = entry_of(request)
        record = request.record
        began = monotonic()
        tries = 1
        uncertain_error = None  # The error message of the first try that may have run.
        while True:
            if record.withdrawn:
                raise Unavailable("The call has already ended, so it is not sent.")
            send = Send(entry)
            record.sends.append(send)
            try:
                result = await self._send(entry, request, ctx)
            except ToolError:  # From an endpoint in this process.
                send.outcome = Outcome.ERROR
                raise
            except McpError as error:
                send.outcome = error.outcome
                # Only here does this outcome prove that the request was not sent. Middleware may raise it too.
                if error.outcome == Outcome.UNAVAILABLE:
                    record.sends.remove(send)
                else:
                    uncertain_error = uncertain_error or error.message
                if error.failure == "protocol":
                    log.warning("%s broke the protocol: %s", entry.id, error.message)
                if error.failure != "transport":
                    raise
                if error.outcome == Outcome.UNKNOWN and packed_length(request.params) > LARGEST_REPEATED:
                    raise OutcomeUnknown(f"{error.message}\n{_MAY_BE_TOO_LARGE}", error.data) from None
                delay = _retry_delay(error, tries, began + entry.settings.call_timeout, ctx)
                if delay is None or (uncertain_error and not entry.idempotent):
                    # This try was not sent, but an earlier one may have run.
                    if uncertain_error and isinstance(error, Unavailable):
                        raise OutcomeUnknown(uncertain_error) from None
                    raise
            else:
                send.outcome = Outcome.ERROR if result.get("isError") else OK
                return result
            await asyncio.sleep(delay)
            tries += 1

    def _send(self, entry: Entry, request: Request, ctx: RequestContext) -> Awaitable[JsonObject]:
        if entry.unavailable_reason:
            raise Unavailable(entry.unavailable_reason, {"retryAfter": None})
        upstream = self._pool.servers.get(entry.server)
        if upstream is None:
            raise Unavailable(f"The server {entry.server!r} was removed.", {"retryAfter": None})
        method = request.method
        params = request.params
        field = entry.kind.key
        if entry.task_only:
            params = params | {"task": {}}
        if method == COMPLETE:
            ref = params["ref"] | {field if field == "name" else "uri": entry.upstream_name}
            return _completion_or_empty(upstream.handle(Request(method, params | {"ref": ref}), ctx))
        if method == LISTEN:
            ctx = replace(ctx, channel=_PublicUriChannel(ctx.channel, entry))
            return upstream.handle(Request(method, {"notifications": {URIS: [entry.upstream_name]}}), ctx)
        forwarded = Request(method, params.copy(), request.id)
        forwarded.params[field] = entry.upstream_name
        if method == RESOURCES_READ:
            is_prefixed = params["uri"] == prefixed_uri(entry.server, entry.upstream_name)
            named = replace(entry, public_name=params["uri"]) if is_prefixed else entry
            forwarded.is_relayed = request.is_relayed and named.public_name == named.upstream_name
            return _public_contents(upstream.handle(forwarded, ctx), named)
        if entry.views or entry.server in self._catalog.uri_conflicts:
            return _with_prefixed_links(upstream.handle(forwarded, ctx), entry, self._catalog)
        forwarded.is_relayed = request.is_relayed
        return upstream.handle(forwarded, ctx)


def _retry_delay(error: McpError, tries: int, deadline: float, ctx: RequestContext) -> float | None:
    """Return the seconds to wait, or None if no try or no time is left, or the error has its own `retryAfter`."""
    if tries == MAX_TRIES or (isinstance(error.data, dict) and "retryAfter" in error.data):
        return None
    delay = _RETRY_BACKOFF.delay(tries)
    return delay if monotonic() + delay < min(deadline, ctx.deadline or deadline) else None


async def _with_prefixed_links(pending: Awaitable[JsonObject], entry: Entry, catalog: Catalog) -> JsonObject:
    """Add the server's prefix to the links and views in a result, if they might lead to another server."""
    public_uri = partial(catalog.public_uri, entry.server)

    def prefixed(block: Any) -> Any:
        is_link = isinstance(block, dict) and block.get("type") == "resource_link"
        if not is_link or str(block.get("uri")).startswith(("http:", "https:")):
            return block
        uri = str(block.get("uri"))
        if uri.startswith(APP_SCHEME):
            return block | {"uri": public_uri(uri)}
        return block | {"uri": prefixed_uri(entry.server, uri)} if entry.server in catalog.uri_conflicts else block

    result = await pending
    if view_uris(result.get("_meta")):
        result = result | {"_meta": with_view_uris(result["_meta"], public_uri)}
    if not isinstance(result.get("content"), list):
        return result
    return result | {"content": [prefixed(block) for block in result["content"]]}


async def _completion_or_empty(result: Awaitable[JsonObject]) -> JsonObject:
    try:
        return await result
    except McpError as error:
        if error.code != METHOD_NOT_FOUND:
            raise
        return {"completion": {"values": []}}  # The gateway declares completions, but this server has none.


async def _public_contents(pending: Awaitable[JsonObject], entry: Entry) -> JsonObject:
    result = await pending
    if "cacheScope" in result:  # The gateway decides who may read it, so no shared cache may keep it.
        result = result | {"cacheScope": "private"}
    ttl = result.get("ttlMs", 0)
    if type(ttl) is not int or ttl < 0:
        result = result | {"ttlMs": 0}
    contents = result.get("contents")
    if entry.public_name != entry.upstream_name and isinstance(contents, list):
        result = result | {"contents": [_with_public_uri(part, entry) for part in contents]}
    return result


def _with_public_uri(part: JsonObject, entry: Entry) -> JsonObject:
    if not (isinstance(part, dict) and str(part.get("uri")).startswith(entry.upstream_name)):
        return part
    return part | {"uri": entry.public_name + part["uri"].removeprefix(entry.upstream_name)}


class _PublicUriChannel(BackChannel):
    """Passes on only what was subscribed to, under the URI that the caller knows."""

    def __init__(self, channel: BackChannel, entry: Entry) -> None:
        self._channel = channel
        self._entry = entry

    def notify(self, method: str, params: JsonObject) -> None:
        if method == ACKNOWLEDGED:
            self._channel.notify(method, params)
        elif method == UPDATED and covers(self._entry.upstream_name, str(params.get("uri"))):
            self._channel.notify(method, _with_public_uri(params, self._entry))
