"""Making HTTP requests to one origin, and saying of each failure whether the request can have run."""

import asyncio
import re
import zlib
from collections.abc import AsyncIterator, Awaitable, Hashable, Mapping
from typing import TYPE_CHECKING
from urllib.parse import urljoin

from yarl import URL

from toolbus._version import TOOLBUS_VERSION
from toolbus.client.http_client import Credentials, Response, SentRequest, origin
from toolbus.client.http_connection import ClientConnection
from toolbus.client.http_pool import ConnectionPool, basic_credentials
from toolbus.client.sent_request import RequestOnConnection
from toolbus.protocol.errors import OutcomeUnknown, Unavailable
from toolbus.protocol.headers import HEADER_NAME

if TYPE_CHECKING:
    from aiohttp import CookieJar

_MOST_TRIES = 4
_MOST_RECENT_HEADS = 64
_LONGEST_RECENT_HEAD = 2**13
_READS = ("GET", "HEAD")
_DEFAULT_HEADERS = {"Accept": "*/*", "Accept-Encoding": "gzip", "User-Agent": f"toolbus/{TOOLBUS_VERSION}"}
_FORBIDDEN_IN_VALUE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udc7f\udd00-\udfff]")
_FORBIDDEN_IN_TARGET = re.compile(r"[\x00-\x20\x7f]")
_NOT_AN_ADDRESS = "has a `url` that is not an http or https address"
_LARGEST_UNZIPPED_CHUNK = 2**20
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class OriginClient:
    """Our headers are secrets, so they follow no redirect to another origin.

    For a server that is not `is_mcp`, addresses are sent exactly as given, and redirects are left to the caller.
    Its cookies are not kept, because one that it sets for one user would be sent for the next.
    """

    def __init__(
        self, url: str, headers: Mapping[str, str], credentials: Credentials | None = None, *, is_mcp: bool = True
    ) -> None:
        self._url = url
        self._origin = origin(url)
        self._headers = dict(headers)
        self._credentials = credentials
        self._is_mcp = is_mcp
        self._pool: ConnectionPool | None = None
        self._unwritten: list[tuple[ClientConnection, bytes, bytes]] = []
        self._recent_heads: dict[Hashable, bytes] = {}  # Most requests differ from an earlier one only in their body.
        self._cookies: CookieJar | None = None  # A balancer may keep a session in place with a cookie.

    def _prepare(self) -> ConnectionPool:
        """This waits for the first request, so that bad settings fail a request like any other problem."""
        url = self._parse(self._url)
        try:
            pool = ConnectionPool(url)
        except ValueError:
            raise Unavailable("cannot be reached, as HTTP_PROXY or HTTPS_PROXY is not a valid address") from None
        own = {"Host": url.host_port_subcomponent or "", **_DEFAULT_HEADERS, **pool.headers}
        if credentials := basic_credentials(url):
            own["Authorization"] = credentials
        self._fixed_lines = _header_lines(own) | _header_lines(self._headers)
        self._target_prefix = pool.target_prefix
        self._pool = pool
        return pool

    def _parse(self, address: str) -> URL:
        try:
            url = URL(address, encoded=not self._is_mcp)
            is_valid = url.scheme in ("http", "https") and url.raw_host and url.port
        except ValueError:
            raise Unavailable(_NOT_AN_ADDRESS) from None
        if not is_valid or _FORBIDDEN_IN_TARGET.search(url.raw_path_qs):
            raise Unavailable(_NOT_AN_ADDRESS)
        return url

    def request(self, verb: str, url: str, headers: dict[str, str], body: bytes | None = None) -> "_Exchange":
        pool = self._pool or self._prepare()
        return _Exchange(pool, self._send(pool, verb, url, headers, body))

    def post_now(self, url: str, headers: dict[str, str], body: bytes) -> SentRequest | None:
        pool = self._pool
        signed_in = self._credentials.current_headers() if self._credentials else {}
        if pool is None or signed_in is None:
            return None
        sent = headers | signed_in if signed_in else headers
        try:
            head = self._head("POST", url, sent, body)
        except Unavailable:  # `request` will report it.
            return None
        connection = pool.take_idle()
        if connection is None:
            return None
        connection.expect_response()
        if not self._unwritten:
            asyncio.get_running_loop().call_soon(self._write_all)
        self._unwritten.append((connection, head, body))

        def resume() -> _Exchange:
            return _Exchange(pool, self._send(pool, "POST", url, headers, body, (connection, sent)))

        return RequestOnConnection(pool, connection, resume)

    def _write_all(self) -> None:
        """Requests that are written together wake their server once, which costs us less than a wake-up for each."""
        unwritten = self._unwritten
        self._unwritten = []
        for connection, head, body in unwritten:
            connection.write(head, body)

    async def _send(
        self,
        pool: ConnectionPool,
        verb: str,
        url: str,
        headers: dict[str, str],
        body: bytes | None,
        first_try: tuple[ClientConnection, dict[str, str]] | None = None,
    ) -> ClientConnection:
        """Return the connection on which the head of the final response has arrived.

        If the request has been sent once already, `first_try` has the connection and the headers of that.
        """
        tries = 0
        while True:
            tries += 1
            may_repeat = tries < _MOST_TRIES
            if first_try and tries == 1:
                connection, sent = first_try
            else:
                sent = headers | await self._credentials.headers() if self._credentials else headers
                head = self._head(verb, url, sent, body)
                connection = pool.take_idle() or await self._open(pool)
                connection.send(head, body or b"", is_head_only=verb == "HEAD")
            is_final = False
            try:
                while not connection.status:
                    await connection.more()
                if self._is_mcp and "set-cookie" in connection.headers:
                    self._keep_cookies(connection, url)
                if may_repeat and self._is_mcp and connection.status in (307, 308):
                    url = urljoin(url, connection.headers.get("location", ""))
                elif not (may_repeat and connection.status in (401, 403) and await self._renewed(sent, connection)):
                    is_final = True
                    return connection
            except OutcomeUnknown:
                # The server may have closed an idle connection just as we used it. Only a read is safe to repeat.
                if not (may_repeat and verb in _READS and connection.idle_since):
                    raise
            finally:
                if not is_final:
                    pool.release(connection)

    def _target(self, url: str) -> str:
        if origin(url).lower() != self._origin.lower():
            raise Unavailable(f"points to {origin(url)}. If you trust that, make it the server's `url`")
        return self._parse(url).raw_path_qs

    def _head(self, verb: str, url: str, headers: dict[str, str], body: bytes | None) -> bytes:
        cookies = ""
        if self._cookies:
            kept = self._cookies.filter_cookies(URL(url))
            cookies = "; ".join(f"{name}={cookie.coded_value}" for name, cookie in kept.items())
        request = (verb, url, tuple(headers.items()), cookies)
        start = self._recent_heads.get(request)
        if start is None:
            start = self._head_without_length(verb, url, headers, cookies)
            if len(self._recent_heads) >= _MOST_RECENT_HEADS:
                self._recent_heads.clear()
            if len(start) <= _LONGEST_RECENT_HEAD:
                self._recent_heads[request] = start
        if not body and verb in _READS:
            return start + b"\r\n"
        return b"%bContent-Length: %d\r\n\r\n" % (start, len(body or b""))

    def _head_without_length(self, verb: str, url: str, headers: dict[str, str], cookies: str) -> bytes:
        lines = self._fixed_lines | _header_lines(headers)
        if cookies:
            configured = lines.get("cookie", "").partition(": ")[2].strip()
            lines |= _header_lines({"Cookie": f"{configured}; {cookies}" if configured else cookies})
        lines.pop("transfer-encoding", None)
        lines.pop("content-length", None)
        start = f"{verb} {self._target_prefix}{self._target(url)} HTTP/1.1\r\n"
        return "".join([start, *lines.values()]).encode(errors="surrogateescape")

    async def _open(self, pool: ConnectionPool) -> ClientConnection:
        try:
            return await pool.open()
        except (OSError, UnicodeError) as error:  # The second is for a host name that cannot be looked up.
            cause = "the port is closed" if isinstance(error, ConnectionRefusedError) else str(error)
            cause = cause or ("timed out" if isinstance(error, TimeoutError) else "it dropped the connection")
            raise Unavailable(f"cannot be reached at {self._origin}: {cause}. Start it, or correct `url`") from None

    def _keep_cookies(self, connection: ClientConnection, url: str) -> None:
        if self._cookies is None:
            from aiohttp import CookieJar

            self._cookies = CookieJar(unsafe=True)
        self._cookies.update_cookies_from_headers(connection.headers.getall("set-cookie"), URL(url))

    async def _renewed(self, sent: dict[str, str], connection: ClientConnection) -> bool:
        if self._credentials is None:
            return False
        challenge = ", ".join(connection.headers.getall("www-authenticate", ()))  # Bearer's need not be the first.
        return await self._credentials.renew(self._headers | sent, connection.status, challenge)

    async def close(self) -> None:
        if self._pool:
            self._pool.close()


