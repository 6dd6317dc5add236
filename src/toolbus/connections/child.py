"""The stdio transport: a link to a child process."""

import asyncio
import os
import shutil
import signal
from pathlib import Path
from typing import cast

from toolbus.connections.link import Call, Link
from toolbus.connections.processes import Family, environment
from toolbus.connections.settings import ServerSettings
from toolbus.connections.stderr import Stderr
from toolbus.protocol.errors import Unavailable
from toolbus.protocol.wire import MAX_HELD, MAX_MESSAGE, Json, decode
from toolbus.server.pipes import Pipe

_GRACE = 1.0  # Seconds for a child to end once its stdin closes, and again once it is told to.
_INSTALL = {"npx": "Node.js", "node": "Node.js", "uvx": "uv", "uv": "uv", "docker": "Docker"}


class ChildLink(Link, asyncio.SubprocessProtocol):
    transport = "stdio"

    def __init__(self, settings: ServerSettings, log: Path) -> None:
        super().__init__()
        self._settings, self._family = settings, Family()
        self.stderr, self._pipe = Stderr(log, settings), Pipe(self._on_line)
        self._process: asyncio.SubprocessTransport | None = None
        self._going, self._exited, self._drained = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def open(self) -> None:
        command, cwd, env = self._settings.command or "", self._settings.cwd, environment(self._settings.env)
        program = _program(command, cwd or "", env.get("PATH"))
        try:
            self._process, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: self, program, *self._settings.args, env=env, cwd=cwd, start_new_session=True
            )
        except (OSError, ValueError) as error:
            raise Unavailable(f"{command!r} cannot be run: {error}") from None
        self.pid = self._process.get_pid()
        self._pipe.writer = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))
        self._mourner = asyncio.create_task(self._report_exit(self._process))
        await self._family.adopt(self.pid)

    def send(self, message: Json, call: Call | None = None, headers: dict[str, str] | None = None) -> None:
        if self._going.is_set() and call:
            self._mourner.add_done_callback(lambda _: call.fail(Unavailable(self.ended.result())))
        elif self._pipe.backlog <= MAX_HELD:
            self._pipe.send(message)
        elif call:
            call.fail(Unavailable("is not reading what it is sent"))

    def last_words(self) -> str:
        return self.stderr.tail()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 1:
            self._pipe.data_received(data)
        else:
            self.stderr.write(data)

    def _on_line(self, line: bytes | None) -> None:
        if line is None:
            self.lose(f"sent a message of over {MAX_MESSAGE // 2**20} MiB")
            return
        try:
            # A `print` with no line end leaves its text in front of the next message.
            message = decode(line if line[0] in b"{[" else line[max(line.find(b'{"'), 0) :], lenient=True)
        except ValueError:
            self.stderr.write(b"[stdout] %b\n" % line[:2000])
        else:
            self.on_message(message, None)

    def pipe_connection_lost(self, fd: int, error: Exception | None) -> None:
        if fd == 1:
            self._pipe.eof_received()
        if fd != 2:
            self._going.set()

    def process_exited(self) -> None:
        self._going.set()
        self._exited.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._drained.set()

    async def _report_exit(self, process: asyncio.SubprocessTransport) -> None:
        await self._going.wait()
        await _within(0.3, self._drained)  # Its last replies and its last words may still be in the pipes.
        if (code := process.get_returncode()) is None:
            how = "closed its stdio"
        elif code >= 0:
            how = f"exited with code {code}"
        else:
            how = f"was ended by signal {-code} ({signal.strsignal(-code)})"
        self.lose(how + self.stderr.tail())

    async def close(self) -> None:
        if self._process is None:
            return
        try:
            healthy = not self.ended.done()
            self.end("was stopped")
            self._pipe.flush()
            self._pipe.writer.close()
            if not (healthy and await _within(_GRACE, self._exited)):
                self._family.terminate()
                await _within(_GRACE if healthy else 0.2, self._exited)
        finally:
            await self._family.kill()
            await _within(_GRACE, self._exited)
            self._process.close()
            self._going.set()


def _program(command: str, cwd: str, path: str | None) -> str:
    if cwd and not os.path.isdir(cwd):
        raise Unavailable(f"its folder {cwd} does not exist. Correct `cwd`")
    file = os.path.join(cwd, command)
    if program := shutil.which(file if os.sep in command else command, path=path):  # It finds npx.cmd on Windows too.
        return program
    if os.path.isfile(file):
        raise Unavailable(f"{command!r} is not a program. Use `chmod +x` and ./, or put it in `args`")
    fix = "Put its arguments in `args`" if " " in command else f"Install {_INSTALL.get(command, 'it')}"
    raise Unavailable(f"the program {command!r} was not found. {fix}, or give its full path in `command`")


async def _within(seconds: float, event: asyncio.Event) -> bool:
    try:
        async with asyncio.timeout(seconds):
            return await event.wait()
    except TimeoutError:
        return False
