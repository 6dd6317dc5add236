"""The causes of failed calls outlive the process, and cannot be read from the store alone."""

import pytest

from toolbus import Bus, Server, ToolError

pytestmark = pytest.mark.anyio
shop = Server("shop")


@shop.tool
def price(item: str) -> str:
    raise ToolError(f"There is no {item}.")


async def causes(bus):
    rows = await bus.operate("audit", limit=1000)
    return [(await bus.operate("trace", id=row["trace"]))["spans"][0]["cause"] for row in rows]


async def test_a_callers_latest_causes_survive_a_restart(tmp_path, monkeypatch):
    for items in (range(60), range(60, 102)):
        async with Bus.from_config({"servers": {"shop": {"python": f"{__file__}:shop"}}}, state=tmp_path) as bus:
            for item in items:
                await bus.call("shop:price", {"item": f"saffron-{item}"})
    async with Bus.from_config({}, state=tmp_path) as bus:
        assert await causes(bus) == [*(f"There is no saffron-{item}." for item in range(101, 1, -1)), None, None]
    assert not any(b"saffron" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    monkeypatch.setenv("TOOLBUS_LOGIN_KEY", "another key" * 4)
    async with Bus.from_config({}, state=tmp_path) as bus:
        assert set(await causes(bus)) == {None}
