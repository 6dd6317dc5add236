"""Code mode, through the official client."""

import asyncio
import json
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from gateway.rig import modern, served, web
from support import sdk_client, until

from toolbus.gateway.scripts.program import GIVEN_NAMES
from toolbus.protocol.endpoint import OWNER

LEDGER = {"python": f"{Path(__file__).with_name('ledger.py')}:server"}
PAY = 'await call_tool("ledger:pay", {"invoice": 1})\n'
WITH_REFUNDS = f"""import asyncio, random
{PAY}luck = random.random()
print("paid")
both = await asyncio.gather(call_tool("ledger:refund", {{"invoice": 2}}), call_tool("ledger:pay", {{"invoice": 3}}))
await call_tool("ledger:refund", {{"invoice": 4}})
both"""


@asynccontextmanager
async def coding(**keys):
    """A bus in code mode that also has `client`, `run` and `writes`."""
    async with served({"mode": "code", **keys}, ledger=LEDGER) as bus:
        async with sdk_client(f"{bus.url}/mcp", bus.token) as bus.client:

            async def run(code, **options):
                bus.last = await bus.client.call_tool("run_code", {"code": code}, **options)
                return bus.last.content[0].text

            async def writes():
                return (await bus.call("ledger:take_writes")).data["writes"]

            bus.run, bus.writes = run, writes
            await writes()
            yield bus


async def pending(bus):
    return (await until(lambda: bus.operate("approvals")))[0]["id"]


async def test_only_the_result_of_a_script_comes_back_and_its_calls_share_a_trace():
    async with coding() as bus:
        assert [tool.name for tool in (await bus.client.list_tools()).tools] == [
            "search_tools",
            "run_code",
            "read_result",
        ]
        code = f"""{PAY}rows = (await call_tool("ledger:invoices", {{"count": 5000}}))["rows"]
text = await call_tool("ledger__journal")
{{"due": sum(row["amount"] > 95 for row in rows), "json": len(await call_tool("ledger:export")), "text": text[:7]}}"""
        assert json.loads(await bus.run(code)) == {"due": 51, "json": 2000, "text": "entry 0"}
        rows = await bus.operate("audit", trace=bus.last.meta["toolbus/trace"])
        assert sorted((row["tool"], row["caller"], row["outcome"]) for row in rows) == [
            *((f"ledger:{name}", "client", "ok") for name in ("export", "invoices", "journal", "pay")),
            ("run_code", "client", "ok"),
        ]
        assert await bus.run("print('a')\nreturn (2**70, {3})") == f"a\n[{2**70},[3]]"
        page = json.loads(await bus.run("list(range(10_000))"))
        more = await bus.client.call_tool("read_result", {"handle": page["handle"], "offset": 9999})
        assert json.loads(more.content[0].text)["items"] == [9999]
        await bus.client.call_tool("read_result", {"handle": "r0"})
        rows = await bus.operate("audit", tool="read_result")
        assert sorted(row["outcome"] for row in rows) == ["not_found", "ok"]


AS_MODELS_WRITE = {
    'json.dumps(await asyncio.gather(call_tool("ledger:pay", {"invoice": 1})))': '[{"paid": 1}]',
    """calls = [call_tool("ledger:pay", {"invoice": n}) for n in (1, 13)]
"中", await asyncio.gather(
    *calls, return_exceptions=True)""": '["中",[{"paid":1},"RuntimeError: ledger:pay: The invoice is disputed."]]',
    'from __future__ import annotations\r\nawait call_tool("ledger:pay", {"invoice": 1})  # Pay.': '{"paid":1}',
    'type = list = len = 1\nif type:\n  return {"a": 1}.keys()\n2': '["a"]',
    "async def f():\n  return range(2)\nstr(await f()); (\n  1\n), 2": "[1,2]",
}
MISTAKES = {
    "async def main():\n  return 1\nmain()": "without `await`, so it has not run\nline 3: main()",
    "x = 1\nx / 0": "line 2: x / 0",
    "  1": "Unexpected indentation",
    "import io": "Scripts have json, ",
    'r = await call_tool("ledger:export")\nr["rows"]': "ledger:export returned [2000 × {",
}


async def test_scripts_as_models_write_them_run_or_say_what_to_change():
    async with coding() as bus:
        for code, expected in AS_MODELS_WRITE.items():
            assert await bus.run(code) == expected, code
        for code, advice in MISTAKES.items():
            assert advice in await bus.run(code) and bus.last.is_error, (code, bus.last)
        assert await bus.run(f"len([{', '.join(GIVEN_NAMES)}])") == str(len(GIVEN_NAMES))
        assert "Its last line gave no value" in await bus.run("result = 1")


