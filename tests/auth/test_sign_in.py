"""Sign-in to a real `toolbus serve`, by the official SDK's OAuth client, headless Chromium and a real Gitea."""

import asyncio
import base64
import contextlib
import hashlib
import json
import shutil
from urllib.parse import parse_qsl, urlsplit

import httpx2
import pytest
from aiohttp import web
from console.conftest import FLAGS, Node
from mcp import Client
from mcp.client.auth import OAuthClientProvider
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata
from playwright.async_api import async_playwright, expect
from support import NODE, NODE_BIN, PATIENCE, TOKEN, free_port, listening, serving, toolbus, until

pytestmark = pytest.mark.anyio
SERVER = """
from toolbus import Server
server = Server("me")

@server.tool
def hello() -> str:
    return "hello"
"""
VERIFIER = "v" * 43
CHALLENGE = base64.urlsafe_b64encode(hashlib.sha256(VERIFIER.encode()).digest()).decode().rstrip("=")
REDIRECT = "http://127.0.0.1/callback"  # No test that uses it follows a redirect.


@contextlib.contextmanager
def gateway(folder, **keys):
    (folder / "me.py").write_text(SERVER)
    settings = {"servers": {"me": {"python": "me.py:server"}}, "roles": {"engineer": {"allow": ["me:*"]}}} | keys
    config = folder / "toolbus.yaml"
    config.write_text(json.dumps(settings))
    with open(folder / "log", "a") as log, serving(config, env={"TOOLBUS_HOME": str(folder)}, stderr=log) as process:
        yield Node(process.url, config, folder)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with gateway(tmp_path_factory.mktemp("sign-in")) as node:
        yield node


@pytest.fixture(scope="module")
async def browser():
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
async def page(browser):
    async with await browser.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        yield await context.new_page()


@pytest.fixture
async def http():
    async with httpx2.AsyncClient(timeout=PATIENCE) as client:
        yield client


class Storage:
    tokens = None
    client = None

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.client

    async def set_client_info(self, client):
        self.client = client


@contextlib.asynccontextmanager
async def oauth_client(browse):
    """The SDK's OAuth client, which gives each authorization address to `browse`."""
    answers = asyncio.Queue()

    async def callback(request):
        answers.put_nowait(AuthorizationCodeResult(**request.query))
        return web.Response(text="Signed in.")

    app = web.Application()
    app.router.add_get("/callback", callback)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    port = free_port()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    metadata = OAuthClientMetadata(client_name="<i>Editor</i>", redirect_uris=[f"http://127.0.0.1:{port}/callback"])
    try:
        yield lambda node: OAuthClientProvider(f"{node.url}/mcp", metadata, Storage(), browse, answers.get)
    finally:
        await runner.cleanup()


async def say_hello(node, auth):
    async with (
        httpx2.AsyncClient(auth=auth, timeout=PATIENCE) as http,
        Client(streamable_http_client(f"{node.url}/mcp", http_client=http)) as client,
    ):
        [tool] = (await client.list_tools()).tools
        return (await client.call_tool(tool.name)).content[0].text


async def ping(node, token):
    return (await node.post("mcp", token, jsonrpc="2.0", id=1, method="ping")).status_code


async def works_refreshes_and_is_revoked(node, auth, name, http):
    assert await say_hello(node, auth) == "hello"
    first = auth.context.current_tokens
    auth.context.token_expiry_time = 1
    assert await say_hello(node, auth) == "hello"
    second = auth.context.current_tokens
    assert second.refresh_token != first.refresh_token
    assert (await node.post("api/whoami", second.access_token)).status_code == 401
    assert (await node.post("console/session", token=second.access_token)).status_code == 401

    await node.operate("token_revoke", name=name)
    assert await ping(node, second.access_token) == 401
    client = auth.context.client_info.model_dump(include={"client_id", "client_secret"}, exclude_none=True)
    assert (await refresh(http, node, client, second.refresh_token)).json()["error"] == "invalid_grant"


