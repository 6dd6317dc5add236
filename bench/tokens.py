"""The tokens that a client's model would read for five jobs, and the time of a trivial script, beside FastMCP.

python bench/tokens.py [--tokenizer NAME] [--transcripts DIR] [--only tokens|time]

The servers are real: Gitea from its Swagger document, and the reference git, time, filesystem and memory servers.
No model runs. Each job is a fixed conversation, in which the model makes no mistake and knows the shape of each result.
The same rules apply to every contender:

- Each job is a new conversation. The model reads the instructions and each listed tool's name, description and input
  schema, and then the text of each result. `once` counts each of these one time, as a perfect prompt cache would.
  `billed` counts the whole conversation again for each turn, with the model's own calls.
- If tools are not listed, the model searches once for each job, with the same words and for ten results. If that has
  not shown it a tool with all the arguments that it will pass, it asks for the schema, in the contender's default form.
- Without scripts, it makes the calls one by one. It narrows a paged result by `search` and `fields`.
- Both code modes run the same script, and every answer must be the same.

FastMCP cannot read Swagger 2.0, so its CodeMode wraps a proxy of toolbus's direct mode. Both have the same tools.
"""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from load import MODERN, Http

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

from services import Gitea  # noqa: E402
from support import BIN, NODE, NODE_BIN, TOKEN, free_port, running, sdk_client, serving  # noqa: E402

REPO = {"owner": "root", "repo": "shop"}
ROWS = 2000
ISSUES = 30
TIMED = 200
TRIVIAL = {"No call": "{n} + 1", "One call": 'await call_tool("{tool}", {{"a": {n}, "b": 1}})'}
FASTMCP = """
import sys
from fastmcp import Client, FastMCP
from fastmcp.experimental.transforms.code_mode import CodeMode
from fastmcp.server import create_proxy

if len(sys.argv) > 2:
    server = create_proxy(Client(sys.argv[2], auth=sys.argv[3]))
else:
    server = FastMCP("small")

    @server.tool
    def add(a: int, b: int) -> int:
        return a + b

server.add_transform(CodeMode())
server.run("http", port=int(sys.argv[1]), show_banner=False, log_level="error")
"""
SMALL = """
from toolbus import Server

server = Server("small")

@server.tool
def add(a: int, b: int) -> int:
    return a + b
"""


@dataclass
class Job:
    name: str
    query: str
    uses: dict  # The arguments that it passes to each tool.
    script: str
    by_hand: object  # `async def by_hand(call)` gives the same answer with one call for each turn.


