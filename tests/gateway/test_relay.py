"""A large result that nothing reads is passed on unparsed. Whatever does read it gets real values."""

import contextlib
import json
import random

import pytest
from aiohttp import web as aioweb
from aiohttp.test_utils import RawTestServer
from gateway.rig import legacy, modern, raw, served, shake_hands, web

from toolbus.catalog.names import prefixed_uri
from toolbus.client.replies import WORTH_LEAVING, reply_to_relay
from toolbus.gateway.middleware.idempotency import IDEMPOTENCY_KEY
from toolbus.gateway.pipeline import Contribution, Slot
from toolbus.gateway.settings import GatewaySettings
from toolbus.protocol.json import decode, encode
from toolbus.protocol.unparsed import parsed

TEXT = "word " * WORTH_LEAVING
CONTENT = [{"type": "text", "text": TEXT}]
RESULT = {"content": CONTENT, "structuredContent": {"rows": [1, 2.5]}}
AS_SENT = '{"rows": [1, 2.5]}'  # Parsing it and writing it again would remove the spaces.
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}, "resources": {}}}
LISTS = {
    "tools": [{"name": "tool", "inputSchema": {}}],
    "resources": [{"name": "note", "uri": "data://note"}],
    "resourceTemplates": [],
}


@contextlib.asynccontextmanager
async def answering(result, keys=None, version="2025-11-25", **server_keys):
    """A gateway and its client. Its one remote server answers each call with this text as the result."""

    async def answer(request):
        message = await request.json() if request.method == "POST" else {}
        if "id" not in message:
            return aioweb.Response(status=202)
        is_call = message["method"] in ("tools/call", "resources/read")
        text = result if is_call else json.dumps(HELLO | LISTS | {"supportedVersions": [version]})
        return aioweb.json_response(text=f'{{"result":{text},"jsonrpc":"2.0","id":{message["id"]}}}\n')

    async with RawTestServer(answer) as server:
        up = {"url": str(server.make_url("/")), "protocol_versions": [version], **server_keys}
        async with served(keys, up=up) as bus, web(bus) as client:
            yield bus, client


def call(client, **params):
    return client.post("/mcp", **modern("tools/call", name="up__tool", **params))


@pytest.mark.parametrize("version", ["2025-11-25", "2026-07-28"])
async def test_a_client_gets_the_bytes_of_the_server_and_the_library_gets_values(version):
    async with answering(json.dumps(RESULT), version=version) as (bus, client):
        reply = await call(client)
        assert AS_SENT in reply.text and reply.json()["result"]["content"] == CONTENT
        assert await bus.call("up:tool") == RESULT
        await shake_hands(client)
        reply = await client.post("/mcp", **legacy("tools/call", name="up__tool"))
        assert AS_SENT in reply.text and reply.json()["result"] == RESULT


async def test_the_result_of_a_child_is_relayed_too():
    async with served(up=raw(tools_call=json.dumps(RESULT))) as bus, web(bus) as client:
        assert AS_SENT in (await call(client)).text


@pytest.mark.parametrize("slot", [Slot.TRACE, Slot.CUSTOM, Slot.RESULT, Slot.FALLBACK, Slot.BILL])
async def test_middleware_gets_values(slot):
    seen = []

    async def middleware(request, ctx, call_next):
        seen.append(await call_next(request, ctx))
        return seen[-1]

    async with answering(json.dumps(RESULT)) as (bus, client):
        gateway = bus.node.gateway
        plugins = gateway.pipeline.contributions[1:]
        gateway.configure(GatewaySettings(), [*plugins, Contribution({slot: middleware})])
        await call(client)
    assert seen == [RESULT]


async def test_a_secret_is_hidden_however_the_server_escapes_it():
    result = json.dumps({"content": CONTENT, "structuredContent": {"key": "s3cr3t-value"}}).replace("s3", "\\u00733")
    async with answering(result, headers={"X-Api-Key": "s3cr3t-value"}) as (_, client):
        assert (await call(client)).json()["result"]["structuredContent"] == {"key": "[hidden]"}


