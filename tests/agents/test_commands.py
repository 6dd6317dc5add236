"""The command line, with and without a node."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from support import BIN, NODE, NODE_BIN, ROOT, TOOLBUS, sdk_client, serving, toolbus, until

ORDER = {"id": "order", "tool": "shop:order", "with": {"item": "{{ inputs.item }}", "count": "{{ inputs.n }}"}}
SHOP = {"servers": {"shop": {"python": "shop.py:shop"}}}


async def test_the_workflow_of_the_examples_on_the_real_servers(closed_world, tmp_path):
    subprocess.run(["git", "init", "-q", repo := tmp_path / "repo"], check=True)
    (repo / "{{ 7 * 7 }}.txt").touch()
    files = {"command": NODE, "args": [str(NODE_BIN / "mcp-server-filesystem"), str(tmp_path)]}
    config = closed_world.write(
        "toolbus.json", {"servers": {"git": {"command": str(BIN / "mcp-server-git")}, "files": files}}
    )
    words = "-i", f"repo={repo}", "-i", f"out={tmp_path / 'out.txt'}", "--json", "-c", config
    done = toolbus("run", ROOT / "examples/save-status.yaml", *words)
    assert json.loads(done.stdout)["state"] == "done" and "2 tool calls" in done.stderr
    assert "{{ 7 * 7 }}.txt" in (tmp_path / "out.txt").read_text()


async def test_with_a_node_running(closed_world, model):
    agent = closed_world.write("buyer.json", {"agent": {"name": "buyer", "steps": [ORDER]}})
    config = closed_world.write(
        "toolbus.json",
        SHOP | {"agents": ["buyer.json"], "approve": ["shop:slow", "shop:echo"], "approval": {"wait": "10ms"}},
    )
    with serving(config, env={"TOOLBUS_MODEL": "", "OPENAI_BASE_URL": ""}) as node:
        assert (
            toolbus("run", agent, "-i", "item=007", "-i", "n=2", "--id", "r", "-c", config).stdout == "ordered 2 007\n"
        )
        async with sdk_client(f"{node.url}/mcp") as client:

            async def buy():
                return (await client.call_tool("agents__buyer", {"item": "jam", "n": 1})).content[0].text

            async def is_edited():
                return await buy() == "edited"

            assert await buy() == "ordered 1 jam"
            closed_world.write("buyer.json", {"agent": {"name": "buyer", "steps": [ORDER], "output": "edited"}})
            await until(is_edited)
            closed_world.write("buyer.json", {"agent": {"name": "buyer", "step": [ORDER]}})
            await until(lambda: "Did you mean 'steps'" in toolbus("doctor", "-c", config).stdout)
            assert await is_edited()
            closed_world.write("buyer.json", {"agent": {"name": "buyer", "steps": [ORDER]}})

        model.says(("submit_plan", {"steps": [{"id": "o", "tool": "shop:order", "with": {"item": "tea"}}]}), "Bought.")
        asked = toolbus("ask", "Buy tea.", "--id", "q", "-c", config, input="y\n")
        assert asked.returncode == 1 and '{"item":"tea"}' in asked.stderr and "--approve | --edit JSON" in asked.stderr
        done = toolbus("resume", "q", "--approve", "--reason", "Thirsty.", "-c", config)
        assert done.stdout == "Bought.\n" and "20 tokens in and 10 out" in done.stderr
        assert "Thirsty." in toolbus("runs", "q", "-c", config).stdout
        assert "Buy tea." in toolbus("learned", "-c", config).stdout

        held = closed_world.write("held.json", {"agent": {"name": "held", "steps": [{"tool": "shop:echo"}]}})
        assert toolbus("run", held, "--id", "h", "-c", config).returncode == 1
        toolbus("approve", json.loads(toolbus("approvals", "--json", "-c", config).stdout)[0]["id"], "-c", config)
        await until(lambda: "held" in toolbus("runs", "--state", "done", "-c", config).stdout)


async def test_on_a_terminal_only_a_yes_is_a_yes(closed_world):
    steps = [
        {"id": item, "tool": "shop:order", "with": {"item": item}, "approve": True} for item in ("a", "b", "c", "d")
    ]
    agent = {"name": "a", "steps": steps, "orchestration": {"fallback": "skip_on_error"}}
    command = [
        TOOLBUS,
        "run",
        closed_world.write("a.json", {"agent": agent}),
        "--json",
        "-c",
        closed_world.write("toolbus.json", SHOP),
    ]
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b'y\nn\nToo dear.\ne\n{"item": "jam"}\nsure\n')
    run = json.loads(subprocess.run(command, stdin=terminal, stdout=subprocess.PIPE).stdout)
    os.close(keyboard), os.close(terminal)
    summaries = ["ordered 1 a", "Rejected by owner: Too dear.", "ordered 1 jam", "It waits for a person's yes."]
    assert [step["summary"] for step in run["steps"][1:]] == summaries


async def test_a_repeated_command_approves_nothing_more(closed_world):
    steps = [{"id": item, "tool": "shop:order", "with": {"item": item}, "approve": True} for item in "abc"]
    where = "-c", closed_world.write("toolbus.json", SHOP)
    toolbus("run", closed_world.write("a.json", {"agent": {"name": "a", "steps": steps}}), "--id", "r", *where)
    first = toolbus("resume", "r", "--approve", *where)
    again = toolbus("resume", "r", "--approve", *where)
    assert again.returncode == 1 and "Nothing was decided" in again.stderr
    printed = first.stderr.partition("To go on: toolbus ")[2].partition(" | ")[0].split()
    assert "--step c --shown" in toolbus(*printed).stderr
    assert "Nothing was decided" in toolbus("resume", "r", "--approve", *where).stderr
    assert toolbus("resume", "r", "--step", "c", "--approve", *where).stdout == "ordered 1 c\n"


async def test_whoever_is_asked_for_a_yes_sees_invisible_characters(closed_world):
    step = {"tool": "shop:order", "with": {"item": "t\u200bea"}, "approve": True}
    agent = closed_world.write("a.json", {"agent": {"name": "a", "steps": [step]}})
    assert r'{"item":"t\u200bea"}' in toolbus("run", agent, "-c", closed_world.write("toolbus.json", SHOP)).stderr


async def test_ctrl_c_stops_a_run_and_says_how_to_go_on(closed_world):
    agent = closed_world.write("a.json", {"agent": {"name": "a", "steps": [{"id": "slow", "tool": "shop:slow"}]}})
    where = "-c", closed_world.write("toolbus.json", SHOP)
    with subprocess.Popen([TOOLBUS, "run", agent, "--id", "r", *where], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "running" in line)
        process.send_signal(signal.SIGINT)
        assert "To go on: toolbus resume r" in process.stderr.read() and process.wait() == 1
    assert toolbus("resume", "r", "--done", "--result", "seen", *where).stdout == "seen\n"


@pytest.mark.parametrize("agents", [[], ["a.json"]])
async def test_a_command_that_runs_no_agent_loads_none_of_their_libraries(closed_world, agents):
    closed_world.write("a.json", {"agent": {"name": "a", "steps": [ORDER]}})
    config = closed_world.write("toolbus.json", SHOP | {"agents": agents})
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "toolbus", "tools", "-c", config], capture_output=True, text=True
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "shop:order" in done.stdout and "sqlalchemy" in loaded and not loaded & {"dbos", "pydantic_ai", "jinja2"}
