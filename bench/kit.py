"""A stdio server on the kit, beside the official SDK and FastMCP. Each runs the same source but for its import.

start: the time from starting the process to the reply to `initialize`, and on to the end of a first `tools/list` and
`tools/call`. Memory is the resident set after that.

values: the server's CPU time for one call that takes a list ("in"), returns one ("out"), or returns an object that
holds one ("out, in an object": the SDK writes a text block for each item of a bare list, and just one for this).
Each has its default logging, and every reply is checked.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

IMPORTS = {
    "toolbus": "from toolbus import Server",
    "official SDK": "from mcp.server import MCPServer as Server",
    "FastMCP": "from fastmcp import FastMCP as Server",
}
# FastMCP's banner looks for a newer release on the network.
RUN_OPTIONS = {"FastMCP": "show_banner=False"}
HEAD = """
from dataclasses import dataclass
from typing import Literal

server = Server("bench")

@dataclass
class Forecast:
    city: str
    degrees: list[float]
"""
TOOL = '''
@server.tool()
async def forecast{number}(city: str, days: int = 1, unit: Literal["C", "F"] = "C") -> Forecast:
    """The forecast for a city.

    Args:
        city: Its name.
        days: How far ahead.
    """
    return Forecast(city, [20.5] * days)
'''
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "bench", "version": "0"}}
VALUES = """
from pydantic import BaseModel
from typing_extensions import TypedDict

@dataclass
class Row:
    id: int
    name: str
    price: float
    sold: bool

class Model(BaseModel):
    id: int
    name: str
    price: float
    sold: bool

def offer(name, hint, load):
    kept = []

    async def keep(items: list[hint]) -> int:
        kept[:] = items
        return len(items)

    async def take(items: list[hint]) -> int:
        assert type(items[-1]) is load
        return len(items)

    async def give() -> list[hint]:
        return kept

    async def wrap() -> TypedDict("Page", {"items": list[hint]}):
        return {"items": kept}

    for function in (keep, take, give, wrap):
        server.tool(name=f"{function.__name__}_{name}")(function)

offer("dicts", dict, dict)
offer("floats", float, float)
offer("dataclasses", Row, Row)
offer("models", Model, Model)
"""


@contextmanager
def started(script: Path):
    """The process, once it has answered `initialize`, and a function from a request to its result."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, script], **pipes) as process:

        def send(**message):
            process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())["result"] if "id" in message else None

        try:
            send(id=1, method="initialize", params=HELLO)
            send(method="notifications/initialized")
            yield psutil.Process(process.pid), lambda method, **params: send(id=2, method=method, params=params)
        finally:
            process.kill()


def scripts_with(body: str, folder: Path) -> dict[str, Path]:
    scripts = {name: folder / f"server{index}.py" for index, name in enumerate(IMPORTS)}
    for name, script in scripts.items():
        script.write_text(f"{IMPORTS[name]}\n{HEAD}{body}\nserver.run({RUN_OPTIONS.get(name, '')})\n")
    return scripts


def measure_start(script: Path, tools: int) -> tuple[float, float, float]:
    """Milliseconds to the first reply, milliseconds to the first call's, and MiB."""
    start = time.perf_counter()
    with started(script) as (process, request):
        first = time.perf_counter()
        assert len(request("tools/list")["tools"]) == tools
        result = request("tools/call", name="forecast0", arguments={"city": "Oslo"})
        called, memory = time.perf_counter(), process.memory_info().rss
        assert result["structuredContent"] == {"city": "Oslo", "degrees": [20.5]}, result
    return (first - start) * 1000, (called - start) * 1000, memory / 2**20


def compare_start(tools: int, rounds: int, folder: Path) -> bool:
    """Print a table, and say whether toolbus took at most a third of the SDK's time and half its memory."""
    scripts = scripts_with("".join(TOOL.format(number=number) for number in range(tools)), folder)
    runs = [{name: measure_start(script, tools) for name, script in scripts.items()} for _ in range(rounds + 1)][1:]
    medians = {name: [statistics.median(run[name][at] for run in runs) for at in range(3)] for name in scripts}
    print(f"\n{f'{tools} tools':14}{'first reply':>14}{'first call':>14}{'memory':>14}")
    for name, (first, called, memory) in medians.items():
        print(f"{name:14}{first:11.0f} ms{called:11.0f} ms{memory:10.1f} MiB")
    shares = [ours / theirs for ours, theirs in zip(medians["toolbus"], medians["official SDK"], strict=True)]
    print(f"{'share of SDK':14}" + "".join(f"{share:14.2f}" for share in shares))
    return shares[0] <= 1 / 3 and shares[2] <= 1 / 2


def cpu_of(process: psutil.Process) -> float:
    """Milliseconds so far. Linux counts nanoseconds for each thread, where `cpu_times` counts in steps of 10 ms."""
    if threads := list(Path(f"/proc/{process.pid}/task").glob("*/schedstat")):
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e6
    return sum(process.cpu_times()[:2]) * 1000


def measure_call(server, tool: str, arguments: dict, expected: dict, calls: int) -> float:
    process, request = server
    before = cpu_of(process)
    for _ in range(calls):
        assert request("tools/call", name=tool, arguments=arguments)["structuredContent"] == expected, tool
    return (cpu_of(process) - before) / calls


def compare_values(size: int, rounds: int, folder: Path) -> bool:
    """Print a table, and say whether toolbus took at most half the SDK's CPU in every row."""
    chance, calls, shares = random.Random(size), max(1, min(200, 20_000 // size)), []
    prices = (round(chance.uniform(0, 99), 2) for _ in range(size))
    rows = [{"id": n, "name": f"item {n}", "price": price, "sold": n % 3 == 0} for n, price in enumerate(prices)]
    lists = {"dicts": rows, "floats": [chance.random() for _ in rows], "dataclasses": rows, "models": rows}
    print(f"\n{f'{size:,} items, CPU ms':32}" + "".join(f"{name:>14}" for name in [*IMPORTS, "share of SDK"]))
    with ExitStack() as stack:
        servers = [stack.enter_context(started(script)) for script in scripts_with(VALUES, folder).values()]
        for kind, items in lists.items():
            for server in servers:
                measure_call(server, f"keep_{kind}", {"items": items}, {"result": size}, 1)
            for way, *call in [
                ("in", f"take_{kind}", {"items": items}, {"result": size}),
                ("out", f"give_{kind}", {}, {"result": items}),
                ("out, in an object", f"wrap_{kind}", {}, {"items": items}),
            ]:
                runs = [[measure_call(server, *call, calls) for server in servers] for _ in range(rounds)]
                medians = [statistics.median(each) for each in zip(*runs, strict=True)]
                shares.append(medians[0] / medians[1])
                print(f"{f'{kind} {way}':32}" + "".join(f"{each:14.2f}" for each in [*medians, shares[-1]]), flush=True)
            for server in servers:  # What is kept would slow the collector in the rows that follow.
                measure_call(server, f"keep_{kind}", {"items": []}, {"result": 0}, 1)
    return max(shares) <= 1 / 2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tools", type=int, nargs="*", default=[1, 100], help="sizes of server to start")
    parser.add_argument("--items", type=int, nargs="*", default=[10, 1000, 100_000], help="lengths of list to pass")
    parser.add_argument("--rounds", type=int, default=5, help="the median is shown")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        met = [compare_start(tools, options.rounds, Path(folder)) for tools in options.tools]
        met += [compare_values(size, options.rounds, Path(folder)) for size in options.items]
    sys.exit(0 if all(met) else "Missed: a third of the SDK's time to start, half its memory and half its CPU.")
