"""Users' middleware may raise or return anything, before or after `call_next`. No write may then run twice."""

import asyncio
import sys
from dataclasses import replace

import pytest
from gateway.rig import kit, words

from toolbus import Bus, McpError, ToolError
from toolbus.protocol.endpoint import Request, RequestContext
from toolbus.protocol.errors import (
    DENIED,
    INTERNAL,
    INVALID_PARAMS,
    LIMITED,
    OUTCOME_UNKNOWN,
    UNAVAILABLE,
    OutcomeUnknown,
    Unavailable,
    UsageError,
)
from toolbus.protocol.results import error_result, text_result

pytestmark = pytest.mark.anyio

SERVER = """
import asyncio
from toolbus import Server

server = Server("ledger")

@server.tool
async def write(text: str = "", hang: bool = False) -> str:
    with open({journal!r}, "a") as out:
        print(text or "ran", file=out)
    if hang:
        await asyncio.Event().wait()
    return "written"
"""
DOWN = {"command": sys.executable, "args": ["-S", "-c", ""]}
# Each is raised if it is an exception, and returned if it is not.
FAILURES = {
    "denied": McpError(DENIED, "no"),
    "limited": McpError(LIMITED, "no"),
    "invalid": McpError(INVALID_PARAMS, "no"),
    "internal": McpError(INTERNAL, "no"),
    "unavailable by code": McpError(UNAVAILABLE, "no"),
    "unavailable": Unavailable("no"),
    "unknown": OutcomeUnknown("no"),
    "tool error": ToolError("no"),
    "bug": KeyError("a secret"),
    "timeout": TimeoutError(),
    "error result": error_result("no"),
    "no result": None,
}


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal"


@pytest.fixture
def bus_with(tmp_path, journal):
    (tmp_path / "ledger.py").write_text(SERVER.format(journal=str(journal)))
    run_store = {"python": f"{tmp_path}/ledger.py:server"}

    def make(*middleware, servers=None, **keys):
        servers = {"up": run_store, "spare": run_store, "other": run_store} | (servers or {})
        return Bus.from_config({"servers": servers, **keys}, middleware=middleware)

    return make


def fail_with(failure):
    if isinstance(failure, Exception):
        raise failure
    return failure


async def reply(bus, tool="up:write", key="k", **arguments):
    """A result's text, an error's code, or the type of any other exception."""
    try:
        return (await bus.call(tool, arguments, idempotency_key=key)).text
    except McpError as error:
        assert "a secret" not in error.message
        return error.code
    except Exception as error:
        return type(error)


async def audit(bus):
    return [(row["outcome"], row["replayed"]) for row in reversed(await bus.operate("audit"))]


async def test_no_failure_after_onward_lets_a_keyed_write_run_again(bus_with, journal):
    async def after(request, ctx, call_next):
        await call_next(request, ctx)
        return fail_with(FAILURES[name])

    async with bus_with(after) as bus:
        for count, name in enumerate(FAILURES, start=1):
            first = await reply(bus, key=name)
            repeat = await reply(bus, key=name)
            assert len(words(journal)) == count, name
            assert repeat == (INTERNAL if name in ("bug", "timeout") else first), name
            assert first != UNAVAILABLE, name
            rows = (await audit(bus))[-2:]
            assert [replayed for _, replayed in rows] == [False, True], name
            assert {outcome for outcome, _ in rows} <= {"error", "failed", "unknown"}, name


async def test_any_failure_before_onward_frees_the_key(bus_with, journal):
    failures = []

    async def before(request, ctx, call_next):
        return fail_with(failures.pop()) if failures else await call_next(request, ctx)

    async with bus_with(before) as bus:
        for count, (name, failure) in enumerate(FAILURES.items(), start=1):
            failures.append(failure)
            assert await reply(bus, key=name) != "written", name
            assert [await reply(bus, key=name) for _ in range(2)] == ["written", "written"], name
            assert len(words(journal)) == count, name
            assert [replayed for _, replayed in (await audit(bus))[-3:]] == [False, False, True], name


async def test_an_answer_from_middleware_is_no_replay_but_its_repeat_is(bus_with, journal):
    answers = iter("abc")

    async def cache(request, ctx, call_next):
        return text_result(next(answers))

    async with bus_with(cache) as bus:
        assert [await reply(bus, key=key) for key in (None, "k", "k")] == ["a", "b", "b"]
        assert await audit(bus) == [("ok", False), ("ok", False), ("ok", True)]
    assert words(journal) == []


@pytest.mark.parametrize(
    "remake",
    [
        lambda request, ctx: (Request(request.method, {"name": "up:write"}), RequestContext(ctx.caller)),
        lambda request, ctx: (Request(request.method, request.params, request.id, request.target), ctx),
        lambda request, ctx: (replace(request), replace(ctx)),
    ],
)
async def test_a_new_request_or_context_is_still_the_same_call(bus_with, journal, remake):
    async def renewing(request, ctx, call_next):
        await call_next(*remake(request, ctx))
        raise McpError(DENIED, "no")

    async with bus_with(renewing, renewing) as bus:
        assert [await reply(bus) for _ in range(2)] == [DENIED, DENIED]
    assert words(journal) == ["ran"]


