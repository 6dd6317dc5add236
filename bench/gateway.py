"""The bus beside its peers, through every door. The peers are installed from PyPI and npm into .tools/peers.

toolbus runs on its defaults: token, validation and audit. The peers run with none of those. Rounds are interleaved, and
a row shows toolbus in its slower era beside the best peer in its better one.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import uvloop
from load import LEGACY, MARKER, MODERN, TOKEN, Http, Sse, Stdio, load

HERE, BIN = Path(__file__).parent, Path(sys.executable).parent
PEERS = HERE.parent / ".tools/peers"
NODE = str(HERE.parent / ".tools/node/bin/node")
KIT = """
from toolbus import Server
server = Server("up")

@server.tool
async def echo(text: str) -> str:
    return text
"""


@dataclass(frozen=True)
class Cell:
    method: str = "tools/call"
    door: str = "http"
    upstream: str = "stdio"
    callers: int = 100
    size: int = 100
    tools: int = 10
    servers: int = 1


CELLS = {
    "5 servers of 10 tools": Cell(servers=5),
    "100 callers": Cell(),
    "1 caller": Cell(callers=1),
    "1,000 callers": Cell(callers=1000),
    "100 kB, 4 callers": Cell(callers=4, size=100_000),
    "10 MB, 1 caller": Cell(callers=1, size=10_000_000),
    "a call among 10,000 tools": Cell(tools=10_000, callers=4),
    "listing 10 tools": Cell("tools/list"),
    "listing 10,000 tools": Cell("tools/list", tools=10_000, callers=1),
    "a resource": Cell("resources/read"),
    "a prompt": Cell("prompts/get"),
    "to an HTTP upstream": Cell(upstream="http"),
    "to an HTTP upstream, 1 caller": Cell(upstream="http", callers=1),
    "to an in-process upstream": Cell(upstream="in-process"),
    "through SSE": Cell(door="sse"),
    "through stdio": Cell(door="stdio"),
    "through stdio, 1 caller": Cell(door="stdio", callers=1),
    "through the library": Cell(door="library"),
    "through the library, 1 caller": Cell(door="library", callers=1),
}


def install_peers():
    if not (PEERS / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        subprocess.run([PEERS / "bin/pip", "install", "-q", "mcp-proxy", "uvloop", "httptools"], check=True)
        subprocess.run(["npm", "install", "--silent", "--no-package-lock", "--prefix", PEERS, "mcp-proxy"], check=True)
        (PEERS / "installed").touch()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.asynccontextmanager
async def started(command, port=None):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL if port else subprocess.PIPE}
    words = [str(word).replace("PORT", str(port)) for word in command]
    process = await asyncio.create_subprocess_exec(
        *words, **pipes, stderr=subprocess.DEVNULL, start_new_session=True, limit=2**22
    )
    try:
        async with asyncio.timeout(120):
            while port:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                await asyncio.sleep(0.005)
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


def gateways(cell, file, entry):
    """Each runner that can do this cell: its command, and its eras."""
    ours = ["--stdio"] if cell.door == "stdio" else ["--port", "PORT"]
    found = {
        "toolbus": ([BIN / "toolbus", "serve", "-c", file, *ours], (MODERN, LEGACY)),
        "FastMCP": ([sys.executable, HERE / "peer.py", file, cell.door, "PORT"], (MODERN,)),
    }
    if cell.upstream == "stdio" and cell.door != "stdio" and cell.servers == 1:
        address, child = ["--host", "127.0.0.1", "--port", "PORT"], [entry["command"], *entry["args"]]
        found["mcp-proxy (PyPI)"] = ([PEERS / "bin/mcp-proxy", *address, "--log-level", "ERROR", *child], (LEGACY,))
        npm = [NODE, PEERS / "node_modules/.bin/mcp-proxy", *address, "--no-eventStore", "--", *child]
        found["mcp-proxy (npm)"] = (npm, (MODERN, LEGACY))
    return {name: (command, eras if cell.door == "http" else (LEGACY,)) for name, (command, eras) in found.items()}


async def configured(cell, folder, stack):
    command = [sys.executable, str(HERE / "upstream.py"), str(cell.tools)]
    entry = {"command": command[0], "args": command[1:]}
    if cell.upstream == "http":
        await stack.enter_async_context(started([*command, "PORT"], port := free_port()))
        entry = {"url": f"http://127.0.0.1:{port}/mcp"}
    elif cell.upstream == "in-process":
        (folder / "kit.py").write_text(KIT)
        entry = {"python": f"{folder}/kit.py:server"}
    (file := folder / "mcp.json").write_text(json.dumps({"mcpServers": {f"up{n}": entry for n in range(cell.servers)}}))
    return file, entry


def in_turn(calls):
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


async def wire_lanes(cell, file, entry, stack):
    lanes, text = {}, {"text": "x" * (cell.size - len(MARKER)) + MARKER.decode()}
    for name, (command, eras) in gateways(cell, file, entry).items():
        process = await stack.enter_async_context(
            started(command, port := None if cell.door == "stdio" else free_port())
        )
        for era in eras:
            door = Stdio(process) if cell.door == "stdio" else {"http": Http, "sse": Sse}[cell.door](port, era)
            await door.open()
            kind = cell.method.partition("/")[0]
            items = (await door.result(f"{kind}/list"))[kind][:50]
            uses = [
                {"uri": each["uri"]} if "uri" in each else {"name": each["name"], "arguments": text} for each in items
            ]
            lanes[name, era] = in_turn(
                [
                    door.prepared(cell.method, {} if "list" in cell.method else each)
                    for each in uses[: 50 if cell.servers > 1 else 1]
                ]
            )
    return lanes


async def library_lanes(cell, file, entry, stack):
    import fastmcp
    import mcp

    from toolbus import Bus

    bus = await stack.enter_async_context(Bus.from_config(file))
    fast = await stack.enter_async_context(fastmcp.Client({"mcpServers": {"up": entry}}))
    official = await stack.enter_async_context(mcp.Client(mcp.StdioServerParameters(**entry)))
    arguments = {"text": MARKER.decode()}

    async def ours():
        return (await bus.call("up0:echo", arguments)).text.encode()

    async def theirs(client):
        return (await client.call_tool("echo", arguments)).content[0].text.encode()

    return {
        ("toolbus", ""): ours,
        ("FastMCP", ""): lambda: theirs(fast),
        ("official SDK", ""): lambda: theirs(official),
    }


async def race(label, cell, options):
    async with contextlib.AsyncExitStack() as stack:
        file, entry = await configured(cell, Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
        lanes = await (library_lanes if cell.door == "library" else wire_lanes)(cell, file, entry, stack)
        expected = b"echo%d" % (cell.tools - 1) if "list" in cell.method else MARKER
        rounds = {lane: [] for lane in lanes}
        for _ in range(options.rounds + 1):
            for lane, call in lanes.items():
                rounds[lane].append(await load(call, cell.callers, options.seconds, expected))
    # The first round warms up.
    medians = {lane: sorted(each[1:], key=lambda one: one.rate)[options.rounds // 2] for lane, each in rounds.items()}
    ours = min((each for lane, each in medians.items() if lane[0] == "toolbus"), key=lambda each: each.rate)
    (peer, _), best = max((pair for pair in medians.items() if pair[0][0] != "toolbus"), key=lambda pair: pair[1].rate)
    shown = [f"{each.rate:,.{each.rate < 100:d}f} | {each.mean:,.2f} | {each.p99:,.2f}" for each in (ours, best)]
    ratio = f"{ours.rate / best.rate:.1f}" if best.rate else "no peer answered"
    print(f"| {label} | {shown[0]} | {peer} | {shown[1]} | {ratio} |", flush=True)
    return sum(each.wrong for lane, all in rounds.items() if lane[0] == "toolbus" for each in all)


def seconds_of(*command):
    times = []
    for _ in range(6):
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


async def start_up():
    """Whole commands, and a gateway from its launch to its first answer."""
    async with contextlib.AsyncExitStack() as stack:
        file, entry = await configured(Cell(), Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
        ours, theirs = BIN / "toolbus", BIN / "fastmcp"
        rows = {
            "`--help`, ms": ([ours, "--help"], [theirs, "--help"]),
            "list tools, ms": ([ours, "tools", "-c", file], [theirs, "list", file]),
            "call a tool, ms": (
                [ours, "call", "-c", file, "up0:echo", "text=a"],
                [theirs, "call", file, "echo", "text=a"],
            ),
        }
        rows = {
            label: {"toolbus": seconds_of(*a) * 1000, "FastMCP": seconds_of(*b) * 1000}
            for label, (a, b) in rows.items()
        }
        rows |= {"serve, to the first answer, ms": {}, "serve, memory, MB": {}}
        for name, (command, eras) in gateways(Cell(), file, entry).items():
            tries = []
            for _ in range(3):
                began = time.perf_counter()
                async with started(command, port := free_port()) as process:
                    await (door := Http(port, eras[0])).open()
                    tool = (await door.result("tools/list"))["tools"][0]["name"]
                    await door.prepared("tools/call", {"name": tool, "arguments": {"text": "a"}})()
                    tries.append(
                        ((time.perf_counter() - began) * 1000, psutil.Process(process.pid).memory_info().rss / 2**20)
                    )
            rows["serve, to the first answer, ms"][name], rows["serve, memory, MB"][name] = sorted(tries)[1]
    print("\n| | toolbus | Best peer | | Ratio |\n|---|--:|---|--:|--:|")
    for label, figures in rows.items():
        own, peer = figures.pop("toolbus"), min(figures, key=figures.get)
        print(f"| {label} | {own:.0f} | {peer} | {figures[peer]:.0f} | {figures[peer] / own:.1f} |")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of the rows' names, or `start-up`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1)
    options = parser.parse_args()
    install_peers()
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(TOOLBUS_HOME=home, TOOLBUS_TOKEN=TOKEN, FASTMCP_CHECK_FOR_UPDATES="off")
        print("| | toolbus, calls/s | mean, ms | p99, ms | Best peer | calls/s | mean, ms | p99, ms | Ratio |")
        print("|---|--:|--:|--:|---|--:|--:|--:|--:|")
        chosen = {label: cell for label, cell in CELLS.items() if any(part in label for part in options.only or [""])}
        wrong = sum([await race(label, cell, options) for label, cell in chosen.items()])
        if "start-up" in (options.only or ["start-up"]):
            await start_up()
    sys.exit(f"toolbus gave {wrong} wrong replies" if wrong else 0)


if __name__ == "__main__":
    uvloop.run(main())
