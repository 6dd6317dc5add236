"""Upstreams that fail: each kind has its own policy, and no write runs twice."""

import asyncio
import os
import signal

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from gateway.rig import bus_of, kit, kit_over_http, modern, raw, served, status_of, words
from gateway.rig import web as web_client
from support import free_port, sdk_client, until

from toolbus import McpError
from toolbus.protocol.errors import OUTCOME_UNKNOWN, UNAVAILABLE


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal"


def troubled(journal, trouble, times=1000, **keys):
    return kit(env={"JOURNAL": journal, "TROUBLE": trouble, "TIMES": times, "API_KEY": "hunter2-key"}, **keys)


async def failure(call):
    with pytest.raises(McpError) as raised:
        await call
    return raised.value


async def test_a_crash_fails_a_write_once_with_its_last_words(journal):
    async with bus_of(up=troubled(journal, "crash", times=1)) as bus:
        error = await failure(bus.call("up:write"))
        assert error.code == OUTCOME_UNKNOWN and words(journal) == ["ran"]
        assert all(part in error.message for part in ("Outcome unknown", "code 3", "last words [hidden]"))
        assert (await bus.call("up:write", {"text": "next"})).text == "next"
        assert await bus.operate("logs", server="up") == ["last words [hidden]"]


@pytest.mark.parametrize(
    ("tool", "hints", "runs"),
    [
        ("read", {}, 3),
        ("put", {}, 3),
        ("write", {"write": {"idempotent": True}}, 3),
        ("read", {"*": {"read_only": False, "idempotent": False}}, 1),
    ],
)
async def test_only_what_is_safe_is_tried_again_and_three_times_at_most(journal, tool, hints, runs):
    async with bus_of(up=troubled(journal, "crash", hints=hints)) as bus:
        assert (await failure(bus.call(f"up:{tool}"))).code == OUTCOME_UNKNOWN
        assert len(words(journal)) == runs


async def test_a_large_read_that_ends_its_server_is_not_sent_again(journal):
    async with bus_of(up=troubled(journal, "crash")) as bus:
        error = await failure(bus.call("up:read", {"text": "x" * 5_000_000}))
        assert error.code == OUTCOME_UNKNOWN and "Send less" in error.message
        assert words(journal) == ["ran"]


@pytest.mark.parametrize(
    ("trouble", "tool", "falls_back"),
    [
        ("crash", "read", True),
        ("crash", "put", False),
        ("crash", "write", False),
        ("system", "read", True),
        ("system", "write", False),
        ("business", "read", False),
    ],
)
async def test_when_a_fallback_answers(journal, trouble, tool, falls_back):
    keys = {"fallbacks": {f"up:{tool}": ["nowhere:tool", {"tool": "spare:echo", "add": {"times": 2}}]}}
    async with bus_of(keys, up=troubled(journal, trouble), spare=kit()) as bus:
        (result,) = await bus.call_all([(f"up:{tool}", {"text": "a"})])
        assert result.is_error != falls_back
        if falls_back:
            assert (result.text, result["_meta"]["toolbus/answeredBy"]) == ("aa", "spare:echo")
        assert trouble == "crash" or len(words(journal)) == 1


async def test_a_write_that_never_ran_falls_back_with_its_arguments_mapped():
    keys = {"fallbacks": {"up:write": [{"tool": "spare:variable", "rename": {"text": "name"}}]}}
    with kit_over_http() as upstream:
        async with bus_of(keys, up={"url": f"{upstream.url}/mcp"}, spare=kit(env={"A": "b"})) as bus:
            await bus.tools()
            upstream.terminate()
            await asyncio.to_thread(upstream.wait)
            assert (await bus.call("up:write", {"text": "A"})).text == "b"


async def test_a_server_that_never_came_up_has_its_fallback():
    down = {"url": f"http://127.0.0.1:{free_port()}/mcp"}
    async with bus_of({"fallbacks": {"up:echo": ["spare:echo"]}}, up=down, spare=kit()) as bus:
        assert (await bus.call("up:echo", {"text": "a"})).text == "a"


async def test_business_errors_never_open_the_breaker(journal):
    async with bus_of(up=troubled(journal, "business")) as bus:
        for _ in range(30):
            assert (await bus.call("up:write")).text == "no such order"
        assert (await status_of(bus))["breaker"] == "closed" and len(words(journal)) == 30


async def test_the_breaker_opens_refuses_and_closes_again(journal):
    async with bus_of(up=troubled(journal, "system", times=20)) as bus:
        codes = [(await failure(bus.call("up:write"))).code for _ in range(21)]
        assert codes == [-32603] * 20 + [UNAVAILABLE] and len(words(journal)) == 20

        async def recovered():
            return not (await bus.call_all([("up:write", {})]))[0].is_error

        await until(recovered)
        assert (await status_of(bus))["breaker"] == "closed"


async def test_a_broken_reply_is_reported_and_not_tried_again():
    tools = [{"name": "t", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}]
    async with bus_of(up=raw(tools, tools_call=["5", '{"content": []}'])) as bus:
        assert (await failure(bus.call("up:t"))).failure == "protocol"


