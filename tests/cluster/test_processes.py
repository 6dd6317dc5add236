"""The cluster as it is deployed: the command line, processes behind nginx, and their deaths."""

import asyncio
import contextlib
import itertools
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psycopg
import pytest
from gateway.rig import words
from mcp.types import ElicitResult
from services import nginx
from support import PATIENCE, TOKEN, TOOLBUS, free_port, running, sdk_client, serving, toolbus, until

from toolbus import Bus
from toolbus.app.admin_client import AdminClient
from toolbus.app.state import State
from toolbus.config import load
from toolbus.protocol.endpoint import Caller, RequestContext

SHOP = Path(__file__).with_name("shop.py")
# Its first step writes, its second waits for `gate`, and its last writes and then waits for `late`.
AGENT = """
agent:
  name: order
  inputs: {mark: {type: string}, gate: {type: string, default: ""}, late: {type: string, default: ""}}
  steps:
    - {id: first, tool: "shop:write", with: {mark: "{{ inputs.mark }}-first"}}
    - {id: pause, tool: "shop:wait", with: {after: "{{ inputs.gate }}"}}
    - {id: last, tool: "shop:write", with: {mark: "{{ inputs.mark }}-last", after: "{{ inputs.late }}"}}
"""


def configure(folder, **keys):
    (folder / "order.yaml").write_text(AGENT)
    (file := folder / "toolbus.yaml").write_text(json.dumps({"agents": ["order.yaml"], **keys}))
    return file


@contextlib.contextmanager
def shop(journal, *bus):
    with running(sys.executable, SHOP, journal, port := free_port(), *bus, port=port) as process:
        process.url = f"http://127.0.0.1:{port}/mcp"
        yield process


@contextlib.contextmanager
def worker(file, home):
    with subprocess.Popen([TOOLBUS, "worker", "-c", file], env=os.environ | {"TOOLBUS_HOME": str(home)}) as process:
        try:
            yield process
        finally:
            process.kill()


def admin(url):
    return lambda name, /, **arguments: AdminClient(url, TOKEN)(name, RequestContext(), arguments)


async def until_listed(operate, **counts):
    async def probe():
        return Counter(each["kind"] for each in await operate("nodes")) == Counter(counts)

    await until(probe)


async def ended(operate, id):
    async def probe():
        run = await operate("run", id=id)
        return run["state"] not in ("running", "stopped") and run

    return await until(probe)


async def until_at(operate, id, step):
    async def probe():
        return any((each["id"], each["state"]) == (step, "running") for each in (await operate("run", id=id))["steps"])

    await until(probe)


def audited(file, home):
    """Every row, once this disk's journals have been read."""
    listed = toolbus("audit", "--json", "-n", 10000, "-c", file, env=os.environ | {"TOOLBUS_HOME": str(home)})
    assert listed.returncode == 0, listed.stderr
    return json.loads(listed.stdout)


class Traffic:
    """Clients of each era, which write unique marks and connect again after any failure."""

    def __init__(self, url, token):
        self.answered, self.by_client, self.stopping, self._numbers = [], Counter(), False, itertools.count()
        doors = {"modern": ("mcp", "auto"), "legacy": ("mcp", "legacy"), "sse": ("sse", "legacy")}
        self.clients = {
            name: asyncio.create_task(self._client(name, f"{url}/{path}", token, mode))
            for name, (path, mode) in doors.items()
        }

    async def _client(self, name, url, token, mode):
        async def red(*_):
            return ElicitResult(action="accept", content={"colour": "red"})

        while not self.stopping:
            with contextlib.suppress(Exception):
                async with sdk_client(url, token, mode, elicitation_callback=red) as client:
                    for tool, expected in itertools.cycle([("write", "done"), ("ask", "red")]):
                        mark = f"{name}-{next(self._numbers)}"
                        result = await asyncio.wait_for(client.call_tool(f"shop__{tool}", {"mark": mark}), 5)
                        if self.stopping or result.content[0].text != expected:
                            break
                        self.answered.append(mark)
                        self.by_client[name] += 1
                        await asyncio.sleep(0.02)
            await asyncio.sleep(0.05)

    async def flows(self):
        before = self.by_client.copy()
        await until(lambda: all(self.by_client[name] >= before[name] + 8 for name in self.clients))

    async def stop(self):
        self.stopping = True
        await asyncio.gather(*self.clients.values())