def jobs(folder):
    orders = str(folder / "orders.json")
    refunds = {"search": "refunded", "fields": ["id", "status", "total"]}

    async def filter_rows(call):
        rows = await call("files:read_text_file", {"path": orders}, **refunds)
        return [row["id"] for row in rows if row["status"] == "refunded" and row["total"] > 900]

    async def count_issues(call):
        issues = await call("forge:issueListIssues", REPO | {"limit": 50}, fields=["number", "title"])
        return sorted(issue["number"] for issue in issues if "crash" in issue["title"])

    async def comment(call):
        issues = await call("forge:issueListIssues", REPO | {"limit": 50}, fields=["number", "title"])
        numbers = sorted(issue["number"] for issue in issues if "typo" in issue["title"])
        for number in numbers:
            await call("forge:issueCreateComment", REPO | {"index": number, "body": "Fixed in the manual."})
        return numbers

    async def publish_log(call):
        log = await call("git:git_log", {"repo_path": str(folder), "max_count": 20})
        fixes = re.findall(r"Fix part \d+", log)
        await call("forge:issueCreateIssue", {"owner": "root", "repo": "notes", "title": "Fixes", "body": str(fixes)})
        return len(fixes)

    async def one_call(call):
        return (await call("time:get_current_time", {"timezone": "Asia/Shanghai"}))["timezone"]

    list_issues = f'issues = await call_tool("forge:issueListIssues", {REPO | {"limit": 50}})\n'
    list_issues += 'if isinstance(issues, dict):\n    issues = issues["result"]\n'  # FastMCP wraps a list.
    return [
        Job(
            f"Filter {ROWS:,} rows",
            "read a text file",
            {"files:read_text_file": ["path"]},
            f"""import json
rows = json.loads((await call_tool("files:read_text_file", {{"path": "{orders}"}}))["content"])
[row["id"] for row in rows if row["status"] == "refunded" and row["total"] > 900]""",
            filter_rows,
        ),
        Job(
            f"Pick from {ISSUES} issues",
            "list a repository's issues",
            {"forge:issueListIssues": ["owner", "repo", "limit"]},
            list_issues + 'sorted(issue["number"] for issue in issues if "crash" in issue["title"])',
            count_issues,
        ),
        Job(
            "Comment on five issues",
            "list a repository's issues, and add a comment to an issue",
            {"forge:issueListIssues": ["owner", "repo", "limit"], "forge:issueCreateComment": ["index", "body"]},
            list_issues
            + f"""numbers = sorted(issue["number"] for issue in issues if "typo" in issue["title"])
for number in numbers:
    await call_tool("forge:issueCreateComment", {{**{REPO}, "index": number, "body": "Fixed in the manual."}})
numbers""",
            comment,
        ),
        Job(
            "File a git log as an issue",
            "show the git commit log, and create an issue",
            {"git:git_log": ["repo_path", "max_count"], "forge:issueCreateIssue": ["owner", "repo", "title", "body"]},
            f"""import re
log = await call_tool("git:git_log", {{"repo_path": "{folder}", "max_count": 20}})
fixes = re.findall(r"Fix part \\d+", log)
await call_tool("forge:issueCreateIssue", {{"owner": "root", "repo": "notes", "title": "Fixes", "body": str(fixes)}})
len(fixes)""",
            publish_log,
        ),
        Job(
            "Make one small call",
            "current time in a timezone",
            {"time:get_current_time": ["timezone"]},
            """import json
now = await call_tool("time:get_current_time", {"timezone": "Asia/Shanghai"})
(json.loads(now) if isinstance(now, str) else now)["timezone"]""",
            one_call,
        ),
    ]


@dataclass
class Conversation:
    client: object
    count: object
    once: int = 0
    billed: int = 0
    context: int = 0
    texts: list = field(default_factory=list)

    async def start(self):
        tools = (await self.client.list_tools()).tools
        listed = [
            {"name": each.name, "description": each.description, "parameters": each.input_schema} for each in tools
        ]
        self._read((self.client.instructions or "") + compact(listed))

    async def call(self, name, arguments):
        result = await self.client.call_tool(name, arguments)
        text = "\n".join(block.text for block in result.content)
        assert not result.is_error, text
        self.context += self.count(name + compact(arguments))
        self._read(text)
        return text

    def _read(self, text):
        tokens = self.count(text)
        self.texts.append(text)
        self.once += tokens
        self.context += tokens
        self.billed += self.context


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


def wire_name(id):
    return id.replace(":", "__")


async def discover(talk, job):
    lines = (await talk.call("search_tools", {"query": job.query})).splitlines()

    def is_shown(id):
        line = next((line for line in lines if line.startswith(f"{id}(")), "")
        return all(re.search(rf"[(\[ ]{name}[ :\])]", line.partition(") ")[0] + ")") for name in job.uses[id])

    if missing := [id for id in job.uses if not is_shown(id)]:
        await talk.call("search_tools", {"query": " ".join(missing)})


async def direct(talk, job):
    async def call(id, arguments, **_):
        return parsed(await talk.call(wire_name(id), arguments))

    return await job.by_hand(call)


