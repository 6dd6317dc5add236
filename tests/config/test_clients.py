"""Each client's file means the same to toolbus as to the client, and `install` writes what the client reads."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from toolbus import Bus, McpError
from toolbus.cli.commands import app
from toolbus.config import import_file, load
from toolbus.config.client_install import file_of
from toolbus.config.clients import CLIENTS
from toolbus.protocol.errors import UsageError

URL = "https://docs.example/mcp"
KEYED = {"url": URL, "headers": {"Authorization": "Bearer hunter22"}}
GOOSE = """\
GOOSE_MODEL: any
extensions:
  developer: {type: builtin, name: developer, enabled: true}
  a: {type: stdio, cmd: run, args: [x], envs: {A: b}, env_keys: [KEY], timeout: 1200, available_tools: []}
  b: {type: streamable_http, uri: "https://docs.example/mcp", env_keys: [KEY], envs: {}, available_tools: [look],
      headers: {Authorization: "Bearer $KEY"}}
  c: {type: stdio, cmd: run, enabled: false}
"""
CONTINUE = """\
name: Mine
version: 1.0.0
schema: v1
models: [{name: any, provider: any}]
mcpServers:
  - {name: a, command: run, env: {A: "${{ secrets.KEY }}"}, connectionTimeout: 5000}
  - uses: someone/block
  - name: b
    type: streamable-http
    url: https://docs.example/mcp
    requestOptions: {headers: {Authorization: "Bearer ${{ secrets.KEY }}"}}
