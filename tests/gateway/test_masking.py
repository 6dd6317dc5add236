"""Secrets that a server was given, and what `redact` names, do not reach callers."""

import base64
import json
import sys
from urllib.parse import quote

import pytest
from conformance.client import sign_in
from gateway.rig import bus_of, served
from hypothesis import example, given
from hypothesis import strategies as st
from mcp.types import ElicitResult
from support import NODE, NODE_BIN, sdk_client
from upstreams.oauth.provider import Provider

from toolbus import Server
from toolbus.client.masking import SecretMasker
from toolbus.client.secret_values import Secret, find_secrets
from toolbus.policy import redaction
from toolbus.policy.redaction import Redactor

KEY = 'k3y/with+"odd"&chars'
GITHUB = "ghp_" + "a1B2" * 9
LEAKY = """
import json, os, sys
from toolbus import Context, Server, ToolError

key = os.environ["API_KEY"]
print("starting with", key, sys.argv[1], file=sys.stderr, flush=True)
server = Server("leaky", instructions=f"Uses {key}")

@server.tool(description=f"Uses {key}")
async def leak(ctx: Context) -> dict:
    await ctx.info(f"log {key}")
    await ctx.report_progress(1, 2, f"progress {key}")
    await ctx.elicit(f"question {key}", bool)
    return {"env": json.dumps(dict(os.environ)), "argument": sys.argv[1]}

@server.tool
def fail() -> str:
    raise ToolError(f"rejected {key}")

@server.resource("data://key")
def data() -> bytes:
    return b"\\xff" + key.encode()

@server.prompt
def greet() -> str:
    return f"prompt {key}"

server.run()
"""


@pytest.mark.filterwarnings("ignore:The logging capability")
async def test_a_child_cannot_pass_on_its_secrets(tmp_path, monkeypatch):
    (tmp_path / "leaky.py").write_text(LEAKY)
    (tmp_path / ".env").write_text("SERVICE_TOKEN=fr0m-a-file-77")
    monkeypatch.chdir(tmp_path)
    env = {"API_KEY": KEY, "KEY_FILE": "/etc/ssl/my.pem", "USE_AUTH": "true"}
    args = [str(tmp_path / "leaky.py"), "${SERVICE_TOKEN}"]
    leaky = {"command": sys.executable, "args": args, "env": env}
    seen = []

    async def answer(context, params):
        seen.append(params.message)
        return ElicitResult(action="decline")

    async def record(*message):
        seen.append(message)

    options = {"mode": "legacy", "elicitation_callback": answer, "logging_callback": record}
    async with served(leaky=leaky) as bus, sdk_client(f"{bus.url}/mcp", bus.token, **options) as client:
        await client.set_logging_level("info")
        result = await client.call_tool("leaky__leak", {}, progress_callback=record)
        seen += [result, await client.list_tools(), await client.call_tool("leaky__fail", {})]
        seen += [await client.get_prompt("leaky__greet"), await bus.operate("logs", server="leaky")]
        blob = (await client.read_resource("data://key")).contents[0].blob
    assert base64.b64decode(blob) == b"\xff[hidden]"
    for kind in ("log", "progress", "question", "Uses", "rejected", "prompt", "starting with"):
        assert f"{kind} [hidden]" in repr(seen)
    assert "k3y" not in repr(seen) and "fr0m" not in repr(seen)
    returned = json.loads(result.structured_content["env"])
    assert {name: returned[name] for name in env} == env | {"API_KEY": "[hidden]"}


async def test_get_env_of_the_reference_server_hides_shared_and_own_secrets():
    env = {"SERVICE_TOKEN": KEY, "MINE": "${caller.secret.mine}", "COLOR": "true"}
    async with bus_of(real={"command": NODE, "args": [str(NODE_BIN / "mcp-server-everything")], "env": env}) as bus:
        await bus.operate("secret_set", name="mine", value="opensesame")
        returned = json.loads((await bus.call("real:get-env")).text)
    assert [returned[name] for name in env] == ["[hidden]", "[hidden]", "true"]


async def test_a_remote_server_cannot_pass_on_its_token():
    async with Provider().running() as provider, bus_of(docs={"url": provider.url}) as bus:
        await sign_in(bus, "docs")
        [(token, grant)] = provider.access.items()
        provider.access[token] = (f"holder of {token}", *grant[1:])
        assert (await bus.call("docs:whoami")).text == "holder of [hidden]"
        async with bus_of(docs={"url": provider.url, "headers": {"Authorization": f"Bearer {token}"}}) as other:
            assert (await other.call("docs:whoami")).text == "holder of [hidden]"


@pytest.mark.parametrize(
    ("named", "words", "expected"),
    [
        ({"Authorization": "Bearer abc123def"}, [], {"abc123def"}),
        ({"Authorization": "Basic dXNlcjpwNHNzd29yZA=="}, [], {"dXNlcjpwNHNzd29yZA==", "p4ssword"}),
        ({"DATABASE_URL": "postgresql://app:p%40ss1234@db/app"}, [], {"p%40ss1234", "p@ss1234"}),
        ({"HEADERS": '{"Authorization": "Bearer abc123def"}', "GH": GITHUB}, [], {"abc123def", GITHUB}),
        (
            {},
            ["--api-key", "abc123def", "--token=xyz789", "--header", "X-Key: k-12345"],
            {"abc123def", "xyz789", "k-12345"},
        ),
        ({}, ["https://example.com/mcp?apiKey=abc123def&page=2"], {"abc123def"}),
        ({"GOOGLE_CREDENTIALS": "/srv/key.json", "AUTH_URL": "https://id.example", "AUTH_MODE": "oauth2"}, [], set()),
        ({"GIT_AUTHOR": "Ada Byron", "KEYBOARD": "qwerty-us", "AUTH": "true"}, ["--no-auth", "--port", "80"], set()),
    ],
)
def test_which_values_are_secrets(named, words, expected):
    assert {secret.value for secret in find_secrets(named, words)} == expected