async def test_a_new_request_for_another_tool_is_refused(bus_with, journal):
    async def redirect(request, ctx, call_next):
        return await call_next(Request(request.method, {"name": "spare:write"}), ctx)

    async with bus_with(redirect) as bus:
        with pytest.raises(McpError, match="'redirect' cannot redirect a call of up:write"):
            await bus.call("up:write")
    assert words(journal) == []


async def test_a_second_onward_that_never_leaves_does_not_undo_the_first(bus_with, journal):
    async def twice(request, ctx, call_next):
        await call_next(request, ctx)
        await bus.node.pool.servers["up"].close()
        return await call_next(request, ctx)

    async with bus_with(twice, fallbacks={"up:write": ["spare:write"]}) as bus:
        assert [await reply(bus) for _ in range(2)] == [OUTCOME_UNKNOWN, OUTCOME_UNKNOWN]
        assert await audit(bus) == [("unknown", False), ("unknown", True)]
    assert words(journal) == ["ran"]


async def test_a_call_that_never_left_frees_its_key_whatever_middleware_makes_of_the_error(bus_with):
    seen = []

    async def rewording(request, ctx, call_next):
        try:
            return await call_next(request, ctx)
        except McpError as error:
            seen.append(error.code)
            raise ToolError("Try later.") from None

    async with bus_with(rewording) as bus:
        await bus.tools()
        await bus.node.pool.servers["up"].close()
        assert [await reply(bus) for _ in range(2)] == ["Try later.", "Try later."]
    assert seen == [UNAVAILABLE, UNAVAILABLE]


async def test_a_write_that_middleware_gave_up_on_is_in_doubt(bus_with, journal):
    async def impatient(request, ctx, call_next):
        sending = asyncio.ensure_future(call_next(request, ctx))
        while not words(journal):
            await asyncio.sleep(0)
        sending.cancel()
        raise McpError(LIMITED, "Too slow.")

    async with bus_with(impatient) as bus:
        assert [await reply(bus, hang=True) for _ in range(2)] == [LIMITED, LIMITED]
        assert await audit(bus) == [("unknown", False), ("unknown", True)]
    assert words(journal) == ["ran"]


async def test_nothing_is_sent_after_its_key_was_freed(bus_with, journal):
    later = []

    async def postponing(request, ctx, call_next):
        later.append(lambda: call_next(request, ctx))
        raise ToolError("Not now.")

    async with bus_with(postponing) as bus:
        assert await reply(bus) == "Not now."
        with pytest.raises(McpError, match="already ended"):
            await later[0]()
    assert words(journal) == []


async def test_repeats_in_flight_share_one_write_and_one_error(bus_with, journal):
    async def after(request, ctx, call_next):
        await call_next(request, ctx)
        raise Unavailable("no")

    async with bus_with(after) as bus:
        await bus.tools()
        assert await asyncio.gather(*(reply(bus) for _ in range(3))) == [OUTCOME_UNKNOWN] * 3
        assert sorted(await audit(bus)) == [("unknown", False), ("unknown", True), ("unknown", True)]
    assert words(journal) == ["ran"]


async def test_no_second_fallback_is_tried_after_the_first_has_written(bus_with, journal):
    async def after(request, ctx, call_next):
        result = await call_next(Request(request.method, request.params), ctx)
        return result if request.target.id == "up:write" else fail_with(FAILURES[name])

    async with bus_with(after, servers={"up": DOWN}, fallbacks={"up:write": ["spare:write", "other:write"]}) as bus:
        for count, name in enumerate(("denied", "unavailable", "tool error"), start=1):
            assert await reply(bus, key=name) == await reply(bus, key=name) != "written"
            assert len(words(journal)) == count, name


async def test_a_failed_read_frees_its_key(bus_with):
    failures = [McpError(DENIED, "no")]

    async def after(request, ctx, call_next):
        result = await call_next(request, ctx)
        return fail_with(failures.pop()) if failures else result

    async with bus_with(after, servers={"up": kit()}) as bus:
        assert [await reply(bus, "up:echo", text="hi") for _ in range(2)] == [DENIED, "hi"]
        assert await audit(bus) == [("denied", False), ("ok", False)]


async def test_a_request_object_that_is_handled_twice_keeps_its_key(bus_with, journal):
    request = Request("tools/call", {"name": "up:write", "_meta": {"toolbus/idempotencyKey": "k"}})
    async with bus_with() as bus:
        for _ in range(2):
            await bus.handle(request, RequestContext())
    assert words(journal) == ["ran"]


@pytest.mark.parametrize("source", ["toolbus.yaml", {"servers": {}}])
def test_a_bus_that_is_given_a_file_or_a_dict_names_the_right_way(source):
    with pytest.raises(UsageError, match=r"Bus\.from_config"):
        Bus(source)
