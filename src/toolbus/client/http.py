"""The two HTTP transports: Streamable HTTP, and the HTTP+SSE that it replaced."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from time import monotonic
from urllib.parse import urljoin

from toolbus._util.backoff import Backoff
from toolbus._util.deadlines import DeadlineTimer
from toolbus._util.task_set import TaskSet
from toolbus.client.http_client import HttpClient, Response, SentRequest
from toolbus.client.memory_limit import ALWAYS_CHEAP, too_costly
from toolbus.client.transport import Carrier, PendingRequest, Transport
from toolbus.protocol.errors import McpError, OutcomeUnknown, TransportError, Unavailable
from toolbus.protocol.framing import Events
from toolbus.protocol.headers import MODERN_ERRORS
from toolbus.protocol.json import JsonObject, decode, encode

_POST = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
_GET = {"accept": "text/event-stream"}
_NO_REPLY = "ended its response without a reply"
_MIN_RESUME_DELAY = 0.05
_END_AFTER_REPLY = 1.0  # Seconds for which a stream may stay open after its reply.
_LISTEN_BACKOFF = Backoff(0.5, 30.0)
_SIGN_IN = (
    ": it rejected the token, which may be mistyped, expired, revoked or missing."
    " Give it valid credentials in `headers`, or with `--header` if the command has its address."
    " If it has none there, sign in with `toolbus login`"
)
# Others, such as a proxy's 408 or 503, may come after the request has run.
_REFUSALS = {400, 401, 402, 403, 404, 405, 406, 407, 410, 411, 413, 414, 415, 421, 429, 431}
_TEMPORARY_STATUSES = {
    408,
    409,
    429,
    500,
    502,
    503,
    504,
}  # 409: the server has yet to notice that our last stream was cut.


class NeedsCredentials(Unavailable):
    """A server that is running, and takes no request without other credentials."""


class Refused(Unavailable):
    """A status by which a server says that it did not run the request."""

    def __init__(self, response: Response, detail: str = "") -> None:
        self.status = response.status
        wait = response.headers.get("retry-after", "")
        self.is_about_credentials = self.status in (401, 403)
        more = f" ({detail[:200]})" if detail else ""
        if self.is_about_credentials:
            more = _SIGN_IN
        data = {"retryAfter": int(wait)} if wait.isdecimal() and len(wait) < 10 and int(wait) else None
        super().__init__(f"answered HTTP {self.status}{more}", data)


def _within_memory_limit(data: bytes) -> bytes:
    if problem := too_costly(data):
        raise OutcomeUnknown(problem)
    return data


def _fail(call: PendingRequest | None, error: Exception) -> None:
    error.__traceback__ = error.__context__ = None
    if call:
        call.fail(error if isinstance(error, McpError) else OutcomeUnknown(f"broke the protocol: {error}"))


class _HttpTransport(Transport):
    def __init__(self, url: str, http: HttpClient) -> None:
        super().__init__()
        self._url = url
        self.url = url
        self._http = http
        self._session: str | None = None
        self._tasks = TaskSet()
        self._closed = False

    def _session_headers(self) -> dict[str, str]:
        headers = {"mcp-protocol-version": self.version} if self.version else {}
        return headers | {"mcp-session-id": self._session} if self._session else headers

    def send(
        self, message: JsonObject, call: PendingRequest | None = None, headers: dict[str, str] | None = None
    ) -> None:
        if self._closed:  # A call that is given up now still tries to send its cancellation.
            return
        self._send(encode(message), call, headers or {})

    def _send(self, body: bytes, call: PendingRequest | None, headers: dict[str, str]) -> None:
        self._start(partial(self._post, body, call, headers), call)

    def _start(self, post: Callable[[], Awaitable[None]], call: PendingRequest | None) -> asyncio.Task[None]:
        task = self._tasks.start(self._post_or_fail(post, call))
        if call:
            call.carrier = task
        return task

    async def _post_or_fail(self, post: Callable[[], Awaitable[None]], call: PendingRequest | None) -> None:
        try:
            await post()
        except (McpError, ValueError) as error:
            _fail(call, error)
        finally:
            if call:  # Tracebacks lead back to the call. Without that cycle, it is freed as soon as it ends.
                call.carrier = None

    async def _post(self, body: bytes, call: PendingRequest | None, headers: dict[str, str]) -> None:
        raise NotImplementedError

    async def initialized(self, message: JsonObject) -> None:
        await self._post(encode(message), None, {})

    def _deliver(self, data: bytes, call: PendingRequest | None) -> None:
        if len(data) > ALWAYS_CHEAP:
            _within_memory_limit(data)
        if self.on_bytes(data):
            return
        try:
            message = decode(data, lenient=True)
        except ValueError:
            return
        self.on_message(message, call)

    async def _failure(self, response: Response, call: PendingRequest | None) -> McpError:
        """What a status of 300 or more means for a call."""
        try:
            body = decode(_within_memory_limit(await response.read()))
            error = McpError.from_wire(body["error"])
        except (ValueError, LookupError, TypeError):
            body = {}
            error = None
        if error and call and body.get("id") == call.id and response.status not in (401, 403):
            return error
        if error and response.status == 400 and error.code in MODERN_ERRORS:  # It may not have read as far as the id.
            return error
        if response.status not in _REFUSALS:
            fix = ", a redirect. Make its target the `url`" if response.status < 400 else ""
            return OutcomeUnknown(f"answered HTTP {response.status}{fix}")
        return Refused(response, error.message if error else "")

    async def close(self) -> None:
        self.end("was closed")
        self._closed = True
        await self._tasks.stop()
        await self._http.close()


class StreamableHttpTransport(_HttpTransport):
    kind = "http"

    def __init__(self, url: str, http: HttpClient) -> None:
        super().__init__(url, http)
        self._ending_streams: DeadlineTimer[Carrier] = DeadlineTimer(lambda reader: reader.cancel())

    @property
    def stateful(self) -> bool:
        return self._session is not None

    def _opens_session(self, headers: dict[str, str]) -> bool:
        return self.version is None and not headers

    def _post_headers(self, headers: dict[str, str]) -> dict[str, str]:
        return {**_POST, **self._session_headers(), **headers}

    def _send(self, body: bytes, call: PendingRequest | None, headers: dict[str, str]) -> None:
        opens_session = self._opens_session(headers)
        if call and not opens_session and (sent := self._http.post_now(self._url, self._post_headers(headers), body)):
            sent.on_message = partial(self._deliver_only_message, call)
            sent.on_other = partial(self._read_in_task, sent, call)
            call.carrier = sent
        else:
            super()._send(body, call, headers)

    def _deliver_only_message(self, call: PendingRequest, data: bytes) -> None:
        call.carrier = None
        try:
            self._deliver(data, call)
        except (McpError, ValueError) as error:
            _fail(call, error)
        if not call.reply.done():
            call.fail(OutcomeUnknown(_NO_REPLY))

    def _read_in_task(self, sent: SentRequest, call: PendingRequest) -> None:
        if not self._closed:
            task = self._start(lambda: self._read_response(sent.exchange(), call), call)
            task.add_done_callback(lambda _: sent.cancel())  # The task may be cancelled before it starts.

    async def _post(self, body: bytes, call: PendingRequest | None, headers: dict[str, str]) -> None:
        exchange = self._http.request("POST", self._url, self._post_headers(headers), body)
        await self._read_response(exchange, call, self._opens_session(headers))

    async def _read_response(
        self, exchange: AbstractAsyncContextManager[Response], call: PendingRequest | None, opens_session: bool = False
    ) -> None:
        events = None
        try:
            async with exchange as response:
                if response.status >= 300:
                    raise await self._failure(response, call)
                if opens_session:
                    self._session = response.headers.get("mcp-session-id")
                if response.streams:
                    events = Events()
                    await self._read(response, events, call)
                else:
                    self._deliver(await response.read(), call)
        except OutcomeUnknown:
            if not (events and events.last_id and self.version):
                raise
        while call and not call.reply.done():
            await self._resume(events, call)

    async def _failure(self, response: Response, call: PendingRequest | None) -> McpError:
        failure = await super()._failure(response, call)
        status = response.status
        # The spec says 404; servers that follow the TypeScript SDK's example say 400.
        if self._session and (status == 404 or (status == 400 and "session" in failure.message.lower())):
            self.end("forgot our session")
            return Unavailable("forgot our session")
        return failure

    async def _read(self, response: Response, events: Events, call: PendingRequest | None) -> None:
        async for chunk in response.chunks:
            for name, data in events.feed(chunk):
                if name == "message":
                    self._deliver(data, call)
            if call and call.reply.done():
                if call.carrier and not response.has_arrived():
                    await self._wait_for_end(response, call.carrier)
                return

    async def _wait_for_end(self, response: Response, reader: Carrier) -> None:
        """A stream should end after its reply. If it does, its connection is used again."""
        self._ending_streams.watch(reader, monotonic() + _END_AFTER_REPLY)
        try:
            await response.read()
        finally:
            self._ending_streams.cancel(reader)

    async def _resume(self, events: Events | None, call: PendingRequest) -> None:
        """A legacy server may close a call's stream, or the network may cut it. The rest is there to be fetched."""
        if not (events and events.last_id and self.version):
            raise OutcomeUnknown(_NO_REPLY)
        await asyncio.sleep(1 if events.retry is None else max(events.retry, _MIN_RESUME_DELAY))
        with suppress(TransportError):  # Such an error is about the GET. The call itself did arrive.
            if await self._get(events, call):
                return
        raise OutcomeUnknown(f"{_NO_REPLY}, and would not resume it")

    async def _get(self, events: Events, call: PendingRequest | None) -> bool:
        """Read one GET stream until it ends or is cut. Return whether the server has one."""
        events.reconnect()
        headers = _GET | self._session_headers() | ({"last-event-id": events.last_id} if events.last_id else {})
        given = False
        try:
            async with self._http.request("GET", self._url, headers) as response:
                self._answered.set()
                if response.status in _TEMPORARY_STATUSES:
                    raise Refused(response)
                if given := response.status == 200 and response.streams:
                    await self._read(response, events, call)
        except OutcomeUnknown:
            if not given:
                raise
        return given

    async def initialized(self, message: JsonObject) -> None:
        self._answered = asyncio.Event()
        await super().initialized(message)
        self._tasks.start(self._listen())
        with suppress(TimeoutError):  # Some servers hold the headers back until they have an event.
            await asyncio.wait_for(self._answered.wait(), 0.5)

    async def _listen(self) -> None:
        """Keep open the stream for what belongs to no call, if the server has one."""
        events = Events()
        failures = 0
        had_stream = False
        while not self.ended.done():
            try:
                if not await self._get(events, None):
                    return self.end("forgot our session") if had_stream else None
                failures = 0
                had_stream = True
            except (TransportError, ValueError):
                failures += 1
            await asyncio.sleep(max(_LISTEN_BACKOFF.delay(failures + 1), events.retry or 0))

    async def close(self) -> None:
        try:
            if self._session and not self.ended.done():
                with suppress(TransportError, TimeoutError):
                    async with asyncio.timeout(1), self._http.request("DELETE", self._url, self._session_headers()):
                        pass
        finally:
            await super().close()


