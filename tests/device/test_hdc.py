"""The hdc bridge against the stand-in: formats, quoting, failures, and devices that come and go."""

import asyncio
import base64
import os
import threading
from pathlib import Path

import pytest
from device.standin.server import PICTURE
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from support import PATIENCE, free_port, toolbus, until

from toolbus import Bus
from toolbus.device.doctor import check
from toolbus.device.hdc import link
from toolbus.device.server import create
from toolbus.device.settings import DeviceSettings
from toolbus.protocol.errors import UsageError

both_eras = pytest.mark.parametrize("hdc", ["old", "new"], indirect=True)
both_ways = pytest.mark.parametrize("way", ["socket", "program"])


async def error_of(call):
    result = await call
    assert result.is_error, result
    return result.text


@both_eras
@both_ways
async def test_device_info_takes_one_round_trip(hdc, phone, connect, way):
    client, trips = await connect(way), phone.trips
    assert (await client.call("get_device_info")).data == {
        "id": "A",
        "name": "Example Phone",
        "brand": "EXAMPLE",
        "model": "EX-A",
        "type": None,
        "os": {"old": "HarmonyOS", "new": "OpenHarmony-6.1.1.35"}[hdc.era],
        "os_version": "EX 5.0.0.22(SP35)",
        "api_level": 12,
        "cpu": "arm64-v8a",
        "screen": {"width": 1260, "height": 2720, "on": True, "density": 3.25},
        "battery": {"percent": 87, "state": "charging", "plugged": "usb", "celsius": 28.1},
    }
    assert phone.trips == trips + 1


@both_eras
async def test_network_apps_and_peers(client):
    assert (await client.call("get_network")).data == {
        "connected": True,
        "wifi": {"ssid": "家里 5G", "rssi": -45},
        "interfaces": [{"name": "wlan0", "addresses": ["192.0.2.10", "fe80::1"]}],
    }
    assert (await client.call("list_apps")).data == {"apps": ["com.example.clock", "com.example.notes"]}
    app = (await client.call("get_app", bundle="com.example.notes")).data
    assert (app["main_ability"], app["install_timestamp"]) == ("EntryAbility", "1717042117419")
    assert (await client.call("list_peers")).data == {"peers": [{"name": "Tablet", "network_id": "1a2b**9f"}]}


async def test_logs_are_read_and_may_quote_a_failure(client, phone):
    first, second = (await client.call("get_logs", level="warning")).data["entries"]
    assert first == {
        "time": "04-19 17:02:14.735",
        "pid": 5394,
        "level": "info",
        "tag": "testTag",
        "text": "saved: 你好",
    }
    assert second["text"] == "it said\n[Fail]Not match target founded"
    assert phone.calls("hilog") == [["hilog", "-z", "100", "-L", "W,E,F"]]


LINES = [("net", "to a.example (c)"), ("net", "to aXexample"), ("^ui,2", "长" * 50), ("ui", "*")]


@pytest.mark.parametrize(
    ("wanted", "flags", "kept"),
    [
        ({"contains": "to a", "tag": "net"}, ["100", "-T", "net", "-e", "to a"], [0, 1]),
        ({"contains": "a.example (c)"}, ["65535", "-e", "example "], [0]),
        ({"contains": "*"}, ["65535"], [3]),
        ({"contains": "长" * 50}, ["65535", "-e", "长" * 31], [2]),
        ({"tag": "^ui,2"}, ["65535"], [2]),
        ({"tag": "n" * 32}, ["65535"], []),
    ],
)
async def test_a_log_filter_is_plain_text_though_hilog_would_read_a_pattern(client, phone, wanted, flags, kept):
    phone.says("hilog", "".join(f"04-19 17:02:14.735     1     1 I A03200/{tag}: {text}\n" for tag, text in LINES))
    entries = (await client.call("get_logs", wanted)).data["entries"]
    assert [(each["tag"], each["text"]) for each in entries] == [LINES[at] for at in kept]
    assert phone.calls("hilog") == [["hilog", "-z", flags[0], "-L", "I,W,E,F", *flags[1:]]]


async def test_a_battery_that_is_unknown_is_left_out(client, phone):
    phone.says("hidumper", "capacity: 4294967295 \npresent: 1 ")
    assert (await client.call("get_device_info")).data["battery"] is None


async def test_a_recordings_screen_does_not_turn_the_real_one(client, phone):
    panel = "powerStatus=POWER_STATUS_ON, render resolution=1080x1920"
    phone.says("hidumper", f"{panel}\nBounds<L,T,W,H>: 0, 0, 1080, 1920,\nBounds<L,T,W,H>: 0, 0, 1920, 1080,")
    assert (await client.call("get_device_info")).data["screen"]["width"] == 1080


