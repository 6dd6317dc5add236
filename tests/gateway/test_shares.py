"""One caller cannot use up a shared table for the others, and a token that ends frees what it held."""

import asyncio
import random
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, replace

import pytest
from gateway.rig import bus_of, kit, legacy, served, shake_hands, status_of, web
from policy.rig import call, outcome, token_for
from support import sdk_client, until

from toolbus.auth.tokens import ApiTokens
from toolbus.protocol.endpoint import OWNER, Caller, Request, RequestContext
from toolbus.protocol.errors import LIMITED, McpError, Unavailable
from toolbus.protocol.limiter import ConcurrencyLimiter
from toolbus.protocol.revisions import ELICIT, TOOLS_CALL
from toolbus.protocol.revocation import Credential
from toolbus.protocol.shares import Shares
from toolbus.server.input_required import SuspendedCalls
from toolbus.server.kit import Server
from toolbus.server.kit.function import MAX_WAITING

ROLES = {"roles": {"staff": {"allow": ["*"]}}}


def holder(name):
    return Caller(name, ("client",), issued_by=Credential(name))


def test_a_lone_caller_gets_nearly_all_and_the_owner_all():
    def most(shares, caller):
        return sum(shares.take(caller) for _ in range(2000))

    shares = Shares(1000)
    assert [most(shares, holder(name)) for name in "abc"] == [910, 82, 7]
    assert [most(Shares(limit), holder("a")) for limit in (1, 2, 4)] == [1, 2, 3]
    assert most(Shares(1000), OWNER) == 1000


def test_the_callers_of_a_peer_use_its_share_and_stay_plain_data():
    guest = replace(holder("east"), name="east:ann")
    assert guest.account == "east"
    assert set(asdict(guest)) == {"name", "roles", "only", "via", "claims", "view"}


@pytest.mark.parametrize("seed", range(10))
async def test_no_turn_is_lost_or_given_twice(seed):
    chance = random.Random(seed)
    turns = ConcurrencyLimiter(4, 6, lambda: Unavailable("busy"))
    callers = [holder(name) for name in "abc"]
    running = []

    async def work(caller):
        if not turns.take(caller):
            await turns.wait(caller)
        running.append(caller)
        try:
            assert len(running) <= 4
            for _ in range(chance.randrange(30)):
                await asyncio.sleep(0)
        finally:
            running.remove(caller)
            turns.release(caller)

    tasks = []
    for step in range(300):
        tasks.append(asyncio.create_task(work(chance.choice(callers))))
        if chance.random() < 0.3:
            chance.choice(tasks[-10:]).cancel()
        if step == 200:
            callers[0].credential.revoke()
        await asyncio.sleep(0)
    for task in tasks:
        with suppress(McpError, asyncio.CancelledError):
            await task
    assert (turns.active, turns.queued) == (0, 0)


async def test_a_full_queue_serves_a_quiet_caller_first_and_is_freed_on_revocation(tmp_path):
    loud = holder("loud")
    async with bus_of(up=kit(concurrency=1, queue=3, scope="shared")) as bus:
        await bus.tools()
        turns = bus.node.pool.servers["up"].limiter
        calls = [asyncio.create_task(outcome(call(bus, loud, "up:wait_for", file=str(tmp_path / n)))) for n in "abcd"]
        await until(lambda: turns.queued == 3)
        quiet = asyncio.create_task(outcome(call(bus, holder("quiet"), "up:pid")))
        assert await calls[3] == "unavailable"
        loud.credential.revoke()
        assert await asyncio.gather(*calls[1:3]) == ["unavailable"] * 2
        (tmp_path / "a").touch()
        assert [await calls[0], await quiet] == ["ok", "ok"]


SLOW_WRITE = """
import anyio, pathlib
from mcp.server import MCPServer
server = MCPServer("up")

@server.tool()
async def write(file: str) -> None:
    pathlib.Path(file).touch()
    await anyio.sleep_forever()

server.run()
"""


