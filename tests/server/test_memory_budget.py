"""The memory budget and the connection table: one caller's load leaves room for the others."""

import asyncio
import json
import random
import tracemalloc
from contextlib import asynccontextmanager

import pytest
from cluster.parts import node
from gateway.rig import legacy, modern, raw, served, web
from support import until

from toolbus.gateway.pipeline import Contribution, Slot
from toolbus.protocol.errors import McpError
from toolbus.protocol.json import decode
from toolbus.protocol.memory_cost import Cost
from toolbus.protocol.revisions import ELICIT, TOOLS_CALL
from toolbus.server import connection_table, memory_budget, request_body
from toolbus.server.auth import HttpGuard
from toolbus.server.exchange import AsgiExchange
from toolbus.server.response import HttpResponder
from toolbus.server.settings import HttpSettings

MIB = 2**20
PING = legacy("ping")["json"]


def cost_in_chunks(data, size):
    cost = Cost()
    for start in range(0, len(data), size):
        cost.feed(data[start : start + size])
    return cost


@pytest.mark.parametrize(
    "item", [{}, [], [[[]]], {"a": 1}, 1234, 1.5, "ab", "\U0001f600 text", {"id": 999, "n": "a b"}]
)
@pytest.mark.parametrize("escaped", [True, False])
def test_the_estimate_is_close_to_what_parsing_takes(item, escaped):
    data = json.dumps([item] * 5000, ensure_ascii=escaped, separators=(",", ":")).encode()
    tracemalloc.start()
    parsed = decode(data)
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(parsed) == 5000
    assert 0.9 * taken <= cost_in_chunks(data, 1000).parsed <= 2.5 * taken


def test_what_strings_hold_is_not_structure_wherever_the_chunks_end():
    chance = random.Random(1)
    plain = cost_in_chunks(json.dumps([{"": ""}] * 3).encode(), 1).structure
    for _ in range(300):
        texts = ["".join(chance.choices('\\"{[,:u\n', k=chance.randrange(9))) for _ in range(3)]
        data = json.dumps([{text: text} for text in texts]).encode()
        assert cost_in_chunks(data, chance.randrange(1, 20)).structure == plain


@pytest.mark.parametrize("path", ["/mcp", "/messages", "/api/status"])
@pytest.mark.parametrize("chunked", [True, False])
async def test_a_message_is_judged_by_its_cost_and_not_by_its_length(path, chunked):
    dense = json.dumps(PING | {"params": {"x": [{}] * 200_000}}).encode()

    async def chunks():
        for start in range(0, len(dense), 50_000):
            yield dense[start : start + 50_000]

    async with served(http={"memory": 16 * MIB}) as bus:
        bus.token = bus.node.auth.owner_token
        async with web(bus) as client:
            refused = await client.post(path, content=chunks() if chunked else dense)
            assert refused.status_code == 413 and "`http.memory`" in refused.text
            as_text = await client.post("/mcp", json=PING | {"params": {"x": dense.decode()}})
            assert as_text.json()["result"] == {}
        assert bus.service.http.memory.used == 0


def as_owner(bus):
    return web(bus, Authorization=f"Bearer {bus.node.auth.owner_token}")


async def test_a_caller_past_its_share_waits_and_others_do_not(monkeypatch):
    entered = asyncio.Semaphore(0)
    go = asyncio.Event()

    async def hold(request, ctx, call_next):
        entered.release()
        await go.wait()
        return {"content": []}

    call = legacy(TOOLS_CALL, name="up__tool", arguments={"text": "x" * 2 * MIB})
    async with served(http={"memory": 20 * MIB}, up=raw()) as bus, web(bus) as client, as_owner(bus) as other:
        bus.node.gateway.configure(bus.node.config.settings, [Contribution({Slot.CUSTOM: hold})])
        calls = [asyncio.create_task(client.post("/mcp", **call)) for _ in range(2)]
        await entered.acquire()
        await until(lambda: bus.service.http.memory.waiting == 1)
        calls.append(asyncio.create_task(other.post("/mcp", **call)))
        await entered.acquire()
        assert (await client.post("/mcp", json=PING)).json()["result"] == {}
        monkeypatch.setattr(memory_budget, "MAX_WAIT", 0.05)
        refused = await client.post("/mcp", **call)
        assert refused.status_code == 503 and "20 MiB of `http.memory`" in refused.text
        go.set()
        assert [reply.json()["result"] for reply in await asyncio.gather(*calls)] == [{"content": []}] * 3
        assert bus.service.http.memory.used == 0


@asynccontextmanager
async def sockets(bus):
    writers = []

    async def connect(sent=""):
        reader, writer = await asyncio.open_connection("127.0.0.1", bus.service.port.number)
        writers.append(writer)
        writer.write(sent.encode())
        return reader, writer

    try:
        yield connect
    finally:
        for writer in writers:
            writer.close()


def head(token, length):
    return f"POST /mcp HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}\r\n\r\n"


async def test_a_slow_sender_holds_up_nobody_else(monkeypatch):
    monkeypatch.setattr(request_body, "_GRACE", 0)
    async with served(http={"memory": 20 * MIB}) as bus, sockets(bus) as connect, as_owner(bus) as other:
        reader, writer = await connect(head(bus.token, 6 * MIB))
        await until(lambda: bus.service.http.memory.used)
        await connect(head(bus.token, 6 * MIB))
        await until(lambda: bus.service.http.memory.waiting)
        assert (await other.post("/mcp", json=PING | {"params": {"x": "x" * MIB}})).json()["result"] == {}
        writer.write(b"{")
        assert b"408" in await reader.readline()