async def test_text_that_the_programs_code_page_lacks_is_refused(connect, phone, monkeypatch):
    monkeypatch.setattr(link, "ARGUMENT_ENCODING", "cp1252")
    assert "--hdc-port" in await error_of((await connect("program")).call("type_text", text="你好"))
    assert not phone.calls("uitest", "uiInput")


@both_eras
@both_ways
async def test_a_screenshot_arrives_whole_and_leaves_no_file(hdc, phone, connect, way):
    (image,) = (await (await connect(way)).call("screenshot")).content
    assert base64.b64decode(image["data"], validate=True) == PICTURE
    assert image["mimeType"] == {"old": "image/png", "new": "image/jpeg"}[hdc.era]
    assert not os.listdir(phone.folder / "tmp")


AWKWARD = '"$HOME" `id` $(id) \'a\' \\ ; rm -f power & | > * ~ ! # \r\n\t-v 你好，世界 🙂 end-0 "'
texts = st.text(st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from(AWKWARD), min_size=1)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(text=texts)
@example(text=AWKWARD)
@example(text="'字" * 5000)
async def test_any_text_arrives_unchanged(client, phone, text):
    phone.set(calls="")
    assert not (await client.call("type_text", text=text)).is_error
    assert phone.calls("uitest", "uiInput") == [["uitest", "uiInput", "inputText", "630", "150", text]]


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(text=texts)
@example(text=AWKWARD)
async def test_any_text_arrives_unchanged_through_the_program(connect, phone, text):
    phone.set(calls="")
    assert not (await (await connect("program")).call("type_text", text=text)).is_error
    assert [call[5:] for call in phone.calls("uitest", "uiInput")] == [[text]]


async def test_text_that_no_command_line_can_carry_is_refused(client, phone):
    assert "NUL" in await error_of(client.call("type_text", text="a\0b"))
    assert "bundle" in await error_of(client.call("stop_app", bundle="--help"))
    assert not phone.calls("uitest", "uiInput") and not phone.calls("aa")


UNAUTHORIZED = (
    ":The device unauthorized.\nThis server's public key is not set.\nPlease check for a dialog.\nOtherwise.\n"
)
HDC_FAILURES = {
    "[Fail]ExecuteCommand need connect-key? please confirm a device by help info\n": "no device to send",
    "[Fail]Not match target founded, check connect-key please\n": "no longer knows",
    "[Fail][E001005] Device not found or connected\n": "offline",
    "[Fail][E001005] Some new wording\n": "offline",
    "[Fail]Device not founded or connected\n": "offline",
    f"[Fail][E000002]{UNAUTHORIZED}": "Refused (unauthorized): the device does not trust",
    f"[Fail][E000003]{UNAUTHORIZED}": "declined",
    "[Fail][E000006]:The current computer has not obtained the permission\n": "Refused (unauthorized)",
    "[Fail][E000004]:The communication channel is being established.\n": "in a few seconds",
    "[Fail][E000001]:The sdk hdc.exe version is too low, please upgrade\n": "newer SDK",
    "[Fail][E00C001]Operation restricted by the organization.\n": "administrator",
    "[Fail]Something else\n": "hdc said: [Fail]Something else",
    "Example Ph": "may or may not have run",
    "": "may or may not have run",
}


@both_ways
async def test_each_of_hdcs_failures_is_explained(phone, connect, way):
    client = await connect(way)
    for phone.failure, words in HDC_FAILURES.items():
        assert words in await error_of(client.call("get_device_info"))


NOTES = {"bundle": "com.example.notes", "ability": "EntryAbility"}
FAILED_START = "error: failed to start ability.\nError Code:"


