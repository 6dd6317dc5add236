"""Everything crosses between a caller of either era and an upstream of either era, on every transport."""

import asyncio
import contextlib

import pytest
from gateway.rig import bus_of, kit, kit_over_http, modern, served, status_of, web, words
from mcp import types
from support import sdk_client, until

from toolbus import McpError

UPSTREAMS = ["legacy stdio", "modern stdio", "legacy /mcp", "modern /mcp", "legacy /sse"]


@contextlib.contextmanager
def upstream(kind, journal):
    era, way = kind.split()
    if way == "stdio":
        yield kit(era, {"JOURNAL": journal})
    else:
        with kit_over_http(era, env={"JOURNAL": str(journal)}) as process:
            yield {"url": process.url + way}


def answering(colour):
    async def elicit(context, params):
        return types.ElicitResult(action="accept", content={"colour": colour})

    return elicit


async def sampling(context, params):
    return types.CreateMessageResult(role="assistant", model="m", content=types.TextContent(type="text", text="Hi"))


async def my_roots(context):
    return types.ListRootsResult(roots=[types.Root(uri="file:///mine")])


async def text(client, tool, **arguments):
    return (await client.call_tool(f"up__{tool}", arguments)).content[0].text


@pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning")
@pytest.mark.parametrize("mode", ["legacy", "auto"])
@pytest.mark.parametrize("kind", UPSTREAMS)
async def test_everything_crosses(kind, mode, tmp_path):
    journal, logs, progress, notices = tmp_path / "journal", [], [], []

    async def on_log(params):
        logs.append(params.data)

    async def on_progress(done, total, message):
        progress.append((done, total))

    async def on_message(message):
        notices.append(getattr(message, "method", message))

    options = {"elicitation_callback": answering("teal"), "sampling_callback": sampling, "logging_callback": on_log}
    with upstream(kind, journal) as entry:
        async with (
            served({"page_size": 3}, up=entry) as bus,
            sdk_client(
                f"{bus.url}/mcp", bus.token, mode, message_handler=on_message, log_level="info", **options
            ) as client,
            contextlib.AsyncExitStack() as stack,
        ):
            pages = [await client.list_tools()]
            while pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
            assert [tool.name for page in pages for tool in page.tools] == [each["name"] for each in await bus.tools()]
            assert len(pages) > 2
            status = await status_of(bus)
            assert status["transport"] == {"/mcp": "http", "/sse": "sse"}.get(kind.split()[1], "stdio")
            assert (status["protocol"] == "2026-07-28") == kind.startswith("modern")

            assert await text(client, "echo", text="你好") == "你好"
            assert (await client.call_tool("up__numbers")).structured_content in ([1, 2], {"result": [1, 2]})
            assert (await client.read_resource("notes://today")).contents[0].text == "sunny"
            assert (await client.list_resource_templates()).resource_templates[0].uri_template == "notes://day/{day}"
            assert (await client.read_resource("notes://day/monday")).contents[0].text == "notes of monday"
            assert (await client.get_prompt("up__greet", {"name": "Ada"})).messages[0].content.text == "Hello, Ada"
            ref = types.PromptReference(type="ref/prompt", name="up__greet")
            assert (await client.complete(ref, {"name": "name", "value": "A"})).completion.values == ["Ada"]

            assert (await text(client, "ask"), await text(client, "sample")) == ("teal", "Hi")
            assert words(journal) == ["asking"]  # What a tool did before asking is not done again.

            await client.call_tool("up__work", progress_callback=on_progress)
            await until(lambda: progress == [(1, 2), (2, 2)] and logs == ["careful"])

            waiting = asyncio.create_task(text(client, "wait_for", file=str(tmp_path / "never")))
            await until(lambda: "waiting" in words(journal))
            waiting.cancel()
            await until(lambda: "cancelled" in words(journal))

            if mode == "legacy":
                await client.subscribe_resource("notes://today")
            else:
                listen = client.listen(tools_list_changed=True, resource_subscriptions=["notes://today"])
                await stack.enter_async_context(listen)
            notices.clear()
            await text(client, "touch")
            await text(client, "grow")
            await until(lambda: {"notifications/resources/updated", "notifications/tools/list_changed"} <= {*notices})
            assert await text(client, "added") == "new"


