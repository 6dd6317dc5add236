"""Fixed workflows, which need no model."""

import asyncio
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import until

from toolbus import Agent, UsageError
from toolbus.agents.runs import attempt_executor, runner
from toolbus.agents.workflow.templates import TemplateError, check, mentions, render


def echo(id, value, **more):
    return {"id": id, "tool": "shop:echo", "with": {"value": value}} | more


def order(id, item="tea", **more):
    return {"id": id, "tool": "shop:order", "with": {"item": item}} | more


PRICE = {"id": "price", "tool": "shop:price", "with": {"item": "tea"}}
STOCK = {"id": "stock", "tool": "shop:stock"}


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("{{ steps.price.data.cents }}", 300),
        ("{{ steps.price.data.cents * 2 > 500 }}", True),
        ("{{ steps.price.data.items }}", [1, 2]),
        ("{{ steps.price.data.items | map('string') }}", ["1", "2"]),
        ("{{ steps['price'].data.items[-1] }}", 2),
        ("{{ steps.price.data.cents }} for {{ steps.price.data.items }}", "300 for [1,2]"),
        ("{{ '007' }}", "007"),
        ("{{ steps.price.data.item | upper }}\n{{ {'a': '<茶>'} | tojson }}\n", 'TEA\n{"a":"<茶>"}\n'),
        ("{% raw %}{{ steps.nothing }}{% endraw %}", "{{ steps.nothing }}"),
        ({"deep": ["{{ steps.price.ok }}"]}, {"deep": [True]}),
    ],
)
async def test_templates_keep_types(world, template, value):
    run = await world.run(steps=[PRICE, echo("e", template)], output="{{ steps.e.data.value }}")
    assert run.output == value


@given(st.text() | st.sampled_from(["{{ 7 * 7 }}", "{% if %}", "{{ inputs.x }}", "1", "[1]"]), st.booleans())
def test_what_a_template_yields_is_never_evaluated(text, plain):
    scope = {"inputs": {"x": text}}
    assert render(["{{ inputs.x }}", "<{{ inputs.x }}>"], scope, plain) == [text, f"<{text}>"]
    assert render("<{{ inputs.x | string }}>", scope) == f"<{text}>"


@pytest.mark.parametrize(
    "template", ["{{ ''.__class__.__mro__ }}", "{{ 'a' * 10**12 }}", "{{ 9 ** (9 ** 9) }}", "{{ 1 / 0 }}"]
)
def test_a_template_stays_in_its_sandbox(template):
    with pytest.raises(TemplateError):
        render(template, {})


MARKS = ["{{", "}}", "{%", "%}", "{#", "#}", "{{ inputs.a", "{{ steps.a.text", *"-[]()'0|*~, "]
WORDS = ["raw", "endraw", "if", "endif", "steps", "inputs", ".a", ".text", "tojson"]


@given(st.lists(st.sampled_from(MARKS + WORDS)).map("".join), st.booleans())
def test_any_template_gives_a_value_or_a_template_error(text, plain):
    with suppress(TemplateError):
        check(text, plain)
        json.dumps(render(text, {"inputs": {"a": [1]}, "steps": {"a": {"text": "b"}}}, plain))


@pytest.mark.parametrize("opening", ["{{", "{%", "{% raw %}"])
def test_a_megabyte_of_what_is_never_closed_is_refused(opening):
    text = "{{ inputs.a }}" + f"{opening} inputs.b " * 100_000
    assert list(mentions(text, "inputs")) == ["a"]
    with pytest.raises(TemplateError, match="not a valid template"):
        check(text)


@pytest.mark.parametrize(
    ("data", "hint"),
    [({"zone": 1, "dst": 0}, "It has: zone, dst."), ({"names": 1}, "Did you mean 'names'?"), (None, "steps.a.text.")],
)
def test_a_path_to_nothing_says_what_there_is(data, hint):
    with pytest.raises(TemplateError) as raised:
        render("{{ steps.a.data.name }}", {"steps": {"a": {"data": data}}})
    assert str(raised.value).endswith(hint)


def test_a_models_template_can_only_point():
    assert render("${{ github.ref }} {% for %}", {}, plain=True) == "${{ github.ref }} {% for %}"
    with pytest.raises(TemplateError, match="may only point"):
        check("{{ steps.a.text | upper }}", plain=True)


async def test_steps_follow_one_another_unless_they_say_what_they_need(world):
    def meet(name):
        return {"id": name, "tool": "shop:meet", "with": {"name": name}, "needs": []}

    run = await world.run(steps=[meet("a"), meet("b"), order("c", "{{ steps.a.text }}{{ steps.b.text }}"), order("d")])
    assert world.orders == [("ab", 1), ("tea", 1)]
    assert {step["id"]: step["needs"] for step in run["steps"][1:]} == {"a": [], "b": [], "c": ["b", "a"], "d": ["c"]}