class _Exchange:
    """Gives the response, and returns its connection to the pool afterwards."""

    def __init__(self, pool: ConnectionPool, sending: Awaitable[ClientConnection]) -> None:
        self._pool = pool
        self._sending = sending

    async def __aenter__(self) -> Response:
        connection = await self._sending
        self._connection = connection
        is_zipped = connection.headers.get("content-encoding", "").lower() in ("gzip", "deflate")
        chunks = _unzipped(connection) if is_zipped else connection
        return Response(connection.status, connection.headers, chunks, connection.is_complete)

    async def __aexit__(self, *error: object) -> None:
        self._pool.release(self._connection)


def _header_lines(headers: Mapping[str, str]) -> dict[str, str]:
    """Each header's line by its name in lower case, so that a later header replaces an earlier one."""
    lines = {}
    for name, value in headers.items():
        if not HEADER_NAME.fullmatch(name) or _FORBIDDEN_IN_VALUE.search(value):
            raise Unavailable(f"cannot be sent the header {name!r}, as it has a character that HTTP does not allow")
        lines[name.lower()] = f"{name}: {value}\r\n"
    return lines


async def _unzipped(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """A few bytes may stand for very many, so they are unpacked in steps, at each of which the reader can stop."""
    stream = None  # A body may consist of several.
    async for chunk in chunks:
        data = b""
        while chunk or len(data) == _LARGEST_UNZIPPED_CHUNK:
            stream = stream or zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                data = stream.decompress(chunk, _LARGEST_UNZIPPED_CHUNK)
            except zlib.error:
                raise OutcomeUnknown("sent a compressed response that is damaged") from None
            yield data
            chunk = stream.unconsumed_tail
            if stream.eof:
                chunk = stream.unused_data
                data = b""
                stream = None
            if chunk:
                await asyncio.sleep(0)
    if stream:
        raise OutcomeUnknown("sent a compressed response that is incomplete")
