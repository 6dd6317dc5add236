"""An agent's overhead per step, beside pydantic-ai's durable agent on DBOS.

python bench/agents.py [--steps 5 20] [--runs 15]

A step is one reply of the model and the tool call that it asks for. Both agents use the same scripted model, over
HTTP, and the same MCP server, over stdio; each is a process of its own that answers at once. Both keep their runs in
SQLite, and keep the server open between runs. The whole time of a run, divided by its steps, counts as overhead.
"""

import argparse
import asyncio
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

SERVER = '''
from toolbus import Server

server = Server("bench")

@server.tool
async def note(number: int) -> str:
    """Write a number down."""
    return f"noted {number}"

server.run()
'''


def serve_model(listener: int) -> None:
    """It calls the first tool as many times as the request says."""
    from aiohttp import web

    async def complete(request):
        body = await request.json()
        wanted = int(next(each["content"] for each in body["messages"] if each["role"] == "user"))
        made = sum(each["role"] == "tool" for each in body["messages"])
        function = {"name": body["tools"][0]["function"]["name"], "arguments": json.dumps({"number": made})}
        call = {"tool_calls": [{"id": f"call{made}", "type": "function", "function": function}]}
        message = {"role": "assistant"} | (call if made < wanted else {"content": body["messages"][-1]["content"]})
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if made < wanted else "stop"}
        usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
        reply = {
            "id": "c",
            "object": "chat.completion",
            "created": 1,
            "model": "m",
            "choices": [choice],
            "usage": usage,
        }
        return web.json_response(reply)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    web.run_app(app, sock=socket.socket(fileno=listener), print=None, access_log=None)


@asynccontextmanager
async def ours(folder: Path, url: str):
    from toolbus import Agent, Bus

    os.environ["TOOLBUS_HOME"] = str(folder)
    agent = {"name": "bench", "tools": ["s:note"], "model": {"name": "m", "url": url}, "budget": {"steps": 1000}}
    (file := folder / "agent.json").write_text(
        json.dumps({"agent": agent | {"orchestration": {"strategy": "stepwise"}}})
    )
    async with Bus.from_config({"servers": {"s": {"command": sys.executable, "args": ["-c", SERVER]}}}) as bus:
        agent = Agent.from_file(file, bus)

        async def run(request):
            return (await agent.run(request)).output

        yield run


@asynccontextmanager
async def theirs(folder: Path, url: str):
    from dbos import DBOS
    from fastmcp.client.transports import StdioTransport
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.durable_exec.dbos import DBOSDurability
    from pydantic_ai.mcp import MCPToolset
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{folder}/dbos.db", "log_level": "ERROR"})
    tools = MCPToolset(StdioTransport(sys.executable, ["-c", SERVER], log_file=folder / "log"), id="s")
    model = OpenAIChatModel("m", provider=OpenAIProvider(url, "none"))
    agent = Agent(model, name="bench", toolsets=[tools], capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def run(request):
        return (await agent.run(request, usage_limits=UsageLimits(request_limit=None))).output

    DBOS.launch()
    async with agent:
        yield run


async def measure(side, url: str, sizes: list[int], runs: int) -> list[float]:
    """The median milliseconds a step, for each size of run."""
    with tempfile.TemporaryDirectory() as folder:
        async with side(Path(folder), url) as run:
            await run("3")
            medians = []
            for steps in sizes:
                times = []
                for _ in range(runs):
                    began = time.perf_counter()
                    assert f"noted {steps - 1}" in await run(str(steps))
                    times.append((time.perf_counter() - began) * 1000 / steps)
                medians.append(statistics.median(times))
            return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[1, 5, 20])
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--model", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.model:
        return serve_model(options.model)
    if options.side:  # DBOS is one to a process.
        side = {"ours": ours, "theirs": theirs}[options.side[0]]
        return print(json.dumps(asyncio.run(measure(side, options.side[1], options.steps, options.runs))))
    this = [sys.executable, __file__, *sys.argv[1:]]
    quiet = os.environ | {"PYDANTIC_AI_NO_VERSION_CHECK": "1", "PYDANTIC_AI_NO_BANNER": "1"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        with subprocess.Popen([*this, "--model", str(listener.fileno())], pass_fds=[listener.fileno()]) as model:
            try:
                found = [
                    subprocess.check_output([*this, "--side", side, url], env=quiet) for side in ("ours", "theirs")
                ]
            finally:
                model.terminate()
    print("steps  toolbus ms  pydantic-ai ms  ratio")
    for steps, we, they in zip(options.steps, *map(json.loads, found), strict=True):
        print(f"{steps:5}  {we:10.1f}  {they:14.1f}  {we / they:5.2f}")


if __name__ == "__main__":
    main()