async def test_when_and_for_each(world):
    steps = [
        order("never", when="inputs.go"),
        echo("uses", "{{ steps.never.text }}"),
        order("each", "{{ item }}{{ index }}", for_each="{{ inputs.items }}"),
        {"id": "both", "tool": "shop:meet", "with": {"name": "{{ item }}"}, "for_each": ["x", "y"], "parallel": True},
    ]
    run = await world.run(given={"go": False, "items": ["a", "b"]}, steps=steps)
    assert (run.output, world.orders) == ("x\ny", [("a0", 1), ("b1", 1)])
    assert [each["step"] for each in run["skipped"]] == ["never", "uses"]


async def test_a_failed_step_ends_the_run_and_resuming_tries_only_that_again(world):
    run = await world.run(steps=[order("first"), STOCK, order("last", "jam")])
    assert run.state == "failed" and "stock system is down" in run["error"]
    assert [step["state"] for step in run["steps"][1:]] == ["done", "failed", "dropped"]
    world.shop("broken").clear()
    resumed = await world.last.resume(run.id)
    assert (resumed.output, resumed["trace"]) == ("ordered 1 jam", run["trace"])
    assert world.orders == [("tea", 1), ("jam", 1)]
    assert {row["trace"] for row in await world.bus.operate("audit")} == {run["trace"]}


async def test_skip_on_error_says_what_was_skipped(world):
    steps = [STOCK, order("uses", "{{ steps.stock.text }}"), echo("why", "{{ steps.stock.error }}")]
    run = await world.run(steps=steps, orchestration={"fallback": "skip_on_error"})
    assert "system is down" in run.output and not world.orders
    assert [each["step"] for each in run["skipped"]] == ["stock", "uses"]


async def test_a_read_that_fails_goes_to_its_fallback(closed_world):
    world = await closed_world.open(fallbacks={"shop:stock": [{"tool": "shop:price", "add": {"item": "jam"}}]})
    run = await world.run(steps=[STOCK])
    assert "jam" in run.output and run["decisions"][0]["decision"] == "fallback"


async def test_a_write_whose_reply_is_lost_waits_for_a_person(world):
    run = await world.run(steps=[{"id": "lost", "tool": "shop:lost"}, echo("e", "{{ steps.lost.text }}")])
    assert (run.state, run["waiting"][0]["question"]) == ("waiting", "outcome")
    assert (await world.last.resume(run.id)).state == "waiting"
    assert (await world.last.resume(run.id, "done", value="seen")).output == '{"value":"seen"}'
    assert world.orders == ["lost"]


async def test_budgets(world):
    run = await world.run(steps=[order("each", for_each=[1, 2, 3])], budget={"steps": 2})
    assert "budget of 2 steps" in run["error"] and not world.orders
    run = await world.run(steps=[{"tool": "shop:meet", "with": {"name": "alone"}}], budget={"time": "100ms"})
    assert run.state == "failed"


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({"step": []}, "Did you mean 'steps'"),
        ({"steps": [order("a"), {"tool": "shop:pirce"}]}, "Did you mean 'shop:price'"),
        ({"steps": [order("a"), {"tool": "shop:stock", "wiht": {}}]}, "Did you mean 'with'"),
        ({"steps": [order("a"), {"tool": "shop:order", "with": {"item": "a", "cuont": 2}}]}, "Did you mean 'count'"),
        ({"steps": [order("a"), {"tool": "shop:order", "with": {"count": "{{ 1 }}"}}]}, "required"),
        ({"steps": [order("a"), {"tool": "shop:order", "with": {"item": "{{ 'a' }}", "count": "x"}}]}, "integer"),
        ({"steps": [order("first"), order("b", "{{ steps.frist.text }}")]}, "Did you mean 'first'"),
        ({"steps": [order("a"), order("b", "{{ input.x }}")]}, "Did you mean 'inputs'"),
        ({"steps": [order("a"), order("b", "{{ 1 + }}")]}, "not a valid template"),
        ({"steps": [order("a", "{{" + "(" * 500 + "1" + ")" * 500 + "}}")]}, "nests too deeply"),
        ({"steps": [order("a", "{{" + "9" * 5000 + "}}")]}, "too long"),
        ({"steps": [order("a", needs=["b"]), order("b")]}, "need each other"),
        ({"steps": [order("a"), order("a")]}, "Two steps"),
        ({"steps": [order("a"), order("b", "{{ inputs.what }}")]}, "-i what="),
        ({"steps": [order("a")], "output": "{{ steps.b.text }}"}, "no step 'b'"),
        ({"steps": [order("a")], "inputs": {"n": "interger"}}, "Did you mean 'integer'"),
        ({"steps": [order("a")], "orchestration": {"fallback": "skip"}}, "skip_on_error"),
        ({"steps": []}, "is empty"),
        ({"tools": ["shpo:*"]}, r"Did you mean 'shop:\*'"),
        ({"prompts": ["shop:nothing"]}, "Unknown prompt"),
        ({"context": {"resources": ["shop:nothing"]}}, "Unknown resource"),
        ({"tools": ["shop:order"]}, "Set TOOLBUS_MODEL"),
        ({"model": "antropic:x"}, "Did you mean 'anthropic'"),
        ({"model": "openai:x"}, "Set OPENAI_API_KEY"),
        ({"model": {"name": "x", "url": "https://api.openai.com/v1"}}, "Set `api_key`"),
    ],
)
async def test_mistakes_are_found_before_anything_runs(world, agent, message):
    with pytest.raises(UsageError, match=message):
        await world.run(**agent)
    assert not world.orders and not await world.bus.operate("runs")


