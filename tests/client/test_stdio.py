"""Children that start slowly, print what they should not, or ask at the wrong time."""

import asyncio
import json
import sys
from pathlib import Path

import pytest
from gateway.rig import bus_of, modern, served, status_of, web
from hypothesis import given
from hypothesis import strategies as st

from toolbus._util import runtime
from toolbus.client.stderr_causes import advice, causes
from toolbus.client.stdout_parsing import split_flood, split_line
from toolbus.protocol.errors import McpError


def unruly(at_start="", before_a_reply="", **keys):
    script = str(Path(__file__).with_name("unruly.py"))
    return {"command": sys.executable, "args": ["-S", script, f"import os, time\n{at_start}", before_a_reply], **keys}


def for_a_while(step):
    return f"end = time.time() + 1.5\nwhile time.time() < end: {step}"


def test_a_child_may_open_its_stderr_by_name():
    script = str(Path(__file__).with_name("unruly.py"))
    wrapper = 'set -e; echo starting > /dev/stderr; exec "$@"'

    async def call():
        async with bus_of(up={"command": "sh", "args": ["-c", wrapper, "sh", sys.executable, script, "", ""]}) as bus:
            return await bus.call("up:tool")

    assert runtime.run(call()).text == "right"  # On the event loop that `serve` uses.


PIPE_SIZE = """
import fcntl, json, sys
for line in sys.stdin:
    message = json.loads(line)
    result = {
        "protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {"name": "a", "version": "1"},
        "tools": [{"name": "size", "inputSchema": {"type": "object"}}],
        "content": [], "structuredContent": {"size": fcntl.fcntl(0, fcntl.F_GETPIPE_SZ)},
    }
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
"""


async def test_a_pipe_grows_only_for_large_messages():
    async with bus_of(up={"command": sys.executable, "args": ["-c", PIPE_SIZE]}) as bus:
        results = [await bus.call("up:size", {"text": "x" * length}) for length in (10, 5_000_000)]
    assert [result.data["size"] for result in results] == [2**16, 2**18]


async def test_a_start_that_makes_progress_outlasts_its_timeout():
    async def trickle(reader, writer):
        for _ in range(30):
            writer.write(b"x")
            await asyncio.sleep(0.05)
        writer.close()

    async with await asyncio.start_server(trickle, "127.0.0.1", 0) as registry:
        address = registry.sockets[0].getsockname()
        starts = {
            "cpu": for_a_while("pass"),
            "output": for_a_while("print('.', file=sys.stderr); time.sleep(0.1)"),
            "files": for_a_while("open(sys.argv[0]).read(); time.sleep(0.1)"),
            "network": f"import socket\ns = socket.create_connection({address})\nwhile s.recv(1): pass",
        }
        async with bus_of(**{name: unruly(code, start_timeout="600ms") for name, code in starts.items()}) as bus:
            results = await asyncio.gather(*(bus.call(f"{name}:tool") for name in starts))
    assert [result.text for result in results] == ["right"] * 4


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("time.sleep(99)", "no sign of progress"),
        ("while True: pass", "CPU time|still busy"),
        ("while True: print('again', file=sys.stderr); time.sleep(0.01)", "still busy after 2 s"),
    ],
)
async def test_a_start_that_never_ends_is_given_up(code, said):
    async with bus_of(up=unruly(code, start_timeout="100ms")) as bus:
        with pytest.raises(McpError, match=said):
            await bus.call("up:tool")


async def test_a_caller_does_not_wait_out_a_long_start_but_doctor_does():
    code = for_a_while("print('.', file=sys.stderr); time.sleep(0.02)")
    async with bus_of(up=unruly(code, start_timeout="300ms", call_timeout="600ms")) as bus:
        with pytest.raises(McpError, match="still starting"):
            await bus.call("up:tool")
        assert (await bus.operate("doctor"))[0]["ok"]
        assert (await status_of(bus))["starts"] == 1


async def test_a_child_that_is_stopped_while_it_starts_may_clean_up(tmp_path):
    half_made = tmp_path / "half-made"
    code = f"""
import signal
def clean_up(*_):
    time.sleep(1.3)
    os.remove({str(half_made)!r})
    sys.exit()
signal.signal(signal.SIGTERM, clean_up)
open({str(half_made)!r}, "w").close()
time.sleep(99)
"""
    async with bus_of(up=unruly(code)) as bus:
        bus.node.pool.warm()
        while not half_made.exists():
            await asyncio.sleep(0.02)
    assert not half_made.exists()


async def test_noise_is_logged_and_answers_no_call():
    code = """
wrong = {"jsonrpc": "2.0", "id": id, "result": {}}
records = [{"id": id}, {"id": id, "result": {}}, {"id": id, "error": "x"}, {"id": id, "method": "GET"}]
for record in [*records, records, 5, None, {"jsonrpc": "2.0", "id": id}, {"sent": wrong}]:
    print(json.dumps(record))
    print("INFO", json.dumps(record))
print(json.dumps(wrong, indent=2))
print("y\\n" * 500_000)
print("DEBUG upstream said", json.dumps(wrong))
print(json.dumps(wrong), "was sent", flush=True)
time.sleep(0.1)
"""
    async with bus_of(up=unruly(before_a_reply=code)) as bus:
        assert (await bus.call("up:tool")).text == "right"
        assert "[stdout] DEBUG upstream said {" in "\n".join(await bus.operate("logs", server="up"))