@pytest.mark.timeout(400)
async def test_three_nodes_behind_nginx_lose_a_node_a_replica_a_worker_and_redis(cluster, redis, tmp_path):
    file = configure(tmp_path, **cluster, roles={"user": {"allow": ["*"]}}, audit={"values": True})
    journal, gate, late = tmp_path / "journal", tmp_path / "gate", tmp_path / "late"
    homes = {name: tmp_path / name for name in ("a", "b", "c", "doomed", "spare")}
    with contextlib.ExitStack() as stack:
        start = stack.enter_context
        doomed_worker = start(worker(file, homes["doomed"]))
        nodes = [start(serving(file, env={"TOOLBUS_HOME": str(homes[name])})) for name in "abc"]
        url = start(nginx(tmp_path, [each.url.rpartition(":")[2] for each in nodes]))
        replicas, operate = [start(shop(journal, url)) for _ in range(2)], admin(nodes[2].url)
        await until_listed(operate, node=3, worker=1)

        async def registered():
            return all([len(await admin(each.url)("registered")) == 2 for each in nodes])

        await until(registered)
        traffic = Traffic(url, (await operate("token_create", name="ada", roles=["user"]))["token"])
        try:
            await traffic.flows()
            nodes[0].kill()
            await traffic.flows()
            replicas[0].kill()
            await traffic.flows()

            reading = (await operate("start", agent="order", inputs={"mark": "reading", "gate": str(gate)}))["id"]
            writing = (await operate("start", agent="order", inputs={"mark": "writing", "late": str(late)}))["id"]
            await until_at(operate, reading, "pause")
            await until(lambda: "writing-last" in words(journal))
            spare = start(worker(file, homes["spare"]))

            async def spare_is_listed():
                return spare.pid in [each["pid"] for each in await operate("nodes")]

            await until(spare_is_listed)
            doomed_worker.kill()
            doomed_worker.wait()
            gate.touch(), late.touch()
            assert (await ended(operate, reading))["state"] == "done"
            cut_off = await ended(operate, writing)
            assert [(each["step"], each["question"]) for each in cut_off["waiting"]] == [("last", "outcome")]

            redis.kill()
            await traffic.flows()
            await operate("decide", id=writing, verdict="done")
            assert (await ended(operate, writing))["state"] == "done"
        finally:
            await traffic.stop()

    ran = Counter(words(journal))
    assert max(ran.values()) == 1
    assert {*traffic.answered, "reading-first", "reading-last", "writing-first", "writing-last"} <= ran.keys()
    rows = [audited(file, home) for home in homes.values()][-1]
    outcomes = {row["arguments"].get("mark"): row["outcome"] for row in rows if row["tool"].startswith("shop:")}
    assert {outcomes.get(mark) for mark in traffic.answered} == {"ok"}
    assert ran.keys() <= outcomes.keys()
    assert outcomes["writing-last"] == "unknown"


async def test_runs_go_to_a_worker_and_on_to_the_node_when_it_leaves(cluster, tmp_path):
    journal, gate = tmp_path / "journal", tmp_path / "gate"
    with shop(journal) as upstream:
        file = configure(tmp_path, **cluster, servers={"shop": {"url": upstream.url}}, http={"drain": 1})
        with worker(file, home := tmp_path / "worker") as process, serving(file) as node:
            await until_listed(operate := admin(node.url), node=1, worker=1)
            listed = toolbus("cluster", "nodes", "-c", file).stdout.splitlines()
            assert [line.split()[0] for line in listed] == ["KIND", "node", "worker"]

            async with sdk_client(f"{node.url}/mcp") as client:
                assert not (await client.call_tool("agents__order", {"mark": "one"})).is_error
            assert any(b'"shop:write"' in each.read_bytes() for each in home.glob("*/journal/*/*"))

            cancelled, moved = [
                (await operate("start", agent="order", inputs={"mark": mark, "gate": str(gate)}))["id"]
                for mark in ("cancelled", "moved")
            ]
            for id in (cancelled, moved):
                await until_at(operate, id, "pause")
            await operate("cancel", id=cancelled)
            process.terminate()
            assert await asyncio.to_thread(process.wait, PATIENCE) == 0
            gate.touch()
            assert [(await ended(operate, id))["state"] for id in (cancelled, moved)] == ["cancelled", "done"]
    assert sorted(words(journal)) == ["cancelled-first", "moved-first", "moved-last", "one-first", "one-last"]


