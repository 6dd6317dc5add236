"""Beside the peers: whole commands with no node running.

With `serve`, a gateway from launch to its first answer. With `stdio`, the same as a desktop client starts it.
"""

import asyncio
import itertools
import statistics
import subprocess
import sys
import time

import psutil
import uvloop
from contenders import BIN, HERE, Setting, configured, free_port, gateways, prepared, started
from load import MARKER, Http, Stdio

TEXT = f"text={MARKER.decode()}"
# Ours, FastMCP's, and what both must print.
COMMANDS = {
    "list tools": (["tools"], ["list"], "echo9"),
    "call a tool": (["call", "up0:echo", TEXT], ["call", "echo", TEXT], MARKER.decode()),
    "get a prompt": (["prompt", "up0:echo", TEXT], ["call", "echo", TEXT, "--prompt"], MARKER.decode()),
    "read a resource": (["read", "bench://100"], ["call", "bench://100"], MARKER.decode()),
    "read 10 MB": (["read", "bench://10000000", "--json"], ["call", "bench://10000000", "--json"], MARKER.decode()),
}


def milliseconds(command, expected):
    times = []
    while len(times) < 4 and sum(times) < 10:
        began = time.perf_counter()
        printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        times.append(time.perf_counter() - began)
        assert expected in printed.replace("\n", ""), (command, printed[-500:])
    return statistics.median(times[1:] or times) * 1000


def compared(ours, theirs, expected):
    own, peer = milliseconds([BIN / "toolbus", *ours], expected), milliseconds([BIN / "fastmcp", *theirs], expected)
    return f"{own:,.0f} ({peer / own:.1f})"


async def commands(setting, labels):
    async with configured(setting) as (file, entry):
        target = file
        if "python" in entry:
            source = f"import sys\nsys.path.append({str(HERE)!r})\nimport peer\nmcp = peer.in_process({setting.tools})"
            (target := file.with_name("fast.py")).write_text(source)
        return [
            compared([*ours, "-c", file], [verb, target, *rest], expected)
            for ours, (verb, *rest), expected in map(COMMANDS.get, labels)
        ]


async def first_answer(command, era):
    began = time.perf_counter()
    async with started(command, port := free_port()) as process:
        await (door := Http(port, era)).open()
        tool = (await door.result("tools/list"))["tools"][0]["name"]
        assert MARKER in await door.prepared("tools/call", {"name": tool, "arguments": {"text": MARKER.decode()}})()
        return (time.perf_counter() - began) * 1000, psutil.Process(process.pid).memory_info().rss / 2**20


async def whole_commands():
    upstreams = ("stdio", "http", "in-process")
    print(f"| ms (against FastMCP) | Tools | {' | '.join(f'To {each}' for each in upstreams)} |\n|---|{'--:|' * 4}")
    for tools, labels in ((10, list(COMMANDS)), (10_000, list(COMMANDS)[:2])):
        columns = [await commands(Setting(upstream=upstream, tools=tools), labels) for upstream in upstreams]
        for label, *cells in zip(labels, *columns, strict=True):
            print(f"| {label} | {tools:,} | {' | '.join(cells)} |", flush=True)
    print(f"| `--help` | | {compared(['--help'], ['--help'], 'Usage')} | | |")


async def serving():
    print("| `serve` | Tools | toolbus | Best peer | | Ratio |\n|---|--:|--:|---|--:|--:|")
    for tools in (10, 10_000):
        async with configured(setting := Setting(tools=tools)) as (file, entry):
            starts, tries = gateways(setting, file, entry), {}
            for _, (name, (command, eras)) in itertools.product(range(5), starts.items()):
                tries.setdefault(name, []).append(await first_answer(command, eras[0]))
        for column, label in enumerate(("To the first answer, ms", "Memory, MB")):
            figures = {name: statistics.median(each[column] for each in its) for name, its in tries.items()}
            own, peer = figures.pop("toolbus"), min(figures, key=figures.get)
            print(f"| {label} | {tools:,} | {own:,.0f} | {peer} | {figures[peer]:,.0f} | {figures[peer] / own:.1f} |")


async def first_list(command, era):
    """Milliseconds and megabytes at the first list, and then at the first call. Over stdio, unless it needs a port."""
    port = free_port() if "--port" in command else None
    began = time.perf_counter()
    async with started(command, port) as process:

        def figures():
            return (time.perf_counter() - began) * 1000, psutil.Process(process.pid).memory_info().rss / 2**20

        door = Http(port, era) if port else Stdio(process)
        await door.open()
        tool = (await door.result("tools/list"))["tools"][0]["name"]
        at_list = figures()
        assert MARKER in await door.prepared("tools/call", {"name": tool, "arguments": {"text": MARKER.decode()}})()
        at_call = figures()
        await asyncio.sleep(0.1)  # The process is killed next, and may still be saving its list.
        return *at_list, *at_call


async def desktop_start():
    """The proxies serve a stdio server only over HTTP. Each round has a new project, with an empty state folder."""
    print("| Median | First list, ms | MB | First call, ms | MB |\n|---|--:|--:|--:|--:|")
    tries = {}
    for _ in range(7):
        async with configured(Setting()) as (file, entry):
            starts = gateways(Setting(), file, entry) | gateways(Setting(door="stdio"), file, entry)
            ours = starts.pop("toolbus")
            for name, (command, eras) in {
                "toolbus, first start": ours,
                "toolbus, second start": ours,
                **starts,
            }.items():
                tries.setdefault(name, []).append(await first_list(command, eras[0]))
    for name, its in tries.items():
        medians = (f"{statistics.median(column):,.0f}" for column in zip(*its, strict=True))
        print(f"| {name} | {' | '.join(medians)} |")


if __name__ == "__main__":
    with prepared():
        uvloop.run({(): whole_commands, ("serve",): serving, ("stdio",): desktop_start}[tuple(sys.argv[1:])]())