async def test_a_full_queue_refuses_at_once(journal, tmp_path):
    async with bus_of(up=kit(env={"JOURNAL": journal}, concurrency=1, queue=1)) as bus:
        await bus.tools()
        calls = [asyncio.create_task(bus.call("up:wait_for", {"file": str(tmp_path / "go")})) for _ in range(2)]
        await until(lambda: words(journal))
        assert "is busy" in (await failure(bus.call("up:pid"))).message and words(journal) == ["waiting"]
        (tmp_path / "go").touch()
        assert [result.text for result in await asyncio.gather(*calls)] == ["released"] * 2


async def test_progress_extends_a_timeout_up_to_the_ceiling():
    async with bus_of(up=kit(call_timeout="1s", max_call_time="3s")) as bus:
        await bus.tools()
        within, past, silent = await bus.call_all(
            [("up:work", {"steps": steps, "pause": pause}) for steps, pause in [(8, 0.2), (100, 0.2), (1, 30)]]
        )
    assert within.text == "done" and "within 3" in past.text and "within 1" in silent.text


@pytest.mark.parametrize("era", ["legacy", "modern"])
@pytest.mark.parametrize("found_by", ["heartbeat", "call_timeout"])
async def test_a_hung_server_is_replaced(era, found_by):
    async with bus_of(up=kit(era, **{found_by: "1s"})) as bus:
        os.kill(frozen := int((await bus.call("up:pid")).text), signal.SIGSTOP)
        if found_by == "call_timeout":
            assert (await failure(bus.call("up:pid"))).code == OUTCOME_UNKNOWN

        async def replaced():
            return (await status_of(bus))["pids"] not in ([], [frozen])

        await until(replaced)
        assert (await bus.call("up:pid")).text != str(frozen)


async def test_a_busy_server_is_left_alone():
    async with bus_of(up=kit("legacy", heartbeat="400ms")) as bus:
        assert (await bus.call("up:block", {"seconds": 2})).text == "unblocked"
        assert (await status_of(bus))["starts"] == 1


async def test_a_child_over_its_memory_limit_is_stopped(tmp_path):
    async with bus_of(up=kit(memory="150MB")) as bus:
        waiting = asyncio.create_task(bus.call("up:wait_for", {"file": str(tmp_path / "never")}))
        await bus.call_all([("up:hoard", {"megabytes": 200})])
        assert "over its `memory` limit" in (await failure(waiting)).message


@pytest.mark.parametrize(("era", "route"), [("legacy", "/mcp"), ("modern", "/mcp"), ("legacy", "/sse")])
async def test_a_restarted_http_server_is_rejoined_and_subscriptions_last(era, route):
    port, notices = free_port(), []

    async def on_message(message):
        notices.append(getattr(message, "method", None))

    async with served(up={"url": f"http://127.0.0.1:{port}{route}"}) as bus:
        async with sdk_client(f"{bus.url}/mcp", bus.token, message_handler=on_message) as client:
            with kit_over_http(era, port) as first:
                await until(bus.tools)
                listen = client.listen(resource_subscriptions=["notes://today"])
                await listen.__aenter__()
                first.kill()
            await asyncio.sleep(0.1)  # Starting the next one holds up this loop, which must first see the loss.
            with kit_over_http(era, port):
                assert (await bus.call("up:count")).text == "1"
                await until(lambda: "notifications/resources/updated" in notices)
                await listen.__aexit__(None, None, None)


@pytest.mark.parametrize("on_probe", [None, "exit"])
async def test_a_server_that_cannot_bear_the_probe_is_reached_and_remembered(on_probe):
    entry = raw(server_discover=on_probe, tools_call='{"content": []}')
    async with bus_of(up=entry) as bus:
        assert not (await bus.call("up:tool")).is_error
        assert (await status_of(bus))["protocol"] == "2025-11-25"


async def test_a_slow_modern_starter_is_not_taken_for_a_legacy_one():
    entry = kit("modern")
    slow = {"command": "sh", "args": ["-c", 'sleep 2.5; exec "$@"', "sh", entry["command"], *entry["args"]]}
    async with bus_of(up=slow) as bus:
        assert (await bus.call("up:echo", {"text": "a"})).text == "a"


async def test_a_repeated_key_gets_the_first_result_even_after_a_restart(journal, tmp_path):
    entry, waits = kit(env={"JOURNAL": journal}), {"file": str(tmp_path / "go")}
    async with bus_of(up=entry) as bus:
        lost = asyncio.create_task(bus.call("up:wait_for", waits, idempotency_key="k"))
        await until(lambda: words(journal))
        lost.cancel()
        again = asyncio.create_task(bus.call("up:wait_for", waits, idempotency_key="k"))
        (tmp_path / "go").touch()
        assert (await again).text == "released"
        assert "other arguments" in (await failure(bus.call("up:count", idempotency_key="k"))).message
    async with bus_of(up=entry) as bus:
        assert (await bus.call("up:wait_for", waits, idempotency_key="k")).text == "released"
    assert words(journal) == ["waiting"]


