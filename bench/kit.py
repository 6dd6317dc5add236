"""How soon a stdio server answers its first request, and in how much memory, beside the official SDK and FastMCP.

Each framework runs the same source but for its import. The time is from starting the process to the reply to
`initialize`, and on to the end of a first `tools/list` and `tools/call`. Memory is the resident set after that.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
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


def measure(script: Path, tools: int) -> tuple[float, float, float]:
    """Milliseconds to the first reply, milliseconds to the first call's, and MiB."""
    start = time.perf_counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, script], text=True, bufsize=1, **pipes) as process:

        def send(**message):
            process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}) + "\n")
            return json.loads(process.stdout.readline())["result"] if "id" in message else None

        send(id=1, method="initialize", params=HELLO)
        first = time.perf_counter()
        send(method="notifications/initialized")
        assert len(send(id=2, method="tools/list")["tools"]) == tools
        result = send(id=3, method="tools/call", params={"name": "forecast0", "arguments": {"city": "Oslo"}})
        called, memory = time.perf_counter(), psutil.Process(process.pid).memory_info().rss
        assert result["structuredContent"] == {"city": "Oslo", "degrees": [20.5]}, result
        process.kill()
    return (first - start) * 1000, (called - start) * 1000, memory / 2**20


def compare(tools: int, rounds: int, folder: Path) -> bool:
    """Print a table, and say whether toolbus took at most a third of the SDK's time and half its memory."""
    body = HEAD + "".join(TOOL.format(number=number) for number in range(tools))
    scripts = {name: folder / f"server{index}.py" for index, name in enumerate(IMPORTS)}
    for name, script in scripts.items():
        script.write_text(f"{IMPORTS[name]}\n{body}\nserver.run({RUN_OPTIONS.get(name, '')})\n")
    runs = [{name: measure(script, tools) for name, script in scripts.items()} for _ in range(rounds + 1)][1:]
    medians = {name: [statistics.median(run[name][at] for run in runs) for at in range(3)] for name in scripts}
    print(f"\n{f'{tools} tools':14}{'first reply':>14}{'first call':>14}{'memory':>14}")
    for name, (first, called, memory) in medians.items():
        print(f"{name:14}{first:11.0f} ms{called:11.0f} ms{memory:10.1f} MiB")
    shares = [ours / theirs for ours, theirs in zip(medians["toolbus"], medians["official SDK"], strict=True)]
    print(f"{'share of SDK':14}" + "".join(f"{share:14.2f}" for share in shares))
    return shares[0] <= 1 / 3 and shares[2] <= 1 / 2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", type=int, nargs="+", default=[1, 100], help="sizes of server to compare")
    parser.add_argument("--rounds", type=int, default=5, help="counted after one that warms up")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        met = [compare(tools, options.rounds, Path(folder)) for tools in options.tools]
    sys.exit(0 if all(met) else "Missed: a third of the SDK's time with half its memory.")
