"""An MCP server that costs almost nothing, so that what is timed is the gateway: `upstream.py TOOLS [PORT]`."""

import os
import sys

from mounted import SIZES, described, filler
from msgspec import json

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOLS = [
    {"name": name, "description": description, "inputSchema": SCHEMA}
    for name, description in map(described, range(int(sys.argv[1])))
]
FIXED = {
    "ping": {},
    "tools/list": {"tools": TOOLS},
    "prompts/list": {"prompts": [{"name": "echo", "arguments": [{"name": "text"}]}]},
    "resources/list": {"resources": [{"name": f"note{size}", "uri": f"bench://{size}"} for size in SIZES]},
    "resources/templates/list": {"resourceTemplates": []},
}


def result(method, params):
    if method == "tools/call":
        return {"content": [{"type": "text", "text": params["arguments"]["text"]}]}
    if method == "resources/read":
        return {"contents": [{"uri": params["uri"], "text": filler(int(params["uri"].removeprefix("bench://")))}]}
    if method == "prompts/get":
        return {"messages": [{"role": "user", "content": {"type": "text", "text": params["arguments"]["text"]}}]}
    if method == "initialize":
        about = {
            "capabilities": {"tools": {}, "prompts": {}, "resources": {}},
            "serverInfo": {"name": "echo", "version": "1"},
        }
        return {"protocolVersion": params["protocolVersion"], **about}
    return FIXED.get(method)


def answer(data):
    message = json.decode(data)
    if "id" not in message:
        return b""
    found = result(message["method"], message.get("params", {}))
    reply = {"error": {"code": -32601, "message": "Method not found"}} if found is None else {"result": found}
    return json.encode({"jsonrpc": "2.0", "id": message["id"], **reply}) + b"\n"


async def app(scope, receive, send):
    parts = [await receive()]
    while parts[-1].get("more_body"):
        parts.append(await receive())
    body = answer(b"".join(part["body"] for part in parts)) if scope["method"] == "POST" else b""
    status = 200 if body else 202 if scope["method"] == "POST" else 405
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def serve_stdio():
    pending = []
    while chunk := os.read(0, 2**20):
        *lines, rest = chunk.split(b"\n") if b"\n" in chunk else [chunk]
        if lines:
            lines[0] = b"".join([*pending, lines[0]])
            sys.stdout.buffer.writelines(map(answer, lines))  # Joining large replies would be slow.
            sys.stdout.buffer.flush()
            pending = []
        pending.append(rest)


if __name__ == "__main__":
    if sys.argv[2:]:
        import uvicorn

        uvicorn.run(app, port=int(sys.argv[2]), lifespan="off", log_level="error", timeout_keep_alive=600)
    else:
        serve_stdio()
