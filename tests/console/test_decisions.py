"""A decision applies to exactly what was shown, once."""

import asyncio

import pytest
from playwright.async_api import expect
from support import until

from console.actions import button, go, press, shows, skip_pause


@pytest.fixture
def account(tmp_path):
    return str(tmp_path / "account")


async def test_a_double_click_approves_one_payment(node, visit, account):
    run = await node.start("twice", account=account)
    page = await visit(f"run?id={run}")
    await button(page, "Approve").click()
    await expect(page.locator(".question h2")).to_contain_text("tax")
    await expect(button(page, "Approve")).to_be_enabled()
    box = await button(page, "Approve").bounding_box()
    await page.mouse.move(box["x"] + 5, box["y"] + 5)
    await page.mouse.down(click_count=2)  # The second half of a slow double click.
    await page.mouse.up(click_count=2)
    await expect(button(page, "Approve")).to_be_enabled()
    assert [each["step"] for each in (await node.settled(run))["waiting"]] == ["tax"]
    assert await node.paid(account) == [1000]


async def test_an_answer_is_for_one_question_only(node, account):
    run = await node.start("twice", account=account)
    [asked] = (await node.settled(run))["waiting"]
    answer = {"id": run, "verdict": "approve", "shown": asked["shown"]}
    replies = await asyncio.gather(*(node.post("api/decide", **answer) for _ in range(3)))
    assert sorted(reply.status_code for reply in replies) == [200, 400, 400]
    await node.settled(run)
    assert "now asks something else" in (await node.post("api/decide", **answer)).text
    assert "does not wait" in (await node.post("api/decide", id=run, verdict="approve", step="rent")).text
    assert await node.paid(account) == [1000]


async def test_an_answer_that_names_no_question_is_for_the_one_that_was_shown(node, account):
    run = await node.start("twice", account=account)
    await node.settled(run)
    await node.operate("decide", id=run, verdict="approve")
    assert (await node.operate("run", id=run, wait=30, peek=True))["waiting"][0]["step"] == "tax"
    assert "have not been shown" in (await node.post("api/decide", id=run, verdict="approve")).text
    assert await node.paid(account) == [1000]
    await node.operate("run", id=run)
    await node.operate("decide", id=run, verdict="approve")
    assert (await node.settled(run))["state"] == "done"


async def test_a_repeated_answer_is_not_saved_for_the_next_question(node, account, tmp_path):
    run = await node.start("branches", account=account, file=str(tmp_path / "never"))

    async def asks():
        return (await node.operate("run", id=run))["waiting"]

    await until(asks)
    await node.operate("decide", id=run, verdict="approve")
    assert "asks nothing now" in (await node.post("api/decide", id=run, verdict="approve")).text
    await node.operate("cancel", id=run)


async def test_an_edit_is_checked_and_is_kept_after_a_failure(node, visit, account, tmp_path):
    (tmp_path / "account").touch()
    run = await node.start("once", account=account)
    page = await visit(f"run?id={run}")
    await press(page, "Edit…")
    await page.get_by_label("amount").fill("1.5")
    await press(page, "Go on with this")
    await expect(page.locator("dialog").get_by_role("alert")).to_contain_text("the step still waits")
    await page.get_by_label("amount").fill("10")
    await press(page, "Go on with this")
    await expect(page.get_by_role("alert")).to_contain_text("is frozen")
    (tmp_path / "account").unlink()
    await press(page, "Resume")
    await expect(page.locator(".question")).to_contain_text("as owner edited them")
    await expect(page.locator(".question pre")).to_contain_text('"amount": 10\n')
    await press(page, "Approve")
    await expect(page.locator("h1 .badge")).to_have_text("done")
    assert await node.paid(account) == [10]


async def define(node, server, name, form):
    async def is_listed():
        reply = await node.post("api/versions", tool=f"{server}:{name}")
        return len(reply.json().get("history", [])) > earlier and latest(reply) == wanted

    def latest(reply):
        after = reply.json()["history"][0]["after"]
        return after and [each["type"] for each in after["inputSchema"]["properties"].values()]

    types = {
        "first": ["integer", "string"],
        "swapped": ["string", "integer"],
        "longer": ["string", "integer", "boolean"],
    }
    wanted = types.get(form)
    earlier = len((await node.post("api/versions", tool=f"{server}:{name}")).json().get("history", []))
    await node.call(f"{server}:define", name=name, form=form)
    await until(is_listed)


