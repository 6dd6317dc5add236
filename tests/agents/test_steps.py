"""A workflow's prompts, scripts, resources, repeats and timeouts, also across an interruption."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolbus import UsageError
from toolbus.agents.workflow.python_literals import read_literal

DEPOT = '''
import sqlite3
from toolbus import Server

server, polls = Server("depot"), []

@server.tool(read_only=True)
async def status(ready_after: int) -> dict:
    polls.append(1)
    return {"ready": len(polls) >= ready_after, "polls": len(polls)}

@server.tool(read_only=True)
async def read_query(query: str) -> str:
    """It prints its rows as the official SQLite server does."""
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    return str([dict(row) for row in db.execute(query)])

@server.resource("depot://list")
def shopping_list() -> str:
    return '["tea", "jam"]'

@server.resource("depot://shelf/{item}")
def shelf(item: str) -> str:
    return f"{item} is on shelf {len(item)}"
'''
LIST = {"id": "list", "resource": "depot://list"}
RATING = {"type": "object", "properties": {"stars": {"type": "integer"}}, "required": ["stars"]}


@pytest.fixture
async def world(closed_world):
    (closed_world.folder / "depot.py").write_text(DEPOT)
    return await closed_world.open({"depot": {"python": "depot.py:server"}}, [{"name": "inner", "steps": [LIST]}])


async def interrupted(world, **agent):
    """Start a run, and stop it while `shop:slow` is in flight."""
    world.last = world.agent(**agent)
    running = asyncio.create_task(world.last.run(id="r"))
    while "slow" not in world.orders:
        assert not running.done(), running.result()
        await asyncio.sleep(0.01)
    await world.bus.operate("interrupt", id="r")
    assert (await running).state == "stopped"


async def test_a_prompt_gives_text_or_data_and_is_asked_once(world, model):
    model.says("Fine tea.", ("final_answer", {"stars": "many"}), '{"stars": 4}')
    steps = [
        {"id": "review", "prompt": "Review {{ inputs.item }}."},
        {"id": "rate", "prompt": "Rate: {{ steps.review.text }}", "schema": RATING},
        {"tool": "shop:order", "with": {"item": "tea", "count": "{{ steps.rate.data.stars }}"}, "approve": True},
    ]
    run = await world.run(given={"item": "tea"}, steps=steps, instructions="Be brief.")
    assert model.heard(0) == "Be brief.\nReview tea." and "does not fit" in model.heard(2)
    run = await world.last.resume(run.id, "approve")
    assert (run.output, run["tokens"], len(model.requests)) == ("ordered 4 tea", [30, 15], 3)


async def test_a_prompt_that_fails_is_asked_again_on_resume(world, model):
    model.says("no", "no", "no", '{"stars": 1}')
    run = await world.run(steps=[{"id": "rate", "prompt": "Rate it.", "schema": RATING}])
    assert "'rate' (prompt) failed: The model gave 3 unusable replies" in run["error"]
    assert (await world.last.resume(run.id)).output == '{"stars":1}'


async def test_resources_are_read_by_name_and_by_template(world):
    steps = [LIST, {"resource": "depot://shelf/{{ item }}", "for_each": "steps.list.data"}]
    assert (await world.run(steps=steps)).output == "tea is on shelf 3\njam is on shelf 3"
    assert (await world.run(steps=[{"tool": "agents:inner"}])).output == '["tea", "jam"]'
    assert "Unknown resource" in (await world.run("depot://nothing", steps=[{"resource": "{{ request }}"}]))["error"]


async def test_code_gets_steps_inputs_and_its_own_variables(world):
    code = "f\"{{{len(steps['list']['data']) * inputs['n'] + extra + inputs.get('more', 0)}}}\""
    steps = [{"id": "sum", "code": code, "with": {"extra": 1}}, LIST]
    run = await world.run(
        given={"n": 10}, steps=steps, output="{{ steps.sum.data }}", orchestration={"strategy": "parallel"}
    )
    assert run.output == "{21}"


async def test_an_interrupted_script_repeats_no_write(world):
    code = (
        "a = await call_tool('shop:ticket')\nb = await call_tool('shop:ticket')\nawait call_tool('shop:slow')\n[a, b]"
    )
    await interrupted(world, tools=["shop:*"], steps=[{"code": code}])
    assert [each["question"] for each in (await world.last.resume("r"))["waiting"]] == ["outcome"]
    run = await world.last.resume("r", "done")
    assert run.state == "done" and world.orders == ["ticket", "ticket", "slow"]


async def test_a_script_that_takes_another_path_after_a_restart_asks_first(world, monkeypatch):
    monkeypatch.setattr("toolbus.agents.workflow.code_step.CATCH_UP", 0.01)
    code = "import time\nawait call_tool('shop:order', {'item': str(time.time())})\nawait call_tool('shop:slow')"
    await interrupted(world, tools=["shop:*"], steps=[{"code": code}])
    [asked] = (await world.last.resume("r"))["waiting"]
    assert "may repeat that write" in asked["why"] and len(world.orders) == 2


async def test_a_script_cannot_catch_an_approval_and_retries_only_what_failed(world):
    code = "try:\n    await call_tool('shop:ticket')\nexcept Exception:\n    pass\nawait call_tool('shop:stock')"
    run = await world.run(tools=["shop:*"], steps=[{"code": code}], orchestration={"approve": ["writes"]})
    assert run.state == "waiting" and not world.orders
    assert "The stock system is down" in (await world.last.resume(run.id, "approve"))["error"]
    world.shop("broken").clear()
    assert (await world.last.resume(run.id)).output == "plenty" and world.orders == ["ticket"]


async def test_a_script_has_only_the_agents_tools(world):
    run = await world.run(steps=[{"code": "await call_tool('shop:ticket')"}])
    assert "Add it to the agent's `tools`" in run["error"] and not world.orders


async def test_until_repeats_a_step_and_a_resume_does_not(world):
    poll = {"id": "job", "tool": "depot:status", "with": {"ready_after": 3}, "until": "steps.job.data.ready"}
    steps = [poll | {"every": "10ms"}, {"tool": "shop:ticket", "approve": True}]
    run = await world.run(steps=steps, output="{{ steps.job.data.polls }}")
    assert (await world.last.resume(run.id, "approve")).output == 3


async def test_a_timeout_fails_a_step_and_a_resume_gives_it_more_time(world):
    poll = {"id": "job", "tool": "depot:status", "with": {"ready_after": 2}, "until": "steps.job.data.ready"}
    run = await world.run(steps=[poll | {"every": "1h", "timeout": "300ms"}])
    assert run["error"] == "The step 'job' did not end within its timeout of 0.3 seconds."
    assert (await world.last.resume(run.id)).state == "done"


async def test_a_program_that_is_run_again_approves_nothing_more(world):
    steps = [{"tool": "shop:ticket", "id": id, "approve": True} for id in "ab"]
    run = await world.run(steps=steps)
    first = world.agent(steps=steps)
    await first.resume(run.id, "approve")
    with pytest.raises(UsageError, match="Nothing was decided"):
        await world.agent(steps=steps).resume(run.id, "approve")
    assert world.orders == ["ticket"]
    assert (await first.resume(run.id, "approve")).state == "done"


async def test_a_repeated_retry_that_names_its_step_is_refused(world):
    run = await world.run(steps=[{"id": "lost", "tool": "shop:lost"}])
    await world.bus.operate("decide", id=run.id, verdict="retry", step="lost")
    await world.bus.operate("run", id=run.id, wait=30, peek=True)
    with pytest.raises(UsageError, match="Look again"):
        await world.bus.operate("decide", id=run.id, verdict="retry", step="lost")
    assert world.orders == ["lost", "lost"]


async def test_a_write_that_times_out_is_never_repeated_unasked(world):
    slow = {"tool": "shop:slow", "timeout": "300ms"}
    run = await world.run(steps=[slow])
    assert [each["question"] for each in (await world.last.resume(run.id))["waiting"]] == ["outcome"]
    run = await world.run(steps=[slow | {"on_error": "skip_on_error"}, {"tool": "shop:ticket", "approve": True}])
    run = await world.last.resume(run.id, "approve")
    assert run.state == "done" and "timeout" in run["skipped"][0]["reason"]
    assert world.orders == ["slow", "slow", "ticket"]


@pytest.mark.parametrize(
    ("step", "told"),
    [
        ({"prompt": "a", "code": "1"}, "exactly one of"),
        ({"code": "1", "schema": {}}, "`schema` shapes"),
        ({"prompt": "a", "schema": {"type": "nothing"}}, "not a valid JSON Schema"),
        ({"prompt": "a"}, "needs a model"),
        ({"code": "1", "every": 1}, "`every` says"),
        ({"code": "steps.list.data"}, r'steps\["list"\]\["data"\]'),
        ({"code": "steps['lost']"}, "Did you mean 'list'"),
        ({"code": "1", "until": "steps.lost.ok"}, "there is no step 'lost'"),
    ],
)
async def test_a_mistake_is_found_before_anything_runs(world, step, told, monkeypatch):
    monkeypatch.delenv("TOOLBUS_MODEL", raising=False)
    with pytest.raises(UsageError, match=told):
        await world.run(steps=[{"id": "list", "tool": "shop:ticket"}, step])
    assert not world.orders


async def test_rows_that_are_printed_as_python_are_data(world):
    query = "select 'it''s None' as item, 2 as n, null as note union all select '茶', 1, x'00ff'"
    steps = [
        {"id": "rows", "tool": "depot:read_query", "with": {"query": query}},
        {
            "tool": "shop:order",
            "for_each": "steps.rows.data",
            "with": {"item": "{{ item.item }}", "count": "{{ item.n }}"},
        },
    ]
    run = await world.run(steps=steps, output="{{ steps.rows.data | map(attribute='note') | list }}")
    assert run.output == [None, "00ff"] and world.orders == [("it's None", 2), ("茶", 1)]


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.dictionaries(st.text(), SCALARS, max_size=4), max_size=3))
def test_any_printed_rows_are_read_back(rows):
    assert read_literal(str(rows)) == rows


@pytest.mark.parametrize("text", ["[INFO] started", "['open", "[__import__('os')]", "{1, 2}", "[" * 100_000, "'text'"])
def test_other_text_is_not_taken_for_rows(text):
    with pytest.raises(ValueError):
        read_literal(text)
