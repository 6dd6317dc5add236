"""FastMCP as a gateway, in its fastest setting: `peer.py FILE stdio|http|sse PORT`. Each upstream has one session."""

import json
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop
from fastmcp import Client, FastMCP
from fastmcp.server import create_proxy


async def echo(text: str) -> str:
    return text


async def main(file, door, port):
    async with AsyncExitStack() as stack:
        parts = {}
        for name, entry in json.loads(Path(file).read_text())["mcpServers"].items():
            if "python" in entry:
                parts[name] = FastMCP(name)
                parts[name].tool(echo, output_schema=None)
            else:
                parts[name] = create_proxy(await stack.enter_async_context(Client({"mcpServers": {name: entry}})))
        gateway = FastMCP("gateway") if len(parts) > 1 else parts.popitem()[1]
        for name, part in parts.items():
            gateway.mount(part, namespace=name)
        options = {} if door == "stdio" else {"host": "127.0.0.1", "port": int(port)}
        options |= {"json_response": True, "stateless_http": True} if door == "http" else {}
        await gateway.run_async(door, show_banner=False, log_level="ERROR", **options)


uvloop.run(main(*sys.argv[1:]))