async def uses_the_console_until_revoked(node, page, name, http):
    """The browser is already signed in at the provider."""
    assert (await http.get(f"{node.url}/oauth/console", headers={"Sec-Fetch-Site": "cross-site"})).status_code == 403
    others = []

    async def try_from_another_tab(route):
        code = route.request.post_data_json["code"]
        others.append((await node.post("console/session", code=code, verifier=VERIFIER)).status_code)
        await route.continue_()

    await page.route("**/console/session", try_from_another_tab)
    await page.goto(f"{node.url}/#/account")
    await page.get_by_role("button", name="Sign in at 127.0.0.1").click()
    await expect(page.locator("main")).to_contain_text(f"{name} · tester", timeout=PATIENCE * 1000)
    assert (others, page.url) == ([401], f"{node.url}/#/account")
    session = await page.evaluate("sessionStorage.getItem('toolbus /')")
    assert (await node.operate("secret_set", session, name="key", value="mine"))["caller"] == name
    assert (await node.post("api/tokens", session)).status_code == 403
    assert await ping(node, session) == 401
    await node.operate("token_revoke", name=name)
    assert (await node.post("api/whoami", session)).status_code == 401


async def test_a_user_signs_in_with_their_token(node, page, http):
    token = await node.token("ada", "engineer")
    visits = []

    async def browse(url):
        visits.append(url)
        await page.goto(url)
        await expect(page.get_by_text("<i>Editor</i>")).to_be_visible()
        await page.get_by_label("Your toolbus token").fill("wrong")
        await page.get_by_role("button", name="Allow").click()
        await expect(page.get_by_role("alert")).to_contain_text("wrong, expired or revoked")
        await page.get_by_label("Your toolbus token").fill(token)
        await page.get_by_role("button", name="Allow").click()

    async with oauth_client(browse) as auth_for:
        await works_refreshes_and_is_revoked(node, auth_for(node), "ada", http)
    assert len(visits) == 1


async def test_a_user_signs_in_at_gitea_once_a_group_gives_them_a_role(gitea, tmp_path, page, http):
    user = {"username": "grace", "password": gitea.password, "email": "grace@example.com"}
    gitea.api("POST", "/admin/users", user | {"must_change_password": False})
    application = {"name": "toolbus", "confidential_client": True}
    made = gitea.api("POST", "/user/applications/oauth2", application | {"redirect_uris": [REDIRECT]})
    sign_in = {"issuer": gitea.url, "client_id": made["client_id"], "client_secret": made["client_secret"]}
    sign_in |= {"name_claim": "preferred_username", "roles": {"developers": "engineer"}}

    async def browse(url):
        await page.goto(url)
        await page.get_by_role("button", name="Allow").click()
        await page.locator("#user_name").fill("grace")
        await page.locator("#password").fill(gitea.password)
        await page.locator("#password").press("Enter")
        await page.locator("#authorize-app").click()
        await expect(page.get_by_role("alert")).to_contain_text("give you no role", timeout=PATIENCE * 1000)
        gitea.api("POST", "/admin/users/grace/orgs", {"username": "developers"})
        await page.goto(url)
        await page.get_by_role("button", name="Allow").click()

    with gateway(tmp_path, sign_in=sign_in) as node:
        application["redirect_uris"] = [f"{node.url}/oauth/callback"]
        changed = gitea.api("PATCH", f"/user/applications/oauth2/{made['id']}", application)
        sign_in["client_secret"] = changed["client_secret"]  # Gitea makes a new one at each change.
        sign_in["roles"] = {"developers": "tester"}
        settings = json.loads(node.config.read_text()) | {"sign_in": sign_in, "roles": {"tester": {"allow": ["me:*"]}}}
        node.config.write_text(json.dumps(settings))

        async def is_reloaded():
            return (await node.post("api/visible", roles=["tester"])).status_code == 200

        await until(is_reloaded)
        async with oauth_client(browse) as auth_for:
            await works_refreshes_and_is_revoked(node, auth_for(node), "oidc:grace", http)
        await uses_the_console_until_revoked(node, page, "oidc:grace", http)
    assert "groups give no role" in (tmp_path / "log").read_text()


async def register(http, node, uri=REDIRECT):
    registration = {"redirect_uris": [uri], "token_endpoint_auth_method": "none"}
    return await http.post(f"{node.url}/oauth/register", json=registration)


async def authorize(http, node, client_id, **more):
    query = {"client_id": client_id, "response_type": "code", "code_challenge": CHALLENGE, "redirect_uri": REDIRECT}
    return await http.get(f"{node.url}/oauth/authorize", params=query | more)