async def test_a_large_value_leaves_a_script_as_a_small_one_does():
    row = '{"day": datetime.date(2024, 1, 2), 1: {2}, None: ("中", 2**70, 0.5)}'
    expected = {"day": "2024-01-02", "1": [2], "null": ["中", 2**70, 0.5]}
    async with coding(max_result=0) as bus:
        for count in (1, 9000):
            assert json.loads(await bus.run(f"[{row}] * {count}")) == [expected] * count
        assert await bus.run('import decimal\n[decimal.Decimal("1.10")] * 60_000') == f"[{','.join(['1.10'] * 60_000)}]"
        assert await bus.run('await call_tool("ledger:pay", {"invoice": 1, "tags": ["x" * 300_000]})') == '{"paid":1}'
        inputs = {"type": "a", "list": 9000, "json": {"b": 1}}
        result = await bus.node.gateway.scripts.run("[type, *json.keys()] * list * 9", OWNER, None, None, inputs=inputs)
        assert result.value == ["a", "b"] * 81_000


async def test_the_check_knows_fixed_and_default_arguments():
    overrides = {"pay": {"name": "settle", "fixed": {"invoice": 7}}, "refund": {"defaults": {"invoice": 8}}}
    async with served({"mode": "code"}, ledger=LEDGER | {"overrides": overrides}) as bus:
        async with sdk_client(f"{bus.url}/mcp", bus.token) as client:
            for code, expected in {
                '[await call_tool("ledger:settle"), await call_tool("ledger:refund", {})]': '7},{"refunded":8}]',
                'await call_tool("ledger:settle", {"invoice": 1})': "not run.\nline 1: ledger:settle has no 'invoice'",
            }.items():
                assert expected in (await client.call_tool("run_code", {"code": code})).content[0].text


WRONG = {
    'await call_tool("ledger:pya", {})': "Did you mean 'ledger:pay'",
    'await call_tool("ledger:pay", {"invoice": "two"})': "ledger:pay.invoice must be integer, not string",
    'await call_tool("ledger:pay")': "needs 'invoice'",
    'await call_tool("ledger:pay", invoice=2)': "Write it as",
    'await call_tool("ledger:pay", {"invoice": 2, "currency": "USD"})': "USD",
    'for n in [2]: await call_tool("ledger:pay", {"invoice": n, "curency": "EUR"})': "Did you mean 'currency'",
    'for n in [2]: await call_tool("ledger:pay", {"invoice": n, "tags": [1]})': "tags[] must be string",
    'n = f"{2}"; args = {"invoice": n}; await call_tool("ledger:pay", args)': "must be integer",
    'r = await call_tool("ledger:invoices"); [row["amout"] for row in r["rows"]]': "Did you mean 'amount'",
    'r = await call_tool("ledger:invoices"); r["rows"]["id"]': "is a list",
    'r = await call_tool("ledger:invoices"); await call_tool("ledger:pay", {"invoice": r["rows"][0]["customer"]})': (
        "must be integer, not object"
    ),
    'r = call_tool("ledger:invoices"); r["rows"]': "needs `await`",
    'call_tool("ledger:pay", {"invoice": 2})': "needs `await`",
    "import heapq": "No module named 'heapq'",
    "import asyncio; asyncio.Semaphore(2)": "no attribute 'Semaphore'",
    "print(totl)": "'totl' is not defined",
    "1 +": "SyntaxError",
}
RIGHT = [
    'def two():\n  return json.loads("2")\nimport json\nawait call_tool("ledger:pay", {"invoice": two()})',
    'args = {}\nargs["invoice"] = 2\nawait call_tool("ledger:pay", args)',
    'for row in [{"id": 2, "name": "a"}]:\n  await call_tool("ledger:pay", {"invoice": row["id"], "tags": None})',
    'import re\nn = "2"\nn = int(re.match("2", n).group(0))\nawait call_tool("ledger:pay", {"invoice": n})',
    'more = {"invoice": 2}\nawait call_tool(name="ledger:" + "pay", arguments={"currency": "CNY", **more})',
    'r = await call_tool("ledger:invoices")\nr["totals"] = 2\nawait call_tool("ledger:pay", {"invoice": r["totals"]})',
    'import asyncio\ncalls = [call_tool("ledger:pay", {"invoice": 2})]\nawait asyncio.gather(*calls)',
    'async def pay(n: int):\n  return await call_tool("ledger:pay", {"invoice": n})\nlater = pay(2)\nawait later',
]


