"""Tracks the devices that are connected to a bridge, and runs a tool on one or several of them."""

import asyncio
from collections.abc import Callable
from typing import Any

from toolbus.device.bridge import Device, DeviceError, PlatformBridge
from toolbus.device.folders import Folders
from toolbus.device.settings import DeviceSettings
from toolbus.device.tools import DeviceTools, ToolSpec
from toolbus.protocol.errors import did_you_mean
from toolbus.protocol.json import JsonObject, encode
from toolbus.protocol.results import Result
from toolbus.server.kit import Text, result
from toolbus.server.kit.content import present
from toolbus.telemetry.logs import log

NO_DEVICE = (
    "No device is connected: it is offline or unplugged.",
    "Plug it in with USB debugging on, or run `hdc tconn ADDRESS`.",
)


async def discover(bridge: PlatformBridge) -> list[Device]:
    try:
        async with asyncio.timeout(bridge.timeout):
            return await bridge.devices()
    except TimeoutError:
        fix = "If hdc hangs, restart it with `hdc kill -r`."
        raise DeviceError(f"The list of devices did not come within {bridge.timeout:g} s.", fix) from None


class Fleet:
    """`on_change` is called after each scan for devices."""

    def __init__(self, bridge: PlatformBridge, settings: DeviceSettings, on_change: Callable[[], object]) -> None:
        self._folders = Folders(settings)
        self._failure_folder = settings.failure_folder
        self._bridge = bridge
        self._on_change = on_change
        self._known: dict[str, DeviceTools] = {}
        self._failure: DeviceError | None = None  # Why the last scan failed.
        self._scanning: asyncio.Task[None] | None = None

    @property
    def devices(self) -> list[Device]:
        return [each.device for each in self._known.values()]

    @property
    def usable(self) -> list[Device]:
        return [device for device in self.devices if not device.problem]

    async def refresh(self) -> None:
        """Scan for devices. A scan that has begun may miss a change, so callers share the one after it."""
        if self._scanning and not self._scanning.done():
            await asyncio.shield(self._scanning)
            if self._failure:  # If hdc hangs, a second scan would double the wait.
                return
        if self._scanning is None or self._scanning.done():
            self._scanning = asyncio.create_task(self._scan())
        await asyncio.shield(self._scanning)

    async def close(self) -> None:
        if self._scanning and self._scanning.cancel():
            await asyncio.wait([self._scanning])

    async def _scan(self) -> None:
        try:
            devices = await discover(self._bridge)
            self._failure = None
        except DeviceError as error:
            if str(error) != str(self._failure):
                log.warning("%s", error)
            devices = []
            self._failure = error
        self._known = {device.id: self._tools_of(device) for device in devices}
        self._on_change()

    def _tools_of(self, device: Device) -> DeviceTools:
        """A device keeps its tools between scans, because they hold its UI lock."""
        tools = self._known.get(device.id) or DeviceTools(self._bridge, device, self._folders, self._failure_folder)
        tools.device = device
        return tools

    async def list_devices(self) -> JsonObject:
        await self.refresh()
        if self._failure:
            raise DeviceError(str(self._failure))
        return {"devices": [_entry(each.device) for each in self._known.values()]}

    def no_device_error(self) -> DeviceError:
        problems = [f"{id}: {each.device.problem}" for id, each in self._known.items()]
        return DeviceError(str(self._failure or "\n".join(problems) or " ".join(NO_DEVICE)))

    async def run(self, target: str | list[str] | None, spec: ToolSpec, arguments: JsonObject) -> Any:
        ids = [target] if isinstance(target, str) else target or []
        if target == "all" or not self.usable or not {*ids} <= {device.id for device in self.usable}:
            await self.refresh()
        if target == "all" or not ids:
            ids = [device.id for device in self.usable]
            if target != "all" and len(ids) > 1:
                raise DeviceError(f"Several devices are connected: {', '.join(ids)}.", 'Set `device` to one, or "all".')
        if not ids:
            raise self.no_device_error()
        if target == "all" or isinstance(target, list):
            return await self._on_several(list(dict.fromkeys(ids)), spec, arguments, target == "all")
        return await self._on_one(ids[0], spec, arguments)

    async def _on_one(self, id: str, spec: ToolSpec, arguments: JsonObject) -> Any:
        found = self._known.get(id)
        if found is None:
            raise DeviceError(f"No device {id[:100]!r} is connected. It may be offline.{did_you_mean(id, self._known)}")
        if found.device.problem:
            raise DeviceError(str(found.device.problem))
        if missing := spec.needs - found.device.operations:
            raise DeviceError(f"The device {id} cannot do this: it lacks {', '.join(sorted(missing))}.")
        return await spec.method(found, **arguments)

    async def _on_several(self, ids: list[str], spec: ToolSpec, arguments: JsonObject, all_devices: bool) -> Result:
        """Run on all devices concurrently. One failure does not stop the others, but makes the result an error."""

        async def attempt(id: str) -> tuple[JsonObject, list[JsonObject]]:
            try:
                value = await self._on_one(id, spec, arguments)
            except DeviceError as error:
                return {"ok": False, "error": str(error)}, []
            if isinstance(value, Result) and value.is_error:
                images = [block for block in value.content if block["type"] == "image"]
                return {"ok": False, "error": value.text}, [Text(f"{id}:").json, *images] if images else []
            if isinstance(value, Result):
                return {"ok": True}, [Text(f"{id}:").json, *value.content]
            return {"ok": True, "result": value}, []

        skipped = [_entry(each.device) for each in self._known.values() if all_devices and each.device.problem]
        outcomes, pictures = zip(*await asyncio.gather(*map(attempt, ids)), strict=True)
        data = present(results=dict(zip(ids, outcomes, strict=True)), skipped=skipped or None)
        if all(outcome["ok"] for outcome in outcomes):
            whole = result(data=data)
        else:  # One line for each device, because a person reads this when a test fails.
            lines = (f"{id}: {each.get('error') or encode(each).decode()}" for id, each in data["results"].items())
            whole = result("\n".join(lines), data=data, is_error=True)
        whole["content"] += [block for blocks in pictures for block in blocks]
        return whole


def _entry(device: Device) -> JsonObject:
    return {"id": device.id, "ready": not device.problem} | ({"problem": str(device.problem)} if device.problem else {})
