"""A real child in a real sandbox, under each backend. The only hosts are servers on loopback."""

import io
import json
import os
import socket
import sys
import sysconfig
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from pathlib import Path

import msgspec
import psutil
import pytest
import uv
from support import NODE, ROOT, toolbus, until

from toolbus import Bus, McpError
from toolbus.client.process_group import birth
from toolbus.config.loader import parse
from toolbus.protocol.endpoint import Caller
from toolbus.protocol.errors import UsageError
from toolbus.upstreams.sandbox.hosts import AllowedHosts

pytestmark = pytest.mark.anyio
each_backend = pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])

SERVER = Path(__file__).with_name("confined_server.py")
CODE = [SERVER, ROOT / "src", Path(msgspec.__file__).parents[1], sysconfig.get_path("purelib")]
NODE_SERVER = """#!/usr/bin/env node
require("readline").createInterface({input: process.stdin}).on("line", (line) => {
  const {id, method, params} = JSON.parse(line);
  const result = {
    initialize: {protocolVersion: "2025-06-18", capabilities: {tools: {}}, serverInfo: {name: "n", version: "1"}},
    "tools/list": {tools: [{name: "where", inputSchema: {type: "object"}}]},
    "tools/call": {content: [{type: "text", text: __filename}]},
  }[method];
  const reply = result ? {result} : {error: {code: -32601, message: "unknown"}};
  if (id !== undefined) console.log(JSON.stringify({jsonrpc: "2.0", id, ...reply}));
});
"""
PYTHON_SERVER = """
import json, sys

RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "p", "version": "1"}
    },
    "tools/list": {"tools": [{"name": "where", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": __file__}]},
}

def main():
    for request in map(json.loads, sys.stdin):
        result = RESULTS.get(request["method"])
        reply = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


@pytest.fixture
def site(tmp_path):
    """Serve the folder `site`, and return its host and port."""
    folder = tmp_path / "site"
    folder.mkdir()
    (folder / "index.html").write_text("page")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def npm_listing(tarball):
    version = {"name": "example", "version": "1.0.0", "bin": {"example": "main.js"}, "dist": {"tarball": tarball}}
    return {"name": "example", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}


def confined(read=(), env=None, **sandbox):
    sandbox["read"] = [str(path) for path in (*CODE, *read)]
    return {"servers": {"up": {"command": sys.executable, "args": [str(SERVER)], "env": env, "sandbox": sandbox}}}


async def attempt(bus, action, target):
    return (await bus.call("up:attempt", {"action": action, "target": str(target)})).text


@each_backend
async def test_a_server_gets_only_what_it_is_given(backend, tmp_path, site, monkeypatch):
    docs = tmp_path / "docs"
    out = tmp_path / "out"
    cache = out / "cache"
    state = out / "deep/state"
    for folder in (docs, cache, state, out / "reports"):
        folder.mkdir(parents=True)
        (folder / "file").write_text("text")
    (tmp_path / "private").write_text("text")
    (docs / "link").symlink_to(tmp_path / "private")
    monkeypatch.setenv("UV_CACHE_DIR", str(cache))
    config = confined(backend=backend, read=[docs], write=[str(out)], network=[site])
    with socket.create_server(("127.0.0.1", 0)) as other, socket.socket(socket.AF_UNIX) as unix:
        other_port = other.getsockname()[1]
        unix.bind(str(tmp_path / "socket"))
        unix.listen()
        async with Bus.from_config(config, state=state) as bus:
            assert await attempt(bus, "read", docs / "file") == "text"
            assert await attempt(bus, "write", out / "reports/new") == "done"
            assert await attempt(bus, "fetch", site) == "page"
            for path in (tmp_path / "private", docs / "link", state / "file", cache / "file"):
                assert "refused" in await attempt(bus, "read", path), path
            assert "refused" in await attempt(bus, "write", docs / "file")
            assert "403" in await attempt(bus, "fetch", f"127.0.0.1:{other_port}")
            assert "refused" in await attempt(bus, "connect", other_port)
            assert "refused" in await attempt(bus, "unix", tmp_path / "socket")
            await attempt(bus, "write", cache / "file")
    assert (cache / "file").read_text() == "text"
    assert (out / "reports/new").read_text() == "written"


@each_backend
async def test_a_user_has_their_own_folder_and_not_that_of_another(backend, tmp_path):
    config = confined(backend=backend, read=[tmp_path], env={"DATA": "${caller.dir}/file"})
    async with Bus.from_config(config, state=tmp_path / "state") as bus:
        bus.caller = Caller("first", ("client",))
        file = await attempt(bus, "variable", "DATA")
        assert await attempt(bus, "write", file) == "done"
        assert Path(file).read_text() == "written"
        bus.caller = Caller("second", ("client",))
        assert "refused" in await attempt(bus, "read", file)


@each_backend
async def test_npx_downloads_into_a_cache_of_its_own(backend, tmp_path, site):
    manifest = json.dumps({"name": "example", "version": "1.0.0", "bin": "main.js"})
    with tarfile.open(tmp_path / "site/example.tgz", "w:gz") as archive:
        for name, text in (("package.json", manifest), ("main.js", NODE_SERVER)):
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    (tmp_path / "site/example").write_text(json.dumps(npm_listing(f"http://{site}/example.tgz")))
    args = ["-y", f"--registry=http://{site}", "example"]
    env = {"PATH": f"{Path(NODE).parent}{os.pathsep}{os.defpath}"}  # This Node is conda's.
    config = {"servers": {"up": {"command": "npx", "args": args, "env": env, "sandbox": {"backend": backend}}}}
    async with Bus.from_config(config, state=tmp_path / "state") as bus:
        assert Path((await bus.call("up:where")).text).is_relative_to(tmp_path / "state")


@each_backend
async def test_uvx_downloads_into_a_cache_of_its_own(backend, tmp_path, site):
    with zipfile.ZipFile(tmp_path / "site/example-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("example.py", PYTHON_SERVER)
        wheel.writestr("example-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: example\nVersion: 1.0\n")
        wheel.writestr("example-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("example-1.0.dist-info/entry_points.txt", "[console_scripts]\nexample = example:main\n")
        wheel.writestr("example-1.0.dist-info/RECORD", "")
    (tmp_path / "site/example").mkdir()
    (tmp_path / "site/example/index.html").write_text('<a href="/example-1.0-py3-none-any.whl">example</a>')
    args = [f"--default-index=http://{site}", f"--python={Path(sys.executable).resolve()}", "example"]
    uvx = Path(uv.find_uv_bin()).with_name("uvx")
    config = {"servers": {"up": {"command": str(uvx), "args": args, "sandbox": {"backend": backend}}}}
    async with Bus.from_config(config, state=tmp_path / "state") as bus:
        assert Path((await bus.call("up:where")).text).is_relative_to(tmp_path / "state")


async def test_a_download_that_the_sandbox_refused_names_the_host(tmp_path, site):
    (tmp_path / "site/example").write_text(json.dumps(npm_listing(f"http://{site}/example.tgz")))
    other_name = site.replace("127.0.0.1", "localhost")  # The listing leads to an address that was not named.
    args = ["-y", f"--registry=http://{other_name}", "example"]
    config = {"servers": {"up": {"command": "npx", "args": args, "sandbox": True}}}
    async with Bus.from_config(config, state=tmp_path / "state") as bus:
        with pytest.raises(McpError, match=f"The sandbox refused {site}"):
            await bus.call("up:where")


@each_backend
@pytest.mark.parametrize("is_killed", [False, True], ids=["stopped", "killed"])
async def test_what_a_server_started_ends_with_it(backend, is_killed):
    async with Bus.from_config(confined(backend=backend)) as bus:
        assert await attempt(bus, "start", 120) == "done"
        [sleeper] = [each for each in psutil.Process().children(True) if each.cmdline() == ["/bin/sleep", "120"]]
        [outermost] = set(sleeper.parents()) & set(psutil.Process().children())
        processes = [outermost, *outermost.children(recursive=True)]
        if is_killed:
            outermost.kill()
    await until(lambda: not any(birth(each.pid) for each in processes))


def test_doctor_says_why_a_sandbox_cannot_be_enforced(tmp_path, monkeypatch):
    file = tmp_path / "toolbus.yaml"
    server = {"command": "/usr/bin/touch", "args": [str(tmp_path / "ran")], "sandbox": {"backend": "bubblewrap"}}
    file.write_text(json.dumps({"servers": {"up": server}}))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "bubblewrap: it is not installed" in toolbus("doctor", "-c", str(file)).stdout
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"url": "http://127.0.0.1:1", "sandbox": True}, "only a server with `command`"),
        ({"command": "a", "sandbox": {"network": ["https://example.com/"]}}, "is not a host"),
        ({"command": "a", "sandbox": {"write": ["."]}}, "holds the configuration"),
    ],
)
def test_a_sandbox_that_cannot_work_is_refused(entry, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        parse({"servers": {"up": entry}}, tmp_path)


@pytest.mark.parametrize("value", [True, {}, {"network": []}])
def test_a_sandbox_with_nothing_in_it_is_on(value, tmp_path):
    assert parse({"servers": {"up": {"command": "a", "sandbox": value}}}, tmp_path).settings.servers["up"].sandbox


@pytest.mark.parametrize(
    ("entries", "address", "is_allowed"),
    [
        (["api.example.com"], "8.8.8.8", True),
        (["api.example.com"], "10.0.0.2", True),
        (["*.example.com"], "10.0.0.2", False),
        (["api.example.com"], "10.0.0.1", False),
        (["api.example.com"], "127.0.0.1", False),
        (["api.example.com"], "0.0.0.0", False),
        (["api.example.com"], "169.254.0.1", False),
        (["api.example.com", "127.0.0.1"], "127.0.0.1", True),
        (["api.example.com", "127.0.0.1:8080"], "127.0.0.1", False),
    ],
)
def test_which_addresses_a_name_may_have(entries, address, is_allowed):
    hosts = AllowedHosts(entries, own_addresses=["10.0.0.1"])
    assert hosts.allows_address("api.example.com", 443, ip_address(address)) == is_allowed