async def test_a_wrong_script_makes_no_call_and_a_right_one_is_not_refused():
    async with coding() as bus:
        for code, problem in WRONG.items():
            text = await bus.run(PAY + code)
            assert bus.last.is_error and problem in text and "line 2" in text, (code, text)
            assert await bus.writes() == [], code
        for code in RIGHT:
            text = await bus.run(code)
            assert not bus.last.is_error and await bus.writes() == [2], (code, text)


async def test_errors_can_be_caught_and_a_failure_lists_the_writes():
    async with coding() as bus:
        caught = 'try:\n  await call_tool("ledger:pay", {"invoice": 13})\nexcept ToolError as e:\n  why = str(e)\nwhy'
        assert await bus.run(caught) == "ledger:pay: The invoice is disputed."
        code = """for n in [1, "x", 13]:
  try:
    await call_tool("ledger:pay", {"invoice": n})
  except Exception:
    await call_tool("ledger:invoices", {"count": 1})
1 / 0"""
        assert (await bus.run(code)).splitlines() == [
            "The script failed: ZeroDivisionError: division by zero",
            "line 6: 1 / 0",
            "Writes that were sent, and are not undone (2):",
            '- ledger:pay {"invoice":1}: done',
            '- ledger:pay {"invoice":13}: failed',
        ]


async def test_a_script_has_only_its_callers_role_and_view():
    roles = {"clerk": {"allow": ["ledger:*"], "deny": ["ledger:refund"]}}
    async with coding(roles=roles, views={"v": {"mode": "code", "exclude": ["ledger:pay"]}}) as bus:
        token = (await bus.operate("token_create", name="ann", roles=["clerk"]))["token"]
        async with sdk_client(f"{bus.url}/mcp/v", token) as client:
            for name in ('"ledger:refund"', '"ledger:" + "refund"', '"ledger:" + "pay"'):
                result = await client.call_tool("run_code", {"code": f'await call_tool({name}, {{"invoice": 1}})'})
                assert result.is_error and "Unknown tool" in result.content[0].text
        assert await bus.writes() == []


async def test_limits_stop_a_script_and_cancel_its_calls(tmp_path):
    (tmp_path / "private").write_text("private")
    async with coding(scripts={"compute": "200ms", "memory": "20MB", "calls": 3, "timeout": "30s"}) as bus:
        for code, why in {
            "try:\n  while True: pass\nexcept BaseException:\n  pass": "time limit",
            "'x' * 10**8": "memory limit",
            f"open({str(tmp_path / 'private')!r}).read()": "Permission denied",
            "float('nan')": "JSON has no number nan",
            f"while True:\n  try:\n    {PAY}  except Exception:\n    pass": "only 3 calls",
        }.items():
            assert why in await bus.run(code) and bus.last.is_error
        assert await bus.writes() == [1, 1, 1]

        code = """import asyncio
async def fail():
  await call_tool("ledger:until", {"state": "started"})
  raise ValueError("no")
await asyncio.gather(call_tool("ledger:hang"), fail())"""
        assert "ledger:hang {}: outcome unknown" in await bus.run(code)
        await bus.call("ledger:until", {"state": "cancelled"})
        await bus.writes()

        running = asyncio.create_task(bus.run('await call_tool("ledger:hang")'))
        await bus.call("ledger:until", {"state": "started"})
        running.cancel()
        await bus.call("ledger:until", {"state": "cancelled"})
    async with coding(scripts={"timeout": "300ms"}) as bus:
        assert "stopped after 0.3 s" in await bus.run("import asyncio\nawait asyncio.sleep(60)")


async def test_a_paused_script_goes_on_in_another_gateway_and_repeats_nothing():
    keys = {"approve": ["ledger:refund"], "approval": {"wait": 0}}
    async with coding(**keys) as bus:
        for _ in range(2):
            text = await bus.run(WITH_REFUNDS)
            assert "is paused" in text and f"toolbus approve {await pending(bus)}" in text
        trace = bus.last.meta["toolbus/trace"]
        assert await bus.writes() == [1, 3]
    async with coding(**keys) as bus:
        await bus.operate("approve", id=await pending(bus))
        assert "is paused" in await bus.run(WITH_REFUNDS)
        await bus.operate("approve", id=await pending(bus))
        assert await bus.run(WITH_REFUNDS) == 'paid\n[{"refunded":2},{"paid":3}]'
        assert await bus.writes() == [-2, -4]
        rows = await bus.operate("audit", trace=trace)
        assert [row["tool"] for row in rows if row["outcome"] == "ok"].count("ledger:pay") == 2
        assert {row["outcome"] for row in rows if row["tool"] == "run_code"} == {"ok", "waiting"}
        assert "is paused" in await bus.run(WITH_REFUNDS)  # It has ended, so this is a new run.
        assert await bus.writes() == [1, 3]


