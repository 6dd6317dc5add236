"""A connection whose server cannot pass on the secrets that toolbus gave it."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace

from toolbus.client.http_client import Credentials
from toolbus.client.masking import Masker, SecretMasker
from toolbus.client.secret_values import Secret, find_secrets
from toolbus.client.session import Connection
from toolbus.protocol.endpoint import Request, RequestContext
from toolbus.protocol.errors import McpError, UsageError
from toolbus.protocol.json import JsonObject
from toolbus.protocol.unparsed import parsed
from toolbus.upstreams.providers.base import ConnectContext

_SIGN_INS_KEPT = 4  # A token may still work after it has been refreshed.


class _GivenSecrets(Masker):
    """The secrets in a server's settings, and the latest tokens of its sign-in."""

    def __init__(self, secrets: Iterable[Secret]) -> None:
        self._fixed = list(secrets)
        self._sign_ins: deque[Mapping[str, str]] = deque(maxlen=_SIGN_INS_KEPT)
        self.current = SecretMasker(self._fixed)
        self.has_sign_in = False

    def add_sign_in(self, headers: Mapping[str, str]) -> None:
        if headers and headers not in self._sign_ins:
            self._sign_ins.append(dict(headers))
            tokens = [secret for each in self._sign_ins for secret in find_secrets(each)]
            self.current = SecretMasker([*self._fixed, *tokens])

    def text(self, text: str) -> str:
        return self.current.text(text)

    def value(self, value: object) -> object:
        return self.current.value(value)


class _WatchedCredentials:
    def __init__(self, credentials: Credentials, secrets: _GivenSecrets) -> None:
        self._credentials = credentials
        self._secrets = secrets

    async def headers(self) -> dict[str, str]:
        headers = await self._credentials.headers()
        self._secrets.add_sign_in(headers)
        return headers

    def current_headers(self) -> dict[str, str] | None:
        headers = self._credentials.current_headers()
        if headers:
            self._secrets.add_sign_in(headers)
        return headers

    async def renew(self, sent: Mapping[str, str], status: int, challenge: str) -> bool:
        return await self._credentials.renew(sent, status, challenge)


class _MaskedConnection:
    def __init__(self, connection: Connection, secrets: _GivenSecrets) -> None:
        self._connection = connection
        self._secrets = secrets
        self.dispatcher = connection.dispatcher
        self.server_info: JsonObject = secrets.current.value(connection.server_info)

    async def handle(self, request: Request, ctx: RequestContext) -> JsonObject:
        secrets = self._secrets
        if not secrets.current.is_empty:
            return await secrets.call(self._connection.handle, request, ctx)
        result = await self._connection.handle(request, ctx)
        if not secrets.current.is_empty:  # This request was the first to use a sign-in.
            result = secrets.current.value(parsed(result))
        return result


@asynccontextmanager
async def masked_connection(
    connect: Callable[[ConnectContext], AbstractAsyncContextManager[Connection]],
    context: ConnectContext,
) -> AsyncIterator[Connection]:
    """Connect to a server. If it has no secret and cannot get one, its own connection is used, at no cost."""
    secrets = _GivenSecrets(context.secrets)

    def credentials() -> Credentials | None:
        found = context.credentials()
        secrets.has_sign_in = found is not None
        return None if found is None else _WatchedCredentials(found, secrets)

    async with AsyncExitStack() as stack:
        try:
            connection = await stack.enter_async_context(connect(replace(context, credentials=credentials)))
        except (McpError, UsageError) as error:
            secrets.error(error)
            raise
        needs_mask = secrets.has_sign_in or not secrets.current.is_empty
        yield _MaskedConnection(connection, secrets) if needs_mask else connection
