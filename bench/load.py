"""Callers that cost little, for each door of an MCP server. Every reply is checked."""

import asyncio
import itertools
import re
import statistics
import time
from dataclasses import dataclass

import httptools
from msgspec import json

from toolbus.protocol.framing import Lines

MODERN, LEGACY, TOKEN, MARKER = "2026-07-28", "2025-11-25", "a-token-for-benchmarks", b"bench-marker"
ASKABLE = "a modern client that can be asked questions"
WITH_TASKS = "a modern client that accepts tasks"
CAPABILITIES = {
    MODERN: {},
    ASKABLE: {"elicitation": {}},
    WITH_TASKS: {"extensions": {"io.modelcontextprotocol/tasks": {}}},
}
ID = re.compile(rb'"id": ?(\d{9})')
ids = itertools.count(10**8)


class Connection(asyncio.Protocol):
    """One HTTP connection, one request at a time."""

    def connection_made(self, transport):
        self.transport, self.parser, self.headers = transport, httptools.HttpResponseParser(self), {}

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_header(self, name, value):
        self.headers[name.lower()] = value

    def on_body(self, data):
        self.parts.append(data)

    def on_message_complete(self):
        if not self.reply.done():
            self.reply.set_result(b"".join(self.parts))

    def connection_lost(self, error):
        if hasattr(self, "reply"):
            self.on_message_complete()

    def send(self, line, headers, body=b""):
        self.parts, self.reply = [], asyncio.Future()
        self.transport.write(b"%b HTTP/1.1\r\n%bcontent-length: %d\r\n\r\n%b" % (line, headers, len(body), body))
        return self.reply


class Door:
    """`await door.prepared(method, params)()` makes one request, and returns its reply's bytes."""

    era = LEGACY

    async def open(self):
        if self.era == LEGACY:
            hello = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
            await self.prepared("initialize", hello)()
            await self.send(b'{"jsonrpc":"2.0","method":"notifications/initialized"}', b"", None)

    def prepared(self, method, params):
        headers = b""
        if self.era != LEGACY:
            envelope = {"protocolVersion": MODERN, "clientCapabilities": CAPABILITIES[self.era]}
            params = params | {"_meta": {f"io.modelcontextprotocol/{key}": each for key, each in envelope.items()}}
            name = params.get("name") or params.get("uri") or params.get("taskId")
            headers = (f"mcp-method: {method}\r\n" + (f"mcp-name: {name}\r\n" if name else "")).encode()
        rest = json.encode({"jsonrpc": "2.0", "method": method, "params": params})[1:]
        return lambda: self.send(b'{"id":%d,%b' % (id := next(ids), rest), headers, id)

    async def result(self, method):
        return result_of(await self.prepared(method, {})())


def result_of(reply):
    return json.decode(reply[reply.index(b"{") : reply.rindex(b"}") + 1])["result"]


class Http(Door):
    line = b"POST /mcp"

    def __init__(self, port, era=LEGACY, token=TOKEN):
        self.port, self.era, self.free, self.opened = port, era, [], []
        version = LEGACY if era == LEGACY else MODERN
        self.headers = (
            f"host: 127.0.0.1:{port}\r\nauthorization: Bearer {token}\r\nmcp-protocol-version: {version}\r\n"
            "content-type: application/json\r\naccept: application/json, text/event-stream\r\n"
        ).encode()

    async def connect(self):
        while self.free:
            if not (connection := self.free.pop()).transport.is_closing():
                return connection
        transport, connection = await asyncio.get_running_loop().create_connection(Connection, "127.0.0.1", self.port)
        self.opened.append(transport)
        return connection

    def close(self):
        for transport in self.opened:
            transport.abort()

    async def send(self, body, headers, id):
        connection = await self.connect()
        reply = await connection.send(self.line, self.headers + headers, body)
        if b'"initialize"' in body[:60] and (session := connection.headers.get(b"mcp-session-id")):
            self.headers += b"mcp-session-id: %b\r\n" % session
        self.free.append(connection)
        return reply


class Replies:
    """Matches the lines of one stream to the requests that wait for them."""

    def __init__(self):
        self.waiting, self.lines = {}, Lines()

    def expect(self, id):
        self.waiting[id] = asyncio.Future()
        return self.waiting[id]

    def feed(self, data):
        for line in self.lines.feed(data):
            found = ID.search(line[:100]) or ID.search(line[-100:])
            key = int(found[1]) if found else "endpoint" if line.startswith(b"data: /") else None
            if (reply := self.waiting.pop(key, None)) and not reply.done():
                reply.set_result(line)


class Sse(Http):
    async def open(self):
        self.replies, self.stream = Replies(), await self.connect()
        self.stream.on_body = self.replies.feed
        self.stream.connection_made(self.stream.transport)  # The parser binds its callbacks once.
        endpoint = self.replies.expect("endpoint")
        self.stream.send(b"GET /sse", self.headers)
        self.line = b"POST " + (await endpoint)[6:].strip()
        await super().open()

    async def send(self, body, headers, id):
        reply = id and self.replies.expect(id)
        said = await super().send(body, headers, id)
        return reply and (await reply if said.strip() in (b"", b"Accepted") else said)


class Stdio(Door):
    def __init__(self, process):
        self.process, self.replies = process, Replies()
        self.reader = asyncio.create_task(self.read())

    async def read(self):
        while data := await self.process.stdout.read(2**22):
            self.replies.feed(data)

    async def send(self, body, headers, id):
        self.process.stdin.write(body + b"\n")
        return id and await self.replies.expect(id)

    def close(self):
        self.reader.cancel()


@dataclass
class Figures:
    rate: float
    mean: float  # Milliseconds, as is p99.
    p99: float
    wrong: int
    cut_short: bool  # Then the rate is an upper bound: it counts the calls in flight as answered.


async def load(call, callers, seconds, expected=MARKER, patience=None):
    """Each caller repeats the call until the time is up."""
    times, wrong, began = [], 0, time.perf_counter()

    async def caller():
        nonlocal wrong
        while True:
            start = time.perf_counter()
            try:
                reply = await call()
            except Exception:
                reply = b""
            wrong += reply.rfind(expected) < 0 or b'"isError":true' in reply[-200:]
            times.append((end := time.perf_counter()) - start)
            if end > began + seconds:
                return

    _, unanswered = await asyncio.wait([asyncio.create_task(caller()) for _ in range(callers)], timeout=patience)
    took, right = time.perf_counter() - began, len(times) - wrong + len(unanswered)
    for task in unanswered:
        task.cancel()
    await asyncio.gather(*unanswered, return_exceptions=True)
    times = sorted(times) or [took]
    mean, p99 = statistics.mean(times) * 1000, times[int(len(times) * 0.99)] * 1000
    return Figures(right / took, mean, p99, wrong, bool(unanswered))
