"""A connection to one API. It lists the operations as tools, and makes an HTTP request for each call."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from yarl import URL

from toolbus.client.http_client import Credentials, origin
from toolbus.protocol.endpoint import Request, RequestContext
from toolbus.protocol.errors import (
    INTERNAL,
    McpError,
    OutcomeUnknown,
    Unavailable,
    UsageError,
    no_such_method,
    not_found,
)
from toolbus.protocol.json import JsonObject
from toolbus.protocol.messages import object_param
from toolbus.protocol.results import SERVER_FAILED, error_result
from toolbus.protocol.revisions import MODERN, TOOL, TOOLS_CALL
from toolbus.protocol.schema import invalid_arguments
from toolbus.upstreams.openapi.api import Api
from toolbus.upstreams.openapi.http import ApiClient, is_same_origin
from toolbus.upstreams.openapi.operations import READS, Reserved
from toolbus.upstreams.openapi.replies import MAX_REPLY, Reply
from toolbus.upstreams.openapi.requests import InvalidArgument, build_request
from toolbus.upstreams.openapi.sources import AddressSource, FileSource
from toolbus.upstreams.providers.base import ConnectContext

_FROM_A_PROXY = (502, 504)  # The API behind it may have run the request.
_SEE_OTHER = 303  # The usual answer to a write that has succeeded.
_NOT_MODIFIED = 304
_QUICK = 2**19  # Bytes of a reply that is parsed on the event loop.


class _OptionalSignIn:
    """With no `login` in the settings, a 401 is the API's own error, and the model gets its body."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    async def headers(self) -> dict[str, str]:
        return await self._credentials.headers()

    def current_headers(self) -> dict[str, str] | None:
        return self._credentials.current_headers()

    async def renew(self, sent: Mapping[str, str], status: int, challenge: str) -> bool:
        try:
            return await self._credentials.renew(sent, status, challenge)
        except Unavailable:
            return False


@asynccontextmanager
async def connect_api(
    specification: Path | str, url: str | None, headers: dict[str, str], has_login: bool, context: ConnectContext
) -> AsyncIterator["ApiConnection"]:
    """`specification` is a file or an address. With no `url`, the API must be at the origin of that address."""
    credentials = context.credentials()
    if credentials and not has_login:
        credentials = _OptionalSignIn(credentials)
    reserved = _reserved(URL(url or ""), headers)
    timeout = context.client.call_timeout
    async with AsyncExitStack() as stack:
        source: FileSource | AddressSource
        if isinstance(specification, Path):
            source = FileSource(specification, reserved)
        else:
            address = URL(specification)
            gets_credentials = url is None or is_same_origin(address, URL(url))
            client = ApiClient(address, headers, credentials) if gets_credentials else ApiClient(address, {}, None)
            stack.push_async_callback(client.close)
            source = AddressSource(address, client, reserved, timeout)
        api = await source.read()
        base = URL(url) if url else _own_address(api, specification)
        client = ApiClient(base, headers, credentials)
        stack.push_async_callback(client.close)
        yield ApiConnection(source, api, base, client, reserved, timeout)


def _reserved(url: URL, headers: dict[str, str]) -> Reserved:
    cookies = ";".join(value for name, value in headers.items() if name.lower() == "cookie").split(";")
    names = {"header": list(headers), "query": list(url.query), "cookie": [each.partition("=")[0] for each in cookies]}
    return frozenset((location, name.strip().lower()) for location in names for name in names[location])


def _own_address(api: Api, specification: Path | str) -> URL:
    """Whoever wrote the specification must not choose where calls and credentials go."""
    if isinstance(specification, str):
        with suppress(ValueError):
            address = URL(specification).join(URL(api.address))
            if is_same_origin(address, URL(specification)):
                return URL(specification).with_path(address.path)
    named = f"https:{api.address}" if api.address.startswith("//") else api.address
    raise UsageError(f"add `url`, with the API's address. The specification says {named[:200]!r}")


class ApiConnection:
    dispatcher = None

    def __init__(
        self,
        source: FileSource | AddressSource,
        api: Api,
        base: URL,
        client: ApiClient,
        reserved: Reserved,
        timeout: float,
    ) -> None:
        self._source = source
        self._api = api
        self._base = base
        self._client = client
        self._reserved = reserved
        self._timeout = timeout
        self._was_listed = False
        self.server_info: JsonObject = {
            "serverInfo": api.info,
            "capabilities": {"tools": {}},
            "protocolVersion": MODERN,
            "transport": "http",  # The pool reads the list of such a server again about once a minute.
        }

    async def handle(self, request: Request, ctx: RequestContext) -> JsonObject:
        if request.method == TOOLS_CALL:
            return await self._call(
                request.params["name"], object_param(request.params, "arguments"), request.is_relayed
            )
        if request.method == TOOL.method:
            return await self._list()
        raise no_such_method(request.method)

    async def _list(self) -> JsonObject:
        if self._was_listed:
            try:
                self._api = await self._source.read()
            except UsageError as error:  # The last good specification stays in use.
                raise McpError(INTERNAL, str(error)) from None
        self._was_listed = True
        return {"tools": [operation.tool for operation in self._api.operations.values()]}

    async def _call(self, name: str, arguments: JsonObject, is_relayed: bool) -> JsonObject:
        operation = self._api.operations.get(name)
        if operation is None:
            raise not_found("tool", name, self._api.operations)
        try:
            request = await build_request(operation, arguments, self._reserved)
        except InvalidArgument as error:
            raise invalid_arguments(name, [str(error)]) from None
        path = self._base.raw_path.rstrip("/") + request.path
        query = "&".join(filter(None, [self._base.raw_query_string, *request.query]))
        url = self._client.at(path, query)
        reply = await self._client.send(operation.method, url, request.headers, request.body, self._timeout, MAX_REPLY)
        if reply.status in _FROM_A_PROXY:
            raise OutcomeUnknown(f"answered {reply.as_error_text()}")
        is_finished_write = reply.status == _SEE_OTHER and operation.method not in READS
        if reply.status < 300 or reply.status == _NOT_MODIFIED or is_finished_write:
            uri = origin(str(self._base)) + path
            if len(reply.body) <= _QUICK:
                return reply.as_result(uri, is_relayed)
            return await asyncio.to_thread(reply.as_result, uri, is_relayed)
        result = error_result(reply.as_error_text() + self._advice(reply))
        return result | {"_meta": {SERVER_FAILED: True}} if reply.status >= 500 else result

    def _advice(self, reply: Reply) -> str:
        if reply.status < 400:
            return "\nThe redirect was not followed. toolbus stays at the API's origin, and does not repeat a write."
        base_path = re.sub(r"^(\w+:)?//[^/]*", "", self._api.address).rstrip("/")
        if reply.status == 404 and base_path and self._base.path == "/":
            return f"\nThe server's `url` has no path, but the specification puts the API under {base_path[:200]}."
        return ""