@pytest.mark.parametrize("mode", ["legacy", "auto"])
@pytest.mark.parametrize(
    ("era", "keys", "expected"),
    [
        ("legacy", {"roots": ["/srv/data"]}, "file:///srv/data"),
        ("modern", {"roots": ["/srv/data"]}, "file:///srv/data"),
        ("legacy", {"scope": "caller"}, "file:///mine"),
    ],
)
async def test_roots(mode, era, keys, expected):
    async with served(up=kit(era, **keys)) as bus:
        async with sdk_client(f"{bus.url}/mcp", bus.token, mode, list_roots_callback=my_roots) as client:
            assert await text(client, "roots") == expected


async def test_a_shared_legacy_server_never_learns_a_callers_roots():
    async with (
        served(up=kit("legacy")) as bus,
        sdk_client(f"{bus.url}/mcp", bus.token, list_roots_callback=my_roots) as client,
    ):
        with pytest.raises(Exception, match="supports roots"):
            await text(client, "roots")


@pytest.mark.parametrize(
    ("kind", "keys"), [("legacy /mcp", {}), ("modern stdio", {}), ("legacy stdio", {"scope": "session"})]
)
async def test_each_question_goes_to_its_own_caller(kind, keys, tmp_path):
    async def asked(bus, colour):
        async with sdk_client(f"{bus.url}/mcp", bus.token, "legacy", elicitation_callback=answering(colour)) as client:
            return await text(client, "ask", after=str(tmp_path / "go"))

    with upstream(kind, tmp_path / "journal") as entry:
        async with served(up=entry | keys) as bus:
            both = asyncio.gather(asked(bus, "red"), asked(bus, "blue"))
            await until(lambda: words(tmp_path / "journal").count("waiting") == 2)
            (tmp_path / "go").touch()
            assert await both == ["red", "blue"]


async def test_a_question_whose_caller_is_unknowable_is_refused(tmp_path):
    asked = []

    async def elicit(params):
        asked.append(params)

    async with bus_of(up=kit("legacy", {"JOURNAL": tmp_path / "journal"})) as bus:
        other = asyncio.create_task(bus.call("up:wait_for", {"file": str(tmp_path / "go")}, elicit=elicit))
        await until(lambda: words(tmp_path / "journal"))
        with pytest.raises(McpError, match="scope: caller"):
            await bus.call("up:ask", elicit=elicit)
        (tmp_path / "go").touch()
        assert (await other).text == "released" and asked == []


async def test_a_modern_user_is_asked_while_another_of_their_calls_runs(tmp_path):
    async def elicit(context, params):
        return types.ElicitResult(action="accept", content={"colour": "teal"})

    async with served(up=kit("legacy", {"JOURNAL": tmp_path / "journal"})) as bus:
        made = await bus.operate("token_create", name="ann", roles=["client"])
        async with sdk_client(f"{bus.url}/mcp", made["token"], elicitation_callback=elicit) as client:
            other = asyncio.create_task(client.call_tool("up__wait_for", {"file": str(tmp_path / "go")}))
            await until(lambda: words(tmp_path / "journal"))
            assert "teal" in (await client.call_tool("up__ask", {})).content[0].text
            (tmp_path / "go").touch()
            assert (await other).content[0].text == "released"


async def test_a_parked_call_is_resumed_once_and_only_as_it_was():
    can_ask, answer = {"elicitation": {}}, {"action": "accept", "content": {"colour": "teal"}}
    async with served(up=kit("legacy")) as bus, web(bus) as client:

        async def call(name="up__ask", **more):
            return (await client.post("/mcp", **modern("tools/call", can_ask, name=name, **more))).json()

        first = (await call())["result"]
        state, answers = first["requestState"], dict.fromkeys(first["inputRequests"], answer)
        assert (await call(requestState=state[:-1] + "x", inputResponses=answers))["error"]["code"] == -32602
        assert (await call("up__pid", requestState=state, inputResponses=answers))["error"]["code"] == -32602
        again = (await call(requestState=state, inputResponses={}))["result"]
        assert again["inputRequests"] == first["inputRequests"]
        last = await call(requestState=again["requestState"], inputResponses=answers)
        assert last["result"]["content"][0]["text"] == "teal"
        assert "Outcome unknown" in (await call(requestState=state, inputResponses=answers))["error"]["message"]


async def test_a_bus_plugs_into_a_bus():
    async def elicit(params):
        return {"colour": "teal"}

    async with (
        served(up=kit("legacy")) as inner,
        bus_of(inner={"url": f"{inner.url}/mcp", "headers": {"Authorization": f"Bearer {inner.token}"}}) as bus,
    ):
        assert (await bus.call("inner:up__ask", elicit=elicit)).text == "teal"