async def search(talk, job):
    async def call(id, arguments, **narrowing):
        page = parsed(await talk.call("call_tool", {"name": id, "arguments": arguments}))
        if not (isinstance(page, dict) and "handle" in page):
            return page
        query = {"handle": page["handle"], **narrowing}
        items = []
        page = {"next": 0}
        while "next" in page:
            page = json.loads(await talk.call("read_result", query | {"offset": page["next"]}))
            items += page["items"]
        return items

    await discover(talk, job)
    return await job.by_hand(call)


async def code(talk, job):
    await discover(talk, job)
    return parsed(await talk.call("run_code", {"code": job.script}))


async def fastmcp_run(talk, job):
    script = job.script
    for id in job.uses:
        script = script.replace(id, wire_name(id))
    return parsed(await talk.call("execute", {"code": script}))


def fastmcp_with(**options):
    async def contender(talk, job):
        await talk.call("search", {"query": job.query, **options})
        await talk.call("get_schema", {"tools": [wire_name(id) for id in job.uses]})  # Its search names no arguments.
        return await fastmcp_run(talk, job)

    return contender


def prepare(folder, gitea):
    statuses = ["paid", "shipped", "open", "paid", "shipped", "paid", "refunded"]
    rows = [
        {"id": n, "customer": f"customer-{n * 7 % 311}", "status": statuses[n % 7], "total": n * 37 % 1000}
        for n in range(ROWS)
    ]
    (folder / "orders.json").write_text(compact(rows))
    git = ["git", "-C", folder, "-c", "user.name=Bench", "-c", "user.email=bench@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    for n in range(20):
        subprocess.run(
            [*git, "commit", "-q", "--allow-empty", "-m", f"{'Add' if n % 3 else 'Fix'} part {n}"], check=True
        )
    for name in ("shop", "notes"):
        gitea.api("POST", "/user/repos", {"name": name})
    kinds = ["crash", "question", "typo", "request", "crash", "question"]
    for n in range(ISSUES):
        gitea.api(
            "POST", "/repos/root/shop/issues", {"title": f"A {kinds[n % 6]} in part {n}", "body": "See the title."}
        )
    servers = {
        "forge": {"openapi": f"{gitea.url}/swagger.v1.json", "headers": {"Authorization": f"token {gitea.token}"}},
        "git": {"command": str(BIN / "mcp-server-git")},
        "time": {"command": str(BIN / "mcp-server-time")},
        "files": {"command": NODE, "args": [str(NODE_BIN / "mcp-server-filesystem"), str(folder)]},
        "memory": {"command": NODE, "args": [str(NODE_BIN / "mcp-server-memory")]},
    }
    views = {"search": {"mode": "search"}, "code": {"mode": "code"}}
    (folder / "toolbus.yaml").write_text(json.dumps({"servers": servers, "views": views}))


def toolbus_process(config):
    return serving(config, env={"TOOLBUS_HOME": str(config.parent / "home")}, stderr=subprocess.DEVNULL)


def fastmcp_process(*words):
    port = free_port()
    return f"http://127.0.0.1:{port}/mcp", running(sys.executable, "-c", FASTMCP, port, *words, port=port)


async def count_tokens(folder, count, transcripts):
    async with AsyncExitStack() as stack:
        prepare(folder, stack.enter_context(Gitea()))
        bus = stack.enter_context(toolbus_process(folder / "toolbus.yaml"))
        peer, process = fastmcp_process(f"{bus.url}/mcp", TOKEN)
        stack.enter_context(process)
        contenders = {
            "direct": (f"{bus.url}/mcp", direct),
            "search": (f"{bus.url}/mcp/search", search),
            "code": (f"{bus.url}/mcp/code", code),
            "FastMCP": (peer, fastmcp_with(limit=10)),
            "no limit": (peer, fastmcp_with()),  # FastMCP's default is to return every match.
        }
        clients = {name: await stack.enter_async_context(sdk_client(url)) for name, (url, _) in contenders.items()}
        print(f"{len((await clients['direct'].list_tools()).tools)} tools\n{'once':28}", end="")
        print("".join(f"{name:>11}" for name in contenders))
        talks = {name: [] for name in contenders}
        for job in jobs(folder):
            answers = []
            for name, (_, contender) in contenders.items():
                talk = Conversation(clients[name], count)
                await talk.start()
                answers.append(await contender(talk, job))
                talks[name].append(talk)
                if transcripts:
                    (transcripts / f"{job.name}, {name}.txt").write_text("\n\n".join(talk.texts))
            assert answers[0] and all(answer == answers[0] for answer in answers), answers
            print(f"{job.name:28}" + "".join(f"{each[-1].once:11,}" for each in talks.values()), flush=True)
    for measure in ("once", "billed"):
        totals = {name: sum(getattr(talk, measure) for talk in each) for name, each in talks.items()}
        print(f"{'Total, ' + measure:28}" + "".join(f"{total:11,}" for total in totals.values()))
        print(f"{'  code mode needs':28}" + "".join(f"{totals['code'] / total:11.1%}" for total in totals.values()))


async def time_scripts(folder):
    """Each gateway is a process with one small tool, reached over HTTP. toolbus also authenticates and audits."""
    (folder / "small.py").write_text(SMALL)
    (folder / "small.yaml").write_text("mode: code\nservers: {small: {python: 'small.py:server'}}")
    async with AsyncExitStack() as stack:
        bus = stack.enter_context(toolbus_process(folder / "small.yaml"))
        peer, process = fastmcp_process()
        stack.enter_context(process)
        addresses = (f"{bus.url}/mcp", peer)
        for client in (plain_caller, sdk_caller):
            callers = [await client(stack, url) for url in addresses]
            contenders = list(zip(callers, ("run_code", "execute"), ("small:add", "add"), strict=True))
            for title, script in TRIVIAL.items():
                times = {name: [] for _, name, _ in contenders}
                for n in range(TIMED):  # Each script is new, so no cache could help.
                    for call, name, tool in contenders:
                        began = time.perf_counter()
                        text = await call(name, {"code": script.format(n=n, tool=tool)})
                        times[name].append(time.perf_counter() - began)
                        assert parsed(text) in (n + 1, {"result": n + 1}), text
                ours, theirs = (statistics.median(each) * 1000 for each in times.values())
                print(f"{title}, {client.__doc__}: {ours:.1f} ms, FastMCP {theirs:.1f} ms ({ours / theirs:.0%})")


async def plain_caller(stack, url):
    """from a client that costs little"""
    door = Http(urlsplit(url).port, MODERN, TOKEN)
    stack.callback(door.close)

    async def call(name, arguments):
        reply = await door.prepared("tools/call", {"name": name, "arguments": arguments})()
        return json.loads(reply[reply.index(b"{") : reply.rindex(b"}") + 1])["result"]["content"][0]["text"]

    return call


async def sdk_caller(stack, url):
    """with the time of the SDK's client"""
    client = await stack.enter_async_context(sdk_client(url))

    async def call(name, arguments):
        return (await client.call_tool(name, arguments)).content[0].text

    return call


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM3-3B", help="A model on Hugging Face.")
    parser.add_argument("--transcripts", type=Path, help="A folder for all that the model has read.")
    parser.add_argument("--only", choices=["tokens", "time"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "time":
            from huggingface_hub import hf_hub_download
            from tokenizers import Tokenizer

            tokenizer = Tokenizer.from_file(hf_hub_download(options.tokenizer, "tokenizer.json")).compile()
            count = cache(lambda text: len(tokenizer.encode(text, add_special_tokens=False).ids))
            asyncio.run(count_tokens(Path(folder), count, options.transcripts))
        if options.only != "tokens":
            asyncio.run(time_scripts(Path(folder)))


if __name__ == "__main__":
    main()
