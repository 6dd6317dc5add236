"""What the console shows is true, and stays so while it is on show."""

import asyncio
import base64
import os
import re
import time
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path

from cryptography.fernet import Fernet
from playwright.async_api import expect
from support import TOKEN, toolbus

from console.actions import button, go, press, shows, skip_pause
from console.conftest import LONG
from toolbus.protocol.endpoint import Request, RequestContext
from toolbus.telemetry.counters import CallCounters


async def test_a_price_is_shown_and_debts_are_not_added_to_earnings(node, visit):
    pia = await node.token("pia", "lead")
    await node.call("bank:rate")
    await node.call("bank:rate")
    await node.call("vault:rate", pia)
    page = await visit("catalog?id=bank:rate", pia)
    await shows(page, "0.352 a call")
    await go(page, "Market")
    await expect(page.locator(".facts div")).to_have_text(["You owe0.20", "You are owed0.704"])


async def test_any_failure_is_found_and_its_cause_is_shown_but_not_stored_as_text(node, visit):
    fay = await node.token("fay", "intern")
    await node.call("shop:price", fay, item="tea")
    await node.call("shop:price", fay, item="saffron-4711")
    await node.call("shop:price", fay, item=[])
    for id in ("shop:order", "shop:absent"):
        await node.post("api/call", fay, id=id)
    page = await visit("calls?caller=fay")
    await page.get_by_label("Outcome").select_option(label="Any failure")
    await page.get_by_label("Period").select_option(label="Last hour")
    await expect(page.locator("tbody .badge")).to_have_text(["not found", "denied", "invalid", "error"])
    assert not await node.operate("audit", caller="fay", last=0.001)

    short_id = await page.locator("tbody tr").last.locator("a").last.inner_text()
    await page.get_by_label("Trace").fill(short_id)
    await page.keyboard.press("Enter")
    await expect(page.locator("tbody .badge")).to_have_text(["error"])
    await page.get_by_role("link", name=short_id).click()
    await shows(page, "There is no saffron-4711.")

    [row] = await node.operate("audit", trace=short_id)
    assert "saffron" in (await node.operate("trace", fay, id=row["trace"]))["spans"][0]["cause"]
    assert not (await node.operate("trace", await node.token("gus", "lead"), id=row["trace"]))["spans"]
    stored = (file for file in Path(node.home).rglob("*") if file.is_file())
    assert not any(b"saffron-4711" in file.read_bytes() for file in stored)


async def test_calls_stay_live_past_their_first_page_and_under_a_selection(node, visit):
    lee = await node.token("lee", "intern")
    await asyncio.gather(*(node.call("shop:price", lee, item="tea") for _ in range(52)))
    page = await visit("calls", lee)
    rows = page.locator("tbody tr")
    await expect(rows).to_have_count(50)
    await button(page, "Show older").press("Enter")
    await expect(rows).to_have_count(52)
    await expect(page.locator("main :focus")).to_have_count(1)
    chosen = rows.nth(3).get_by_role("link").last
    await chosen.focus()
    await chosen.evaluate("link => getSelection().selectAllChildren(link)")
    text = await chosen.inner_text()
    await node.call("shop:photo", lee)
    await skip_pause(page)
    await expect(rows).to_have_count(53)
    assert await page.evaluate("[getSelection().toString(), document.activeElement.innerText]") == [text, text]


async def test_tools_runs_and_approvals_go_past_their_first_page(node, visit):
    page = await visit(f"catalog?server={LONG}")
    await press(page, "Show more")
    await expect(page.locator(".list a")).to_have_count(60)

    ray = await node.token("ray", "lead")
    for _ in range(51):
        await node.operate("start", ray, agent="quick")
    page = await visit("runs", ray)
    await press(page, "Show older")
    await expect(page.locator("tbody tr")).to_have_count(51)

    orders = ({"id": "shop:order", "arguments": {"item": f"lot {number}"}} for number in range(51))
    calls = asyncio.gather(*(node.post("api/call", ray, **each) for each in orders))
    await go(page, "Approvals")
    await press(page, "Show more")
    await expect(page.locator(".approval", has_text="lot")).to_have_count(51)
    await node.operate("token_revoke", name="ray")
    await calls


async def test_a_page_whose_first_load_fails_tries_again(visit):
    page = await visit("access", routes={"tokens": lambda route: route.abort()})
    await expect(page.get_by_role("alert")).to_contain_text("The node does not answer")
    await page.unroute_all()
    await skip_pause(page)
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_a_slow_registry_holds_up_nothing_else_and_a_late_reply_is_dropped(visit):
    held = asyncio.Queue()
    page = await visit("market", routes={"market_search": held.put_nowait}, wait=False)
    await shows(page, "example/bank")
    first = await held.get()
    await page.get_by_label("Search").fill("maps")
    await page.keyboard.press("Enter")
    second = await held.get()
    await second.fulfill(json={"servers": [], "warnings": ["For the new words."]})
    await first.fulfill(json={"servers": [], "warnings": ["For the old words."]})
    await expect(page.get_by_role("status")).to_have_text("For the new words.")