async def test_a_second_change_is_not_accepted_with_the_first(node, visit):
    async def change_again(route):
        await define(node, "bank", "move", "longer")
        await route.continue_()

    await define(node, "bank", "move", "first")
    await define(node, "bank", "move", "swapped")
    page = await visit("catalog?id=bank:move")
    waiting = page.locator(".change").first
    await expect(waiting.locator("mark.good")).to_have_text(['"type": "string"', '"type": "integer"'])
    await expect(waiting).to_contain_text("Callers already get this")
    await page.route("**/api/accept_versions", change_again, times=1)
    await press(page, "Accept")
    await expect(page.locator("dialog")).to_contain_text("has changed again")
    await press(page, "Close")
    await expect(waiting).to_contain_text("c is now required")
    await press(page, "Accept")
    await expect(button(page, "Accept")).to_have_count(0)
    assert not (await node.operate("versions", tool="bank:move"))["waiting"]


async def test_held_new_and_removed_tools_are_shown_and_accepted_one_by_one(node, visit):
    for name in ("changed", "dropped"):
        await define(node, "vault", name, "first")
    await node.operate("lock", server="vault")
    for name, form in {"changed": "swapped", "dropped": None, "fresh": "first"}.items():
        await define(node, "vault", name, form)
    page = await visit("catalog?id=vault:changed&server=vault")
    await expect(page.locator(".list .badge")).to_have_text(["held", "removed", "held"])
    await expect(page.locator(".detail")).to_contain_text("Nobody can use this tool")
    await expect(page.get_by_role("alert")).to_have_count(0)
    await press(page, "Accept")
    await expect(button(page, "Call")).to_be_visible()
    await go(page, "Changes")
    cards = page.locator(".card", has=button(page, "Accept")).filter(has_text="vault:")
    await expect(cards.locator(".badge")).to_have_text(["removed", "live", "new", "held"])
    await press(cards.last, "Accept")
    await expect(cards).to_have_count(1)
    left = (await node.operate("lock", check=True, server="vault"))["changes"]
    assert [each["id"] for each in left] == ["vault:dropped"]


async def test_a_double_click_makes_one_call_with_what_the_form_shows(node, visit, account):
    page = await visit("catalog?id=bank:pay")
    await page.get_by_label("account").fill("prod.txt")
    await press(page, "Edit as JSON")
    await page.get_by_label("Arguments").fill('{"account": "test.txt" "amount": 5}')
    await press(page, "Use the form")
    await expect(page.get_by_role("alert")).to_contain_text("Check the quotes, commas and brackets")
    await page.get_by_label("Arguments").fill(f'{{"account": "{account}", "amount": 5}}')
    await press(page, "Use the form")
    await expect(page.get_by_label("account")).to_have_value(account)
    await button(page, "Call").dblclick(delay=100)
    await expect(page.locator(".result")).to_contain_text("Paid 5")
    await expect(button(page, "Call")).to_be_enabled()
    assert (await node.paid(account), await node.paid("prod.txt")) == ([5], [])

    await page.get_by_label("amount").fill("five")
    await press(page, "Call")
    await expect(page.get_by_role("alert")).to_contain_text("amount must be a number")
    await expect(page.locator(".outcome")).to_be_empty()


async def test_an_empty_required_field_stops_a_tool_a_prompt_and_a_run(node, visit):
    page = await visit()
    sent = []
    await page.route(lambda url: url.endswith(("/asking", "/start")), lambda route: sent.append(route))
    for where, verb, name in [
        ("catalog?id=shop:price", "Call", "item"),
        ("catalog?kind=prompts&id=shop:greeting", "Get", "name"),
        ("runs?agent=agents:once", "Start", "account"),
    ]:
        await page.goto(f"{node.url}/#/{where}")
        await press(page, verb)
        await expect(page.get_by_role("alert")).to_have_text(f"{name} is required.")
        await expect(page.get_by_role("textbox", name=f"{name} string")).to_be_focused()
    assert not sent


async def approval_of(node, item, state="pending"):
    async def find():
        listed = await node.operate("approvals", all=True)
        return [each["id"] for each in listed if each["state"] == state and each["arguments"] == {"item": item}]

    await until(find)
    return (await find())[0]


