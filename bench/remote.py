"""Calls a second through the gateway to a remote server that costs almost nothing, for JSON and for event streams.

A cell has the median of interleaved rounds, and in brackets the gateway's CPU time for a call. Every reply is checked.
"""

import argparse
import json
import sys
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path
from statistics import median

import psutil
import uvloop
from contenders import BIN, HERE, free_port, started, temporary_home
from load import MODERN, Http, load
from mounted import filler
from users import cpu_seconds

FORMS = {"json": "JSON", "events": "An event stream"}


@asynccontextmanager
async def gateway(program, upstream_port):
    """Yields its process, and a function that makes one call."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "mcp.json")
        file.write_text(json.dumps({"mcpServers": {"up": {"url": f"http://127.0.0.1:{upstream_port}/mcp"}}}))
        async with started([program, "serve", "-c", file, "--port", "PORT"], port := free_port()) as process:
            with closing(Http(port, MODERN)) as door:
                name = (await door.result("tools/list"))["tools"][0]["name"]
                call = door.prepared("tools/call", {"name": name, "arguments": {"text": filler(100)}})
                yield psutil.Process(process.pid), call


async def one_round(process, call, options):
    """Return the calls a second, and the microseconds of CPU time for each."""
    before = cpu_seconds(process)
    figures = await load(call, options.callers, options.seconds)
    if figures.wrong:
        sys.exit(f"{figures.wrong} replies were wrong.")
    seconds = cpu_seconds(process) - before
    return figures.rate, seconds / (figures.rate * options.seconds) * 1e6


async def row(form, programs, options):
    async with AsyncExitStack() as stack:
        upstream = [sys.executable, HERE / "remote_upstream.py", 10, "PORT", form]
        await stack.enter_async_context(started(upstream, port := free_port()))
        gateways = [await stack.enter_async_context(gateway(program, port)) for program in programs]
        rounds = [[await one_round(*each, options) for each in gateways] for _ in range(options.rounds + 1)]
    cells = []
    for figures in zip(*rounds[1:], strict=True):  # The first round warms up.
        rate, cpu = map(median, zip(*figures, strict=True))
        cells.append(f"{rate:,.0f} ({cpu:.0f} µs)")
    return cells


async def table(options):
    programs = [BIN / "toolbus", *options.beside]
    print(f"| The server replies with | {' | '.join(['toolbus', *options.beside])} |")
    print(f"|---|{'--:|' * len(programs)}")
    for form, label in FORMS.items():
        print(f"| {label} | {' | '.join(await row(form, programs, options))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", nargs="+", default=[], metavar="PROGRAM", help="`toolbus` of another version")
    parser.add_argument("--callers", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.5)
    with temporary_home():
        uvloop.run(table(parser.parse_args()))


if __name__ == "__main__":
    main()