@pytest.mark.parametrize(("mode", "audited"), [("auto", "unknown"), ("legacy", "cancelled")])
async def test_a_caller_whose_write_a_revocation_interrupts_is_told_outcome_unknown(tmp_path, mode, audited):
    written = tmp_path / "written"
    async with served(ROLES, up={"command": sys.executable, "args": ["-c", SLOW_WRITE]}) as bus:
        async with sdk_client(f"{bus.url}/mcp", await token_for(bus, "ann", "staff"), mode) as client:
            writing = asyncio.create_task(client.call_tool("up__write", {"file": str(written)}))
            await until(written.exists)
            await bus.operate("token_revoke", name="ann")
            [ending] = await asyncio.gather(writing, return_exceptions=True)
        assert "outcome unknown" in str(ending).lower()
        assert [row["outcome"] for row in await bus.operate("audit")] == [audited]


async def test_one_caller_opens_only_its_own_breaker(tmp_path):
    (tmp_path / "up.py").write_text(
        "from toolbus.server.kit import Server\nserver = Server('up')\n"
        "@server.tool\nasync def invert(n: int) -> float:\n    return 1 / n\n"
    )
    async with bus_of(up={"python": f"{tmp_path}/up.py:server"}) as bus:
        outcomes = [await outcome(call(bus, holder("loud"), "up:invert", n=0)) for _ in range(21)]
        assert outcomes[-1] == "unavailable"
        assert await outcome(call(bus, holder("quiet"), "up:invert", n=1)) == "ok"
        assert (await status_of(bus))["breaker"] == "closed"


@pytest.mark.parametrize("end", ["revoked elsewhere", "expired"])
async def test_hoarded_sessions_make_room_and_end_with_their_token(end):
    async with served(ROLES, http={"max_sessions": 4}) as bus:
        sessions = bus.service.http.sessions.open
        token = await token_for(bus, "loud", "staff", expires=2 if end == "expired" else None)
        async with web(bus, Authorization=f"Bearer {token}") as loud, web(bus) as quiet:
            for number in range(10):
                if number == 4:
                    await shake_hands(quiet)
                await shake_hands(loud)
                del loud.headers["Mcp-Session-Id"]
            assert len(sessions) == 4
            if end != "expired":
                await ApiTokens(bus.node.store).revoke("loud")
            await until(lambda: len(sessions) == 1)
            assert (await quiet.post("/mcp", **legacy("ping"))).status_code == 200


async def test_suspended_calls_end_with_their_token():
    async def handle(request, ctx):
        return await ctx.ask({"q": {"method": ELICIT}})

    suspended_calls = SuspendedCalls("node")
    callers = [holder("ann"), holder("bob")]
    for caller in callers:
        await suspended_calls.run(
            handle, Request(TOOLS_CALL, {}), RequestContext(caller, capabilities={"elicitation": {}})
        )
    callers[0].credential.revoke()
    await until(lambda: len(suspended_calls) == 1)
    suspended_calls.close()


async def test_one_caller_cannot_take_every_thread_of_a_kit_function():
    server = Server("threads")
    release = threading.Event()

    @server.tool(concurrency=4)
    def work(wait: bool) -> str:
        if wait:
            release.wait(30)
        return "done"

    def send(caller, wait):
        return server.handle(Request(TOOLS_CALL, {"name": "work", "arguments": {"wait": wait}}), RequestContext(caller))

    async with server.client():
        loud = holder("loud")
        calls = [asyncio.ensure_future(send(loud, True)) for _ in range(3 + MAX_WAITING + 1)]
        with pytest.raises(McpError) as refusal:
            await calls.pop()
        assert refusal.value.code == LIMITED
        assert (await send(holder("quiet"), False))["content"][0]["text"] == "done"
        release.set()
        await asyncio.gather(*calls)


async def test_a_caller_past_its_share_of_kept_replies_can_only_repeat_keys(monkeypatch):
    monkeypatch.setattr("toolbus.gateway.middleware.idempotency_quota.MAX_KEPT", 20_000)

    def keyed(caller, key):
        params = {"name": "up:echo", "arguments": {"text": "a" * 100}, "_meta": {"toolbus/idempotencyKey": key}}
        return outcome(bus.handle(Request(TOOLS_CALL, params), RequestContext(holder(caller))))

    async with bus_of(up=kit()) as bus:
        outcomes = [await keyed("loud", f"key {number}") for number in range(50)]
        assert (outcomes[0], outcomes[-1]) == ("ok", "limited")
        assert [await keyed("loud", "key 0"), await keyed("quiet", "key 49")] == ["ok", "ok"]