async def state_of(node, id):
    return next(each["state"] for each in await node.operate("approvals", all=True) if each["id"] == id)


async def order(page, item):
    await page.get_by_label("item").fill(item)
    await press(page, "Call")
    await shows(page, "Waiting for approval")


async def test_a_waiting_caller_may_look_elsewhere_cancel_or_be_revoked(node, visit):
    page = await visit("catalog?server=shop&id=shop:order", await node.token("wanda", "lead"))
    await shows(page, "needs approval")
    await order(page, "figs")
    await go(page, "Calls")
    await node.operate("deny", id=await approval_of(node, "figs"), reason="No figs today.")
    await page.go_back()
    await expect(page.locator(".outcome")).to_contain_text("No figs today.")

    await order(page, "dates")
    id = await approval_of(node, "dates")
    async with page.expect_response("**/api/cancel_approval"):
        await press(page, "Cancel")
    assert await state_of(node, id) == "cancelled"

    await order(page, "nuts")
    await node.operate("token_revoke", name="wanda")
    await expect(page.get_by_role("status")).to_contain_text("its token was revoked")


async def test_an_approved_call_is_no_longer_said_to_wait(node, visit, served_file, tmp_path):
    await served_file.extend(approve=["shop:wait_for"])
    page = await visit("catalog?id=shop:wait_for")
    await page.get_by_label("file").fill(str(tmp_path / "gate"))
    await press(page, "Call")
    await shows(page, "on the Approvals page")
    [request] = [each for each in await node.operate("approvals") if each["tool"] == "shop:wait_for"]
    await node.operate("approve", id=request["id"])
    await shows(page, "Approved. The call is running.")
    (tmp_path / "gate").touch()
    await shows(page, "It is there.")


async def test_a_cancelled_run_no_longer_waits_for_an_approver(node):
    run = await node.start("buyer", item="limes")
    id = await approval_of(node, "limes")

    async def is_told():
        return id in (await node.operate("run", id=run))["steps"][-1]["summary"]

    await until(is_told)
    await node.operate("cancel", id=run)
    assert await state_of(node, id) == "cancelled"


async def test_an_unused_approval_is_taken_back(node, visit):
    caller = await visit("catalog?id=shop:order")
    await order(caller, "plums")
    id = await approval_of(node, "plums")
    stranger = await node.token("sam", "lead")
    assert await node.operate("cancel_approval", stranger, id=id) == {"cancelled": False}
    await caller.reload()  # The call ends, and its request stays open for a retry.
    await go(caller, "Approvals")
    await press(caller.locator(".approval", has_text="plums"), "Approve")
    await press(caller, "Take back…")
    await press(caller, "Take back")
    await expect(caller.locator("dialog")).to_have_count(0)
    assert await state_of(node, id) == "denied"


async def test_a_run_is_finished_from_its_page_when_an_inner_run_waits(node, visit, account):
    run = await node.start("outer", account=account)
    page = await visit(f"run?id={run}")
    inner = (await node.settled(run))["waiting"][0]["inner_run"]
    await expect(page.get_by_role("link", name=f"the run {inner}")).to_have_attribute("href", f"#/run?id={inner}")
    await press(page, "Approve")
    await expect(page.locator("h1 .badge")).to_have_text("done")
    assert await node.paid(account) == [1000]


async def test_a_branch_is_answered_while_another_runs_and_a_steps_dialog_follows(node, visit, account, tmp_path):
    run = await node.start("branches", account=account, file=str(tmp_path / "gate"))
    page = await visit(f"run?id={run}")
    await expect(page.locator(".card", has_text="Inputs")).to_contain_text(account)
    await press(page, "Approve")
    await expect(page.locator(".question")).to_have_count(0)
    await page.locator(".node", has_text="slow").click()
    await expect(page.locator("dialog .badge")).to_have_text("running")
    (tmp_path / "gate").touch()
    assert (await node.settled(run))["state"] == "done"
    await skip_pause(page)
    await expect(page.locator("dialog .result")).to_contain_text("It is there.")
    await page.keyboard.press("Escape")
    await expect(page.locator(".node", has_text="slow")).to_be_focused()
    assert await node.paid(account) == [1000]
    await go(page, "Runs")
    await expect(page.get_by_role("row", name="branches").first).to_contain_text("account:")
