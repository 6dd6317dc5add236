"""`serve --stdio` answers its first lists before its node is open, and only with what the node would answer."""

import asyncio
import json
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from gateway.rig import legacy, modern
from support import PATIENCE, toolbus, until

UPSTREAM = """
from pathlib import Path
from toolbus import Server

server = Server("up")
for name in Path(__file__).with_name("names").read_text().split():
    server.tool(name=name, description="Say hello.")(lambda: "hello")
server.run()
"""
# The import of a module in the first argument waits until the file `go` exists.
HOLDING_IMPORTS = """
import os, sys, time

held = sys.argv.pop(1).split()

def hold(event, arguments):
    while event == "import" and arguments[0] in held and not os.path.exists("go"):
        time.sleep(0.01)

sys.addaudithook(hold)
from toolbus.cli import main
main()
"""
NOT_FOR_A_LIST = "toolbus.app.node toolbus.gateway.gateway sqlalchemy pydantic rich psutil jsonschema_rs httptools"
NOT_FOR_A_CALL = "pydantic pydantic_ai pydantic_monty mcp alembic aiohttp starlette jinja2 numpy cryptography limits"
NOT_FOR_A_CALL += " html toolbus.server.kit toolbus.agents.definition"


class Client:
    def __init__(self, process):
        self.process = process
        self.notifications = []

    def send(self, request):
        self.process.stdin.write(json.dumps(request["json"]) + "\n")
        self.process.stdin.flush()

    def receive(self):
        while "id" not in (message := json.loads(self.process.stdout.readline())):
            self.notifications.append(message["method"])
        return message["result"]

    def ask(self, request):
        self.send(request)
        return self.receive()

    def tools(self):
        self.ask(legacy("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo={"name": "desktop"}))
        return [tool["name"] for tool in self.ask(legacy("tools/list"))["tools"]]


@contextmanager
def window(folder, *flags, held=""):
    command = [sys.executable, "-c", HOLDING_IMPORTS, held, "serve", "--stdio", "-c", "bus.json", *flags]
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Client(process)
            process.stdin.close()
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


def tools(folder, *flags):
    with window(folder, *flags) as client:
        return client.tools()


def configure(folder, **keys):
    servers = {"up": {"command": sys.executable, "args": [str(folder / "up.py")], "call_timeout": "20s"}}
    views = {"small": {"include": ["up:one"]}}
    (folder / "bus.json").write_text(json.dumps({"servers": servers, "views": views, **keys}))


@pytest.fixture(scope="module")
def used_folder(tmp_path_factory):
    """A project whose gateway has run once, and a copy of it."""
    folder = tmp_path_factory.mktemp("start") / "project"
    folder.mkdir()
    (folder / "up.py").write_text(UPSTREAM)
    (folder / "names").write_text("one two")
    configure(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOOLBUS_HOME", str(folder / "home"))
        with window(folder) as client:
            assert client.tools() == ["up__one", "up__two"]
            client.ask(modern("resources/list"))
            asyncio.run(until(lambda: len(list(folder.glob("home/*/lists/[!.]*"))) == 3))
    return folder, shutil.copytree(folder, folder.with_name("copy"))


@pytest.fixture
def folder(used_folder, home, monkeypatch):
    folder, copy = used_folder
    shutil.rmtree(folder)
    shutil.copytree(copy, folder)
    monkeypatch.setenv("TOOLBUS_HOME", str(folder / "home"))
    return folder


def test_lists_need_no_heavy_module_and_a_call_waits_for_the_node_and_its_audit(folder):
    with window(folder, held=NOT_FOR_A_LIST) as client:
        assert client.ask(modern("resources/list"))["resources"] == []
        assert client.tools() == ["up__one", "up__two"]
        client.send(modern("tools/call", name="up__one"))
        (folder / "go").touch()
        assert client.receive()["content"][0]["text"] == "hello"
        assert not client.notifications
    assert "up:one" in toolbus("audit", "-c", folder / "bus.json").stdout


def test_even_the_first_call_ever_needs_no_library_of_another_feature(folder):
    shutil.rmtree(folder / "home")
    with window(folder, held=NOT_FOR_A_CALL) as client:
        assert client.ask(modern("tools/call", name="up__one"))["content"][0]["text"] == "hello"


def test_a_view_and_search_mode_have_their_own_lists(folder):
    assert tools(folder, "--view", "small") == ["up__one"]
    assert tools(folder, "--search")[0] == "search_tools"


def test_a_new_role_holds_from_the_first_list(folder):
    configure(folder, roles={"client": {"allow": ["up:two"]}})
    assert tools(folder) == ["up__two"]


def test_a_new_lock_holds_from_the_first_list(folder):
    (folder / "toolbus.lock").write_text(json.dumps({"format": 1, "complete": True, "servers": {"up": []}}))
    assert tools(folder) == []


def test_an_edited_server_is_listed_again(folder):
    (folder / "names").write_text("one three")
    (folder / "up.py").touch()
    assert tools(folder) == ["up__one", "up__three"]


def test_a_listing_that_another_process_has_read_is_used(folder):
    (folder / "names").write_text("one three")
    assert toolbus("call", "up:one", "-c", folder / "bus.json").returncode == 0
    assert tools(folder) == ["up__one", "up__three"]


def test_a_damaged_saved_list_is_ignored(folder):
    files = list(folder.glob("home/*/lists/*"))
    assert len(files) == 3
    for file in files:
        file.write_bytes(file.read_bytes()[:50])
    assert tools(folder) == ["up__one", "up__two"]


def test_the_client_is_told_if_the_node_lists_something_else(folder):
    for file in folder.glob("home/*/lists/*"):
        file.write_text(file.read_text().replace("up__two", "up__old"))
    with window(folder, held=NOT_FOR_A_LIST) as client:
        assert client.tools() == ["up__one", "up__old"]
        (folder / "go").touch()
        assert json.loads(client.process.stdout.readline())["method"] == "notifications/tools/list_changed"
        assert client.ask(legacy("tools/list"))["tools"][1]["name"] == "up__two"
