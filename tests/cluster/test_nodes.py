"""Several nodes as one gateway, in the test's own event loop."""

import asyncio
import contextlib
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from cluster.parts import node, post, replica, started, token_for
from gateway.rig import legacy, modern, shake_hands, web
from policy.rig import VAULT, age_checked_tokens
from services import Postgres
from support import until

from toolbus import Bus
from toolbus.config import parse
from toolbus.protocol.errors import DENIED, LIMITED, OUTCOME_UNKNOWN, UNAVAILABLE, Unavailable, UsageError

ASKS = {"elicitation": {"form": {}}}
ROLES = {"user": {"allow": ["*"]}, "metered": {"allow": ["*"], "rate": "3/hour"}}


@contextlib.asynccontextmanager
async def pair(cluster, **keys):
    server = replica("x")
    async with started(server) as [url], contextlib.AsyncExitStack() as first:
        keys = cluster | {"servers": {"shop": {"url": url}}, "roles": ROLES, **keys}
        one = await first.enter_async_context(node("a", keys))
        async with node("b", keys) as other:
            await until(lambda: len(other.node.cluster.leases.of("node")) == 2)
            yield SimpleNamespace(one=one, other=other, server=server, stop_one=first.aclose, keys=keys)


async def call(bus, token=None, name="shop__who", **params):
    async with web(bus, Authorization=f"Bearer {token or bus.token}") as client:
        return (await client.post("/mcp", **modern("tools/call", name=name, **params))).json()


def code(reply):
    return reply.get("error", {}).get("code")


async def test_a_parked_call_is_continued_through_any_node_and_runs_once(cluster):
    async with pair(cluster) as nodes:

        async def answer(asked, token=None):
            [key] = asked["inputRequests"]
            responses = {key: {"action": "accept", "content": {"colour": "red"}}}
            again = {"requestState": asked["requestState"], "inputResponses": responses}
            return await call(nodes.other, token, "shop__ask", capabilities=ASKS, **again)

        first, second = [(await call(nodes.one, name="shop__ask", capabilities=ASKS))["result"] for _ in range(2)]
        assert "another call" in (await answer(first, await token_for(nodes.one, "user")))["error"]["message"]
        assert (await answer(first))["result"]["content"][0]["text"] == "red"
        assert nodes.server.ran == ["ask", "ask"]
        await nodes.stop_one()
        assert code(await answer(second)) == OUTCOME_UNKNOWN


async def test_the_consoles_links_questions_and_sign_outs_hold_on_every_node(cluster, monkeypatch):
    async with pair(cluster) as nodes:
        one, other = nodes.one, nodes.other
        link, old = [(await one.operate("console_link"))["url"].partition("#code=")[2] for _ in range(2)]
        with monkeypatch.context() as patch:
            patch.setattr("toolbus.console.sessions.LINK_LIFETIME", -1)
            assert (await post(other, "-", "console/session", code=old)).status_code == 401
        assert (await post(other, f"console_{link}==", "api/whoami")).status_code == 401
        tries = await asyncio.gather(*(post(bus, "-", "console/session", code=link) for bus in (other, one, other)))
        [session] = [each.json()["session"] for each in tries if each.status_code != 401]
        with monkeypatch.context() as patch:
            patch.setattr("toolbus.console.sessions.SESSION_LIFETIME", -1)
            assert (await post(one, session, "api/whoami")).status_code == 401
        assert (await post(one, "-", "console/session", code=session)).status_code == 401

        params = {"name": "call", "arguments": {"id": "shop:ask"}}
        asked = (await post(one, session, "api/asking", params=params)).json()
        responses = {key: {"action": "accept", "content": {"colour": "red"}} for key in asked["inputRequests"]}
        params |= {"requestState": asked["requestState"], "inputResponses": responses}
        reply = await post(other, session, "api/asking", params=params)
        assert (reply.json()["content"][0]["text"], nodes.server.ran) == ("red", ["ask"])

        await post(one, "-", "console/session", end=session)
        await nodes.stop_one()
        assert (await post(other, session, "api/whoami")).status_code == 401


