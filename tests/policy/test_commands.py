"""The command line, and the intern's story from docs/governance.md."""

import asyncio
import csv
import json
import re
import subprocess

import pytest
from mcp import MCPError
from policy.rig import ANN, call, outcome, write_config
from support import BIN, ROOT, TOOLBUS, sdk_client, serving, toolbus

from toolbus import Bus


async def command(config, *words):
    done = await asyncio.to_thread(toolbus, *words, "-c", config)
    assert done.returncode == 0, done.stderr
    return done.stdout


def git(repo, *words):
    return subprocess.run(["git", "-C", repo, *words], check=True, capture_output=True, text=True).stdout


async def test_the_intern_story(tmp_path):
    written = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/governance.md").read_text(), re.DOTALL)[1]
    (config := tmp_path / "toolbus.yaml").write_text(
        written.replace("uvx, args: [mcp-server-git]", f"{BIN}/mcp-server-git")
    )
    git(tmp_path, "init")
    git(tmp_path, "add", "toolbus.yaml")
    repo, commit = {"repo_path": str(tmp_path)}, {"repo_path": str(tmp_path), "message": "Add the rules"}
    with serving(config) as process:
        ann = (await command(config, "token", "create", "ann", "--role", "intern", "--expires", "30d")).strip()
        lee = (await command(config, "token", "create", "lee", "--role", "lead")).strip()
        async with sdk_client(f"{process.url}/mcp", ann, "legacy") as intern:
            names = {tool.name for tool in (await intern.list_tools()).tools}
            assert "git__git_status" in names and not names & {"git__git_commit", "git__git_reset", "git__git_add"}
            assert "toolbus.yaml" in (await intern.call_tool("git__git_status", repo)).content[0].text
            with pytest.raises(MCPError, match="Unknown tool"):
                await intern.call_tool("git__git_commit", commit)
        async with sdk_client(f"{process.url}/mcp", lee) as lead:
            waits = asyncio.Event()

            async def on_progress(*_):
                waits.set()

            committing = asyncio.create_task(lead.call_tool("git__git_commit", commit, progress_callback=on_progress))
            await waits.wait()
            [request] = json.loads(await command(config, "approvals", "--json"))
            assert request["arguments"] == commit and git(tmp_path, "rev-list", "--all") == ""
            await command(config, "approve", request["id"])
            assert not (await committing).is_error and "Add the rules" in git(tmp_path, "log")
        await command(config, "token", "revoke", "ann")
        assert [each["name"] for each in json.loads(await command(config, "token", "list", "--json"))] == ["lee"]
        rows = json.loads(await command(config, "audit", "--json"))
    assert [(row["caller"], row["tool"], row["outcome"], row["approved_by"]) for row in rows] == [
        ("ann", "git:git_status", "ok", None),
        ("ann", "git:git_commit", "denied", None),
        ("lee", "git:git_commit", "ok", "owner"),
    ]


async def test_a_callers_text_stays_text(tmp_path):
    config = write_config(tmp_path, roles={"staff": {"allow": ["*"]}}, approve=["vault:burn"], approval={"wait": 0})
    async with Bus.from_config(config) as bus:
        for name in ("=1+1", " @SUM(A1)", "a;=1+1", "\x1b[2J"):
            await outcome(call(bus, ANN, name))
        await call(bus, ANN, "vault:burn", shelf="书架\u200b\u202e\ufe0f\n")
    exported = await command(config, "audit", "--format", "csv", "--outcome", "not_found", "--since", "1h")
    tools = [row["tool"] for row in csv.DictReader(exported.splitlines())]
    assert tools == ["'=1+1", "' @SUM(A1)", "a;'=1+1", r"\x1b[2J"]
    assert r'"shelf": "书架\u200b\u202e\ufe0f\n"' in await command(config, "approvals")


async def test_following_shows_another_process_s_calls(tmp_path):
    async with Bus.from_config(config := write_config(tmp_path)) as bus:
        await bus.call("vault:fail")
        await bus.call("vault:look")
        words = ("audit", "--follow", "--json", "-n", "1", "-c", config)
        follower = await asyncio.create_subprocess_exec(TOOLBUS, *words, stdout=subprocess.PIPE)
        try:
            assert json.loads(await follower.stdout.readline())["tool"] == "vault:look"
            await bus.call("vault:burn")
            assert json.loads(await follower.stdout.readline())["tool"] == "vault:burn"
        finally:
            follower.kill()
            await follower.wait()