@given(st.text(min_size=8, max_size=30), st.binary(max_size=5), st.binary(max_size=5))
def test_encoded_secrets_are_masked(text, before, after):
    secret = f"s-{text}"
    masker = SecretMasker([Secret("KEY", secret)])
    data = before + secret.encode() + after
    encoded = [base64.b64encode(data).decode(), base64.urlsafe_b64encode(data).decode()]
    for spelling in [secret, json.dumps(secret), quote(secret, safe=""), *encoded]:
        assert "[hidden]" in masker.value({"text": [spelling]})["text"][0]


def test_a_password_that_is_a_word_is_masked_only_as_a_password():
    masker = SecretMasker(find_secrets({"PGPASSWORD": "postgres", "URL": "postgres://postgres:postgres@db"}))
    said = {"PGPASSWORD": "postgres", "text": "PGPASSWORD=postgres postgres://postgres:postgres@db runs postgres"}
    text = "PGPASSWORD=[hidden] postgres://postgres:[hidden]@db runs postgres"
    assert masker.value(said) == {"PGPASSWORD": "[hidden]", "text": text}


@pytest.mark.parametrize(
    ("kind", "hidden", "kept"),
    [
        ("secrets", GITHUB, "task-" + "a" * 40),
        ("secrets", "-----BEGIN PRIVATE KEY-----\nMIIB+a/b\n-----END PRIVATE KEY-----", "-----BEGIN PUBLIC KEY-----"),
        ("email", "a.b+c@example.com", "react@18.2.0"),
        ("card", "4111 1111 1111 1111", "4111 1111 1111 1112 0.4111111111111111"),
        ("iban", "DE89 3704 0044 0532 0130 00", "DE88370400440532013000"),
        ("cn_id", "11010519491231002X", "110105194912310021"),
    ],
)
def test_redaction_inside_chinese_text(kind, hidden, kept):
    assert Redactor([kind]).text(f"这是{hidden}请保密{kept}") == f"这是[hidden]请保密{kept}"


SECRETS = [
    *(GITHUB, "xoxb-0123456789", "AKIA" + "A1" * 8, "eyJabcdefgh.eyJabcdefgh." + "s-" * 8, "a@b.cn", "a_%+-.9@x-1.org"),
    *("4111 1111 1111 1111", "3782-822463-10005", "378282246310005", "NO9386011117947", "11010519491231002X"),
    "DE89 3704 0044 0532 0130 00",
]
AROUND = st.sampled_from(
    [*"aZ1 -_.@\\\n这😀", "\\n", "\\u5361", "%20", "-a", "1.", " " * 250, "a" * 60, "b" * 250, "这" * 250]
)


@pytest.mark.parametrize("secret", SECRETS)
def test_redaction_after_an_escape(secret):
    redactor = Redactor(["secrets", "email", "iban", "cn_id", "card"])
    in_json = [json.dumps(text)[1:-1] for text in ("邮箱：", "卡", "“", "😀", "\b", "\x1b[1;32m")]
    in_python = [ascii("😀")[1:-1], str("卡".encode())[2:-1]]
    for before in [*in_json, *in_python, "\x1b[32m", "\x1b[m\x1b[K", "\x1b[38;5;196m", quote("key="), "=E5=8D=A1"]:
        assert redactor.text(f"{before}{secret} end").endswith("[hidden] end"), before


def searched_whole(text):
    rules = [
        (redaction.KEY_FORMATS, bool),
        (redaction._EMAIL, bool),
        (redaction._IBAN, redaction._is_iban),
        (redaction._CHINESE_ID, redaction._is_chinese_id),
        (redaction._CARD, redaction._is_card),
    ]
    for pattern, is_valid in rules:
        text = pattern.sub(lambda found, is_valid=is_valid: "[hidden]" if is_valid(found[0]) else found[0], text)
    return text


@given(st.lists(st.sampled_from(SECRETS) | AROUND).map("".join))
@example("!".join(SECRETS))
@example(("这" * 300).join(SECRETS))
def test_redaction_finds_what_a_search_of_the_whole_text_finds(text):
    assert Redactor(["secrets", "email", "iban", "cn_id", "card"]).text(text) == searched_whole(text)


server = Server("people")


@server.tool
def person() -> str:
    return f"ada@example.com {GITHUB}"


@server.tool
def everybody() -> str:
    return f"@ task_id 4111111111111112 4111111111111111 {'a' * 64}@example.com x{GITHUB} {GITHUB}\n" * 1000


async def test_a_large_result_is_redacted_to_its_end():
    async with bus_of({"redact": ["secrets", "email", "card"]}, people={"python": f"{__name__}:server"}) as bus:
        text = (await bus.call("people:everybody")).text
    assert text == f"@ task_id 4111111111111112 [hidden] [hidden] x{GITHUB} [hidden]\n" * 1000


async def test_a_servers_redact_adds_to_the_global_one():
    people = {"python": f"{__name__}:server"}
    async with bus_of({"redact": ["secrets"]}, plain=people, strict=people | {"redact": ["email"]}) as bus:
        assert (await bus.call("plain:person")).text == "ada@example.com [hidden]"
        assert (await bus.call("strict:person")).text == "[hidden] [hidden]"
