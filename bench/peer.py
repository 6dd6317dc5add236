"""FastMCP as a gateway, in its fastest setting: `peer.py FILE DOOR PORT TOOLS [--search]`."""

import json
import sys
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import uvloop
from fastmcp import Client, FastMCP
from fastmcp.server import create_proxy
from fastmcp.server.transforms.search import BM25SearchTransform
from mounted import filled


def in_process(tools):
    return filled(FastMCP("up"), tools, output_schema=None)


def searching(server):
    server.add_transform(BM25SearchTransform(max_results=10))
    return server


async def main(file, door, port, tools, search=False):
    async with AsyncExitStack() as stack:
        parts = {}
        for name, entry in json.loads(Path(file).read_text())["mcpServers"].items():
            if "python" in entry:
                parts[name] = in_process(int(tools))
            else:  # One session for each upstream, not one for each call.
                parts[name] = create_proxy(await stack.enter_async_context(Client({"mcpServers": {name: entry}})))
        gateway = FastMCP("gateway") if len(parts) > 1 else parts.popitem()[1]
        for name, part in parts.items():
            gateway.mount(part, namespace=name)
        options = {} if door == "stdio" else {"host": "127.0.0.1", "port": int(port)}
        options |= {"json_response": True, "stateless_http": True} if door == "http" else {}
        gateway.http_app = partial(gateway.http_app, max_request_body_size=2**26)
        await (searching(gateway) if search else gateway).run_async(
            door, show_banner=False, log_level="ERROR", **options
        )


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