async def test_a_paused_script_goes_on_when_approvals_are_no_longer_configured():
    async with coding(approve=["ledger:refund"], approval={"wait": 0}) as bus:
        assert "is paused" in await bus.run(WITH_REFUNDS)
    async with coding() as bus:
        await bus.run(PAY)
        await bus.run(WITH_REFUNDS)
        assert await bus.writes() == [1, -2, -4]


async def test_a_waiting_script_gets_the_decision_and_survives_a_client_that_gives_up():
    async with coding(approve=["ledger:refund"]) as bus:
        is_waiting = asyncio.Event()

        async def on_progress(*_):
            is_waiting.set()

        given_up = asyncio.create_task(bus.run(WITH_REFUNDS, progress_callback=on_progress))
        await is_waiting.wait()
        given_up.cancel()
        is_waiting.clear()
        forgotten = asyncio.create_task(bus.run(WITH_REFUNDS, progress_callback=on_progress))
        await is_waiting.wait()
        is_waiting.clear()
        running = asyncio.create_task(bus.run(WITH_REFUNDS, progress_callback=on_progress))
        for decision in ("approve", "deny"):
            await is_waiting.wait()
            is_waiting.clear()
            await bus.operate(decision, id=await pending(bus))
        assert "sent again" in await forgotten
        text = await running
        assert "it was denied" in text and "(3)" in text
        assert await bus.writes() == [1, 3, -2]


async def test_a_client_with_tasks_waits_for_the_approval_as_a_task():
    tasks = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
    code = f'{PAY}await call_tool("ledger:refund", {{"invoice": 2}})'
    async with coding(approve=["ledger:refund"], approval={"wait": 0}) as bus, web(bus) as client:
        call = modern("tools/call", tasks, name="run_code", arguments={"code": code})
        id = (await client.post("/mcp", **call)).json()["result"]["taskId"]
        await bus.operate("approve", id=await pending(bus))
        poll = modern("tasks/get", tasks, taskId=id)
        poll["headers"]["Mcp-Name"] = id

        async def result():
            return (await client.post("/mcp", **poll)).json()["result"].get("result")

        assert (await until(result))["content"][0]["text"] == '{"refunded":2}'
        assert await bus.writes() == [1, -2]


async def test_an_interrupted_script_is_not_started_again_unseen():
    code = f'{PAY}await call_tool("ledger:refund", {{"invoice": 2}})\nawait call_tool("ledger:hang")'
    async with coding(approve=["ledger:refund"], approval={"wait": 0}) as bus:
        await bus.run(code)
        await bus.operate("approve", id=await pending(bus))
        running = asyncio.create_task(bus.run(code))
        await bus.call("ledger:until", {"state": "started"})
        running.cancel()
        assert "already gone on" in await bus.run(code)
        assert await bus.writes() == [1, -2]


async def test_a_cluster_shares_paused_scripts_and_handles(database):
    keys = {"approve": ["ledger:refund"], "approval": {"wait": 0}, "cluster": {"database": database}}
    code = f'{PAY}await call_tool("ledger:refund", {{"invoice": 2}})\nlist(range(9000))'
    async with coding(**keys) as first, coding(**keys) as second:
        assert "is paused" in await first.run(code)
        assert await first.writes() == [1]
        await first.operate("approve", id=await pending(first))
        handle = json.loads(await second.run(code))["handle"]
        assert await second.writes() == [-2]
        more = await first.client.call_tool("read_result", {"handle": handle, "search": "8999"})
        assert json.loads(more.content[0].text)["items"] == [8999]


async def test_an_idempotency_key_covers_each_call_of_a_script():
    async with coding() as bus:
        for _ in range(2):
            await bus.run(PAY + PAY, meta={"toolbus/idempotencyKey": "k"})
        assert await bus.writes() == [1, 1]


def test_the_interpreter_is_not_imported_before_a_script_runs():
    code = "import sys, toolbus.app.node; sys.exit('pydantic_monty' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