async def test_anonymous_connections_are_closed_first():
    ping = json.dumps(PING)
    async with served() as bus, sockets(bus) as connect:
        bus.service.http.connections.capacity = 8
        reader, writer = await connect(head(bus.token, len(ping)) + ping)
        await reader.readuntil(b"{}}")
        anonymous = [await connect() for _ in range(20)]
        assert await anonymous[0][0].read() == b""
        await until(lambda: bus.service.port.connections == 8)
        writer.write((head(bus.token, len(ping)) + ping).encode())
        assert b"200" in await reader.readline()
        async with as_owner(bus) as newcomer:
            assert (await newcomer.post("/mcp", json=PING)).json()["result"] == {}


async def test_a_caller_that_fills_the_port_makes_room_for_another():
    async with served() as bus, sockets(bus) as connect, as_owner(bus) as other:
        table = bus.service.http.connections
        table.capacity = 8
        for _ in range(7):
            await connect(head(bus.token, 100_000))
        await until(lambda: len(table.owners) == 7)
        refused, _ = await connect(head(bus.token, 100_000))
        assert b"you have 7 connections in use" in await refused.read()
        assert (await other.post("/mcp", json=PING)).json()["result"] == {}


async def test_large_unfinished_headers_are_limited_together():
    async with served() as bus, sockets(bus) as connect:
        for _ in range(40):
            await connect("GET / HTTP/1.1\r\nPadding: " + "x" * 900_000)
        await until(lambda: bus.service.port.connections < 20)


async def test_a_revoked_callers_request_is_ended(monkeypatch):
    monkeypatch.setattr(connection_table, "AFTER_REVOCATION", 0)
    async with served({"roles": {"user": {"allow": ["*"]}}}) as bus, sockets(bus) as connect, as_owner(bus) as owner:
        made = (await owner.post("/api/token_create", json={"name": "ann", "roles": ["user"]})).json()
        reader, _ = await connect(head(made["result"]["token"], MIB))
        await until(lambda: bus.service.http.memory.used)
        await owner.post("/api/token_revoke", json={"name": "ann"})
        assert await reader.read() == b""
        await until(lambda: not bus.service.http.memory.used)


async def test_a_revocation_spares_a_later_request_on_the_same_connection():
    keys = {"roles": {"user": {"allow": ["*"]}}}
    async with node("gateway", keys) as bus, sockets(bus) as connect, as_owner(bus) as owner:
        made = (await owner.post("/api/token_create", json={"name": "ann", "roles": ["user"]})).json()
        ping = json.dumps(PING)
        reader, writer = await connect(head(made["result"]["token"], len(ping)) + ping)
        assert b'"result"' in await reader.readuntil(b"}}")
        await owner.post("/api/token_revoke", json={"name": "ann"})
        signing_in = json.dumps({"token": bus.token})
        writer.write(head("", len(signing_in)).replace("/mcp", "/console/session").encode())
        owners = bus.service.http.connections.owners
        await until(lambda: all(each.name != "ann" for each in owners.values()))
        writer.write(signing_in.encode())
        assert (await reader.readline()).startswith(b"HTTP/1.1 200")


async def test_an_upstreams_reply_is_judged_by_its_cost(monkeypatch):
    reply = json.dumps({"content": [], "structuredContent": {"rows": [{}] * 20_000}})
    async with served(up=raw(tools_call=reply)) as bus:
        assert len((await bus.call("up:tool"))["structuredContent"]["rows"]) == 20_000
        monkeypatch.setattr(memory_budget, "_process_budget", MIB)
        with pytest.raises(McpError, match="over 1 MiB of memory"):
            await bus.call("up:tool")


async def test_events_that_wait_for_slow_readers_count():
    budget = memory_budget.MemoryBudget(8 * MIB)
    blocked = asyncio.Semaphore(0)
    read = asyncio.Event()

    async def send(event):
        if event.get("body"):
            blocked.release()
            await read.wait()

    request = AsgiExchange({"method": "POST", "path": "/mcp", "headers": []}, None, send)
    streams = [
        HttpResponder(request, HttpGuard(HttpSettings(), None), budget, name) for name in ("quiet", "deaf", "deaf")
    ]
    for stream, size in zip(streams, (MIB, 4 * MIB, 4 * MIB), strict=True):
        stream.write(b"first")
        await blocked.acquire()
        stream.write(bytes(size))
    assert [stream.closed for stream in streams] == [False, True, False]
    read.set()
    for stream in streams:
        await stream.finish(None)
    await until(lambda: budget.used == 0)


async def test_a_suspended_calls_arguments_count_until_it_ends():
    async def ask(request, ctx, call_next):
        await ctx.ask({"q": {"method": ELICIT}})
        return {"content": []}

    call = {"name": "up__tool", "arguments": {"text": "x" * MIB}, "capabilities": {"elicitation": {}}}
    async with served(up=raw()) as bus, web(bus) as client:
        bus.node.gateway.configure(bus.node.config.settings, [Contribution({Slot.CUSTOM: ask})])
        state = (await client.post("/mcp", **modern(TOOLS_CALL, **call))).json()["result"]["requestState"]
        assert MIB < bus.service.http.memory.used < 2 * MIB
        await client.post("/mcp", **modern(TOOLS_CALL, **call, requestState=state, inputResponses={"q": {}}))
        await until(lambda: not bus.service.http.memory.used)


@pytest.mark.parametrize(
    "value", ["x" * 50_000, "x" * 50_000 + "\U0001f600", [{"a": "b" * 5000}] * 10, [{}] * 20_000], ids=range(4)
)
def test_a_message_that_is_measured_after_parsing_counts_for_about_what_it_takes(value):
    data = json.dumps({"value": value}).encode()
    tracemalloc.start()
    message = decode(data)
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0.9 * taken <= Cost.of_parsed(data, message).parsed <= 2.5 * taken
