"""The lifecycle as a state machine, and a device's rules for a port."""

import asyncio
import errno
import socket
from urllib.parse import urlsplit

import pytest
import uvloop
from hypothesis import given
from hypothesis import strategies as st
from support import PATIENCE, listening, until

from toolbus.device.fake import FakeBridge
from toolbus.device.lifecycle import KINDS, MARGIN, Lifecycle
from toolbus.device.main import http_options
from toolbus.device.server import create
from toolbus.device.settings import DeviceSettings
from toolbus.protocol.errors import UsageError

REQUEST = b"GET /none HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"

events = st.tuples(
    st.sampled_from(["foreground", "background", "grant", "expiring", "cancelled"]), st.sampled_from(KINDS)
)


@given(st.lists(events))
async def test_it_serves_in_the_foreground_or_under_a_grant_and_never_after_the_end(story):
    changes, visible, grants = [True], True, set()

    async def serve(serving):
        await asyncio.sleep(0)
        assert serving != changes[-1]
        changes.append(serving)

    expected = []
    for event, kind in story:
        visible = {"foreground": True, "background": False}.get(event, visible)
        grants |= {kind} if event == "grant" else set()
        grants -= {"foreground": {"transient"}, "expiring": {kind}, "cancelled": {kind}}.get(event, set())
        expected.append(visible or bool(grants))
    lifecycle = Lifecycle(FakeBridge(), serve)
    story = [*story, ("destroy", ""), ("foreground", "")]
    answers = await asyncio.gather(*(lifecycle.handle(event, {"kind": kind}) for event, kind in story))
    assert [answer["serving"] for answer in answers] == [*expected, False, False] and changes[-1] is False


async def test_a_grant_is_handed_back_in_time_with_no_warning():
    bridge = FakeBridge()
    bridge.answers["request_grant"] = {"kind": "transient", "seconds": MARGIN + 0.05}
    server = create(DeviceSettings(), bridge)
    url = await server.start(port=0)
    try:
        assert await bridge.on_event("background", {}) == {"serving": True}
        await until(lambda: ("release_grant", {"kind": "transient"}) in bridge.calls)
        assert server.state == "paused" and not listening(int(url.split(":")[2].removesuffix("/mcp")))
    finally:
        await server.stop()


@pytest.mark.parametrize("loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_a_call_that_the_system_had_queued_at_a_pause_is_answered(loop):
    async def pause(client):
        server = create(DeviceSettings("fake"))
        url = urlsplit(await server.start(port=0))

        def call():
            client.connect((url.hostname, url.port))
            client.sendall(REQUEST)

        asyncio.get_running_loop().call_soon(call)  # In the same turn of the loop that closes the port.
        await server.pause()
        await server.stop()

    with socket.socket() as client, asyncio.Runner(loop_factory=loop) as runner:
        client.settimeout(PATIENCE)
        runner.run(pause(client))
        assert client.recv(12) == b"HTTP/1.1 404"


async def test_a_call_that_crosses_with_the_end_of_its_connection_is_told_that_it_did_not_run():
    server = create(DeviceSettings("fake"))
    url = urlsplit(await server.start(port=0))
    with socket.create_connection((url.hostname, url.port), PATIENCE) as client:
        await server.pause()
        await server.stop()
        client.sendall(REQUEST)
        assert client.recv(12) == b"HTTP/1.1 421"


async def test_with_no_port_to_close_calls_are_refused_while_suspended():
    async with create(DeviceSettings(), bridge := FakeBridge()).client() as client:
        await bridge.on_event("background", {})
        assert (await client.call("get_device_info")).text.startswith("Refused (suspended)")
        await bridge.on_event("foreground", {})
        assert (await client.call("get_device_info")).data["model"] == "FAKE-1"


def test_a_device_has_stricter_rules_for_its_port(monkeypatch):
    assert http_options(DeviceSettings(on_device=False), 8080) == {"port": 8080, "token": None}
    monkeypatch.setenv("PATH", "/data/app/el1/bundle/100/hnp/bin")
    with pytest.raises(UsageError, match="from 10001"):
        http_options(DeviceSettings(), 8080)
    with pytest.raises(UsageError, match="TOOLBUS_TOKEN"):
        http_options(DeviceSettings(), 18901)
    monkeypatch.setenv("TOOLBUS_TOKEN", "secret")
    assert http_options(DeviceSettings(), 18901) == {"port": 18901, "token": "secret", "heartbeat": 30, "idle": 90}


async def test_a_refused_port_is_explained(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(socket, "create_server", refuse)
    with pytest.raises(UsageError, match=r"10000.*ohos\.permission\.INTERNET"):
        await create(DeviceSettings("fake")).start(port=0)