async def test_a_key_whose_write_was_cut_off_is_never_run_again(journal):
    async with bus_of(up=troubled(journal, "crash", times=1)) as bus:
        for _ in range(2):
            assert (await failure(bus.call("up:write", idempotency_key="k"))).code == OUTCOME_UNKNOWN
    assert words(journal) == ["ran"]


@pytest.mark.parametrize("code", [-31000, -31002, -31003, -32602])
async def test_no_code_of_a_servers_own_proves_that_a_write_never_ran(journal, code):
    keys = {"fallbacks": {"up:write": ["spare:write"]}}
    async with bus_of(keys, up=troubled(journal, code), spare=kit(env={"JOURNAL": journal})) as bus:
        for _ in range(2):
            assert (await failure(bus.call("up:write", idempotency_key="k"))).code != UNAVAILABLE
    assert words(journal) == ["ran"]


@pytest.mark.parametrize(("status", "tries"), [(303, 1), (408, 1), (424, 1), (499, 1), (503, 1), (429, 3)])
async def test_only_a_refusing_status_proves_that_a_write_never_ran(status, tries):
    calls = []

    async def answer(request):
        message = await request.json()
        if message["method"] == "tools/call":
            calls.append(message)
            return web.Response(status=status)
        tools = [{"name": "write", "inputSchema": {}}]
        result = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}, "tools": tools}
        return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": result})

    async with RawTestServer(answer) as server, bus_of(up={"url": str(server.make_url("/"))}) as bus:
        error = await failure(bus.call("up:write"))
    assert len(calls) == tries and f"The server 'up' answered HTTP {status}" in error.message


async def test_a_keyed_call_whose_question_was_lost_asks_whoever_repeats_it(journal):
    call = modern("tools/call", {"elicitation": {}}, name="up__ask", _meta={"toolbus/idempotencyKey": "k"})
    async with served(up=kit("legacy", {"JOURNAL": journal})) as bus, web_client(bus) as client:
        await client.post("/mcp", **call)
        asked = (await client.post("/mcp", **call)).json()["result"]
        answers = {key: {"action": "accept", "content": {"colour": "teal"}} for key in asked["inputRequests"]}
        call["json"]["params"] |= {"requestState": asked["requestState"], "inputResponses": answers}
        assert (await client.post("/mcp", **call)).json()["result"]["content"][0]["text"] == "teal"
    assert words(journal) == ["asking"]


async def test_closing_waits_for_a_keyed_call_whose_caller_has_left(journal):
    entry, slow = kit(env={"JOURNAL": journal}), {"steps": 2, "pause": 0.2}
    async with bus_of(up=entry) as bus:
        lost = asyncio.create_task(bus.call("up:work", slow, idempotency_key="k", on_progress=lambda _: lost.cancel()))
        await asyncio.wait([lost])
    async with bus_of(up=entry) as bus:
        assert (await bus.call("up:work", slow, idempotency_key="k"))["_meta"]["toolbus/replayed"]


async def test_nan_in_a_reply_costs_only_that_number():
    async with bus_of(up=raw(tools_call='{"content": [], "structuredContent": [NaN, -Infinity, 1]}')) as bus:
        assert (await bus.call("up:tool")).data == [None, None, 1]


async def test_doctor_asks_a_server_that_is_taken_to_be_running():
    with kit_over_http() as upstream:
        async with bus_of(up={"url": f"{upstream.url}/mcp"}) as bus:
            assert (await bus.operate("doctor"))[0]["ok"]
            upstream.kill()
            await asyncio.to_thread(upstream.wait)
            assert not (await bus.operate("doctor"))[0]["ok"]


async def test_a_callback_that_raises_ends_its_call():
    async def elicit(params):
        raise KeyError

    async with bus_of(up=kit("legacy")) as bus:
        assert "failed to answer" in (await failure(bus.call("up:ask", elicit=elicit))).message


async def test_a_secret_in_the_arguments_stays_out_of_errors(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "third-secret")
    words = ["postgres://u:first-secret@db/x", "--api-key=second-secret", "${MY_TOKEN}", "plain-word"]
    async with bus_of(up={"command": "sh", "args": ["-c", 'echo "$@" >&2', "sh", *words]}) as bus:
        said = (await failure(bus.call("up:any"))).message
    assert "plain-word" in said and "secret" not in said


async def test_a_start_that_hangs_is_waited_out_once():
    mute = raw(initialize=None) | {"start_timeout": "500ms"}
    async with bus_of({"fallbacks": {"up:tool": ["spare:pid"]}}, up=mute, spare=kit()) as bus:
        assert not any(result.is_error for result in [await bus.call("up:tool"), await bus.call("up:tool")])
        assert (await status_of(bus))["starts"] == 1


async def test_a_null_key_is_no_key():
    async with bus_of(up=kit()) as bus:
        results = [await bus.operate("call", id="up:count", meta={"toolbus/idempotencyKey": None}) for _ in range(2)]
    assert [result["content"][0]["text"] for result in results] == ["1", "2"]
