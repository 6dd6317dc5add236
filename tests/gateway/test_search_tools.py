"""What `search_tools` answers."""

import json
from pathlib import Path

import pytest
from gateway.rig import bus_of, raw
from hypothesis import given, settings
from hypothesis import strategies as st

from toolbus.catalog.normalize import definitions, entries
from toolbus.catalog.signatures import MAX_LINE, signature
from toolbus.protocol.endpoint import Caller, Request, RequestContext
from toolbus.protocol.revisions import TOOL
from toolbus.upstreams.settings import ServerSettings

SHOP = {"python": f"{Path(__file__).with_name('shop.py')}:server"}
KEYS = {"mode": "search", "roles": {"clerk": {"allow": ["shop:*"], "deny": ["shop:refund", "shop:salaries"]}}}


@pytest.fixture(autouse=True)
def words_alone(monkeypatch):
    monkeypatch.setenv("TOOLBUS_SEMANTIC", "off")


async def search(bus, query, role="client", **options):
    request = Request("tools/call", {"name": "search_tools", "arguments": {"query": query, **options}})
    result = await bus.node.views.handle(request, RequestContext(Caller("ann", (role,))))
    return result["content"][0]["text"]


def signature_of(tool):
    [entry] = entries("s", ServerSettings(command="unused"), TOOL, definitions(TOOL, [{"name": "t", **tool}])[0])
    return signature(entry)


async def test_a_search_gives_signatures_and_ids_give_full_schemas():
    async with bus_of(KEYS, shop=SHOP) as bus:
        best = (await search(bus, "库存")).splitlines()[0]
        assert best == "shop:get_stock(warehouse item [limit:int]) Count an item in the inventory"
        listed = {tool["id"]: tool["inputSchema"] for tool in await bus.tools()}
        named = json.loads(await search(bus, "shop:refund, shop__get_stock"))["tools"]
        assert [tool["inputSchema"] for tool in named] == [listed["shop:refund"], listed["shop:get_stock"]]
        assert json.loads(await search(bus, "退款", full=True))["tools"][0] == named[0]
        assert "force" not in await search(bus, "shop:refund", "clerk")
        for id in ("shop:refund", "shop:missing"):  # A hidden tool looks like one that does not exist.
            assert (await search(bus, id, "clerk")).startswith(f"There is no tool {id}.")
        assert "Nothing matches" in await search(bus, "xyzzy")


async def test_prompts_and_resources_are_found_within_a_role():
    async with bus_of(KEYS, shop=SHOP) as bus:
        assert (await search(bus, "a late parcel")).startswith("prompt shop__apology(customer) Write to a customer")
        assert (await search(bus, "员工")).startswith("resource shop://files/salaries What each employee earns")
        assert "salaries" not in await search(bus, "employee files", "clerk")
        assert "resource" not in await search(bus, "what an item costs", kind="tools")
        assert [each["id"] for each in await bus.operate("search", query="parcel", kind="prompts")] == ["shop:apology"]
        assert await bus.search("parcel") == []


async def test_many_resources_leave_room_for_tools():
    tools = [{"name": f"tool_{number}", "description": "Anything about a report."} for number in range(9)]
    resources = [{"uri": f"file:///report/{number}", "name": f"report {number}"} for number in range(50)]
    async with bus_of(KEYS, up=raw(tools)) as bus:
        await bus.tools()
        bus.node.catalog.update("up", {"tools": tools, "resources": resources})
        for options, expected in (({}, 3), ({"kind": "resources"}, 10)):
            lines = (await search(bus, "report", **options)).splitlines()
            assert (len(lines), sum(line.startswith("resource") for line in lines)) == (10, expected)


def test_a_signature_shows_required_parameters_first_with_their_types():
    properties = {
        "labels": {"type": "array", "items": {"$ref": "#/$defs/Label"}},
        "state": {"anyOf": [{"enum": ["open", "closed"]}, {"type": "null"}]},
        "id": {"type": ["integer", "string"]},
        "q": {"type": "string"},
        "v": {},
        "page size": {"type": "string"},
    }
    schema = {"properties": properties, "required": ["id"], "$defs": {"Label": {"type": "object"}}}
    shown = signature_of({"description": "Edit an\nissue, e.g. its state. More.", "inputSchema": schema})
    parameters = "id:int|str [labels:list[dict] state:'open'|'closed' q v:any 'page size']"
    assert shown == f"s:t({parameters}) Edit an issue, e.g. its state"


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


TEXT = {"type": "string"}
EDIT = record("old", "new", count={"type": "integer"}, old=TEXT, new=TEXT)
TREE = record("name", name=TEXT, children={"type": "array", "items": {"$ref": "#/$defs/Tree"}})


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"type": "array", "items": EDIT}, "list[{old new [count:int]}]"),
        ({"anyOf": [{"$ref": "#/$defs/Edit"}, {"type": "null"}]}, "{old new [count:int]}"),
        ({"$ref": "#/$defs/Tree"}, "{name [children:list[{name [children:list[{…}]]}]]}"),
        ({"oneOf": [EDIT, TREE]}, "{…}"),
        ({"type": "object", "additionalProperties": TEXT}, "dict"),
    ],
)
def test_a_signature_shows_the_keys_of_an_object(schema, shown):
    inputs = record("value", value=schema) | {"$defs": {"Edit": EDIT, "Tree": TREE}}
    assert signature_of({"inputSchema": inputs}) == f"s:t(value:{shown})"


def test_keys_do_not_push_out_a_parameter():
    wide = record("key_99", **{f"key_{number}": TEXT for number in range(100)})
    shown = signature_of({"description": "Save", "inputSchema": record("first", first=wide, second=wide, last=TEXT)})
    assert shown.startswith("s:t(first:{key_99 [key_0 key_1 ") and shown.endswith(" …]} [second:{…} last]) Save")


async def test_call_tool_suggests_the_id_that_search_shows():
    async with bus_of(KEYS, shop=SHOP) as bus:
        for wrong, meant in (
            ("get_stock", "shop:get_stock"),
            ("shop:get_stok", "shop:get_stock"),
            ("shop__get_stok", "shop__get_stock"),
        ):
            request = Request("tools/call", {"name": "call_tool", "arguments": {"name": wrong}}, id=1)
            result = await bus.node.views.handle(request, RequestContext(Caller("ann", ("clerk",))))
            assert result["content"][0]["text"].endswith(f"Did you mean {meant!r}?")


KEYWORDS = ["type", "enum", "items", "anyOf", "$ref", "#", "properties", "required", "array", "object", "string"]
WORDS = st.sampled_from(KEYWORDS) | st.text()
JUNK = st.recursive(st.none() | WORDS, lambda each: st.lists(each) | st.dictionaries(WORDS, each), max_leaves=8)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.text(), st.dictionaries(st.text(), JUNK))
def test_any_signature_is_one_short_line(description, properties):
    line = signature_of({"description": description * 30, "inputSchema": {"properties": properties}})
    assert line.startswith("s:t(") and len(line.encode()) <= MAX_LINE and len(line.splitlines()) == 1
