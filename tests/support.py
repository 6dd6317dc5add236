"""What many tests need: ports, processes, waiting, and the official SDK's client."""

import asyncio
import contextlib
import inspect
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
TOOLBUS = str(BIN / "toolbus")
# `make test` installs Node and the npm packages that tests use here.
NODE = str(ROOT / ".tools/node/bin/node")
NODE_BIN = ROOT / ".tools/node_modules/.bin"
TOKEN = "a-token-for-tests"
PATIENCE = 60


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def until(probe):
    """The first true value of a probe, which may be async. For what has no event to wait on."""
    async with asyncio.timeout(PATIENCE):
        while True:
            value = probe()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.02)


@contextlib.contextmanager
def running(*command, port, env=None, **options):
    """A process, once it listens on the port."""
    env = os.environ | {"TOOLBUS_TOKEN": TOKEN} | (env or {})
    with subprocess.Popen([str(word) for word in command], env=env, stdin=subprocess.DEVNULL, **options) as process:
        try:
            deadline = time.monotonic() + PATIENCE
            while not listening(port):
                assert process.poll() is None and time.monotonic() < deadline, f"{command} did not start"
                time.sleep(0.02)
            yield process
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE)
            finally:
                process.kill()


@contextlib.contextmanager
def serving(config, *flags, **options):
    """`toolbus serve` on a free port. The process has `url`, less the route."""
    port = free_port()
    with running(TOOLBUS, "serve", "-c", config, "--port", port, *flags, port=port, **options) as process:
        process.url = f"http://127.0.0.1:{port}"
        yield process


def toolbus(*words, **options):
    """Run the command line to its end."""
    command = [TOOLBUS, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **{"input": ""} | options)


@contextlib.asynccontextmanager
async def sdk_client(url, token=TOKEN, mode="auto", **options):
    """The official SDK's client, on `/mcp` or `/sse`. `mode="legacy"` makes it shake hands."""
    import httpx2
    from mcp import Client
    from mcp.client.sse import sse_client
    from mcp.client.streamable_http import streamable_http_client

    headers = {"Authorization": f"Bearer {token}"}
    async with httpx2.AsyncClient(headers=headers, timeout=PATIENCE) as http:
        transport = sse_client(url, headers) if url.endswith("/sse") else streamable_http_client(url, http_client=http)
        async with Client(transport, mode=mode, **options) as client:
            yield client