async def test_a_session_is_served_through_any_node_until_its_own_is_gone(cluster):
    async with pair(cluster) as nodes, web(nodes.one) as home, web(nodes.other) as away:
        await shake_hands(home)
        away.headers["Mcp-Session-Id"] = home.headers["Mcp-Session-Id"]
        reply = await away.post("/mcp", **legacy("tools/call", name="shop__who"))
        assert reply.json()["result"]["content"][0]["text"] == "x"
        stranger = {"Authorization": f"Bearer {await token_for(nodes.one, 'user')}"}
        assert (await away.post("/mcp", **legacy("ping"), headers=stranger)).status_code == 404
        assert (await away.get("/mcp", headers={"Authorization": "Bearer wrong"})).status_code == 401
        assert (await away.delete("/mcp")).status_code == 200
        assert (await home.post("/mcp", **legacy("ping"))).status_code == 404

        del home.headers["Mcp-Session-Id"]
        await shake_hands(home)
        away.headers["Mcp-Session-Id"] = home.headers["Mcp-Session-Id"]
        async with away.stream("GET", "/mcp") as stream:
            lines = stream.aiter_lines()
            nodes.server.tool(lambda: "new", name="new")
            while "tools/list_changed" not in await anext(lines):
                pass
            await nodes.stop_one()
            assert [line async for line in lines if "error" in line] == []
        assert (await away.post("/mcp", **legacy("ping"))).status_code == 404