"""
OPENCODE = {
    "model": "any/model",
    "mcp": {
        "a": {"type": "local", "command": ["run", "x"], "environment": {"A": "{env:KEY}"}, "timeout": 500},
        "b": {"type": "remote", "url": URL, "headers": {"Authorization": "Bearer {env:KEY}"}, "oauth": False},
        "c": {"enabled": False},
    },
    "tools": {"a*": False, "a_look": True, "bash": False},
    "permission": {"*": "allow", "b_wipe*": "deny"},
}
ZED = {
    "telemetry": {"metrics": False},
    "context_servers": {
        "a": {"command": {"path": "run", "args": ["x"], "env": None}, "settings": {}},
        "b": KEYED,
        "c": {"source": "custom", "command": "run", "enabled": False},
        "d": {"source": "extension", "settings": {}},
    },
    "agent": {
        "profiles": {"write": {"context_servers": {"a": {"tools": {"wipe": False}}}}},
        "tool_permissions": {"tools": {"mcp:b:drop": {"default": "deny"}}},
    },
}
CHERRY = {
    "a": {"name": "A", "type": "stdio", "command": "run", "baseUrl": "", "isActive": True, "timeout": 1200},
    "b": {"type": "streamableHttp", "baseUrl": URL, "command": "", "args": [], "env": {}, "disabledTools": ["wipe"]},
    "c": {"command": "run", "isActive": False},
    "d": {"type": "inMemory", "isActive": True},
}
SLOW = {"command": "run", "timeout": 1800}
CASES = {
    "opencode.json": (
        OPENCODE,
        {
            "a": {"args": ("x",), "env": {"A": "hunter22"}, "call_timeout": 0.5, "include": ("look",)},
            "b": KEYED | {"exclude": ("wipe*",)},
        },
    ),
    "opencode.jsonc": (
        {"mcp": {"servers": {"a": {"type": "local", "command": ["run"], "timeout": {"startup": 9000}}}}},
        {"a": {"command": "run", "start_timeout": 9}},
    ),
    ".opencode/opencode.json": (
        {
            "mcp": {
                "timeout": {"startup": 45000, "execution": 600000},
                "old": {"type": "local", "command": ["run"], "codemode": False, "pool": True},
                "servers": {"a": {"command": ["run"], "timeout": {"execution": 900}, "protocol": "2026-07-28"}},
            }
        },
        {
            "old": {"start_timeout": 45, "call_timeout": 600},
            "a": {"start_timeout": 45, "call_timeout": 0.9, "protocol_versions": ("2026-07-28",)},
        },
    ),
    "zed/settings.json": (
        {"context_server_timeout": 300, "context_servers": {"a": {"url": URL, "oauth": {"client_id": "mine"}}}},
        {"a": {"call_timeout": 300}},
    ),
    ".zed/settings.json": (ZED, {"a": {"args": ("x",), "exclude": ("wipe",)}, "b": KEYED | {"exclude": ("drop",)}}),
    "cline_mcp_settings.json": ({"mcpServers": {"a": SLOW}}, {"a": {"call_timeout": 1800}}),
    "cli/cline_mcp_settings.json": (
        {"mcpServers": {"a": {"transport": {"type": "streamableHttp", "url": URL}, "timeoutSeconds": 300}}},
        {"a": {"url": URL, "call_timeout": 300}},
    ),
    ".roo/mcp.json": ({"mcpServers": {"a": SLOW}}, {"a": {"call_timeout": 1800}}),
    "MCP_settings.JSON": ({"mcpServers": {"a": SLOW}}, {"a": {"call_timeout": 1800}}),
    "renamed.json": ({"mcpServers": {"a": SLOW | {"alwaysAllow": []}}}, {"a": {"call_timeout": 1800}}),
    ".copilot/mcp-config.json": (
        {"mcpServers": {"a": SLOW | {"type": "local", "tools": ["look"]}, "b": {"url": URL, "tools": []}}},
        {"a": {"call_timeout": 1.8, "include": ("look",)}, "b": {"include": ()}},
    ),
    "export.json": ({"mcpServers": CHERRY}, {"a": {"call_timeout": 1200}, "b": {"url": URL, "exclude": ("wipe",)}}),
    "continue.yaml": (CONTINUE, {"a": {"env": {"A": "hunter22"}, "start_timeout": 5}, "b": KEYED}),
    "goose.yaml": (
        GOOSE,
        {
            "a": {"env": {"A": "b", "KEY": "hunter22"}, "call_timeout": 1200, "include": ("*",)},
            "b": KEYED | {"include": ("look",)},
        },
    ),
    ".mcp.json": ({"search": {"url": URL}, "a": {"command": "run"}}, {"search": {"url": URL}, "a": {"args": ()}}),
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KEY", "hunter22")
    for name in ("XDG_CONFIG_HOME", "CODEX_HOME", "CLAUDE_CONFIG_DIR", "COPILOT_HOME"):
        monkeypatch.delenv(name, raising=False)


def written(name, content):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


@pytest.mark.parametrize("name", CASES)
def test_a_file_means_the_same_when_read_and_when_imported(name):
    content, expected = CASES[name]
    path = written(name, content)
    import_file(path, Path("toolbus.yaml").absolute())
    for file in (path, "toolbus.yaml"):
        servers = load(file).settings.servers
        assert servers.keys() == expected.keys()
        assert {each: {key: getattr(servers[each], key) for key in expected[each]} for each in servers} == expected
    assert not [note for note in load(path).notes if "is ignored" in note]


LOCAL = {"type": "local", "command": ["run"]}
TOOLS = ("look", "wipe_all", "wipe.all", "Wipe-All")


def opencode(**keys):
    return "opencode.json", {"mcp": {"a": LOCAL}, **keys}


def zed(**keys):
    return ".zed/settings.json", {"context_servers": {"a": {"command": "run", "remote": False}}, **keys}


def cherry(*disabled):
    return "export.json", {"mcpServers": {"a": {"command": "run", "isActive": True, "disabledTools": disabled}}}


def rule(action, resource, effect):
    return {"action": action, "resource": resource, "effect": effect}


def zed_permissions(default, **tools):
    return {"default": default, "tools": {f"mcp:a:{tool}": {"default": effect} for tool, effect in tools.items()}}


ONLY_LOOK = [rule("tool.use", "*", "deny"), rule("tool.use", "a_look:*", "allow")]


@pytest.mark.parametrize(
    ("file", "served"),
    [
        (opencode(permissions=[rule("a_wipe_all", "*", "deny")]), ["look", "Wipe-All"]),
        (opencode(tools={"a_*": False, "a_wipe_all": True}), ["wipe_all", "wipe.all"]),
        (opencode(agent={"build": {"tools": {"a_*ll": False}}}), ["look"]),
        (opencode(tools={"a*": False}, agent={"build": {"tools": {"a_look": True}}}), ["look"]),
        (opencode(default_agent="read", agents={"read": {"permissions": [rule("*", "*", "deny")]}}), []),
        (opencode(policies=ONLY_LOOK), ["look"]),
        (opencode(policies=ONLY_LOOK, tools={"a*": False, "a_wipe*": True}), []),
        (opencode(policies=[rule("mcp.use", "*", "deny"), rule("mcp.use", "a", "allow")]), list(TOOLS)),
        (opencode(policies=[rule("mcp.use", "a*", "deny")]), []),
        (opencode(experimental={"policies": [rule("integration.use", "mcp:a", "deny")]}), []),
        (zed(agent={"tool_permissions": zed_permissions("deny", look="confirm")}), ["look"]),
        (zed(agent={"default_profile": "minimal", "tool_permissions": zed_permissions("deny", look="allow")}), []),
        (zed(disable_ai=True), []),
        (cherry("mcp__a__wipeAll"), ["look"]),
        (cherry("mcp__a__*"), []),
    ],
)
def test_a_tool_that_the_client_turns_off_is_not_served(file, served):
    server = load(written(*file)).settings.servers.get("a")
    assert [tool for tool in TOOLS if server and server.serves(tool)] == served


RESOURCES = """
from toolbus import Server
server = Server("a")

