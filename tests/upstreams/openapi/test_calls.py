"""Replies, failures, redirects and credentials."""

import asyncio
import base64
import copy
import json

import pytest
from aiohttp import web
from conformance.client import sign_in
from gateway.rig import legacy, modern, served, shake_hands
from gateway.rig import web as web_client
from support import free_port
from upstreams.oauth.provider import CLIENT_ID, CLIENT_SECRET, Provider
from upstreams.openapi.rig import bus_for, fields, operation, specification

from toolbus import McpError
from toolbus.protocol.endpoint import Caller
from toolbus.protocol.json import decode

PROMISED = {"200": {"content": {"application/json": {"schema": fields(id={"type": "integer"})}}}}
THINGS = specification(
    {"/things": {verb: operation(verb) | {"responses": PROMISED} for verb in ("get", "put", "post")}}
)
KEY = "a-key-that-is-secret-0123456789"
STAFF = {"roles": {"staff": {"allow": ["*"]}}}


def acting(bus, name):
    other = copy.copy(bus)
    other.caller = Caller(name, ("staff",))
    return other


async def test_each_kind_of_reply_is_delivered(api, tmp_path):
    async with bus_for(tmp_path, THINGS, api.url, headers={"X-Api-Key": KEY}) as bus:

        async def result(**reply):
            api.answer = lambda request: web.Response(**reply)
            return await bus.call("api:get")

        broken = await result(body=b'{ "id": "not a number" }', content_type="application/json")
        assert (broken.is_error, broken.text, broken.data) == (False, '{"id":"not a number"}', {"id": "not a number"})
        assert (await result(body=b"{oops", content_type="application/json")).text == "{oops"
        assert (await result(body="退款".encode("gbk"), content_type="text/plain", charset="gbk")).text == "退款"
        assert (await result(status=201, headers={"Location": "/7"})).text.startswith("HTTP 201 Created\nLocation: /7")
        assert (await result(body=b"\x89PNG", content_type="image/png")).content[0]["type"] == "image"
        archive = await result(body=b"PK\0\xff", content_type="application/zip")
        assert base64.b64decode(archive.content[0]["resource"]["blob"]) == b"PK\0\xff"
        paged = await result(body=b"[1]", content_type="application/json", headers={"Link": '</p2>; rel="next"'})
        assert paged.data == [1] and "more pages" in paged.content[1]["text"]
        huge = await result(body=bytes(33 * 2**20))
        assert huge.is_error and "over 32 MB" in huge.text
        for status in (400, 401, 403, 404, 429, 500, 503):
            failed = await result(status=status, text=f"bad key {KEY}", headers={"Retry-After": "7"})
            assert failed.is_error and failed.text.startswith(f"HTTP {status} ")
            assert failed.text.endswith("Retry-After: 7\nbad key [hidden]")


async def test_only_an_idempotent_method_is_sent_again(api, tmp_path):
    api.answer = lambda request: web.Response(status=502, text="no upstream") if len(api.seen) == 1 else web.Response()
    async with bus_for(tmp_path, THINGS, api.url) as bus:
        for verb in ("get", "put"):
            assert not (await bus.call(f"api:{verb}")).is_error
            assert len(api.seen) == 2
            del api.seen[:]
        for _ in range(2):
            with pytest.raises(McpError, match=r"(?s)Outcome unknown.*HTTP 502.*no upstream"):
                await bus.call("api:post", idempotency_key="once")
        assert len(api.seen) == 1


async def test_a_closed_port_and_a_silent_api_are_told_apart(api, tmp_path):
    async with bus_for(tmp_path, THINGS, f"http://127.0.0.1:{free_port()}") as bus:
        with pytest.raises(McpError, match=r"^The server 'api' cannot be reached.*port is closed"):
            await bus.call("api:post")
    api.answer = lambda request: asyncio.Event().wait()
    async with bus_for(tmp_path, THINGS, api.url, call_timeout=0.2) as bus:
        with pytest.raises(McpError, match=r"^Outcome unknown.*did not answer in 0.2 s"):
            await bus.call("api:post")


