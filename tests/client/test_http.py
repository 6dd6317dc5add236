"""What the HTTP transports ask of a client, against servers that say exactly what a test needs."""

import asyncio
import contextlib
import gc
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from gateway.rig import bus_of, kit_over_http, status_of
from support import until

from toolbus import McpError
from toolbus.client.transport import PendingRequest
from toolbus.protocol.framing import event

TOOLS = {"tools": [{"name": "write", "inputSchema": {}}]}
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
LEGACY = {"protocol_versions": ["2025-11-25"]}


def reply(message, result):
    return {"jsonrpc": "2.0", "id": message.get("id"), "result": result}


@contextlib.asynccontextmanager
async def behind_a_bus(answer, **keys):
    async with RawTestServer(answer) as server, bus_of(up={"url": str(server.make_url("/")), **keys}) as bus:
        yield bus


async def stream(request, data=b""):
    await (response := web.StreamResponse(headers={"content-type": "text/event-stream"})).prepare(request)
    await response.write(data)
    return response


def in_session(on_call, on_get):
    async def answer(request):
        if request.method != "POST":
            return await on_get(request) if request.method == "GET" else web.Response()
        if (message := await request.json())["method"] == "tools/call":
            return await on_call(request, message)
        return web.json_response(reply(message, HELLO | TOOLS), headers={"mcp-session-id": "s"})

    return answer


def stateless(on_call, tools=lambda: TOOLS):
    async def answer(request):
        if (message := await request.json())["method"] == "tools/call":
            return on_call(request, message)
        return web.json_response(reply(message, {"supportedVersions": ["2026-07-28"], **HELLO, **tools()}))

    return answer


async def test_a_stream_that_the_network_cuts_is_resumed_and_its_write_is_not_repeated():
    calls, asked = [], []

    async def cut(request, id):
        response = await stream(request, b"id: %d\nretry: 10\ndata:\n\n" % id)
        await asyncio.sleep(0.1)
        request.transport.close()
        return response

    async def on_call(request, message):
        calls.append(message)
        return await cut(request, 1)

    async def on_get(request):
        if not (last := request.headers.get("last-event-id")):
            return web.Response(status=405)
        asked.append(last)
        result = event(json.dumps(reply(calls[0], {"content": []})).encode())
        return await (cut(request, 2) if last == "1" else stream(request, result))

    async with behind_a_bus(in_session(on_call, on_get), **LEGACY) as bus:
        assert await bus.call("up:write") == {"content": []}
    assert len(calls) == 1 and asked == ["1", "2"]


@pytest.mark.parametrize(("statuses", "kept"), [([200, 409, 200], True), ([502, 200], True), ([200, 404], False)])
async def test_only_a_lasting_refusal_of_its_stream_ends_a_session(statuses, kept):
    left = list(statuses)

    async def on_get(request):
        status = left.pop(0) if left else 200
        return await stream(request) if status == 200 else web.Response(status=status)

    async with behind_a_bus(in_session(None, on_get), **LEGACY) as bus:
        await bus.tools()
        link = bus.node.pool.servers["up"].shared.transport
        await until(lambda: link.ended.done() or (kept and not left))
        assert link.ended.done() != kept


async def test_posts_of_the_older_transport_name_the_revision():
    streams, versions = [], {}

    async def answer(request):
        if request.method == "GET":
            streams.append(await stream(request, event(b"/messages", b"endpoint")))
            await until(lambda: not request.transport)
            return streams[0]
        message = await request.json()
        versions[message["method"]] = request.headers.get("mcp-protocol-version")
        await streams[0].write(event(json.dumps(reply(message, HELLO | TOOLS)).encode()))
        return web.Response(status=202)

    async with behind_a_bus(answer, transport="sse") as bus:
        await bus.tools()
    assert versions == {"initialize": None, "notifications/initialized": "2025-11-25", "tools/list": "2025-11-25"}


async def test_a_modern_error_with_no_id_is_no_reason_to_try_the_older_ways():
    error = {"code": -32022, "message": "No", "data": {"supported": ["2099-01-01"]}}

    async def answer(request):
        return web.json_response({"jsonrpc": "2.0", "id": None, "error": error}, status=400)

    async with behind_a_bus(answer) as bus:
        await bus.tools()
        assert "speaks only MCP ['2099-01-01']" in (await status_of(bus))["problem"]


