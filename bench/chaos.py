"""Calls through a bus while its upstreams are killed, frozen and restarted at random; and a hundred slow servers.

Exits non-zero if a promise of docs/reliability.md is broken.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import uvloop
from contenders import BIN, HERE, free_port, started
from load import MODERN, TOKEN, Http

# Memory that the first failures take stays with the allocators, to be used again. A leak would go on growing.
MB_IN_ALL, MB_IN_SECOND_HALF = 10, 2
STORE_DESCRIPTORS = 11  # Its pool opens up to five connections as needed. Each has two files, and all share one.
VICTIM = """
import os, sys
from toolbus import Server
server, journal = Server("victim"), os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND | os.O_CREAT)

@server.tool
async def write(text: str) -> str:
    os.write(journal, text.encode() + b"\\n")
    return text

@server.tool(read_only=True)
async def read(text: str) -> str:
    return text

server.run("http", port=int(sys.argv[2])) if sys.argv[2:] else server.run()
"""


def footprint(pid):
    process = psutil.Process(pid)
    of_store = sum("store.db" in file.path for file in process.open_files())
    return {
        "MB": round(process.memory_info().rss / 2**20, 1),
        "descriptors": process.num_fds() - of_store,
        "the store's": of_store,
        "children": len(process.children()),
    }


async def unsettle(bus, remote, chance, blows):
    while True:
        await asyncio.sleep(chance.uniform(0.1, 0.6))
        children = [each.pid for each in psutil.Process(bus.pid).children()]
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            victims = [pid for pid in children if any("victim-" in word for word in psutil.Process(pid).cmdline())]
            pid, blow = chance.choice([*victims, remote[-1].pid]), chance.choice(["killed", "frozen", "paused"])
            os.kill(pid, signal.SIGKILL if blow == "killed" else signal.SIGSTOP)
            blows[blow] += 1
            if blow == "paused" or (blow == "frozen" and pid == remote[-1].pid):  # No bus can restart that one.
                await asyncio.sleep(0.3 if blow == "paused" else 2)
                os.kill(pid, signal.SIGCONT)


async def keep_running(command, port, remote):
    while True:
        async with started(command, port) as process:
            remote.append(process)
            await process.wait()


async def chaos(folder, calls, seed):
    (script := folder / "server.py").write_text(VICTIM)
    timeouts, port, remote = {"call_timeout": "1s", "heartbeat": "1s"}, free_port(), []
    keeper = asyncio.create_task(keep_running([sys.executable, script, folder / "victim-3", "PORT"], port, remote))
    servers = {
        f"v{n}": {"command": sys.executable, "args": [str(script), str(folder / f"victim-{n}")], **timeouts}
        for n in range(3)
    }
    servers["v3"] = {"url": f"http://127.0.0.1:{port}/mcp", **timeouts}
    servers["spare"] = {"command": sys.executable, "args": [str(script), str(folder / "spare")]}
    fallbacks = {f"v{n}:{tool}": [f"spare:{tool}"] for n in range(4) for tool in ("read", "write")}
    (file := folder / "toolbus.yaml").write_text(json.dumps({"servers": servers, "fallbacks": fallbacks}))
    chance, tally, blows, answered, numbers = random.Random(seed), Counter(), Counter(), set(), iter(range(10**9))

    async def caller(door, count):
        for _ in range(count):
            tool, text = chance.choice(["read", "write"]), f"call-{next(numbers)}"
            call = door.prepared("tools/call", {"name": f"v{chance.randrange(4)}__{tool}", "arguments": {"text": text}})
            try:
                reply = json.loads(await asyncio.wait_for(call(), 30))
            except TimeoutError:
                tally["HUNG"] += 1
                continue
            if "error" in reply:
                tally["FAILED READS" if tool == "read" else f"writes that ended in {reply['error']['code']}"] += 1
            elif reply["result"]["content"][0]["text"] != text:
                tally["WRONG REPLIES"] += 1
            else:
                tally[f"{tool}s answered"] += 1
                answered.update([text] if tool == "write" else [])

    async def at_rest(door):
        """With every server up again, after the same light load."""
        for _ in range(35):  # Longer than any breaker stays open.
            calls = (
                door.prepared("tools/call", {"name": f"{name}__read", "arguments": {"text": ""}})() for name in servers
            )
            if not any(b"answeredBy" in reply for reply in await asyncio.gather(*calls)):
                break
            await asyncio.sleep(1)
        await asyncio.sleep(12)  # Idle connections close, and cancelled calls are forgotten.
        return footprint(bus.pid)

    async def in_trouble(door, count):
        trouble = asyncio.create_task(unsettle(bus, remote, chance, blows))
        await asyncio.gather(*(caller(door, count // 100) for _ in range(100)))
        trouble.cancel()
        for pid in [remote[-1].pid, *(each.pid for each in psutil.Process(bus.pid).children())]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
        return await at_rest(door)

    while not remote:
        await asyncio.sleep(0.05)
    async with started([BIN / "toolbus", "serve", "-c", file, "--port", "PORT"], port := free_port()) as bus:
        door = Http(port, MODERN)
        await asyncio.gather(*(caller(door, 200) for _ in range(100)))
        # The first failure loads the library that encrypts its cause. That happens once, so it belongs to the baseline.
        await door.prepared("tools/call", {"name": "spare__read", "arguments": {}})()
        before, began = await at_rest(door), time.monotonic()
        tally.clear()
        halfway, after = await in_trouble(door, calls // 2), await in_trouble(door, calls // 2)
        took = time.monotonic() - began
    keeper.cancel()
    ran = Counter(line for each in [*folder.glob("victim-*"), folder / "spare"] for line in each.read_text().split())
    tally["WRITES RUN TWICE"], tally["ANSWERED WRITES NEVER RUN"] = (
        sum(n > 1 for n in ran.values()),
        len(answered - ran.keys()),
    )
    print(f"{calls:,} calls in {took:.0f} s; upstreams {dict(blows)}\n{dict(tally)}")
    print(f"before  {before}\nhalfway {halfway}\nafter   {after}")
    most_memory = min(before["MB"] + MB_IN_ALL, halfway["MB"] + MB_IN_SECOND_HALF)
    leaked = any(
        after[key] > most for key, most in (before | {"MB": most_memory, "the store's": STORE_DESCRIPTORS}).items()
    )
    return not leaked and not any(count for what, count in tally.items() if what.isupper())


async def hundred_servers(folder):
    slow = {
        "command": "sh",
        "args": ["-c", 'sleep 2; exec "$@"', "sh", sys.executable, str(HERE / "upstream.py"), "10"],
    }
    (file := folder / "hundred.json").write_text(json.dumps({"mcpServers": {f"s{n}": slow for n in range(100)}}))
    for run in ("first start", "restart"):
        began = time.monotonic()
        async with started([BIN / "toolbus", "serve", "-c", file, "--port", "PORT"], port := free_port()) as bus:
            while len((await Http(port, MODERN).result("tools/list"))["tools"]) < 1000:
                await asyncio.sleep(0.1)
            took, used = time.monotonic() - began, footprint(bus.pid)
            print(f"100 servers that take 2 s each, {run}: 1,000 tools listed after {took:.2f} s, {used}")
            bus.terminate()
            await bus.wait()
    return took < 2 and used["children"] == 0 and used["MB"] < 120


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=["chaos", "hundred"])
    parser.add_argument("--calls", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(TOOLBUS_HOME=home, TOOLBUS_TOKEN=TOKEN)
        held = [options.only == "hundred" or await chaos(Path(home), options.calls, options.seed)]
        held.append(options.only == "chaos" or await hundred_servers(Path(home)))
    sys.exit(not all(held))


uvloop.run(main())