async def test_redirects_stay_at_the_origin_and_repeat_no_write(api, elsewhere, tmp_path):
    def redirect(status, to):
        del api.seen[:]
        moved = {"status": status, "headers": {"Location": to}}
        api.answer = lambda request: web.Response(**moved if request.path == "/things" else {"text": "arrived"})

    async with bus_for(tmp_path, THINGS, api.url, headers={"X-Api-Key": KEY}) as bus:
        for status in (301, 302, 303, 307, 308):
            redirect(status, f"{elsewhere.url}/new")
            result = await bus.call("api:get")
            assert result.is_error and f"{elsewhere.url}/new" in result.text
            redirect(status, "/new")
            assert (await bus.call("api:get")).text == "arrived"
            assert api.last.headers["X-Api-Key"] == KEY
            del api.seen[:]
            assert (await bus.call("api:post")).is_error == (status < 303)
            assert len(api.seen) == (2 if status > 303 else 1)
        redirect(302, "/things")
        assert (await bus.call("api:get")).is_error
    assert not elsewhere.seen


async def test_each_user_sends_their_own_secret_and_no_cookie_is_kept(api, tmp_path):
    api.answer = lambda request: web.Response(text=request.headers["X-Api-Key"], headers={"Set-Cookie": "id=1"})
    async with bus_for(tmp_path, THINGS, api.url, STAFF, headers={"X-Api-Key": "${caller.secret.KEY}"}) as bus:
        assert len(await bus.tools()) == 3
        with pytest.raises(McpError, match="needs your own secret 'KEY'"):
            await acting(bus, "ada").call("api:get")
        for name in ("ada", "bob", "ada"):
            await acting(bus, name).operate("secret_set", name="KEY", value=f"{name}-{KEY}")
            for _ in range(2):
                assert (await acting(bus, name).call("api:get")).text == "[hidden]"
                assert api.last.headers["X-Api-Key"] == f"{name}-{KEY}"
                assert "Cookie" not in api.last.headers


@pytest.mark.parametrize("grant", ["client_credentials", "authorization_code"])
async def test_a_sign_in_works_for_an_api_that_publishes_no_oauth_metadata(api, tmp_path, grant):
    def answer(request):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if request.path != "/things":
            return web.Response(status=404)
        return (
            web.Response(text=f"{issuer.access[token][0]} {token}")
            if token in issuer.access
            else web.Response(status=401)
        )

    api.answer = answer
    async with Provider().running() as issuer:
        client = {"client_id": CLIENT_ID, "client_secret": CLIENT_SECRET, "scopes": ["read"]}
        async with bus_for(tmp_path, THINGS, api.url, login={"grant": grant, "issuer": issuer.origin, **client}) as bus:
            if grant == "authorization_code":
                with pytest.raises(McpError, match="toolbus login api"):
                    await bus.call("api:get")
                await sign_in(bus, "api")
            for _ in range(2):
                assert (await bus.call("api:post")).text in ("the bus [hidden]", "olga [hidden]")
                issuer.access.clear()


async def test_a_client_gets_the_same_json_as_the_library_in_both_eras(api, tmp_path):
    bodies = {
        b'{\n "price": 0.1234567890123456789012,\n "name": "a b"\n}': '{"price":0.1234567890123456789012,"name":"a b"}',
        b'\xef\xbb\xbf [ {"a": 1} ]': '[{"a":1}]',
        rb'{"name": "\u9000\u6b3e \ud83d", "path": "a\/b"}': '{"name":"退款 \ufffd","path":"a/b"}',
    }
    (tmp_path / "api.json").write_text(json.dumps(THINGS))
    async with served(api={"openapi": str(tmp_path / "api.json"), "url": api.url}) as bus, web_client(bus) as client:
        await shake_hands(client)
        for body, compact in bodies.items():
            api.answer = lambda request, body=body: web.Response(body=body, content_type="application/json")
            value = decode(compact.encode())
            result = await bus.call("api:get")
            assert (result.text, result.data) == (compact, value)
            for era, structured in ((modern, value), (legacy, value if isinstance(value, dict) else {"result": value})):
                reply = await client.post("/mcp", **era("tools/call", name="api__get"))
                result = decode(reply.content)["result"]
                assert (result["content"][0]["text"], result["structuredContent"]) == (compact, structured)