async def consent(http, started, decision="allow", origin=None):
    url = started.headers["location"]
    headers = {"Origin": origin or url.partition("/oauth")[0]}
    return await http.post(url, data={"decision": decision, "token": TOKEN}, headers=headers)


def answer_in(reply):
    return dict(parse_qsl(urlsplit(reply.headers["location"]).query))


async def new_code(http, node):
    client = {"client_id": (await register(http, node)).json()["client_id"]}
    code = answer_in(await consent(http, await authorize(http, node, client["client_id"])))["code"]
    form = {"grant_type": "authorization_code", "code": code, "code_verifier": VERIFIER, "redirect_uri": REDIRECT}
    return client, form | client


async def refresh(http, node, client, token):
    form = {"grant_type": "refresh_token", "refresh_token": token, "scope": "anything"}
    return await http.post(f"{node.url}/token", data=form | client)  # Where a restarted SDK client sends it.


async def test_a_restore_does_not_bring_back_a_sign_in_or_a_session_that_has_ended(tmp_path, http, monkeypatch):
    monkeypatch.setenv("TOOLBUS_HOME", str(tmp_path))
    backup = tmp_path / "backup"
    with gateway(tmp_path) as node:
        forms = [(await new_code(http, node))[1] for _ in range(2)]
        tokens = [(await http.post(f"{node.url}/oauth/token", data=form)).json()["access_token"] for form in forms]
        sessions = [(await node.post("console/session", token=TOKEN)).json()["session"] for _ in range(2)]
        assert toolbus("backup", backup, "-c", node.config).returncode == 0
        await http.post(f"{node.url}/oauth/token", data=forms[0])  # A reused code ends its sign-in.
        await node.post("console/session", end=sessions[0])
    assert toolbus("restore", backup, "-c", node.config).returncode == 0
    with gateway(tmp_path) as node:
        assert [await ping(node, token) for token in tokens] == [401, 200]
        assert [(await node.post("api/whoami", session)).status_code for session in sessions] == [401, 200]


async def test_a_code_needs_its_verifier_and_its_client_and_works_once(node, http):
    _, form = await new_code(http, node)
    other, _ = await new_code(http, node)
    url = f"{node.url}/oauth/token"
    for wrong in ({"code_verifier": "w" * 43}, other, {"code": "é"}):
        assert (await http.post(url, data=form | wrong)).json()["error"] == "invalid_grant"
    token = (await http.post(url, data=form)).json()["access_token"]
    assert await ping(node, token) == 200
    assert await ping(node, token.replace(".", ".9", 1)) == 401
    assert (await node.post("api/tokens", token)).status_code == 401  # Although the owner signed in.
    assert (await http.post(url, data=form)).json()["error"] == "invalid_grant"
    assert await ping(node, token) == 401


async def test_a_refresh_can_be_repeated_but_an_older_token_ends_the_sign_in(node, http):
    client, form = await new_code(http, node)
    first = (await http.post(f"{node.url}/oauth/token", data=form)).json()["refresh_token"]
    replies = await asyncio.gather(*(refresh(http, node, client, first) for _ in range(3)))
    [second] = {reply.json()["refresh_token"] for reply in replies}
    third = (await refresh(http, node, client, second)).json()
    assert (await refresh(http, node, client, first)).status_code == 400
    assert (await refresh(http, node, client, third["refresh_token"])).status_code == 400
    assert await ping(node, third["access_token"]) == 401


async def test_any_node_continues_a_sign_in_and_sees_its_revocation(tmp_path_factory, database, http):
    with (
        gateway(tmp_path_factory.mktemp("one"), cluster={"database": database}) as one,
        gateway(tmp_path_factory.mktemp("two"), cluster={"database": database}) as two,
    ):
        client, form = await new_code(http, one)
        token = (await http.post(f"{two.url}/oauth/token", data=form)).json()["access_token"]
        assert await ping(one, token) == 200
        assert (await http.post(f"{two.url}/oauth/revoke", data=client | {"token": token})).status_code == 200

        async def is_refused():
            return await ping(one, token) == 401

        await until(is_refused)


