"""Each limit from both sides: the most is served, and one more is refused in words that name it."""

import asyncio
import json
import socket
from socket import SO_RCVBUF, SOL_SOCKET
from types import SimpleNamespace

import pytest
from gateway.rig import bus_of, kit, legacy, raw, served, web
from support import until

from toolbus.client import pagination
from toolbus.client import stateless as modern_era
from toolbus.client.stderr import MAX_LOG, Stderr
from toolbus.gateway import subscriptions
from toolbus.gateway.pipeline import Contribution, Slot
from toolbus.protocol.endpoint import OWNER, Request, RequestContext
from toolbus.protocol.errors import LIMITED, McpError
from toolbus.protocol.json import MAX_MESSAGE
from toolbus.protocol.revisions import ACKNOWLEDGED, CANCELLED, DISCOVER, ELICIT, LISTEN, MODERN, TOOL, TOOLS_CALL
from toolbus.protocol.subscriptions import MAX_URIS, URIS, Subscription, wanted
from toolbus.server import input_required, listener
from toolbus.server.dispatcher import Dispatcher
from toolbus.server.exchange import AsgiExchange
from toolbus.server.http_connection import MAX_HEAD
from toolbus.server.line_pipe import MAX_BACKLOG
from toolbus.server.response import HttpResponder
from toolbus.server.session import MAX_BATCH, MAX_CALLS, ServerSession

PING = legacy("ping")["json"]


def talk_to(handle):
    return ServerSession(Dispatcher(SimpleNamespace(handle=handle), {}), OWNER)


async def test_a_message():
    async with served() as bus, web(bus, **{"Content-Type": "application/json"}) as client:
        most = json.dumps(PING).encode().ljust(MAX_MESSAGE)
        assert (await client.post("/mcp", content=most)).json()["result"] == {}
        assert "at most 64 MiB" in (await client.post("/mcp", content=most + b" ")).text