async def test_a_view_s_session_is_served_through_any_node(cluster):
    views = {"one": {"include": ["shop:who"]}}
    async with pair(cluster, views=views) as nodes, web(nodes.one) as home, web(nodes.other) as away:
        hello = legacy("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo={})
        away.headers["Mcp-Session-Id"] = (await home.post("/mcp/one", **hello)).headers["Mcp-Session-Id"]
        reply = await away.post("/mcp/one", **legacy("tools/list"))
        assert [tool["name"] for tool in reply.json()["result"]["tools"]] == ["shop__who"]


async def test_hanging_up_on_a_forwarded_stream_frees_it_at_its_owner(cluster):
    async with pair(cluster) as nodes, web(nodes.one) as home, web(nodes.other) as away:
        await shake_hands(home)
        [session] = nodes.one.service.http.sessions.open.values()
        async with away.stream("GET", "/mcp", headers={"Mcp-Session-Id": session.id}):
            assert session.push
        await until(lambda: session.push is None)


async def test_tokens_and_their_revocation_are_shared(cluster, monkeypatch):
    async with pair(cluster) as nodes:
        one, other = nodes.one, nodes.other
        assert one.token == other.token == (other.node.state.folder / "client.token").read_text()
        assert [each["self"] for each in await other.operate("nodes")] == [False, True]
        user = await token_for(one, "user")
        assert code(await call(other, user)) is None
        await one.operate("token_revoke", name="user")
        age_checked_tokens(monkeypatch)
        assert code(await call(other, user)) == DENIED
        assert len(await other.operate("audit")) == 1


async def test_deleting_a_tokens_file_replaces_the_token_for_the_whole_cluster(tmp_path, database):
    async def token_of(node):
        async with Bus.from_config({"cluster": {"database": database}}, state=tmp_path / node) as bus:
            return bus.node.auth.client_token

    old = await token_of("one")
    assert await token_of("other") == old
    (tmp_path / "one/client.token").unlink()
    new = await token_of("one")
    assert new != old
    assert await token_of("other") == await token_of("third") == new


async def test_a_rate_limit_and_the_audit_are_shared(cluster):
    async with pair(cluster) as nodes:
        one, other = nodes.one, nodes.other
        metered = await token_for(one, "metered")
        assert [code(await call(bus, metered)) for bus in (one, other, one, other)] == [None, None, None, LIMITED]
        await one.operate("audit")
        assert len(await other.operate("audit")) == 4


async def test_approvals_and_idempotency_keys_are_shared(cluster):
    async with pair(cluster, approve=["shop:hold"]) as nodes:
        one, other = nodes.one, nodes.other
        user = await token_for(one, "user")
        nodes.server.release.set()
        waiting = asyncio.create_task(call(one, user, "shop__hold"))
        [request] = await until(lambda: other.operate("approvals"))
        await other.operate("approve", id=request["id"])
        assert (await waiting)["result"]["content"][0]["text"] == "x"

        once = {"name": "shop__who", "_meta": {"toolbus/idempotencyKey": "k"}}
        replies = [await call(bus, user, **once) for bus in (one, other)]
        assert ["toolbus/replayed" in reply["result"]["_meta"] for reply in replies] == [False, True]
        await one.operate("audit")
        assert len(await other.operate("audit")) == 3


async def test_without_redis_only_what_it_counts_is_refused(cluster, redis):
    async with pair(cluster) as nodes, web(nodes.one) as home, web(nodes.other) as away:
        user, metered = await token_for(nodes.one, "user"), await token_for(nodes.one, "metered")
        await shake_hands(home)
        away.headers["Mcp-Session-Id"] = home.headers["Mcp-Session-Id"]
        redis.kill()
        await until(lambda: nodes.other.node.cluster.leases.problem)
        assert code(await call(nodes.other, user)) is None
        assert (await away.post("/mcp", **legacy("ping"))).json()["result"] == {}
        assert "Redis" in (await call(nodes.other, metered))["error"]["message"]
        assert not next(each for each in await nodes.other.operate("doctor") if each["subject"] == "cluster")["ok"]
        assert {"Redis" in each["problem"] for each in await nodes.other.operate("nodes")} == {True}
        async with node("c", nodes.keys) as late:
            assert code(await call(late, user)) is None
        redis.start()

        async def counted():
            return code(await call(nodes.other, metered)) is None

        await until(counted)


async def test_without_postgresql_nothing_fails_open_and_no_audit_is_lost(redis, monkeypatch):
    with Postgres() as postgres:
        cluster = {"cluster": {"database": postgres.database(), "redis": redis.url}}
        async with pair(cluster, approve=["shop:hold"]) as nodes:
            one, user = nodes.one, await token_for(nodes.one, "user")
            assert code(await call(one, user)) is None
            session = (await post(one, "-", "console/session", token=one.token)).json()["session"]
            postgres.kill()
            assert (await post(one, session, "api/whoami")).status_code == 503
            age_checked_tokens(monkeypatch)
            assert code(await call(one, user)) == UNAVAILABLE
            assert code(await call(one, name="shop__hold")) == UNAVAILABLE
            assert code(await call(one, _meta={"toolbus/idempotencyKey": "k"})) == UNAVAILABLE
            assert code(await call(one)) is None
            assert "store" in " ".join((await one.operate("status"))["notes"])
            with pytest.raises(UsageError, match="store cannot be used"):
                async with node("c", nodes.keys):
                    pass
            postgres.start()
            assert code(await call(one, user)) is None
            outcomes = [row["outcome"] for row in await one.operate("audit")]
            assert (outcomes, nodes.server.ran) == (["ok", "ok", "unavailable", "unavailable", "ok"], [])


async def test_clusters_that_share_a_redis_do_not_meet(cluster, postgres, tmp_path):
    second = {"cluster": cluster["cluster"] | {"database": postgres.database()}}
    shop = {"servers": {"vault": VAULT}, "rates": {"*": "1/hour"}}
    async with node("a", cluster | shop) as one, node("b", second | shop) as other:
        assert [code(await call(bus, name="vault__look")) for bus in (one, other, one)] == [None, None, LIMITED]
        await until(lambda: one.node.cluster.leases.of("node") and other.node.cluster.leases.of("node"))
        assert len(await one.operate("nodes")) == len(await other.operate("nodes")) == 1
        assert one.token != other.token
        with pytest.raises(UsageError, match="needs a restart"):
            await one.node.reconfigure(parse(second, tmp_path))


async def test_half_a_cluster_and_a_wrong_redis_are_explained(database, redis):
    for key, address, missing in (("database", database, "redis"), ("redis", redis.url, "database")):
        async with Bus.from_config({"cluster": {key: address}}) as bus:
            assert f"Without `cluster.{missing}`" in " ".join((await bus.operate("status"))["notes"])
    for ending in ("?timeout_s=1", "?db=one", "x"):
        with pytest.raises(UsageError, match="must look like redis://"):
            async with Bus.from_config({"cluster": {"redis": redis.url + ending}}):
                pass
    redis.kill()
    async with Bus.from_config({"cluster": {"database": database, "redis": redis.url}}) as bus:
        for listing in ("nodes", "registered"):
            with pytest.raises(Unavailable, match="Redis cannot be reached"):
                await bus.operate(listing)


def test_a_lone_node_imports_nothing_of_a_cluster():
    script = """if True:
        import asyncio, json, sys
        from toolbus import Bus
        from toolbus.app.service import Service
        from toolbus.server.settings import HttpSettings

        async def main():
            async with Bus.from_config({"servers": {}}) as bus, Service(bus.node, HttpSettings(port=0)).open():
                await asyncio.sleep(0)
                print(json.dumps([len(await bus.operate("nodes")), *sys.modules]))

        asyncio.run(main())"""
    count, *modules = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert count == 1
    assert not {"redis", "psycopg", "dbos", "toolbus.cluster.forwarding", "toolbus.agents.runs.worker"} & set(modules)