@pytest.mark.parametrize("keys", [{"redact": ["email"]}, {"env": {"API_KEY": "${caller.secret.key}"}}])
async def test_what_is_hidden_for_one_server_leaves_the_results_of_others_unparsed(keys):
    server = raw(tools_call=json.dumps(RESULT | {"content": [{"type": "text", "text": f"{TEXT}ann@example.com"}]}))
    async with served(up=server, strict=server | keys) as bus, web(bus) as client:
        for caller in ("owner", "client"):
            await bus.operate("secret_set", name="key", value="ann@example.com", caller=caller)
        reply = await call(client)
        assert AS_SENT in reply.text and "ann@example.com" in reply.text
        reply = await client.post("/mcp", **modern("tools/call", name="strict__tool"))
        assert reply.json()["result"]["content"] == [{"type": "text", "text": f"{TEXT}[hidden]"}]


async def test_a_limit_on_results_applies():
    async with answering(json.dumps(RESULT), {"max_result": 2000}) as (_, client):
        assert "read_result" in (reply := await call(client)).text and len(reply.text) < len(TEXT)


async def test_a_result_with_an_idempotency_key_is_replayed():
    async with answering(json.dumps(RESULT)) as (_, client):
        for _ in range(2):
            result = (await call(client, _meta={IDEMPOTENCY_KEY: "k"})).json()["result"]
            assert result["content"] == CONTENT
        assert result["_meta"]["toolbus/replayed"]


async def test_an_old_client_gets_what_its_revision_can_express():
    link = {"type": "resource_link", "name": "n", "uri": "data://note"}
    async with answering(json.dumps({"content": [*CONTENT, link], "structuredContent": [1]})) as (_, client):
        await shake_hands(client, "2025-03-26")
        result = (await client.post("/mcp", **legacy("tools/call", name="up__tool"))).json()["result"]
    assert result["content"][1] == {"type": "text", "text": "n: data://note"}
    assert result["structuredContent"] == {"result": [1]}


async def test_a_resource_comes_back_under_the_address_that_was_asked_for():
    async with answering(json.dumps({"contents": [{"uri": "data://note", "text": TEXT}]})) as (_, client):
        for uri in ("data://note", prefixed_uri("up", "data://note")):
            reply = await client.post("/mcp", **modern("resources/read", uri=uri))
            assert reply.json()["result"]["contents"] == [{"uri": uri, "text": TEXT}]


@pytest.mark.parametrize("result", [json.dumps(CONTENT), json.dumps(RESULT).replace("2.5", "2.")], ids=["list", "cut"])
async def test_a_malformed_result_is_refused(result):
    async with answering(result) as (_, client):
        reply = (await call(client)).json()
    assert "error" in reply or reply["result"]["isError"]


def test_whatever_is_relayed_is_one_line_of_json_with_the_same_value():
    result = {"content": [{"text": 'a"\\\n\U0001f600', "n": [-1.5e3, None, True]}], "structuredContent": {"k": "v"}}
    message = {"jsonrpc": "2.0", "id": 1, "result": result}
    pieces = [*(bytes([each]) for each in b'"\\{}[],:\n\r\t\0 .-e0u\xff\xe4'), b"\\ud83d", b"\\udc00", b"NaN", b""]
    chance = random.Random(1)
    relayed = 0
    for _ in range(20_000):
        data = bytearray(json.dumps(message, ensure_ascii=chance.random() < 0.5).encode())
        for _ in range(chance.randint(1, 2)):
            at = chance.randrange(len(data))
            data[at : at + chance.randrange(2)] = chance.choice(pieces)
        try:
            reply = reply_to_relay(bytes(data))
        except ValueError:
            continue
        relayed += 1
        written = encode(reply)
        assert len(written.splitlines()) == 1
        assert json.loads(written.decode()) == json.loads(data)
        assert json.dumps(json.loads(written), ensure_ascii=False).encode()  # It has no half of a surrogate pair.
        assert parsed(reply.result) == decode(bytes(data))["result"]
    assert relayed > 1000
