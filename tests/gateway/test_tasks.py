"""Tasks through real gateway processes. The conformance suite checks the wire format."""

import asyncio
import json
import sys

import aiohttp
import pytest
from support import NODE, NODE_BIN, PATIENCE, TOKEN, sdk_client, serving, toolbus

from toolbus import Bus
from toolbus.gateway.task_store import DatabaseTaskStore
from toolbus.protocol.endpoint import CLIENT, OWNER
from toolbus.protocol.revisions import META_CAPABILITIES, META_PROTOCOL_VERSION, MODERN
from toolbus.server.task_store import MIB, StoredTask

TASKS = {"extensions": {"io.modelcontextprotocol/tasks": {}}, "elicitation": {}}
SHOP = """
import asyncio
from pathlib import Path
from toolbus import Context, Server

server = Server("shop")


@server.tool(task="required")
async def report(ctx: Context, ask: bool = False) -> str:
    return (await ctx.elicit("For whom?", str)).data if ask else "the report"


@server.tool(task=True)
async def forever():
    await asyncio.Event().wait()


@server.tool
def order(item: str) -> str:
    with Path(__file__).with_name("orders.txt").open("a") as orders:
        print(item, file=orders)
    return f"Ordered {item}."


if __name__ == "__main__":
    server.run()
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    steps = [{"id": "buy", "tool": "shop:order", "with": {"item": "rice"}}]
    settings = {
        "servers": {"shop": {"command": sys.executable, "args": [str(tmp_path / "shop.py")], "prefix": False}},
        "roles": {"staff": {"allow": ["*"]}},
        "approve": ["shop:order"],
        "approval": {"wait": 0},  # A task waits longer than this.
        "agents": ["restock.yaml"],
    }
    (tmp_path / "restock.yaml").write_text(json.dumps({"agent": {"name": "restock", "steps": steps}}))
    path = tmp_path / "toolbus.yaml"
    path.write_text(json.dumps(settings))
    return path


async def send(bus, method, params, token=TOKEN):
    meta = {META_PROTOCOL_VERSION: MODERN, META_CAPABILITIES: TASKS}
    headers = {
        "authorization": f"Bearer {token}",
        "accept": "application/json, text/event-stream",
        "mcp-protocol-version": MODERN,
        "mcp-method": method,
        "mcp-name": params.get("taskId") or params["name"],
    }
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params | {"_meta": meta}}
    async with aiohttp.request("POST", f"{bus.url}/mcp", json=message, headers=headers) as response:
        reply = await response.json()
    return reply.get("result") or reply["error"]


async def start(bus, name, **arguments):
    created = await send(bus, "tools/call", {"name": name, "arguments": arguments})
    assert created.get("resultType") == "task", created
    return {"taskId": created["taskId"]}


async def reaches(bus, task, status, message=""):
    async with asyncio.timeout(PATIENCE):
        while True:
            state = await send(bus, "tasks/get", task)
            if state["status"] == status and message in state.get("statusMessage", ""):
                return state
            assert state["status"] in ("working", "input_required"), state
            await asyncio.sleep(0.05)


async def text_of(bus, task):
    return (await reaches(bus, task, "completed"))["result"]["content"][0]["text"]


async def operate(bus, operation, **arguments):
    headers = {"authorization": f"Bearer {TOKEN}"}
    async with aiohttp.request("POST", f"{bus.url}/api/{operation}", json=arguments, headers=headers) as response:
        assert response.ok, await response.text()
        return await response.json()


async def test_a_task_belongs_to_its_caller_works_on_any_node_and_is_audited_once(config):
    other = toolbus("token", "create", "ann", "--role", "staff", "-c", config).stdout.split()[-1]
    with serving(config) as first, serving(config) as second:
        task = await start(first, "report", ask=True)
        for bus in (first, second):
            for method in ("tasks/get", "tasks/cancel"):
                assert (await send(bus, method, task, other))["code"] == -32602
        [key] = (await reaches(second, task, "input_required"))["inputRequests"]
        answer = {"action": "accept", "content": {"value": "Ann"}}
        await send(second, "tasks/update", task | {"inputResponses": {key: answer}})
        assert await text_of(second, task) == "Ann"

        endless = await start(first, "forever")
        await send(second, "tasks/cancel", endless)
        await reaches(second, endless, "cancelled")
        rows = json.loads(toolbus("audit", "--json", "-c", config).stdout)
        assert [row["outcome"] for row in rows if row["tool"] == "shop:report"] == ["ok"]


async def test_approvals_and_runs_outlast_a_restart(config):
    with serving(config) as bus:
        done = await start(bus, "report")
        await reaches(bus, done, "completed")
        lost = await start(bus, "forever")
        held = await start(bus, "order", item="tea")
        await reaches(bus, held, "working", "toolbus approve")
        run = await start(bus, "agents__restock")
        unwanted = await start(bus, "agents__restock")
        for each in (run, unwanted):
            await reaches(bus, each, "working", "toolbus runs")
    with serving(config) as bus:
        await send(bus, "tasks/cancel", unwanted)
        await reaches(bus, unwanted, "cancelled")
        assert await text_of(bus, done) == "the report"
        assert "Outcome unknown" in (await reaches(bus, lost, "failed"))["error"]["message"]
        await reaches(bus, held, "working", "toolbus approve")
        for approval in await operate(bus, "approvals"):
            await operate(bus, "approve", id=approval["id"])
        assert await text_of(bus, held) == "Ordered tea."
        assert "Ordered rice." in await text_of(bus, run)
        runs = json.loads(toolbus("runs", "--json", "-c", config).stdout)
        assert sorted(each["state"] for each in runs) == ["cancelled", "done"]
        rows = json.loads(toolbus("audit", "--json", "-c", config).stdout)
        assert [row["outcome"] for row in rows if row["tool"] == "shop:forever"] == ["unknown"]
        assert "cancelled" not in [row["outcome"] for row in rows if row["tool"] == "shop:order"]
    assert sorted(config.with_name("orders.txt").read_text().split()) == ["rice", "tea"]


async def test_task_only_tools_of_both_eras_work_for_every_client(config):
    settings = json.loads(config.read_text())
    settings["servers"]["everything"] = {"command": NODE, "args": [str(NODE_BIN / "mcp-server-everything")]}
    settings["servers"]["inside"] = {"python": "shop.py:server"}
    config.write_text(json.dumps(settings))
    research = "everything__simulate-research-query"
    with serving(config) as bus:
        async with sdk_client(f"{bus.url}/mcp", mode="legacy") as legacy, sdk_client(f"{bus.url}/mcp") as modern:
            [listed] = [tool for tool in (await legacy.list_tools()).tools if tool.name == research]
            assert listed.execution is None
            task = await start(bus, research, topic="tea")
            assert "rice" in (await legacy.call_tool(research, {"topic": "rice"})).content[0].text
            assert "tea" in await text_of(bus, task)
            for client in (legacy, modern):
                for name in ("report", "inside__report"):
                    assert (await client.call_tool(name, {})).content[0].text == "the report"


async def test_only_the_oldest_finished_tasks_of_a_caller_over_its_share_are_deleted(tmp_path):
    async with Bus.from_config({"servers": {}}, state=tmp_path) as bus:
        store = DatabaseTaskStore(bus.node.store)
        await store.save("another's", CLIENT, StoredTask("client", {}), finished=True)
        await store.save("running", OWNER, StoredTask("owner", {}), finished=False)
        sizes = {"first": 10, "second": 10, "third": 50, "fourth": 50, "fifth": 20}
        for id, size in sizes.items():
            await store.save(id, OWNER, StoredTask("owner", {"result": "x" * size * MIB}), finished=True)
        kept = [id for id in ("another's", "running", *sizes) if await store.load(id)]
    assert kept == ["another's", "running", "third", "fourth", "fifth"]


async def test_many_small_tasks_never_take_a_caller_over_its_share(tmp_path):
    async with Bus.from_config({"servers": {}}, state=tmp_path) as bus:
        store = DatabaseTaskStore(bus.node.store)
        await store.save("large", OWNER, StoredTask("owner", {"result": "x" * 126 * MIB}), finished=True)
        for number in range(64):  # Each counts as 32 KiB, so the last one would pass 128 MiB.
            await store.save(str(number), OWNER, StoredTask("owner", {}), finished=True)
        assert await store.load("0") and not await store.load("large")