@pytest.mark.parametrize(
    ("tool", "arguments", "says", "words"),
    [
        ("start_app", NOTES, ("aa", f"{FAILED_START}10106102"), "Refused (locked): the screen is locked. Unlock"),
        ("start_app", NOTES, ("aa", f"{FAILED_START}10103001"), "Refused (permission)"),
        ("start_app", NOTES, ("aa", f"{FAILED_START}10107102"), "Refused (permission)"),
        ("start_app", NOTES | {"ability": "Other"}, None, "no such app or ability"),
        ("start_app", {"uri": "odd://x"}, None, "No app on the device handles"),
        ("start_app", {"bundle": "com.none"}, None, "no app 'com.none'"),
        ("stop_app", {"bundle": "com.none"}, None, "failed to force stop"),
        ("tap", {"at": [5, 5]}, ("uitest", "Injection failed\n\nUSAGE : a long text"), "device: Injection failed"),
        ("get_layout", {}, ("uitest", "DumpLayout failed:no window"), "no window"),
        ("screenshot", {}, ("snapshot_display", "error: no pixel map"), "no pixel map"),
        ("get_logs", {}, ("hilog", "Permission denied"), "Permission denied"),
        ("list_peers", {}, ("hidumper", "Permission denied"), "Refused (permission)"),
        ("get_layout", {}, ("hidumper", "powerStatus=POWER_STATUS_ON, render resolution=0x0"), "still be starting"),
        ("wake_screen", {}, ("power-shell", ""), "power-shell failed"),
    ],
)
async def test_a_failure_with_status_0_is_a_failure(client, phone, tool, arguments, says, words):
    if says:
        phone.says(*says)
    assert words in await error_of(client.call(tool, arguments))


async def test_a_refusal_is_not_taken_for_a_missing_app(client, phone):
    phone.says("bm", "error: permission denied")
    assert "Refused (permission)" in (await client.call("get_app", bundle="com.example.notes")).text


async def test_a_log_tag_may_hold_colons(client, phone):
    phone.says("hilog", "04-19 17:02:14.735  5394  5394 I C01400/OHOS::RS: drawn: 2")
    (entry,) = (await client.call("get_logs")).data["entries"]
    assert (entry["tag"], entry["text"]) == ("OHOS::RS", "drawn: 2")


async def test_a_command_that_is_gone_or_a_layout_that_is_cut_short(client, phone):
    (phone.folder / "bin/bm").unlink()
    assert "no `bm` command" in await error_of(client.call("list_apps"))
    phone.set(layout='{"attributes": {')
    assert "not JSON" in await error_of(client.call("get_layout"))


async def test_a_stuck_program_is_killed(hdc, phone, connect):
    client = await connect("program", device_timeout=3)
    stuck = f"#!/bin/sh\ntrap '' TERM; echo $$ > {hdc.folder}/pid; exec sleep {PATIENCE}\n"
    Path(hdc.program).write_text(stuck)
    assert "within 3 s. It may still have happened" in await error_of(client.call("wake_screen"))
    with pytest.raises(ProcessLookupError):
        os.kill(int((hdc.folder / "pid").read_text()), 0)


async def test_a_reply_past_the_limit_is_refused(client, monkeypatch):
    monkeypatch.setattr(link, "MAX_REPLY", 5000)
    assert "reply is over" in await error_of(client.call("screenshot"))


@both_eras
async def test_the_tools_follow_the_devices(hdc, connect):
    client = await connect(device_poll=0.05)
    notices = await client.listen()
    assert "tap" in await client.tools()
    assert "No device is connected" in await error_of(client.call("get_device_info"))

    watch = hdc.plug("watch", without=["uitest"])
    await notices.get()
    assert "get_device_info" in (tools := await client.tools()) and "tap" not in tools
    assert "No connected device can" in await error_of(client.call("tap", at=[1, 1]))

    hdc.plug("phone")
    await notices.get()
    assert "tap" in await client.tools()
    assert "watch cannot do this" in await error_of(client.call("tap", at=[1, 1], device="watch"))

    watch.state = "Unauthorized"
    hdc.phones["phone"].state = "Offline"
    assert "offline" in await error_of(client.call("tap", at=[1, 1], device="phone"))
    await client.call("list_devices")
    assert "trust this computer" in await error_of(client.call("get_device_info"))
    assert [each["ready"] for each in (await client.call("list_devices")).data["devices"]] == [False, False]


async def test_one_action_on_several_devices(hdc, connect):
    first, second, third = map(hdc.plug, "ABC")
    third.state = "Unauthorized"
    client = await connect()
    assert "Several devices are connected: A, B" in await error_of(client.call("get_device_info"))
    assert "No device 'Z'" in await error_of(client.call("get_device_info", device="Z"))

    everyone = await client.call("get_device_info", device="all")
    assert [each["result"]["model"] for each in everyone.data["results"].values()] == ["EX-A", "EX-B"]
    assert [each["id"] for each in everyone.data["skipped"]] == ["C"] and not everyone.is_error
    pictures = await client.call("screenshot", device=["B", "A"])
    assert [block.get("text", "image") for block in pictures.content[1:]] == ["B:", "image", "A:", "image"]

    second.set(power="OFF")
    taps = await client.call("tap", at=[5, 5], device=["A", "B", "C", "A"])
    assert taps.is_error and [each["ok"] for each in taps.data["results"].values()] == [True, False, False]
    assert "\nB: The screen is off." in taps.text and len(first.calls("uitest", "uiInput")) == 1


