"""How long the console's pages take on a large bus and on one a hundredth of its size, and what counting a call costs.

A page's time runs from the change of address until it is drawn in headless Chromium. It is the median of nine visits.
"""

import argparse
import asyncio
import logging
import os
import shutil
import statistics
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

from playwright.async_api import async_playwright

from toolbus import Bus
from toolbus.app.service import Service
from toolbus.console import mount
from toolbus.gateway.pipeline import Slot
from toolbus.protocol.endpoint import Caller, Request, RequestContext
from toolbus.protocol.revisions import TOOL, TOOLS_CALL
from toolbus.server.settings import HttpSettings
from toolbus.telemetry import logs

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
TOOLS_A_SERVER = 100
SERVER = f"""
from toolbus import Server

server, words = Server("up"), "read write list search file issue branch message calendar invoice".split()

def echo(text: str) -> str:
    return text

for n in range({TOOLS_A_SERVER}):
    server.add_tool(echo, name=f"tool{{n}}", description=f"{{words[n % 10]}} a {{words[n // 10]}}")
"""
PAGES = {
    "a search": "catalog?query=search+the+calendar",
    "a tool": "catalog?id=up0:tool7",
    "a caller's calls": "calls?caller=caller3",
    "a server's calls": "calls?tool=up0:*",
    "no call": "calls?tool=absent:*",
    "a rare outcome": "calls?outcome=denied",
    "a trace": "trace?id={trace}",
    "access": "access?role=narrow",
} | {name: name for name in ("overview", "catalog", "calls", "runs", "approvals", "cluster", "market")}
VISIT = """async (where) => {
    const began = performance.now(), old = document.querySelector(".page");
    location.hash = where;
    await new Promise((done) => new MutationObserver((_, observer) => {
        const page = document.querySelector(".page:not([aria-busy])");
        if (page && page !== old) observer.disconnect(), done();
    }).observe(document.body, {subtree: true, attributes: true}));
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    if (document.querySelector("[role=alert]")) throw new Error(document.querySelector("[role=alert]").textContent);
    return performance.now() - began;
}"""


async def answer(request, ctx):
    return {}


async def record(bus, rows):
    """Put calls through the audit's own stages, and return the processor's microseconds for each."""
    entries = bus.node.catalog.entries(TOOL)
    gateway = bus.node.gateway.pipeline.chain([Slot.AUDIT, Slot.AUDIT_INTENT], answer)
    callers = [Caller(f"caller{n}") for n in range(47)]
    began = time.thread_time()
    for n in range(rows):
        await gateway(
            Request(TOOLS_CALL, {"arguments": {"text": "hi"}}, 1, entries[n * 7 % len(entries)]),
            RequestContext(callers[n % 47]),
        )
    return (time.thread_time() - began) / rows * 1e6


@asynccontextmanager
async def served(folder, tools):
    (folder / "up.py").write_text(SERVER)
    servers = {f"up{n}": {"python": f"{folder / 'up.py'}:server"} for n in range(tools // TOOLS_A_SERVER)}
    os.environ["TOOLBUS_HOME"] = str(folder / str(tools))
    roles = {"narrow": {"allow": ["*:tool1*", "*:tool2*", "*:tool3*"]}}
    async with Bus.from_config({"servers": servers, "roles": roles, "market": {"host": True}}) as bus:
        service = Service(bus.node, HttpSettings(port=0))
        mount(service)
        async with service.open():
            await bus.tools()
            yield bus, service


async def opened(browser, bus, service):
    """A tab that is signed in, and the addresses to visit in it."""
    [row] = await bus.operate("audit", limit=1)  # This waits until every call is in the store.
    tab = await browser.new_page()
    await tab.goto(service.server.console_link())
    await tab.locator(".page:not([aria-busy])").wait_for()
    return tab, {name: f"#/{where.format(**row)}" for name, where in PAGES.items()}


async def milliseconds(tabs):
    """For each page, its time in each tab. They take turns, so that other work on the machine slows both alike."""
    times = {name: [[] for _ in tabs] for name in PAGES}
    for _ in range(9):
        for name in PAGES:
            for taken, (tab, addresses) in zip(times[name], tabs, strict=True):
                taken.append(await tab.evaluate(VISIT, addresses[name]))
    return {name: [statistics.median(taken) for taken in both] for name, both in times.items()}


async def counting(bus):
    recorder, best = bus.node.audit.log.recorder, {}
    ways = {"on": recorder.on_end, "off": lambda request, ctx, outcome, micros: None}
    for _ in range(10):
        for name, recorder.on_end in ways.items():
            best[name] = min(best.get(name, 1e9), await record(bus, 5000))
    return best["on"] - best["off"]


async def main(folder, tools, rows):
    os.environ["TOOLBUS_SEMANTIC"] = "off"
    logs.log.setLevel("INFO")
    logs.log.addHandler(errors := logging.StreamHandler())
    errors.setLevel("ERROR")
    logs.configure(file=folder / "log")
    async with async_playwright() as playwright, served(folder, tools // 100) as small, served(folder, tools) as large:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        await record(small[0], rows // 100)
        await record(large[0], rows)
        times = await milliseconds([await opened(browser, *small), await opened(browser, *large)])
        for name, (few, many) in times.items():
            print(f"{name:17} {few:6.1f} ms small, {many:6.1f} ms large: {many / few:.1f}x")
        await browser.close()
        print(f"counting and logging a call: {await counting(small[0]):.2f} us")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch), 10_000, parser.parse_args().rows))