class SseTransport(_HttpTransport):
    kind = "sse"

    async def open(self) -> None:
        self._endpoint: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._tasks.start(self._listen())
        await asyncio.wait([self._endpoint, self.ended], return_when=asyncio.FIRST_COMPLETED)
        if not self._endpoint.done():
            raise Unavailable(self.ended.result())

    async def _listen(self) -> None:
        reason = "closed its stream"
        events = Events()
        try:
            async with self._http.request("GET", self._url, _GET) as response:
                if response.status != 200 or not response.streams:
                    refusal = Refused(response)
                    if refusal.is_about_credentials:
                        raise refusal
                    raise Unavailable(f"{refusal.message}, not MCP. Check `url`")
                async for chunk in response.chunks:
                    for name, data in events.feed(chunk):
                        if name == "endpoint" and not self._endpoint.done():
                            self._endpoint.set_result(urljoin(self._url, data.decode().strip()))
                        elif name == "message":
                            self._deliver(data, None)
        except (McpError, ValueError) as error:
            reason = str(error)
        self.fail_all(reason)

    async def _post(self, body: bytes, call: PendingRequest | None, headers: dict[str, str]) -> None:
        async with self._http.request(
            "POST", self._endpoint.result(), _POST | self._session_headers(), body
        ) as response:
            if response.status >= 300:
                raise await self._failure(response, call)
            await response.read()