@pytest.mark.parametrize(
    ("change", "entries"),
    [
        ("NEW.status := 'CANCELLED'", 2),
        ("NEW.queue_name := 'runs'; NEW.queue_partition_key := NULL; NEW.application_version := '1'", 1),
    ],
    ids=["it leaves the queue unclaimed", "it is queued as 0.2.0 did"],
)
async def test_a_worker_gets_a_run_whose_first_entry_in_the_queue_is_unusual(
    change, entries, cluster, database, tmp_path, monkeypatch
):
    trigger = f"""
        CREATE FUNCTION change_first() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF NOT EXISTS (SELECT FROM dbos.workflow_status) THEN {change}; END IF;
            RETURN NEW;
        END $$;
        CREATE TRIGGER first BEFORE INSERT ON dbos.workflow_status FOR EACH ROW EXECUTE FUNCTION change_first()
    """
    if entries > 1:
        monkeypatch.setattr("toolbus.agents.runs.worker.QUEUE_AGAIN_AFTER", 0.1)
    with shop(journal := tmp_path / "journal") as upstream:
        file = configure(tmp_path, **cluster, servers={"shop": {"url": upstream.url}})
        with worker(file, tmp_path / "worker"), psycopg.connect(database, autocommit=True) as connection:
            async with Bus(load(file)) as bus:
                await until_listed(bus.operate, worker=1)
                connection.execute(trigger)
                id = (await bus.operate("start", agent="order", inputs={"mark": "run"}))["id"]
                assert (await ended(bus.operate, id))["state"] == "done"
            query = "SELECT status FROM dbos.workflow_status ORDER BY created_at"
            assert connection.execute(query).fetchall()[entries - 1] in [("PENDING",), ("SUCCESS",)]
    assert words(journal) == ["run-first", "run-last"]


async def test_one_caller_leaves_room_on_a_worker_for_another(cluster, tmp_path):
    journal, gate = tmp_path / "journal", tmp_path / "gate"
    with shop(journal) as upstream:
        keys = {"servers": {"shop": {"url": upstream.url}}, "roles": {"user": {"allow": ["*"]}}}
        file = configure(tmp_path, **cluster, **keys)
        with worker(file, tmp_path / "worker"):
            async with Bus(load(file)) as bus:
                await until_listed(bus.operate, worker=1)
                for n in range(32):
                    await bus.operate("start", agent="order", inputs={"mark": f"m{n}", "gate": str(gate)})
                await until(lambda: len(words(journal)) >= 24)
                other = await bus.node.agents.start(
                    RequestContext(Caller("ann", ("user",))), "order", inputs={"mark": "ann"}
                )
                assert (await ended(bus.operate, other["id"]))["state"] == "done"
                assert len(words(journal)) == 24 + 2
                gate.touch()
                await until(lambda: len(words(journal)) == 2 * 33)


def test_a_worker_needs_a_cluster(tmp_path):
    failed = toolbus("worker", "-c", configure(tmp_path))
    assert (failed.returncode, "A worker needs `cluster:" in failed.stderr) == (1, True)


async def test_one_command_moves_a_store_with_its_runs_and_secrets(cluster, tmp_path):
    journal, gate = tmp_path / "journal", tmp_path / "gate"
    with shop(journal) as upstream:
        keys = {"servers": {"shop": {"url": upstream.url}}, "roles": {"user": {"allow": ["*"]}}}
        file = configure(tmp_path, **keys)
        assert "Say where" in toolbus("cluster", "move", "-c", file).stderr
        with serving(file) as alone:
            operate = admin(alone.url)
            token = (await operate("token_create", name="ada", roles=["user"]))["token"]
            id = (await operate("start", agent="order", inputs={"mark": "run", "gate": str(gate)}))["id"]
            await until_at(operate, id, "pause")
            before, client_token = await operate("audit"), State.of(file).secret("client.token")
            configure(tmp_path, **keys, **cluster)
            assert "Stop it first" in toolbus("cluster", "move", "-c", file).stderr

        assert "toolbus cluster move" in toolbus("status", "-c", file).stdout
        moved = toolbus("cluster", "move", "--json", "-c", file)
        assert json.loads(moved.stdout or "{}").items() >= {"tokens": 1, "runs": 1}.items(), moved.stderr
        assert "already has rows" in toolbus("cluster", "move", "-c", file).stderr

        gate.touch()
        with serving(file, env={"TOOLBUS_HOME": str(tmp_path / "another-machine")}) as node:
            operate = admin(node.url)
            for each in (token, client_token):
                async with sdk_client(f"{node.url}/mcp", each) as client:
                    assert not (await client.call_tool("shop__wait", {})).is_error
            await operate("resume", id=id)
            assert (await ended(operate, id))["state"] == "done"
            after = await operate("audit")
            assert all(row in after for row in before) and len(after) >= len(before) + 4
    assert words(journal) == ["run-first", "run-last"]