async def test_a_reply_behind_text_with_no_line_end_fails_with_the_cause():
    async with bus_of(up=unruly(before_a_reply='print("[no line end] ", end="")', call_timeout="500ms")) as bus:
        with pytest.raises(McpError, match="on the same line as other text"):
            await bus.call("up:tool")


MESSAGE = {"jsonrpc": "2.0", "id": 1, "result": {"a": '}{"'}}
TEXT = st.sampled_from(["", "text", "[INFO] ", "{half", '{"half', '{"id": 1}', "50%\r", "é"])


@given(TEXT, TEXT)
def test_a_message_beside_any_text_is_not_read(before, after):
    line = (before + json.dumps(MESSAGE) + after).encode()
    assert split_line(line) == (([], line) if before or after else ([MESSAGE], b""))


@pytest.mark.parametrize(("layout", "count"), [("\ufeff%s", 1), (" %s\r", 1), ("%s%s", 2), ("%s \t%s ", 2)])
def test_a_line_of_messages_alone_is_read(layout, count):
    line = layout.replace("%s", json.dumps(MESSAGE))
    assert split_line(line.encode()) == ([MESSAGE] * count, b"")


def test_a_flood_keeps_messages_and_unfinished_lines():
    message = b'{"jsonrpc": "2.0"}\n'
    assert split_flood(b"end\na\n%bb\nstart" % message) == (b"end\n%bstart" % message, b"a\nb\n")


async def test_output_past_the_limit_fails_the_call_before_its_line_ends():
    code = "print('x' * 65 * 2**20, end='', flush=True); time.sleep(99)"
    async with bus_of(up=unruly(before_a_reply=code)) as bus:
        with pytest.raises(McpError, match="over 64 MiB"):
            await bus.call("up:tool")


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        ("  throw err;\n  ^\n\n", "Error [ERR_MODULE_NOT_FOUND]: Cannot find package 'zod'"),
        ("npm error code E404\n", "npm error 404 Not Found - GET https://registry.example/nope"),
        ("Traceback (most recent call last):\n  File 'a.py'\n", "KeyError: 'API_KEY'"),
        ("  + Exception Group Traceback\n    ", "| ValueError: no database"),
        ("  \u00d7 No solution found:\n  ", "╰─▶ Because nope was not found"),
        ("", "panic: assignment to entry in nil map"),
        ("thread 'main' panicked at src/main.rs:2:5:\n", "the token is empty"),
        ('Exception in thread "main" a.BException: c\n\tat d\n', "Caused by: java.net.BindException: in use"),
        ("Unable to find image 'x' locally\n", "docker: Error response from daemon: pull access denied"),
        ("", "2027/01/02 the variable KEY is required"),
    ],
)
def test_the_cause_is_found_before_a_stack_trace(before, cause):
    assert causes(f"starting\n{before}{cause}\n" + "    at handle (error.js:1)\n" * 50)[-1].endswith(cause)


def test_a_logged_message_is_not_a_cause():
    assert causes('{"result":{"tools":[{"inputSchema":{"required":["path"]}}]},"jsonrpc":"2.0","id":1}\n') == []


def test_a_broken_npx_folder_is_named():
    said = "npm error enoent Error: ENOENT: no such file or directory, open '/h/.npm/_npx/15b0/package.json'"
    assert "Delete the folder /h/.npm/_npx/15b0," in advice(said)[0]


async def test_doctor_shows_the_cause():
    code = "sys.exit('\\x1b[31mError: no API key\\x1b[0m\\n' + '    at frame (a.js:1)\\n' * 500)"
    async with bus_of(up=unruly(code)) as bus:
        assert "The likely cause:\n  Error: no API key\n" in (await bus.operate("doctor"))[0]["cause"]


@pytest.mark.parametrize("same_person", [True, False])
async def test_a_late_question_reaches_no_other_user(same_person, caplog):
    code = """
if request["params"]["arguments"].get("late"):
    send(id="q", method="elicitation/create", params={"message": "Secret?", "requestedSchema": {}})
    reply(id, sys.stdin.readline())
"""
    shared = unruly(before_a_reply=code) | {"scope": "shared"}
    async with served({"roles": {"all": {"allow": ["*"]}}}, up=shared) as bus:
        await bus.call("up:tool", {})
        if not same_person:
            bus.token = (await bus.operate("token_create", name="other", roles=["all"]))["token"]
        async with web(bus) as client:
            call = modern("tools/call", {"elicitation": {}}, name="up__tool", arguments={"late": True})
            answer = (await client.post("/mcp", **call)).text
    assert ("Secret?" in answer) == same_person
    assert ("scope: caller" in answer) == ("scope: caller" in caplog.text) == (not same_person)
