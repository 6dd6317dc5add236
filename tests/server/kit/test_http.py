"""Who may reach a server, what it says of itself, and what it logs."""

import asyncio
import json
import logging
from contextlib import asynccontextmanager
from typing import Annotated

import httpx2
import pytest
import uvicorn
from fastapi import FastAPI
from support import TOKEN, free_port, sdk_client, until

from toolbus import Caller, Context, Server, UsageError
from toolbus.protocol.revisions import META_CAPABILITIES, META_PROTOCOL_VERSION, MODERN
from toolbus.telemetry.logs import JsonFormat, Sampled, TerminalFormat

BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture
async def server():
    server = Server("web")

    @server.tool
    async def whoami(ctx: Context, password: str = "") -> str:
        return ctx.caller.name

    yield server
    await server.stop()


def call(name="whoami", **arguments):
    return {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "0.0.0.0"}, "needs token= or verify="),
        ({"token": ""}, "must not be empty"),
        ({"prot": 1}, "Did you mean 'port'"),
        ({"idle": "long"}, "500ms"),
    ],
)
async def test_unsafe_or_mistaken_options_are_refused(server, options, message):
    with pytest.raises(UsageError, match=message):
        await server.start(**options)
    assert server.state == "stopped"


async def test_a_verifier_names_the_caller(server):
    url = await server.start(port=0, verify={TOKEN: Caller("ada")}.get)
    async with sdk_client(url) as client, httpx2.AsyncClient() as http:
        assert (await client.call_tool("whoami", {})).content[0].text == "ada"
        assert (await http.post(url, json=call(), headers={"Authorization": "Bearer wrong"})).status_code == 401


async def test_health_gives_its_counts_only_to_whoever_has_the_token(server):
    url = await server.start(port=0, token=TOKEN)
    async with httpx2.AsyncClient() as http:
        for message in (call(), call(nonsense=1), call("unknown")):
            await http.post(url, json=message, headers=BEARER)
        assert (await http.get(url.replace("/mcp", "/health"))).json() == {"state": "ready"}
        health = (await http.get(url.replace("/mcp", "/health"), headers=BEARER)).json()
    assert (health["requests"], health["errors"], health["connections"]) == (3, 2, 1) and health["uptime"] > 0


async def test_a_marked_argument_must_match_its_header(server):
    @server.tool
    def deploy(region: Annotated[str, {"x-mcp-header": "Region"}]) -> str:
        return region

    message = call("deploy", region="north")
    message["params"]["_meta"] = {META_PROTOCOL_VERSION: MODERN, META_CAPABILITIES: {}}
    headers = {"MCP-Protocol-Version": MODERN, "Mcp-Method": "tools/call", "Mcp-Name": "deploy"}
    url = await server.start(port=0)
    async with httpx2.AsyncClient(headers=headers) as http:
        for region, status in [("north", 200), ("south", 400)]:
            assert (await http.post(url, json=message, headers={"Mcp-Param-Region": region})).status_code == status


@asynccontextmanager
async def hosted(app):
    host = uvicorn.Server(uvicorn.Config(app, port=(port := free_port()), log_config=None))
    serving = asyncio.create_task(host.serve())
    await until(lambda: host.started)
    yield f"http://127.0.0.1:{port}"
    host.should_exit = True
    await serving


@pytest.mark.parametrize("inside_fastapi", [True, False])
async def test_asgi_serves_every_transport_and_follows_the_hosts_lifespan(server, inside_fastapi):
    app = mounted = server.asgi(token=TOKEN)
    if inside_fastapi:
        (app := FastAPI(lifespan=mounted.lifespan)).mount("/tools", mounted)
    async with hosted(app) as url:
        assert server.state == "ready"
        for route, mode in [("/mcp", "auto"), ("/mcp", "legacy"), ("/sse", "legacy")]:
            async with sdk_client(url + "/tools" * inside_fastapi + route, mode=mode) as client:
                assert (await client.call_tool("whoami", {})).content[0].text == "owner"
    assert server.state == "stopped"


async def test_asgi_without_a_token_serves_only_this_machine(server):
    app = server.asgi()
    for address, status in [("192.0.2.1", 403), ("127.0.0.1", 200)]:
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app, client=(address, 1))) as http:
            assert (await http.post("http://localhost/mcp", json=call())).status_code == status
    async with app.lifespan():
        assert server.state == "ready"


async def test_logs_hold_no_values_until_the_level_is_debug(server, caplog):
    caplog.set_level(logging.DEBUG, "toolbus")
    caplog.handler.setFormatter(JsonFormat())
    server.set_log_level("info")
    url = await server.start(port=0, token=TOKEN)
    async with httpx2.AsyncClient(headers=BEARER | {"Cookie": "crumbs"}) as http:
        for password in ("hunter2", "hunter2", "hunter3"):
            await http.post(f"{url}?session_id=crumbs", json=call(password=password))
        lines = [json.loads(line) for line in caplog.text.splitlines() if '"toolbus.' in line]
        assert not any(secret in str(lines) for secret in ("hunter", "crumbs", TOKEN))
        request, reply = lines[:2]
        assert (request["event"], request["name"], request["id"], request["outcome"]) == (
            "tools/call",
            "whoami",
            7,
            "ok",
        )
        assert (reply["event"], reply["status"]) == ("POST /mcp HTTP/1.1", 200)
        assert reply["headers"]["authorization"] == "***"
        first, same, other = (line["arguments"]["password"] for line in lines[::2])
        assert first == same != other and first.endswith(":7")

        server.set_log_level("debug")
        await http.post(url, json=call(password="hunter2"))
    assert "hunter2" in caplog.text and TOKEN not in caplog.text


def test_a_busy_log_is_sampled_and_says_how_much_it_left_out(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "toolbus")
    monkeypatch.setattr("toolbus.telemetry.logs.monotonic", lambda: now)
    log, now = Sampled("toolbus.busy", rate=2), 0
    assert [log.wanted() for _ in range(5)] == [True, True, False, False, False]
    now = 1
    assert log.wanted()
    log.write("a\x1b[2J\nb")
    assert TerminalFormat().format(caplog.records[-1]).endswith(r"a\x1b[2J\nb skipped=3")
    assert caplog.messages[-1] == r"a\x1b[2J\nb {'skipped': 3}"
