"""What replicas and a cluster cost: the tail with one slow replica, and a node's calls a second in a cluster.

It starts its own PostgreSQL, Redis and nginx on loopback, so it needs those installed.
"""

import argparse
import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import uvloop
from load import LEGACY, MARKER, MODERN, TOKEN, Http, load

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))

from services import Postgres, Redis, nginx  # noqa: E402
from support import free_port, running, serving, toolbus  # noqa: E402

REPLICA = """
import asyncio, sys
from toolbus import Server
server = Server("up")

@server.tool(read_only=True)
async def echo(text: str) -> str:
    await asyncio.sleep(float(sys.argv[2]))
    return text

server.run("http", port=int(sys.argv[1]), log_level="error")
"""
ECHO = {"name": "up__echo", "arguments": {"text": MARKER.decode()}}


def configured(folder, name, **keys):
    (file := folder / f"{name}.yaml").write_text(json.dumps(keys))
    return file


def node(stack, file):
    return stack.enter_context(serving(file, env={"TOOLBUS_TOKEN": TOKEN}, stderr=subprocess.DEVNULL))


async def door(process, era=MODERN, token=TOKEN):
    opened = Http(int(process.url.rpartition(":")[2]), era)
    opened.headers = opened.headers.replace(TOKEN.encode(), token.encode())
    await opened.open()
    return opened


async def compare(doors, callers, options):
    """Each door's figures in interleaved rounds."""
    calls = {name: each.prepared("tools/call", ECHO) for name, each in doors.items()}
    rounds = {name: [] for name in doors}
    for call in calls.values():
        await load(call, callers, 1)
    for _ in range(options.rounds):
        for name, call in calls.items():
            rounds[name].append(figures := await load(call, callers, options.seconds))
            assert not figures.wrong, f"{name} gave {figures.wrong} wrong replies"
    return rounds


def median(figures, field):
    return statistics.median(getattr(each, field) for each in figures)


async def slow_replica(stack, folder, options):
    ports = [free_port() for _ in range(3)]
    for port, delay in zip(ports, (0.02, 0.02, 0.2), strict=True):
        stack.enter_context(running(sys.executable, "-c", REPLICA, port, delay, port=port))
    servers = {
        "round-robin": {"url": f"{stack.enter_context(nginx(folder, ports))}/mcp"},
        "replicas": {"replicas": [f"http://127.0.0.1:{port}/mcp" for port in ports]},
    }
    nodes = {name: node(stack, configured(folder, name, servers={"up": each})) for name, each in servers.items()}
    print("Three replicas that take 20, 20 and 200 ms. Round-robin is nginx between the bus and them.")
    for callers in (8, 64):
        rounds = await compare({name: await door(each) for name, each in nodes.items()}, callers, options)
        theirs, ours = (median(each, "p99") for each in rounds.values())
        print(f"  {callers} callers: p99 {ours:.0f} ms against {theirs:.0f} ms, {ours / theirs:.2f} of round-robin's")


async def in_a_cluster(stack, folder, options):
    postgres, redis = stack.enter_context(Postgres()), stack.enter_context(Redis())
    keys = {
        "servers": {"up": {"command": sys.executable, "args": [str(HERE / "upstream.py"), "10"]}},
        "roles": {"user": {"allow": ["*"]}, "metered": {"allow": ["*"], "rate": "1000000/second"}},
    }
    shared = configured(folder, "shared", **keys, cluster={"database": postgres.database(), "redis": redis.url})
    files = {"alone": configured(folder, "alone", **keys), "in a cluster": shared}
    nodes = {name: node(stack, file) for name, file in files.items()}

    def token(name, role):
        return toolbus("token", "create", role, "--role", role, "-c", files[name]).stdout.strip()

    print("100 callers with a named token, validation and audit. PostgreSQL and Redis share this machine's cores.")
    for role in keys["roles"]:
        doors = {name: await door(each, token=token(name, role)) for name, each in nodes.items()}
        alone, joined = (median(each, "rate") for each in (await compare(doors, 100, options)).values())
        print(f"  role {role}: {joined:,.0f} calls/s in a cluster, {alone:,.0f} alone: {joined / alone:.0%}")

    home = await door(nodes["in a cluster"], LEGACY)
    away = await door(node(stack, shared))
    away.era, away.headers = LEGACY, home.headers
    own, forwarded = (
        median(each, "rate") for each in (await compare({"own": home, "away": away}, 100, options)).values()
    )
    print(f"  a legacy session: {own:,.0f} calls/s at its own node, {forwarded:,.0f} forwarded by another")
    await shared_costs(nodes["in a cluster"], shared, postgres, redis, options)


def cpu(service):
    process = psutil.Process(service.process.pid)
    return sum(sum(each.cpu_times()[:4]) for each in [process, *process.children()])


async def shared_costs(process, file, postgres, redis, options):
    def fold():
        assert toolbus("audit", "-c", file).returncode == 0

    fold()
    before, began = cpu(postgres), time.perf_counter()
    figures = await load((await door(process)).prepared("tools/call", ECHO), 100, options.seconds)
    calls = figures.rate * (time.perf_counter() - began)
    fold()
    print(f"  PostgreSQL's CPU for each audited call: {(cpu(postgres) - before) / calls * 1e6:.0f} µs")
    before = [cpu(postgres), cpu(redis)]
    await asyncio.sleep(10)
    idle = [(cpu(each) - was) / 10 / 2 * 1000 for each, was in zip((postgres, redis), before, strict=True)]
    print(f"  CPU a second for each of two idle nodes: PostgreSQL {idle[0]:.1f} ms, Redis {idle[1]:.1f} ms")


async def main():
    parts = {"replicas": slow_replica, "cluster": in_a_cluster}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            os.environ["TOOLBUS_HOME"] = folder
            await parts[name](stack, Path(folder), options)


if __name__ == "__main__":
    uvloop.run(main())
