"""The two ways to the hdc server: its own program, or its socket on loopback."""

import asyncio
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

from toolbus.device.bridge import DeviceError

MAX_REPLY = 32 * 2**20
# On Windows, hdc reads its arguments in the system's code page, where a missing character silently becomes "?".
ARGUMENT_ENCODING = "mbcs" if sys.platform == "win32" else "utf-8"
_BANNER, _KEY = 12, 32  # The sizes of the handshake's first two fields.
# An editor or a desktop client seldom has the terminal's PATH.
_SDK_VARIABLES = ("DEVECO_SDK_HOME", "HOS_SDK_HOME", "OHOS_SDK_HOME")
_SDK_FOLDERS = (
    "/Applications/DevEco-Studio.app/Contents/sdk",
    "C:/Program Files/Huawei/DevEco Studio/sdk",
    "~/command-line-tools/sdk",
)


class Link(Protocol):
    async def send(self, device: str, *words: str) -> bytes:
        """All that hdc answers to a command. `device` is empty for a command to the server itself."""
        ...


def find_program(named: str | None) -> str:
    sdks = [*filter(None, map(os.environ.get, _SDK_VARIABLES)), *_SDK_FOLDERS]
    usual = [
        "hdc",
        *(f"{sdk}/{tools}/hdc" for sdk in sdks for tools in ("default/openharmony/toolchains", "toolchains")),
    ]
    for place in [named] if named else usual:
        if found := shutil.which(os.path.expanduser(place)):
            return found
    raise DeviceError(
        f"{named} is not a program." if named else "The hdc program is not on PATH, nor in the SDK's usual folders.",
        "Set `hdc` (--hdc) to sdk/default/openharmony/toolchains/hdc in DevEco Studio or the Command Line Tools,"
        " or `hdc_port` (--hdc-port) to a running hdc server's port.",
    )


class ProgramLink:
    def __init__(self, program: str) -> None:
        self._program = program

    async def send(self, device: str, *words: str) -> bytes:
        try:
            " ".join(words).encode(ARGUMENT_ENCODING)
        except UnicodeEncodeError:
            cause = "The hdc program cannot take this text: the system's code page lacks some of its characters."
            raise DeviceError(cause, "Set hdc_port (--hdc-port), usually to 8710, to reach its server.") from None
        # A file, since a server that this client starts would inherit a pipe and hold it open for ever.
        with tempfile.TemporaryFile() as output:
            try:
                process = await asyncio.create_subprocess_exec(
                    self._program,
                    *(("-t", device) if device else ()),
                    *words,
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
            except OSError as error:
                raise DeviceError(f"Cannot run {self._program}: {error.strerror}.", "Install hdc again.") from None
            try:
                await process.wait()
            except asyncio.CancelledError:
                with suppress(ProcessLookupError):
                    process.kill()  # A stuck client ignores SIGTERM, and its group may hold the shared server.
                await process.wait()
                raise
            _check_size(output.seek(0, os.SEEK_END))
            output.seek(0)
            return output.read()


class SocketLink:
    """The handshake authenticates nobody, so this goes to loopback only."""

    def __init__(self, port: int) -> None:
        self._port = port

    async def send(self, device: str, *words: str) -> bytes:
        if len(device.encode()) > _KEY:
            raise DeviceError(f"The key {device} is too long for hdc's handshake.", "Use the hdc program instead.")
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        except (OSError, OverflowError):
            fix = f"Start one with `hdc -s 127.0.0.1:{self._port} start`, or correct hdc_port."
            raise DeviceError(f"No hdc server answers on port {self._port}.", fix) from None
        try:
            hello = await self._greeting(reader)
            for frame in (
                hello[:_BANNER] + device.encode().ljust(_KEY, b"\0") + hello[_BANNER + _KEY :],
                " ".join(words).encode() + b"\0",
            ):
                writer.write(len(frame).to_bytes(4) + frame)
            received = bytearray()
            with suppress(ConnectionError):
                while chunk := await reader.read(2**20):  # The reply ends when the server closes.
                    received += chunk
                    _check_size(len(received))
            return b"".join(_payloads(received))
        finally:
            writer.close()

    async def _greeting(self, reader: asyncio.StreamReader) -> bytes:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            size = int.from_bytes(await reader.readexactly(4))
            if _BANNER + _KEY <= size <= 1024 and (hello := await reader.readexactly(size)).startswith(b"OHOS HDC"):
                return hello
        raise DeviceError(f"What listens on port {self._port} is not an hdc server.", "Correct hdc_port.")


def _payloads(frames: bytearray) -> Iterator[bytearray]:
    end = 0
    while end < len(frames):
        start = end + 4
        end = start + int.from_bytes(frames[end:start])
        yield frames[start:end]


def _check_size(size: int) -> None:
    if size > MAX_REPLY:
        raise DeviceError(f"The device's reply is over {MAX_REPLY // 2**20} MiB.", "Ask for less.")
