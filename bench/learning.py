"""What learning from history is worth.

python bench/learning.py [--seeds 3] [--data DIR]

1. A seeded SIMULATION. 500 tasks of three steps run through a real agent and bus. Each step has three equivalent tools
   that fail 2%, 15% and 30% of the time, a step gets one try, and the rates are reshuffled half way. The model is a
   script that takes the first suitable tool that it is offered. It says nothing about real models or real failures.
2. With DIR/search/bfcl-live: recall of held-out requests, with and without a history of the others and their labelled
   tools. Requests that share the middle number of their id are paraphrases. Holding those out together asks about
   kinds of request never seen; holding out every other request asks about kinds that recur.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import tempfile
from pathlib import Path

from aiohttp import web

from toolbus import Agent, Bus, Server, ToolError
from toolbus.agents.learning.history import PastRequest, RequestHistory, terms_of
from toolbus.catalog.search import ToolIndex

TASKS, STEPS, PROVIDERS, RATES = 500, ("fetch", "convert", "store"), ("a", "b", "c"), (0.02, 0.15, 0.30)
failing: set[tuple[str, str]] = set()  # The tools that would fail in the present task.


def provider(name: str) -> Server:
    server = Server(name)
    for step in STEPS:

        def tool(step=step):
            async def work() -> str:
                if (name, step) in failing:
                    raise ToolError("It failed.")
                return "ok"

            return work

        server.tool(step, description=f"{step} the document")(tool())
    return server


a, b, c = map(provider, PROVIDERS)


async def scripted(request: web.Request) -> web.Response:
    body = await request.json()
    made = sum(each["role"] == "tool" for each in body["messages"])
    message = {"role": "assistant", "content": "Done."}
    if made < len(STEPS):
        name = next(name for each in body["tools"] if (name := each["function"]["name"]).endswith(STEPS[made]))
        call = {"id": f"c{made}", "type": "function", "function": {"name": name, "arguments": "{}"}}
        message = {"role": "assistant", "tool_calls": [call]}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    return web.json_response({"id": "c", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]})


async def completed(url: str, seed: int, learn: bool) -> int:
    """Both agents meet the same luck."""
    luck, done = random.Random(seed), 0
    how = {"strategy": "stepwise", "fallback": "fail", "corrections": 0, "learn": learn}
    with tempfile.TemporaryDirectory() as os.environ["TOOLBUS_HOME"]:
        async with Bus.from_config({"servers": {name: {"python": f"__main__:{name}"} for name in PROVIDERS}}) as bus:
            agent = Agent(
                {"name": "sim", "tools": ["*"], "model": {"name": "m", "url": url}, "orchestration": how}, bus
            )
            for task in range(TASKS):
                if task % (TASKS // 2) == 0:
                    rates = {
                        (name, step): rate
                        for step in STEPS
                        for name, rate in zip(PROVIDERS, luck.sample(RATES, 3), strict=True)
                    }
                failing.clear()
                failing.update(tool for tool, rate in rates.items() if luck.random() < rate)
                done += (await agent.run(f"Fetch, convert and store document {task}.")).state == "done"
    return done


async def simulate(seeds: int) -> None:
    app = web.Application()
    app.router.add_post("/chat/completions", scripted)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url, totals = f"http://127.0.0.1:{runner.addresses[0][1]}", [0, 0]
    print(f"Simulation: tasks completed of {TASKS}")
    for seed in range(seeds):
        without, learning = await completed(url, seed, False), await completed(url, seed, True)
        totals = [totals[0] + without, totals[1] + learning]
        print(f"  seed {seed}: {without} without learning, {learning} with, {learning / without - 1:+.0%}", flush=True)
    print(f"  together: {totals[1] / totals[0] - 1:+.0%}")
    await runner.cleanup()


def held_out(folder: Path) -> None:
    tools, queries = (
        [json.loads(line) for line in (folder / f"{name}.jsonl").open(encoding="utf-8")]
        for name in ("tools", "queries")
    )
    index = ToolIndex({f"{tool['server']}:{tool['name']}": tool for tool in tools}, semantic=False)
    splits = {
        "paraphrases held out together": [int(query["id"].split("-")[1]) % 2 for query in queries],
        "every other request held out": [at % 2 for at in range(len(queries))],
    }
    for name, halves in splits.items():
        recalls, known = {(learn, n): [] for learn in (False, True) for n in (1, 5)}, 0
        for half in (0, 1):
            history = RequestHistory()
            for at, query in enumerate(queries):
                if halves[at] != half:
                    history.add(at, PastRequest(query["query"], query["relevant"], terms_of(query["query"])))
            used = {tool for lesson in history.lessons.values() for tool in lesson.tools}
            for query in (query for at, query in enumerate(queries) if halves[at] == half):
                known += not used.isdisjoint(query["relevant"])
                for learn, n in recalls:
                    found = dict(
                        index.search(query["query"], n, boost=history.tool_boosts(query["query"]) if learn else None)
                    )
                    recalls[learn, n].append(statistics.mean(id in found for id in query["relevant"]))
        print(f"bfcl-live, {name}: history has used the right tool for {known} of {len(queries)} requests")
        for n in (1, 5):
            before, after = (100 * statistics.mean(recalls[learn, n]) for learn in (False, True))
            print(f"  recall at {n}: {before:.1f} without history, {after:.1f} with")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--data", type=Path)
    options = parser.parse_args()
    if options.data:
        held_out(options.data / "search/bfcl-live")
    if options.seeds:
        asyncio.run(simulate(options.seeds))
