"""This machine as a device, the seam's clean JSON, and the server as a program."""

import json
import platform
from decimal import Decimal

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp import Client, StdioServerParameters
from support import ROOT, TOOLBUS, free_port, running, sdk_client, toolbus

from toolbus.device.bridge import clean
from toolbus.device.host import HostBridge
from toolbus.device.server import create
from toolbus.device.settings import DeviceSettings


async def test_the_default_is_this_machine():
    async with create(DeviceSettings(allow_control=True)).client() as client:
        assert list(await client.tools()) == ["list_devices", "get_device_info", "get_network"]
        info, network = (await client.call("get_device_info")).data, (await client.call("get_network")).data
    assert (info["name"], info["cpu"]) == (platform.node(), platform.machine()) and info["os"] and info["os_version"]
    real = {name: {each.address.partition("%")[0] for each in found} for name, found in psutil.net_if_addrs().items()}
    assert all({*each["addresses"]} <= real[each["name"]] for each in network["interfaces"])


def programs(folder, monkeypatch, **scripts):
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


async def test_a_harmonyos_laptop(tmp_path, monkeypatch):
    files = {
        "drm/card0-DP-1": {"modes": ""},
        "drm/card0-eDP-1": {"modes": "3120x2080\n1920x1080\n", "dpms": "On\n"},
        "power_supply/a_mouse": {"type": "Battery\n", "scope": "Device\n", "capacity": "5\n"},
        "power_supply/battery": {"type": "Battery\n", "capacity": "64\n", "status": "Not charging\n"},
    }
    for folder, contents in files.items():
        (folder := tmp_path / "sys/class" / folder).mkdir(parents=True)
        for name, text in contents.items():
            (folder / name).write_text(text)
    programs(
        tmp_path, monkeypatch, param='[ $2 = const.product.model ] && echo "HAD-W32 " || echo "fail! errNum is:106!"'
    )
    info = await HostBridge(True, tmp_path).call("info", device="host")
    assert (info["model"], info["os"], info["screen"]["width"]) == ("HAD-W32", "HarmonyOS", 3120)
    assert (info["battery"]["percent"], info["battery"]["state"]) == (64, "not charging")


async def test_a_mac(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    ifconfig = r"printf 'lo0: flags=8049\n\tinet 127.0.0.1\nen0: flags=8863\n\tinet 192.0.2.7 netmask 0xffffff00\n'"
    pmset = "echo ' -InternalBattery-0 (id=1) 100%; charged; 0:00 remaining'"
    programs(tmp_path, monkeypatch, sysctl="echo Mac15,6", pmset=pmset, ifconfig=ifconfig)
    bridge = HostBridge(root=tmp_path)
    info, network = await bridge.call("info", device="host"), await bridge.call("network", device="host")
    assert (info["model"], info["battery"]["state"]) == ("Mac15,6", "full")
    assert network["interfaces"] == [{"name": "en0", "addresses": ["192.0.2.7"]}]


@given(st.integers() | st.integers(2**53 - 2, 2**53 + 2))
def test_a_number_survives_a_reader_that_knows_only_floats(number):
    sent = clean({"level": [number], "user_id": number, "free_bytes": number, "valid": True, "x": float("nan")})
    read = json.loads(json.dumps(sent, allow_nan=False), parse_int=float)
    assert int(read["level"][0]) == number and type(sent["level"][0]) is (int if abs(number) < 2**53 else str)
    assert (sent["user_id"], sent["free_bytes"], sent["valid"]) == (str(number), str(number), True)
    assert clean(Decimal(number)) == str(number)


async def test_the_command_serves_hdc_on_stdio(hdc, phone):
    """The stand-in program reads its stdin to the end, so it would hang on ours if it were given that."""
    async with Client(StdioServerParameters(command=TOOLBUS, args=["device", "--hdc", hdc.program])) as client:
        assert (await client.call_tool("get_device_info")).structured_content["model"] == "EX-A"


async def test_the_command_serves_http():
    with running(TOOLBUS, "device", "--bridge", "fake", "--allow-control", "--port", port := free_port(), port=port):
        async with sdk_client(f"http://127.0.0.1:{port}/mcp") as client:
            assert (await client.call_tool("screenshot")).content[0].mime_type == "image/png"
            assert not (await client.call_tool("tap", {"at": [5, 5]})).is_error


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--port", "70000"], "invalid port"),
        (["--bridge", "channel"], "TOOLBUS_CHANNEL_SECRET"),
        (["--hdc", "/no/such/hdc"], "is not a program"),
    ],
)
def test_a_wrong_flag_is_explained(flags, words):
    done = toolbus("device", *flags)
    assert done.returncode and words in done.stderr and "Traceback" not in done.stderr


def test_the_regression_example_passes_and_can_fail(tmp_path):
    config, example = ROOT / "examples/ui-regression.toolbus.yaml", ROOT / "examples/ui-regression.yaml"
    assert (done := toolbus("run", example, "-c", config)).returncode == 0, done.stderr
    (broken := tmp_path / "broken.yaml").write_text(example.read_text().replace("count: 1", "count: 2, timeout: 0"))
    done = toolbus("run", broken, "-c", config)
    assert done.returncode and "Assertion failed" in done.stdout + done.stderr