async def test_inputs_are_typed_and_have_defaults(world):
    steps = [{"tool": "shop:order", "with": {"item": "{{ inputs.item }}", "count": "{{ inputs.n }}"}}]
    agent = world.agent(steps=steps, inputs={"n": {"type": "integer", "default": 3}})
    assert (await agent.run(inputs={"item": "jam"})).output == "ordered 3 jam"
    for inputs, message in [({"item": "jam", "n": "x"}, "integer"), ({"itme": "jam"}, "Did you mean 'item'")]:
        with pytest.raises(UsageError, match=message):
            await agent.run(inputs=inputs)


async def test_a_prompt_may_have_the_name_of_a_steps_tool(world):
    world.shop("shop").add_prompt(lambda: "Order with care.", name="order")
    run = await world.run(given={"item": "jam"}, steps=[order("a", "{{ inputs.item }}")], prompts=["shop:order"])
    assert run.output == "ordered 1 jam"


async def test_an_agents_tool_publishes_the_inputs_that_are_checked(closed_world):
    buy = {"tool": "shop:order", "with": {"item": "{{ inputs.item }}", "count": "{{ inputs.n }}"}}
    world = await closed_world.open(agents=[{"name": "buyer", "steps": [buy]}])
    assert (await world.bus.operate("call", id="agents:buyer", words=["item=7", "n=2"]))["content"]
    assert world.orders == [("7", 2)]

    async def published():
        return (await world.bus.tools(server="agents"))[0]["inputSchema"]

    schema = await published()
    assert (schema["properties"]["item"], schema["properties"]["n"]) == ({"type": "string"}, {"type": "integer"})
    assert schema["additionalProperties"] is False

    def order(item: str, count: int | None) -> str:
        return f"{count} {item}"

    async def follows_the_tool():
        return (await published())["properties"]["n"] not in ({}, {"type": "integer"})

    world.shop("shop").remove("order")
    world.shop("shop").tool(order)
    await until(follows_the_tool)
    assert (await world.bus.call("agents:buyer", {"item": "tea", "n": None})).text == "None tea"


def test_text_that_looks_like_a_number_is_kept_as_written(tmp_path):
    (file := tmp_path / "a.yaml").write_text(
        "agent: {name: 007, model: {name: 3.10, api_key: 0123}, prompts: [{id: s:p, arguments: {version: 1.10}}]}"
    )
    written = Agent.from_file(file).written
    assert (written["name"], written["model"]["name"], written["model"]["api_key"]) == ("007", "3.10", "0123")
    assert written["prompts"][0]["arguments"] == {"version": "1.10"}


@pytest.mark.parametrize("number", [".nan", "-.inf", "1e400"])
def test_a_number_that_json_lacks_is_refused(tmp_path, number):
    (file := tmp_path / "a.yaml").write_text(f"agent: {{name: a, steps: [{{tool: s:t, with: {{x: {number}}}}}]}}")
    with pytest.raises(UsageError, match="infinite or NaN"):
        Agent.from_file(file)


async def test_a_result_is_kept_while_another_branch_is_still_at_work(world, monkeypatch):
    monkeypatch.setattr(attempt_executor, "HEARTBEAT_INTERVAL", 3600)
    steps = [{"id": "slow", "tool": "shop:slow"}, order("quick", needs=[])]
    running = asyncio.create_task(world.agent(steps=steps).run(id="r"))
    await until(lambda: len(world.orders) == 2)

    async def is_kept():
        return (await world.bus.operate("run_step", id="r", step="quick"))["state"] == "done"

    await until(is_kept)
    world.shop("gate").set()
    assert (await running).state == "done"


async def test_a_run_can_be_stopped_while_postgresql_is_away(closed_world, postgres, monkeypatch):
    monkeypatch.setattr(runner, "STOPPING", 0.1)
    world = await closed_world.open(cluster={"database": postgres.database()})
    running = asyncio.create_task(world.agent(steps=[{"tool": "shop:slow"}]).run(id="r"))
    await until(lambda: world.orders)
    postgres.kill()
    try:
        running.cancel()
        await until(running.done)
    finally:
        postgres.start()

    async def is_stopped():
        return (await world.bus.operate("run", id="r"))["state"] == "stopped"

    await until(is_stopped)


async def test_runs_and_learning_on_postgresql(closed_world, database):
    world = await closed_world.open(cluster={"database": database})
    run = await world.run(steps=[order("each", "{{ item }}", for_each=["a", "b"], approve=True)])
    for _ in "ab":
        run = await world.last.resume(run.id, "approve")
    assert run.output == "ordered 1 a\nordered 1 b"
    assert (await world.bus.operate("learned"))["tools"][0]["calls"] == 2
    await world.bus.operate("cancel", id=(await world.run(steps=[STOCK])).id)
    assert [each["state"] for each in await world.bus.operate("runs")] == ["cancelled", "done"]