@pytest.mark.parametrize("before", [b"", b"Transfer-Encoding: chunked\r\n\r\n0\r\n"], ids=["ahead", "trailing"])
async def test_headers(before):
    async with served() as bus, web(bus, Padding="x" * (MAX_HEAD // 2)) as client:
        for _ in range(4):
            assert (await client.post("/mcp", json=PING)).status_code == 200
        _, writer = await asyncio.open_connection("127.0.0.1", bus.service.port.number)
        writer.write(b"POST /mcp HTTP/1.1\r\nHost: localhost\r\n%bPadding: " % before)
        with pytest.raises(ConnectionError):
            for _ in range(32):
                writer.write(b"x" * MAX_HEAD)
                await writer.drain()
        writer.close()


async def posted(bus, body, length=None):
    """A connection that has sent a request, and has little room for the reply."""
    (plain := socket.create_connection(("127.0.0.1", bus.service.port.number))).setsockopt(SOL_SOCKET, SO_RCVBUF, 2**16)
    reader, writer = await asyncio.open_connection(sock=plain)
    head = f"POST /mcp HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {bus.token}\r\n"
    writer.write(f"{head}Content-Length: {length or len(body)}\r\n\r\n{body}".encode())
    return reader, writer


LARGE_PING = json.dumps(PING | {"id": "x" * 2**24})  # Its id comes back.


async def test_a_client_that_stops_sending_or_reading_is_let_go(monkeypatch):
    monkeypatch.setattr(listener, "_KEEP_ALIVE", 0.3)
    async with served() as bus:
        stalled, deaf = await posted(bus, "{", 100), await posted(bus, LARGE_PING)
        await deaf[0].readline()
        assert await stalled[0].read() == b""
        await until(lambda: not bus.service.port.connections)
        for _, writer in (stalled, deaf):
            writer.close()


async def test_unread_replies_together():
    async def answer(request, ctx, call_next):
        return {"content": [], "padding": "x" * 2**24}

    async with served(http={"memory": 2.5 * 2**24}, up=raw()) as bus:
        bus.node.gateway.configure(bus.node.config.settings, [Contribution({Slot.CUSTOM: answer})])
        clients = []
        for _ in range(4):
            clients.append(await posted(bus, json.dumps(legacy(TOOLS_CALL, name="up__tool")["json"])))
            await clients[-1][0].readline()
        for reader, _ in clients[2:]:
            await reader.readexactly(2**24)
        with pytest.raises((asyncio.IncompleteReadError, ConnectionError)):
            await clients[0][0].readexactly(2**24)
        for _, writer in clients:
            writer.close()


async def test_nesting():
    script = {"tools_call": '{"content": [], "structuredContent": $REQUEST}'}
    async with served(up=raw(**script)) as bus, web(bus, **{"Content-Type": "application/json"}) as client:
        text = json.dumps(legacy(TOOLS_CALL, name="up__tool", arguments={"a": "HERE"})["json"])
        reply = await client.post("/mcp", content=text.replace('"HERE"', "[" * 900 + "]" * 900))
        assert "[" * 900 in reply.text
        reply = await client.post("/mcp", content=text.replace('"HERE"', "[" * 10**6 + "]" * 10**6))
        assert "nested too deeply" in reply.text


async def test_a_batch():
    async with served() as bus, web(bus) as client:
        assert len((await client.post("/mcp", json=[PING] * MAX_BATCH)).json()) == MAX_BATCH
        assert "1 to 1000 messages" in (await client.post("/mcp", json=[PING] * (MAX_BATCH + 1))).text


async def test_requests_in_flight():
    go = asyncio.Event()

    async def handle(request, ctx):
        return {"waited": await go.wait()}

    conversation, slow = talk_to(handle), legacy("slow")["json"]
    calls = [asyncio.create_task(conversation.receive(slow | {"id": id}, print)) for id in range(MAX_CALLS + 1)]
    assert (await calls.pop())["error"]["code"] == LIMITED
    await conversation.receive({"jsonrpc": "2.0", "method": CANCELLED, "params": {"requestId": 0}}, print)
    assert "result" in await conversation.receive(PING, print)
    go.set()
    assert [reply and reply["id"] for reply in await asyncio.gather(*calls)] == [None, *range(1, MAX_CALLS)]


async def test_a_slow_reader_loses_notifications_and_no_reply():
    written = []

    async def accept(event):
        written.append(event.get("body", b""))

    request = AsgiExchange({"method": "POST", "path": "/mcp", "headers": []}, None, accept)
    exchange = HttpResponder(request, SimpleNamespace(authenticate=lambda headers: asyncio.sleep(0)))
    for _ in range(20):
        exchange.push({"method": "m", "params": "x" * (MAX_BACKLOG // 16)})
    await exchange.finish({"id": 1})
    assert b"".join(written).count(b"method") == 16 and b"".join(written).endswith(b'{"id":1}\n\n')


async def test_a_client_that_is_not_reading_is_given_no_more_until_it_does():
    conversation, backlogs = talk_to(None), [MAX_MESSAGE, MAX_MESSAGE + 1, MAX_MESSAGE + 1]
    conversation.backlog = backlogs.pop
    assert "result" in await conversation.receive(PING, print) and not backlogs


@pytest.mark.parametrize(("pages", "each"), [(pagination.MAX_PAGES, 1), (10, pagination.MAX_ITEMS // 10)])
@pytest.mark.parametrize("over", [0, 1])
async def test_a_servers_list(pages, each, over, caplog):
    async def handle(request, ctx):
        at = int(request.params.get("cursor", 1))
        return {"tools": [{}] * each, "nextCursor": str(at + 1) if at < pages + over else None}

    assert len(await pagination.read_list(SimpleNamespace(handle=handle), TOOL)) == pages * each
    assert ("the rest is left out" in caplog.text) == bool(over)


async def test_a_page_of_ours():
    async with served({"page_size": 2}, up=raw([{"name": name} for name in "abcd"])) as bus, web(bus) as client:
        first = (await client.post("/mcp", **legacy("tools/list"))).json()["result"]
        last = (await client.post("/mcp", **legacy("tools/list", cursor=first["nextCursor"]))).json()["result"]
        assert len(first["tools"]) == len(last["tools"]) == 2 and "nextCursor" not in last


async def test_subscriptions_of_a_request_and_of_a_session():
    uris = [f"a://{each}" for each in range(MAX_URIS + 1)]
    assert wanted(Request(LISTEN, {"notifications": {URIS: uris[1:]}}))[URIS] == uris[1:]
    with pytest.raises(McpError, match="at most 1000"):
        wanted(Request(LISTEN, {"notifications": {URIS: uris}}))

    async def handle(request, ctx):
        ctx.channel.notify(ACKNOWLEDGED, request.params)
        await asyncio.Event().wait()

    conversation = talk_to(handle)
    asked = [legacy("resources/subscribe", uri=uri)["json"] for uri in [uris[0], *uris]]
    *granted, refused = await asyncio.gather(*(conversation.receive(each, print) for each in asked))
    conversation.close()
    assert all("result" in each for each in granted) and refused["error"]["code"] == LIMITED


async def test_subscriptions_of_a_caller(monkeypatch):
    monkeypatch.setattr(subscriptions, "MAX_SUBSCRIBED", 2)
    async with bus_of(up=kit("legacy")) as bus:
        await bus.tools()

        def subscribe(day):
            return Subscription(bus.node.gateway, {URIS: [f"notes://day/{day}"]}, RequestContext(), print)

        first, second = subscribe(1), subscribe(2)
        assert (await first.granted())[URIS] and (await second.granted())[URIS]
        with pytest.raises(McpError, match="at most 2 resources"):
            await subscribe(3).granted()
        first.cancel()
        await asyncio.wait([first.task])
        third = subscribe(3)
        assert (await third.granted())[URIS]
        second.cancel(), third.cancel()


async def test_a_server_that_never_acknowledges_holds_up_no_other_notice(monkeypatch):
    monkeypatch.setattr(subscriptions, "ACKNOWLEDGE_TIMEOUT", 0.2)
    hello = json.dumps({"supportedVersions": [MODERN], "capabilities": {"resources": {"subscribe": True}}})
    async with bus_of(up=raw(server_discover=hello, subscriptions_listen=None)) as bus:
        await bus.tools()
        listening = Subscription(bus.node.gateway, {URIS: ["a://b"], TOOL.filter: True}, RequestContext(), print)
        assert await listening.granted() == {TOOL.filter: True}
        listening.cancel()


async def test_parked_calls():
    async def handle(request, ctx):
        return await ctx.ask({"q": {"method": ELICIT}})

    lot, ctx = input_required.SuspendedCalls("node"), RequestContext(capabilities={"elicitation": {}})
    for _ in range(input_required.MAX_SUSPENDED_PER_CALLER):
        assert "requestState" in await lot.run(handle, Request(TOOLS_CALL, {}), ctx)
    with pytest.raises(McpError, match="Too many calls are waiting"):
        await lot.run(handle, Request(TOOLS_CALL, {}), ctx)
    lot.close()


async def test_rounds_of_input_required():
    hello = json.dumps({"supportedVersions": [MODERN], "capabilities": {"tools": {}}})
    asks = json.dumps({"resultType": "input_required", "inputRequests": {"r": {"method": "roots/list"}}})
    rounds = [asks] * modern_era.MAX_ROUNDS
    up = raw(server_discover=hello, tools_call=[*rounds, '{"content": []}', asks]) | {"roots": ["file:///a"]}
    async with bus_of(up=up) as bus:
        assert await bus.call("up:tool") == {"content": []}
        with pytest.raises(McpError, match="after 100 rounds"):
            await bus.call("up:tool")


def test_a_servers_stderr(tmp_path):
    stderr = Stderr(tmp_path / "up.log", ())
    for _ in range(80):
        stderr.write(b"x" * 2**16)
    sizes = [file.stat().st_size for file in tmp_path.iterdir()]
    assert len(sizes) == 2 and MAX_LOG <= max(sizes) <= MAX_LOG + 2**16


async def test_instructions_pass_one_bus_to_another_and_no_further():
    async with served(up=kit()) as inner:
        await inner.tools()
        async with bus_of(
            inner={"url": f"{inner.url}/mcp", "headers": {"Authorization": f"Bearer {inner.token}"}}
        ) as outer:
            await outer.tools()
            for client, told in [("editor", True), ("toolbus", False)]:
                hello = await outer.node.gateway.handle(Request(DISCOVER, {}), RequestContext(client={"name": client}))
                assert ("Be kind." in hello.get("instructions", "")) == told


async def test_servers_that_are_unchanged_need_not_be_reviewed_again():
    async with bus_of(up=raw()) as bus:
        await bus.tools()
        problems = bus.node.catalog.problems["up"]  # Each review makes a new list.
        await bus.node.server_set.apply(review_all=False)
        assert bus.node.catalog.problems["up"] is problems
        await bus.node.server_set.apply()
        assert bus.node.catalog.problems["up"] is not problems
