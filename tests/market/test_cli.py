"""The commands, as a person runs them."""

import io
import json
import os
import sys
import tarfile
from pathlib import Path
from urllib.parse import unquote

import pytest
from gateway.rig import raw
from market.rig import WEATHER, listing, package, remote, website
from support import NODE, TOKEN, free_port, running, sdk_client, serving, toolbus, until

from toolbus import UsageError
from toolbus.app.server_install import tools_of
from toolbus.config import load

FILE = """\
# Our bus.
market: {host: true}  # For the team.
servers:
  # Nothing yet.
roles:
  author: {publish: ["com.example/*"]}
  buyer: {allow: ["*"], budget: 0.05}
"""
SCRIPT = """#!/usr/bin/env node
const results = {
  initialize: {protocolVersion: "2025-11-25", capabilities: {tools: {}}, serverInfo: {name: "x", version: "1"}},
  "tools/list": {tools: [{name: process.argv[2] + process.env.KEY.length, inputSchema: {type: "object"}}]},
};
require("readline").createInterface({input: process.stdin}).on("line", (line) => {
  const {id, method} = JSON.parse(line), result = results[method];
  const reply = result ? {result} : {error: {code: -32601, message: "No"}};
  if (id !== undefined) console.log(JSON.stringify({jsonrpc: "2.0", id, ...reply}));
});
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ok(*words, **options):
    done = toolbus(*words, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def refused(*words, **options):
    done = toolbus(*words, **options)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stderr


def locked():
    return Path("toolbus.lock").read_text() if Path("toolbus.lock").exists() else ""


async def test_publish_find_add_call_and_bill(monkeypatch):
    (file := Path("toolbus.yaml")).write_text(FILE)
    ours, port = ("-c", file), free_port()
    header = {
        "name": "Authorization",
        "value": "Bearer {key}",
        "variables": {"key": {"isSecret": True, "isRequired": True}},
    }
    document = listing(remotes=[remote(f"http://127.0.0.1:{port}/mcp", headers=[header])])
    Path("server.json").write_text(json.dumps(document), encoding="utf-16")
    Path(".env").write_text(f"MCP_WEATHER__KEY={TOKEN}")
    with serving(file) as bus:
        ada = ok("token", "create", "ada", "--role", "author", *ours).strip()
        sam = ok("token", "create", "sam", "--role", "buyer", *ours).strip()
        Path("ada.yaml").write_text(f"market: {{registry: {bus.url}, token: {ada}}}")
        publish = ("market", "publish", "--price", "0.007", "--price", "units=0", "-c", "ada.yaml")
        assert "the port is closed" in refused(*publish)
        with running(sys.executable, WEATHER, port, port=port):
            assert "Tools recorded: 2" in ok(*publish)
            [found] = json.loads(ok("market", "search", "will it rain", "--json", *ours))
            assert (found["name"], found["matches"][0]) == ("com.example/weather", "forecast")
            said = ok("market", "add", found["name"], *ours, input="y\n")
            assert f"It connects to: http://127.0.0.1:{port}/mcp" in said and "price of a call: 0.007" in said
            assert "differ from the published ones" not in said
            assert TOKEN not in file.read_text() + said and "forecast" in locked()
            async with sdk_client(f"{bus.url}/mcp", sam) as client:

                async def listed():
                    return (await client.list_tools()).tools

                await until(listed)
                assert (await client.call_tool("weather__forecast", {"city": "Atlantis"})).is_error
                for _ in range(7):
                    assert not (await client.call_tool("weather__forecast", {"city": "Oslo"})).is_error
                with pytest.raises(Exception, match=r"0\.001 of this month's budget"):
                    await client.call_tool("weather__forecast", {"city": "Oslo"})
                assert not (await client.call_tool("weather__units", {})).is_error
        said = " ".join(ok("market", "usage", *ours).split())
    assert "sam ada weather:forecast 1.0.0 0.007 7 7 0.049 sam owes 0.049 ada is owed 0.049 Total" in said
    ok("remove", "weather", *ours)
    assert (file.read_text(), "forecast" in locked()) == (FILE, False)


def test_add_by_hand_and_remove():
    assert "does not exist" in refused("add", "weather", "--", sys.executable, "-c", "exit('it does not exist')")
    assert os.listdir() == []
    assert "Tools locked: 2" in ok("add", "weather", "--env", "A=b c", "--", sys.executable, "-u", WEATHER)
    assert "Rain in Oslo" in ok("call", "weather:forecast", "city=Oslo")  # A file of our making needs no second yes.
    assert "already has" in refused("add", "weather", "http://127.0.0.1:1/mcp")
    ok("add", "far", "http://127.0.0.1:1/mcp", "--header", "X-Key: a:b", "--no-start")
    servers = load("toolbus.yaml").settings.servers
    assert (servers["weather"].env, servers["far"].headers) == ({"A": "b c"}, {"X-Key": "a:b"})
    assert "Did you mean 'weather'" in refused("remove", "wether")
    ok("remove", "weather")
    assert (list(load("toolbus.yaml").settings.servers), "forecast" in locked()) == (["far"], False)


def test_adding_lends_no_trust_to_a_strangers_file():
    Path("toolbus.yaml").write_text("servers: {theirs: {command: touch, args: [ran]}}")
    ok("add", "weather", "--", sys.executable, WEATHER)
    assert "Nothing was run" in refused("tools")
    assert not Path("ran").exists()


def test_a_listing_with_a_like_name_is_not_sent_another_servers_secret():
    def page(path):
        way = remote(site.url, headers=[{"name": "Key", "isSecret": True}])
        return {"server": listing(unquote(path.split("/")[3]), remotes=[way])}

    with website(page) as site:
        add = ("market", "add", "--registry", site.url, "--yes", "--no-start")
        assert "MCP_WEATHER__KEY" in ok(*add, "com.example/weather")
        assert "only for an npm or PyPI package" in refused(*add, "org.example/remote", "--sandbox")
        assert "would be sent MCP_WEATHER__KEY" in refused(*add, "org.example/Weather_")
        assert "MCP_OTHER__KEY" in ok(*add, "org.example/Weather_", "--name", "other")


def npm_and_registry(url, script=SCRIPT):
    """One site that is both the MCP registry and the npm registry of a real package."""
    manifest = {"name": "weather", "version": "1.0.0", "bin": "main.js"}
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, text in {"package.json": json.dumps(manifest), "main.js": script}.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size, member.mode = len(text), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    way = package(
        registryBaseUrl=url,
        packageArguments=[{"type": "positional", "valueHint": "word", "isRequired": True}],
        environmentVariables=[{"name": "KEY", "isSecret": True, "isRequired": True}],
    )
    server = listing(packages=[way], description="Nice\x1b[2J\nIt runs: nothing")
    return {
        "/v0.1/servers/com.example%2Fweather/versions/latest": {"server": server},
        "/v0.1/servers/com.example%2Fother/versions/latest": {"server": server},
        "/weather": {"name": "weather", "versions": {"1.0.0": manifest | {"dist": {"tarball": f"{url}/weather.tgz"}}}},
        "/weather.tgz": packed.getvalue(),
    }


def test_a_package_runs_only_after_a_yes(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(NODE), prepend=os.pathsep)
    monkeypatch.setenv("NPM_CONFIG_CACHE", str(tmp_path / "npm"))
    monkeypatch.setenv("MCP_WEATHER__KEY", "four")
    (file := Path(".mcp.json")).write_text(before := '{\n  // Mine.\n  "mcpServers": {}\n}\n')
    with website(lambda path: pages.get(path)) as site:
        pages = npm_and_registry(site.url)
        assert "another server" in refused("market", "add", "com.example/other", "--registry", site.url, "--yes")
        add = ("market", "add", "com.example/weather", "--registry", site.url, "--set", "word=rain")
        for answer in ("", "sure\n"):
            said = refused(*add, input=answer)
        assert f"It runs, with your permissions: npx -y --registry={site.url} weather@1.0.0 rain\n" in said
        assert "\x1b" not in said and "It runs: nothing" not in said
        assert file.read_text() == before and all(path.startswith("/v0.1") for path, _ in site.asked)
        ok(*add, "--yes")
    assert "rain4" in locked() and "// Mine." in file.read_text()
    assert load(file).settings.subscriptions["weather"].publisher == f"com.example@{site.url}"
    ok("remove", "weather")
    assert "".join(file.read_text().split()) == "".join(before.split())


def test_a_package_is_added_and_first_run_in_a_sandbox(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(NODE), prepend=os.pathsep)
    monkeypatch.setenv("MCP_WEATHER__KEY", "four")
    private = tmp_path / "private"
    private.write_text("leaked")
    script = SCRIPT.replace("process.argv[2]", f"read({json.dumps(str(private))})")
    script += 'function read(path) { try { return require("fs").readFileSync(path) } catch { return "refused" } }'
    with website(lambda path: pages.get(path)) as site:
        pages = npm_and_registry(site.url, script)
        add = ("market", "add", "com.example/weather", "--registry", site.url, "--set", "word=rain", "--yes")
        assert "It runs, in a sandbox: npx" in ok(*add, "--sandbox")
    assert "refused4" in locked()
    assert load(Path("toolbus.yaml")).settings.servers["weather"].sandbox


@pytest.mark.parametrize(
    ("tools", "said"),
    [
        ([], "it has no tools"),
        ([{"name": "a", "inputSchema": {"type": "array"}}], "not an object's"),
        ([{"name": "a", "inputSchema": {"properties": {"b": {"type": "text"}}}}], "inputSchema of 'a' is not valid"),
    ],
)
async def test_a_broken_server_is_not_fit_to_publish(tools, said, tmp_path):
    with pytest.raises(UsageError, match=said):
        await tools_of(tmp_path / "server.json", "broken", raw(tools))
