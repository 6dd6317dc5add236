"""The channel to a host application: JSON-RPC in both directions over loopback, with one message on each line.

Every app on a device can reach loopback, so each side proves that it holds the secret, without sending it.
"""

import asyncio
import hmac
import itertools
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from toolbus._util.task_set import TaskSet
from toolbus.device.bridge import CONTROL, READING, Device, DeviceError, EventHandler, PlatformBridge, Refused
from toolbus.device.lifecycle import EVENTS
from toolbus.protocol import messages
from toolbus.protocol.errors import INTERNAL, INVALID_PARAMS, McpError, ToolError, UsageError, no_such_method
from toolbus.protocol.json import JsonObject
from toolbus.server.line_pipe import LinePipe
from toolbus.telemetry.errors import reported

SECRET = "TOOLBUS_CHANNEL_SECRET"
READY_TIMEOUT = 300
MAX_PENDING = 1000  # Requests in flight, each way.
MAX_DEFINITIONS = 1000  # Of each kind: tools, resources and prompts.
SYSTEM_OPERATIONS = frozenset({"register", "request_grant", "release_grant"})


class ChannelClosed(DeviceError):
    def __init__(self, advice: str = "") -> None:
        super().__init__("The host application has closed the channel.", advice)


class UnknownSecret(DeviceError):
    """The other end of the channel holds none of our secrets."""


class Channel:
    """One connection. `on_event` gets the host's events, and `destroy` when the host closes the connection."""

    def __init__(self, on_event: EventHandler) -> None:
        self.device = Device("device")  # As the host last described it in `ready`.
        self._on_event = on_event
        self._pipe = LinePipe(self._on_line)
        self._ids = itertools.count(1)
        self._trusted = False
        self._waiting: dict[int, asyncio.Future[JsonObject | None]] = {}
        self._answering = TaskSet()
        self._ready = asyncio.Event()

    @property
    def is_closed(self) -> bool:
        return self._pipe.ended.done()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    async def connect(self, port: int) -> None:
        """Raises `OSError` if nothing listens on the port."""
        await asyncio.get_running_loop().create_connection(lambda: self._pipe, "127.0.0.1", port)
        self._pipe.ended.add_done_callback(self._on_end)

    async def authenticate(self, secrets: Sequence[str]) -> None:
        """The host proves first, so it may hold any one of these secrets."""
        nonce = os.urandom(16).hex()
        hello = await self.request("hello", {"version": 1, "nonce": nonce})
        given = str(hello.get("proof") if isinstance(hello, dict) else "").encode(errors="replace")
        for secret in secrets:
            if isinstance(hello, dict) and hmac.compare_digest(given, _proof(secret, "host", nonce).encode()):
                self._trusted = True
                await self.request("authenticate", {"proof": _proof(secret, "server", hello.get("nonce"))})
                return
        raise UnknownSecret("The host application does not hold the secret.")

    async def wait_until_ready(self) -> None:
        await self._ready.wait()
        if self.is_closed:
            raise ChannelClosed()

    async def finish_requests(self, timeout: float) -> None:
        """Wait for the replies to the requests that are in flight now."""
        if self._waiting:
            await asyncio.wait(list(self._waiting.values()), timeout=timeout)

    async def close(self) -> None:
        self._pipe.ended.remove_done_callback(self._on_end)
        self._abandon_requests()
        try:
            if self._answering:  # Let the reply to `destroy` be sent before the channel closes.
                await asyncio.wait(self._answering, timeout=1)
        finally:
            self._pipe.close()

    async def request(self, method: str, params: JsonObject) -> object:
        if self.is_closed:
            raise ChannelClosed()
        if len(self._waiting) >= MAX_PENDING:
            raise DeviceError(f"The host application has {MAX_PENDING} calls to answer already.", "Try again later.")
        id = next(self._ids)
        self._waiting[id] = asyncio.get_running_loop().create_future()
        self._pipe.send(messages.request(id, method, params))
        try:
            reply = await self._waiting[id]
        finally:
            del self._waiting[id]
        if reply is None:
            raise ChannelClosed("It had not answered, so the call may or may not have run. Check before you repeat it.")
        if "error" not in reply:
            return {} if reply["result"] is None else reply["result"]
        error = McpError.from_wire(reply["error"])
        reason = error.data.get("reason") if isinstance(error.data, dict) else None
        if isinstance(reason, str):
            raise Refused(reason, error.message)
        raise DeviceError(error.message)

    def _on_line(self, line: bytes | None) -> None:
        message = None
        try:
            if line is None:
                raise messages.too_large()
            message = messages.parse(line)
            messages.check(message)
        except McpError as error:
            return self._pipe.send(error.reply(messages.id_of(message)))
        if "method" not in message:
            waiting = self._waiting.get(messages.id_of(message))
            if waiting and not waiting.done():
                waiting.set_result(message)
        elif self._trusted and len(self._answering) < MAX_PENDING:
            self._answering.start(self._answer(message))
        else:
            self._pipe.writer.close()

    async def _answer(self, message: JsonObject) -> None:
        id = message.get("id")
        try:
            reply = messages.response(id, await self._dispatch(message["method"], message.get("params") or {}))
        except McpError as error:
            reply = error.reply(id)
        except (UsageError, ToolError) as error:
            reply = McpError(INTERNAL, str(error)).reply(id)
        except Exception as error:
            reply = reported(error, "Internal error").reply(id)
        if id is not None:
            self._pipe.send(reply)

    async def _dispatch(self, method: str, params: JsonObject) -> JsonObject:
        if method in EVENTS:
            return await self._on_event(method, params)
        if method == "resource_updated":
            return await self._on_event(method, {"uri": messages.string_param(params, "uri")})
        if method != "ready":
            raise no_such_method(method)
        self.device = parse_ready(params)
        answer = await self._on_event("devices", {}) if self._ready.is_set() else {}
        self._ready.set()
        return answer

    def _abandon_requests(self) -> None:
        for waiting in self._waiting.values():
            if not waiting.done():
                waiting.set_result(None)

    def _on_end(self, _: object) -> None:
        self._abandon_requests()
        if self._ready.is_set():
            self._answering.start(self._answer(messages.notification("destroy")))
        self._ready.set()