async def test_a_call_sees_a_device_that_was_plugged_in_during_an_earlier_scan(hdc, connect, monkeypatch):
    client = await connect()
    answer = hdc.answer
    has_listed = threading.Event()
    may_reply = threading.Event()

    def answer_late(key, command):
        reply = answer(key, command)
        has_listed.set()
        may_reply.wait(PATIENCE)
        return reply

    monkeypatch.setattr(hdc, "answer", answer_late)
    earlier = asyncio.create_task(client.call("list_devices"))
    await until(has_listed.is_set)
    hdc.plug("A")
    later = asyncio.create_task(client.call("get_device_info"))
    await client.tools()  # The later call has reached the server by now.
    may_reply.set()
    assert (await earlier).data["devices"] == []
    assert (await later).data["model"] == "EX-A"


async def test_one_ui_operation_at_a_time_on_each_device(hdc, connect):
    stuck, free = hdc.plug("A"), hdc.plug("B")
    client = await connect()
    stuck.awake.clear()
    waiting = asyncio.gather(*(client.call("tap", at=[n, n], device="A") for n in (1, 2, 3)))
    await until(lambda: stuck.at_once)
    assert not (await client.call("tap", at=[9, 9], device="B")).is_error
    stuck.awake.set()
    await waiting
    assert [call[3] for call in stuck.calls("uitest")] == ["1", "2", "3"]
    assert stuck.most_at_once == free.most_at_once == 1


async def test_the_program_is_found_in_the_sdk_and_its_absence_is_explained(hdc, phone, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    monkeypatch.setenv("DEVECO_SDK_HOME", str(tmp_path / "sdk"))
    (tools := tmp_path / "sdk/default/openharmony/toolchains").mkdir(parents=True)
    (tools / "hdc").symlink_to(hdc.program)
    assert link.find_program(None) == str(tools / "hdc")
    with pytest.raises(UsageError, match=r"is not a program.*--hdc"):
        async with create(DeviceSettings("hdc", hdc=str(tmp_path / "missing"))).running():
            pass


async def test_the_doctor_names_each_cause_and_fix(hdc, tmp_path):
    async def findings(**route):
        return {each["subject"]: each for each in await check(DeviceSettings("hdc", **route))}

    assert "USB debugging" in (await findings(hdc_port=hdc.port))["devices"]["fix"]
    hdc.plug("A").set(power="OFF")
    hdc.plug("B").state = "Unauthorized"
    found = await findings(hdc=hdc.program)
    assert [each["ok"] for each in found.values()] == [True, True, False]
    assert "Example Phone" in found["device A"]["cause"] and "screen is off" in found["device A"]["cause"]
    assert "accept its request" in found["device B"]["fix"]

    closed = free_port()
    assert "No hdc server answers" in (await findings(hdc_port=closed))["hdc bridge"]["cause"]
    Path(hdc.program).write_text(Path(hdc.program).read_text().replace(f"={hdc.port} ", f"={closed} "))
    assert "hdc kill -r" in (await findings(hdc=hdc.program))["hdc bridge"]["fix"]

    async def greet(reader, writer):
        writer.write(b"SSH-2.0-other\r\n")
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as other:
        found = await findings(hdc_port=other.sockets[0].getsockname()[1])
    assert "not an hdc server" in found["hdc bridge"]["cause"]


async def test_on_a_bus_a_phone_that_is_away_is_called_offline_and_the_doctor_sees_it(hdc, tmp_path):
    config = tmp_path / "toolbus.yaml"
    config.write_text(f"servers:\n  phone: {{builtin: device, bridge: hdc, hdc_port: {hdc.port}, device_poll: 50ms}}")
    async with Bus.from_config(config) as bus:
        assert "offline or unplugged" in (await bus.call("phone:get_device_info")).text
        phone = hdc.plug("A")
        assert (await bus.call("phone:get_device_info")).data["model"] == "EX-A"
        hdc.unplug("A")
        await bus.call("phone:list_devices")
        assert "A: The device is offline." in (await bus.call("phone:get_device_info")).text
    phone.state = "Unauthorized"
    done = toolbus("doctor", "-c", config)
    assert done.returncode and "device A" in done.stdout and "Unlock the device" in done.stdout