@server.resource("docs://readme")
def readme() -> str:
    return "text"

@server.resource("docs://keys.env")
def keys() -> str:
    return "text"

@server.resource("people://{name}")
def person(name: str) -> str:
    return "text"
"""
URIS = ["docs://readme", "docs://keys.env", "people://ann", "people://%61nn"]
READ = "opencode_read_mcp_resource"


@pytest.mark.parametrize(
    ("keys", "served"),
    [
        ({"permissions": [rule(READ, "b:*", "deny"), rule("read", "*", "deny")]}, URIS),
        ({"permissions": [rule(READ, "a:people://ann", "deny")]}, URIS[:2]),
        ({"permissions": [rule("opencode_*", "a:docs://*", "deny")]}, URIS[2:]),
        ({"permissions": [rule("opencode_list_mcp_resources", "a", "deny")]}, []),
        ({"permissions": [rule("*", "*", "deny"), rule("read", "*", "allow")]}, []),
        ({"permissions": [rule("*", "*", "deny"), rule(READ, "a:*", "allow")]}, URIS),
        ({"permission": {"read": {"*": "allow", "*.env": "deny"}}}, [URIS[0], *URIS[2:]]),
        ({"agent": {"build": {"permission": {"read": {"mcp:a:*": "deny"}}}}}, []),
        ({"policies": [rule("tool.use", f"{READ}:a:people:*", "deny")]}, URIS[:2]),
    ],
)
async def test_a_resource_that_opencode_denies_is_neither_listed_nor_read(keys, served):
    written("a.py", RESOURCES)
    file = written("opencode.json", {"mcp": {"a": {"type": "local", "command": [sys.executable, "a.py"]}}, **keys})
    excluded = load(file).settings.servers["a"].exclude_resources
    config = written("toolbus.json", {"servers": {"a": {"python": "a.py:server", "exclude_resources": excluded}}})
    async with Bus.from_config(config) as bus:
        listed = await bus.resources()
        assert [uri for uri in URIS[:2] if uri in str(listed)] == [uri for uri in URIS[:2] if uri in served]
        for uri in URIS:
            with nullcontext() if uri in served else pytest.raises(McpError, match="Unknown resource"):
                await bus.read(uri)


@pytest.mark.parametrize("entry", [{}, "text", {"command": "a", "agrs": []}, {"url": "ws://a"}, {"type": "inMemory"}])
def test_an_entry_that_cannot_be_served_leaves_the_others(entry):
    config = load(written("a.json", {"mcpServers": {"bad": entry, "good": {"command": "run"}}}))
    assert list(config.settings.servers) == ["good"]
    assert config.notes[0].startswith("mcpServers.bad is skipped: ")


@pytest.mark.parametrize("content", [{}, {"context_servers": {}}, {"mcpServers": {}}, {"other": {"a": 1}}])
def test_a_file_without_servers_says_so(content):
    assert "names no servers" in load(written("a.json", content)).notes[0]


@pytest.mark.parametrize("name", [name for name, client in CLIENTS.items() if client.user_files])
def test_install_keeps_the_file_and_uninstall_undoes_it(name):
    path = file_of(CLIENTS[name])
    before = "// mine\n{}\n" if path.suffix == ".json" else "# mine\n"
    written(path, before)
    config = written("bus.yaml", "servers: {}")
    app(["install", name, "-c", str(config)])
    server = load(path).settings.servers["toolbus"]
    assert (server.command, *server.args) == (sys.executable, "-m", "toolbus", "serve", "--stdio", "-c", str(config))
    assert path.with_name(path.name + ".bak").read_text() == before

    app(["install", name, "--url", "https://docs.example", "--view", "data", "--header", "Authorization: Bearer k"])
    server = load(path).settings.servers["toolbus"]
    if name == "claude-desktop":
        assert server.args[-3:] == (f"{URL}/data", "--header", "Authorization: Bearer k")
    else:
        assert (server.url, server.headers) == (f"{URL}/data", {"Authorization": "Bearer k"})
    assert not path.stat().st_mode & 0o077

    app(["uninstall", name])
    assert not load(path).settings.servers
    assert "mine" in path.read_text()


@pytest.mark.parametrize("name, client", [("opencode.json", "opencode"), ("goose.yaml", "goose")])
def test_install_leaves_the_other_servers(name, client):
    path = written(name, CASES[name][0])
    before = load(path).settings.servers
    app(["install", client, "--url", URL, "--file", name])
    assert load(path).settings.servers.keys() == {*before, "toolbus"}
    app(["uninstall", client, "--file", name])
    assert load(path).settings.servers == before


def test_an_unknown_client_is_refused():
    with pytest.raises(UsageError, match="Did you mean 'cursor'"):
        app(["install", "curser"])


def test_a_new_token_comes_with_its_snippet_only_on_a_terminal():
    config = written("bus.yaml", "roles: {reader: {allow: ['*']}}\nhttp: {public_url: 'https://docs.example'}")
    command = [sys.executable, "-m", "toolbus", "token", "create", "--role", "reader", "-c", config]
    piped = subprocess.run([*command, "ann"], capture_output=True, text=True, check=True)
    assert len(piped.stdout.split()) == 1 and not piped.stderr

    ours, theirs = os.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        subprocess.run([*command, "lee"], stdout=terminal, stderr=terminal, check=True)
        shown = screen.read(4096).decode()
    entry = json.loads(shown[shown.index("{") : shown.rindex("}") + 1])["mcpServers"]["toolbus"]
    assert entry == {"type": "http", "url": URL, "headers": {"Authorization": f"Bearer {shown.split()[0]}"}}


def test_install_gives_a_client_a_view_over_stdio():
    config = written("bus.yaml", "views: {data: {mode: search}}")
    app(["install", "claude-desktop", "--view", "data", "-c", str(config)])
    server = load(file_of(CLIENTS["claude-desktop"])).settings.servers["toolbus"]
    assert server.args[2:6] == ("serve", "--stdio", "--view", "data")


@pytest.mark.parametrize("name", [name for name, client in CLIENTS.items() if client.user_files])
def test_an_installed_entry_uses_the_same_state_as_its_installer(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLBUS_HOME", str(tmp_path / "state"))
    app(["install", name, "-c", str(written("bus.yaml", "servers: {}"))])
    server = load(file_of(CLIENTS[name])).settings.servers["toolbus"]
    assert server.env == {"TOOLBUS_HOME": str(tmp_path / "state")}