async def test_a_server_that_says_when_to_come_back_is_not_asked_sooner():
    calls = []

    def on_call(request, message):
        calls.append(message)
        return web.Response(status=429, headers={"retry-after": "7"})

    async with behind_a_bus(stateless(on_call)) as bus:
        with pytest.raises(McpError, match="429") as raised:
            await bus.call("up:write")
    assert len(calls) == 1 and raised.value.data == {"retryAfter": 7}


@pytest.mark.parametrize("ends", [True, False])
async def test_a_stream_that_goes_on_after_its_reply_is_used_again_or_closed(ends):
    answered = asyncio.Event()
    connections = []

    async def on_call(request, message):
        connections.append(request.transport)
        response = await stream(request, event(json.dumps(reply(message, {"content": []})).encode()))
        await (answered if ends else asyncio.Event()).wait()
        return response

    async def on_get(request):
        return web.Response(status=405)

    async with behind_a_bus(in_session(on_call, on_get), **LEGACY) as bus:
        assert not (await bus.call("up:write")).is_error
        answered.set()
        if not ends:
            await until(connections[0].is_closing)
            return
        while connections.count(connections[0]) < 2:
            assert not connections[0].is_closing()
            await bus.call_all([("up:write", {})] * len(connections))


@pytest.mark.parametrize("sends_head", [False, True])
async def test_a_cancelled_call_closes_its_connection(sends_head):
    connections = asyncio.Queue()

    async def answer(request):
        if (await request.json())["method"] != "tools/call":
            return await stateless(None)(request)
        if sends_head:
            await stream(request)
        connections.put_nowait(request.transport)
        await asyncio.Event().wait()

    async with behind_a_bus(answer) as bus:
        await bus.tools()
        call = asyncio.create_task(bus.call("up:write"))
        connection = await connections.get()
        call.cancel()
        await until(connection.is_closing)


@pytest.mark.parametrize("kind", ["application/json", "text/event-stream"])
async def test_a_whole_response_without_the_reply_fails_its_call_at_once(kind):
    other = b'{"jsonrpc":"2.0","method":"notifications/other"}'
    body = other if "json" in kind else event(other)
    async with behind_a_bus(stateless(lambda *_: web.Response(body=body, content_type=kind))) as bus:
        with pytest.raises(McpError, match="without a reply"):
            await bus.call("up:write")


async def test_a_call_that_is_redirected_is_sent_once_to_each_address():
    paths = []

    def on_call(request, message):
        paths.append(request.path)
        if request.path == "/":
            return web.Response(status=307, headers={"location": "/moved"})
        return web.json_response(reply(message, {"content": []}))

    async with behind_a_bus(stateless(on_call)) as bus:
        assert not (await bus.call("up:write")).is_error
    assert paths == ["/", "/moved"]


async def test_a_failed_call_is_freed_without_the_collector():
    async with behind_a_bus(stateless(lambda request, message: web.Response(status=503))) as bus:
        await bus.tools()
        gc.collect()
        gc.disable()
        try:
            with contextlib.suppress(McpError):
                await bus.call("up:write")
            await asyncio.sleep(0)
            assert not [
                each for each in gc.get_objects() if type(each) is PendingRequest and each.method == "tools/call"
            ]
        finally:
            gc.enable()


@pytest.mark.parametrize("changes", [True, False])
async def test_after_a_header_mismatch_a_call_is_repeated_only_if_its_tool_now_wants_other_headers(changes):
    region, sent, lists = {"type": "string"}, [], []

    def tools():
        lists.append(None)
        return {"tools": [{"name": "write", "inputSchema": {"properties": {"region": region}}}]}

    def on_call(request, message):
        sent.append(request.headers.get("mcp-param-region"))
        mismatch = {"jsonrpc": "2.0", "id": message["id"], "error": {"code": -32020, "message": "Header mismatch"}}
        return (
            web.json_response(reply(message, {"content": []})) if sent[-1] else web.json_response(mismatch, status=400)
        )

    async with behind_a_bus(stateless(on_call, tools)) as bus:
        await bus.tools()
        region |= {"x-mcp-header": "Region"} if changes else {}
        lists.clear()
        results = await bus.call_all([("up:write", {"region": "eu"})] * 5)
    assert [each.is_error for each in results] == [not changes] * 5
    assert (sent.count("eu"), len(lists)) == (5, 1) if changes else sent == [None] * 5


async def test_a_closed_link_sends_nothing_more():
    with kit_over_http("legacy") as upstream:
        async with bus_of(up={"url": f"{upstream.url}/mcp"}) as bus:
            await bus.call("up:work")
            link = bus.node.pool.servers["up"].shared.transport
        before = asyncio.all_tasks()
        link.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}})
        assert asyncio.all_tasks() == before
