"""A real host process embeds the server: the channel, and the lifecycle from end to end."""

import asyncio
import contextlib
import itertools
import json
import os
import sys
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest
from support import PATIENCE, TOKEN, TOOLBUS, free_port, listening, sdk_client, until

from toolbus import Bus
from toolbus.protocol.errors import McpError

COUNT = {"name": "count", "inputSchema": {"type": "object", "properties": {"n": {"type": "integer"}}}}
AGENDA = {"name": "agenda", "description": "Today's events.", "annotations": {"readOnlyHint": True}}


class Host:
    def __init__(self, process, port):
        self.process, self.port, self.url = process, port, f"http://127.0.0.1:{port}/mcp"
        self.heard, self.ids = [], itertools.count()

    async def hear(self, **wanted):
        async with asyncio.timeout(PATIENCE):
            while not (found := [each for each in self.heard if wanted.items() <= each.items()]):
                self.heard.append(json.loads(await self.process.stdout.readline()))
        self.heard.remove(found[0])
        return found[0]

    async def send(self, method, **params):
        message = {"jsonrpc": "2.0", "id": (id := f"h{next(self.ids)}"), "method": method, "params": params}
        self.process.stdin.write(json.dumps(message).encode() + b"\n")
        reply = await self.hear(id=id)
        return reply.get("result", reply.get("error"))

    async def ready(self, *operations, tools=()):
        await self.hear(method="authenticate")
        await self.send("ready", operations=["register", *operations], tools=tools)
        return (await self.hear(method="register"))["params"]


@contextlib.asynccontextmanager
async def hosted(*flags, port=None, stderr=None, **setup):
    port, env = port or free_port(), os.environ | {"TOOLBUS_TOKEN": TOKEN, "HOST_SETUP": json.dumps(setup)}
    command = [
        sys.executable,
        Path(__file__).parent / "standin/host.py",
        TOOLBUS,
        "device",
        "--port",
        str(port),
        *flags,
    ]
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=stderr, env=env)
    host = Host(process, port)
    host.server = psutil.Process((await host.hear(method="started"))["params"]["pid"])
    try:
        yield host
    finally:
        process.stdin.close()
        try:
            await asyncio.wait_for(process.wait(), PATIENCE)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                host.server.kill()


async def test_the_host_answers_for_the_device_once_it_is_ready():
    async with hosted() as host:
        await host.hear(method="authenticate")
        assert "must be a list drawn from" in (await host.send("ready", operations=["shell"]))["message"]
        assert (await host.send("reddy"))["code"] == -32601
        host.process.stdin.write(b"{oops\n")
        assert (await host.hear(id=None))["error"]["code"] == -32700
        assert not listening(host.port)

        tools = [AGENDA, COUNT, AGENDA | {"name": "get_network"}, AGENDA | {"name": "no spaces"}]
        await host.send("ready", operations=["info", "network", "register"], tools=tools)
        listed = ["list_devices", "get_device_info", "get_network", "agenda"]  # `count` would need --allow-control.
        assert (await host.hear(method="register"))["params"] == {"name": "device", "url": host.url, "tools": listed}
        async with sdk_client(host.url) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == listed
            assert (await client.call_tool("get_device_info")).structured_content == {
                "id": "device",
                "name": "Host phone",
                "boot_timestamp": "1717042117419",
                "serial": str(2**60),
                "api_level": 12,
            }
            refusal = await client.call_tool("get_network")
            assert refusal.is_error and refusal.content[0].text.startswith("Refused (permission): GET_NETWORK_INFO")
            assert (await client.call_tool("agenda")).structured_content["total"] == 1

            left_out = (await client.call_tool("list_devices")).structured_content["left_out"]
            assert list(left_out) == ["tool count", "tool get_network", "tool no spaces"]
            assert "--allow-control" in (await client.call_tool("count")).content[0].text

            await host.send("ready", operations=["info"])
            assert [tool.name for tool in (await client.list_tools()).tools] == listed[:2]
    assert host.process.returncode == 0  # The end of the channel ends the server.


async def test_a_host_without_the_secret_is_not_served():
    async with hosted(proof="0" * 64, stderr=PIPE) as host:
        complaint = (await host.process.stderr.read()).decode()
    assert "does not hold the secret" in complaint and "Traceback" not in complaint
    assert host.process.returncode == 1


async def test_the_port_follows_the_lifecycle(port_to_reopen):
    async with hosted(port=port_to_reopen) as host:
        await host.ready("info", "request_grant", "release_grant")
        assert await host.send("background") == {"serving": True}
        assert (await host.hear(method="request_grant"))["params"] == {"kind": "transient"}

        notices = []

        async def note(params):
            notices.append(params.data)

        async with sdk_client(host.url.replace("/mcp", "/sse"), mode="legacy", logging_callback=note) as client:
            assert not (await client.call_tool("get_device_info")).is_error
            assert await host.send("expiring") == {"serving": False}
            await until(lambda: {"state": "paused"} in notices)
        await host.hear(method="release_grant")
        assert not listening(host.port)

        assert "transient or continuous" in (await host.send("grant", kind="long"))["message"]
        assert await host.send("grant", kind="continuous") == {"serving": True} and listening(host.port)
        assert await host.send("cancelled", reason="dismissed") == {"serving": False} and not listening(host.port)
        assert await host.send("foreground") == {"serving": True} and listening(host.port)
        assert await host.send("destroy") == {"serving": False}
        assert await asyncio.wait_for(host.process.wait(), PATIENCE) == 0


@pytest.mark.timeout(400)
async def test_a_hundred_pauses_under_load_lose_no_call_and_leak_nothing(port_to_reopen):
    """Each call counts on the host, so one that ran and was not answered, or that ran twice, shows."""
    numbers, answered, refused = itertools.count(), [], []
    async with hosted("--allow-control", port=port_to_reopen) as host:
        await host.ready(tools=[COUNT])
        phone = {"url": host.url, "headers": {"Authorization": f"Bearer {TOKEN}"}}
        async with Bus.from_config({"servers": {"phone": phone}}) as bus:
            loaded = True

            async def load():
                while loaded:
                    try:
                        answered.append(await bus.call("phone:count", {"n": next(numbers)}))
                    except McpError as error:
                        refused.append(error)
                        await asyncio.sleep(0.01)

            async def cycles(count):
                for _ in range(count):
                    assert await host.send("background") == {"serving": False}
                    before = len(answered)
                    assert await host.send("foreground") == {"serving": True}
                    await until(lambda before=before: len(answered) > before + len(callers))

            def held():
                descriptors = host.server.num_fds(), psutil.Process().num_fds()
                return [*descriptors, host.server.num_threads(), len(asyncio.all_tasks())]

            callers = [asyncio.create_task(load()) for _ in range(8)]
            try:
                await cycles(10)
                early, memory = held(), host.server.memory_info().rss
                await cycles(90)
                late, grown = held(), host.server.memory_info().rss - memory
            finally:
                loaded = False
                await asyncio.gather(*callers)
            total = (await bus.call("phone:count", {"n": -1})).data["total"]

    # The kernel resets a connection that arrives just as the port closes. Its caller cannot know that it never ran.
    assert len([error for error in refused if error.outcome != "unavailable"]) <= 2
    assert all(not result.is_error and result.data["times"] == 1 for result in answered)
    assert total == len(answered) + 1
    assert all(after <= before + 2 * len(callers) for before, after in zip(early, late, strict=True)), (early, late)
    assert grown < 10 * 2**20