async def test_codes_go_only_where_the_client_registered_and_the_user_agreed(node, http):
    for uri in ("javascript:alert(1)", "http://app.example/callback", "https://app.example/#x"):
        assert (await register(http, node, uri)).json()["error"] == "invalid_redirect_uri"
    assert (await register(http, node, "cursor://editor/callback")).status_code == 201
    client_id = (await register(http, node)).json()["client_id"]
    assert (await authorize(http, node, client_id, redirect_uri="http://127.0.0.1:5/callback")).status_code == 302
    for wrong in (
        {"redirect_uri": "http://127.0.0.1/other"},
        {"resource": "https://other.example/mcp"},
        {"code_challenge_method": "plain"},
    ):
        assert (await authorize(http, node, client_id, **wrong)).status_code == 400
    assert (await authorize(http, node, "unknown")).status_code == 400
    started = await authorize(http, node, client_id, state="s")
    assert (await consent(http, started, origin="https://other.example")).status_code == 403
    assert answer_in(await consent(http, started, "deny")) == {"error": "access_denied", "state": "s", "iss": node.url}


async def test_metadata_names_the_address_that_was_used(node, http):
    url = node.url.replace("127.0.0.1", "localhost")
    challenge = (await http.get(f"{url}/sse")).headers["www-authenticate"]
    found = (await http.get(challenge.split('"')[1])).json()
    assert found["resource"] == f"{url}/sse"
    assert found["authorization_servers"] == [url]


async def test_metadata_names_the_public_address_and_sign_in_can_be_turned_off(tmp_path, http):
    public = "https://tools.example.com/bus"
    with gateway(tmp_path, http={"public_url": public, "prefix": "/bus"}) as node:
        challenge = (await http.get(f"{node.url}/bus/mcp")).headers["www-authenticate"]
        path = "/.well-known/oauth-protected-resource/bus/mcp"
        assert challenge == f'Bearer resource_metadata="https://tools.example.com{path}"'
        assert (await http.get(node.url + path)).json()["resource"] == f"{public}/mcp"
        assert (await http.get(f"{node.url}/.well-known/oauth-authorization-server/bus")).json()["issuer"] == public
        assert (await http.post(f"{node.url}/bus/oauth/register", json={})).status_code == 400
        node.config.write_text(json.dumps(json.loads(node.config.read_text()) | {"sign_in": False}))

        async def is_off():
            return (await http.post(f"{node.url}/bus/oauth/register", json={})).status_code == 404

        await until(is_off)


async def test_requests_are_limited_in_size_and_for_each_sender(node, http):
    url = f"{node.url}/oauth/register"
    large = await http.post(url, content=b" " * 20_000)
    assert large.status_code == 413
    assert "16 KiB" in large.text
    statuses = [(await http.post(url, headers={"X-Forwarded-For": "192.0.2.1"})).status_code for _ in range(601)]
    assert statuses == [400] * 600 + [429]
    assert (await register(http, node)).status_code == 201


async def test_a_metadata_document_is_not_fetched_from_a_private_address(node, http):
    connections = []
    async with await asyncio.start_server(lambda _, writer: connections.append(writer), "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        for host in ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]"):
            refused = await authorize(http, node, f"https://{host}:{port}/client.json")
            assert "could not be fetched from a public address" in refused.text
    assert connections == []


async def test_the_conformance_suites_authorization_scenarios_pass(node, http, tmp_path):
    client_id = (await register(http, node)).json()["client_id"]
    port = free_port()
    words = ["--url", node.url, "--client-id", client_id, "--port", str(port), "-o", tmp_path]
    suite = await asyncio.create_subprocess_exec(
        NODE, NODE_BIN / "conformance", "authorization", *words, stdout=asyncio.subprocess.PIPE
    )
    try:
        async with asyncio.timeout(PATIENCE):
            async for line in suite.stdout:
                if line.startswith(f"{node.url}/oauth/authorize".encode()):
                    agreed = await consent(http, await http.get(line.decode().strip()))
                    await until(lambda: listening(port))  # The suite prints the address before it listens.
                    await http.get(agreed.headers["location"], headers={"Connection": "close"})
            assert await suite.wait() == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            suite.kill()
    checks = [check for report in tmp_path.rglob("checks.json") for check in json.loads(report.read_bytes())]
    assert [check["status"] for check in checks] == ["SUCCESS"] * 3