async def test_a_failed_loop_shows_its_cause(node, visit):
    page = await visit(f"run?id={await node.start('loop')}")
    await expect(page.locator("h1 .badge")).to_have_text("failed")
    await page.locator(".node").click()
    await expect(page.locator("dialog")).to_contain_text("There is no oil.")


async def test_a_time_in_an_address_means_the_same_in_every_zone(visit):
    tokyo = await visit("calls", timezone_id="Asia/Tokyo")
    await tokyo.get_by_label("From").fill("2027-01-02T09:30")
    await expect(tokyo).to_have_url(re.compile("since=2027-01-02T00%3A30%3A00.000Z"))
    elsewhere = await visit(tokyo.url)
    local = datetime(2027, 1, 2, 0, 30, tzinfo=UTC).astimezone()
    await expect(elsewhere.get_by_label("From")).to_have_value(f"{local:%Y-%m-%dT%H:%M}")


def sealed(node, text, age):
    """What the node would have handed out `age` seconds ago."""
    [file] = Path(node.home).rglob("console.key")
    key = base64.urlsafe_b64encode(sha256(file.read_text().strip().encode()).digest())
    return Fernet(key).encrypt_at_time(text.encode(), int(time.time()) - age).decode()


async def test_an_old_session_and_link_are_refused_and_a_new_link_leads_to_the_address(node, visit):
    page = await visit("calls?tool=shop:*")
    assert (await node.post("api/whoami", f"console_{sealed(node, TOKEN, 11 * 3600)}")).status_code == 200
    expired = f"console_{sealed(node, TOKEN, 13 * 3600)}"
    await page.evaluate("session => sessionStorage.setItem('toolbus /tools/', session)", expired)
    await skip_pause(page)
    await expect(page.get_by_role("status")).to_contain_text("Your session has ended")
    await page.goto(f"{node.url}/#code={sealed(node, '', 16 * 60).rstrip('=')}")
    await expect(page.get_by_role("status")).to_contain_text("too old")
    await page.goto(f"{node.url}/#code={sealed(node, '', 14 * 60).rstrip('=')}")
    await expect(page.get_by_label("Tool")).to_have_value("shop:*")


async def test_the_prefix_is_enough_without_its_slash(node, visit):
    page = await visit(f"{node.url}#/cluster")
    await expect(page.get_by_role("heading", name="Cluster")).to_be_visible()


def test_one_slow_call_is_its_own_median():
    counters = CallCounters()
    counters.count(Request("tools/call", {}), RequestContext(), "ok", 21_000_000)
    counters.tick(10)
    assert counters.history(10, 60, 60)["p50"] == counters.by_server()[""]["p95"] == 21_000


async def test_idle_servers_are_ready_and_nodes_are_in_doubt_without_redis(node, visit):
    status = await node.operate("status")
    status["servers"] = [each | {"state": "idle"} for each in status["servers"][:4]]
    status["servers"][0]["state"] = "running"
    [own] = await node.operate("nodes")
    own["problem"] = "Redis cannot be reached."
    nodes = [own, own | {"id": "gone", "kind": "worker", "self": False}]
    routes = {"status": lambda route: route.fulfill(json=status), "nodes": lambda route: route.fulfill(json=nodes)}
    page = await visit(routes=routes)
    await shows(page, "4 servers: 1 running, 3 ready to start on demand")
    await go(page, "Cluster")
    await expect(page.get_by_role("status")).to_contain_text("Redis cannot be reached.")
    await expect(page.get_by_role("row", name="worker")).to_contain_text("may be gone")


async def test_templates_lists_and_free_form_objects_have_fields(node, visit):
    page = await visit("catalog?kind=resources&server=bank")
    await page.locator(".list a").click()
    await page.get_by_label("account").fill("a/b c")
    await page.get_by_label("year").fill("2026")
    await press(page, "Read")
    await expect(page.locator(".result")).to_contain_text("The statement of a/b c for 2026.")

    await page.goto(f"{node.url}/#/catalog?id=bank:label")
    for name in ("one", "two"):
        await press(page, "Add to names")
        await page.keyboard.type(name)
    await button(page, "Remove").first.click()
    await press(page, "Add to notes")
    await page.keyboard.type("size")
    await page.get_by_label("value").fill("3")
    await press(page, "Edit as JSON")
    await press(page, "Use the form")
    await press(page, "Call")
    await expect(page.locator(".result")).to_contain_text("['two'] {'size': 3}")


def test_the_command_line_lists_every_kind_of_failure(node):
    env = os.environ | {"TOOLBUS_HOME": node.home}
    toolbus("call", "-c", node.config, "shop:quote", env=env)
    listed = toolbus("audit", "-c", node.config, "--failed", "--tool", "shop:quote", "--format", "csv", env=env).stdout
    assert ",invalid," in listed and ",ok," not in listed