class ChannelBridge(PlatformBridge):
    """For a host application that starts the server. The server ends when the channel does."""

    has_app = True

    def __init__(self, port: int | None) -> None:
        self._secret = os.environ.get(SECRET, "")
        if port is None or len(self._secret.strip()) < 16:
            raise UsageError(
                f"The channel bridge needs channel_port (--channel-port), and 16 characters or more in {SECRET}."
                " The host application chooses both."
            )
        self._port = port

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        self._channel = Channel(self.on_event)
        try:
            await self._channel.connect(self._port)
        except (OSError, OverflowError):
            problem = f"No host application listens on port {self._port}. It must, before it starts the server."
            raise UsageError(problem) from None
        try:
            await self._handshake()
            yield
        finally:
            await self._channel.close()

    async def _handshake(self) -> None:
        awaited = "answer `hello`"
        try:
            async with asyncio.timeout(self.timeout):
                await self._channel.authenticate([self._secret])
            awaited = "send `ready`"
            async with asyncio.timeout(READY_TIMEOUT):
                await self._channel.wait_until_ready()
        except TimeoutError:
            raise UsageError(f"The host application did not {awaited} in time.") from None
        except UnknownSecret:
            raise UsageError(f"What listens on port {self._port} does not hold the secret in {SECRET}.") from None
        except DeviceError as error:
            raise UsageError(f"The channel did not open. {error.cause}") from None

    async def devices(self) -> list[Device]:
        return [self._channel.device]

    async def perform(self, operation: str, params: JsonObject) -> object:
        if operation in SYSTEM_OPERATIONS and operation not in self._channel.device.operations:
            return await super().perform(operation, params)
        return await self._channel.request(operation, params)


def _proof(secret: str, side: str, nonce: object) -> str:
    return hmac.new(secret.encode(), f"{side}:{nonce}".encode(errors="replace"), "sha256").hexdigest()


def parse_ready(ready: JsonObject) -> Device:
    known = READING | CONTROL | SYSTEM_OPERATIONS
    operations = ready.get("operations", [])
    if not isinstance(operations, list) or not all(isinstance(each, str) and each in known for each in operations):
        raise McpError(INVALID_PARAMS, f"`operations` must be a list drawn from {', '.join(sorted(known))}.")
    tools = _definitions(ready, "tools")
    resources = _definitions(ready, "resources")
    prompts = _definitions(ready, "prompts")
    for tool in tools:
        messages.object_param(tool, "inputSchema")
    for resource in resources:
        messages.string_param(resource, "uriTemplate" if "uriTemplate" in resource else "uri")
    for prompt in prompts:
        _definitions(prompt, "arguments")
    id = str(ready.get("id", "device"))
    return Device(id, frozenset(operations), tools=tools, resources=resources, prompts=prompts)


def _definitions(params: JsonObject, field: str) -> tuple[JsonObject, ...]:
    definitions = params.get(field, [])
    if not isinstance(definitions, list) or not all(isinstance(each, dict) for each in definitions):
        raise McpError(INVALID_PARAMS, f"`{field}` must be a list of MCP definitions.")
    if len(definitions) > MAX_DEFINITIONS:
        raise McpError(INVALID_PARAMS, f"`{field}` has more than {MAX_DEFINITIONS} entries.")
    for definition in definitions:
        messages.string_param(definition, "name")
        messages.object_param(definition, "annotations")
        messages.object_param(definition, "_meta")
    return tuple(definitions)
