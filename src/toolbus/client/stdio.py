"""The stdio transport: messages to and from a child process."""

import asyncio
import os
import shutil
import signal
from collections.abc import Iterable
from pathlib import Path
from time import monotonic, thread_time

from toolbus.client.child_pipes import STDERR, STDIN, STDOUT, Pipes, start_child
from toolbus.client.memory_limit import ALWAYS_CHEAP, TOO_LARGE, too_costly
from toolbus.client.process_group import ProcessGroup, environment
from toolbus.client.secret_values import Secret
from toolbus.client.settings import Command
from toolbus.client.startup_progress import until_stuck
from toolbus.client.stderr import Stderr
from toolbus.client.stdout_parsing import mentions_message, split_flood, split_line
from toolbus.client.transport import PendingRequest, Transport
from toolbus.protocol.errors import Unavailable
from toolbus.protocol.json import JsonObject
from toolbus.server.line_pipe import LinePipe
from toolbus.server.memory_budget import process_budget

_EXIT_TIMEOUT = 1.0  # Seconds for a child to end once its stdin closes, and again once it is told to.
_CLEANUP_TIMEOUT = 5.0  # Seconds without progress that a child which is still starting gets, once it is told to end.
_LONGEST_CLEANUP = 60.0
_NOISE_CPU_BUDGET = 0.005  # Seconds of our CPU time that noise may take, before we stop reading it for a moment.
_LONGEST_NOISE = 2000  # Bytes of one line that are logged.
_INSTALL = {"npx": "Node.js", "node": "Node.js", "uvx": "uv", "uv": "uv", "docker": "Docker"}


class StdioTransport(Transport, asyncio.SubprocessProtocol):
    kind = "stdio"

    def __init__(self, command: Command, log: Path, secrets: Iterable[Secret] = ()) -> None:
        super().__init__()
        self._command = command
        self._process_group = ProcessGroup()
        self.stderr = Stderr(log, secrets)
        self._pipe = LinePipe(self._on_line)
        self._process: asyncio.SubprocessTransport | None = None
        self._pipes: Pipes = ()
        self._open_outputs = {STDOUT, STDERR}
        self._ending = asyncio.Event()  # It has exited, or has closed its stdin or stdout.
        self._exited = asyncio.Event()
        self._drained = asyncio.Event()  # It has exited, and its stdout and stderr are closed.
        self._has_sent_message = False
        self._noise: list[bytes] = []  # From the chunk of stdout that is being read.
        self._noise_time = 0.0
        self._ignored_message_at: float | None = None

    async def open(self) -> None:
        command = self._command.program
        cwd = self._command.cwd
        env = environment(self._command.env)
        program = find_program(command, cwd or "", env.get("PATH"))
        try:
            self._process, self._pipes = await start_child(
                self, [program, *self._command.args], env=env, cwd=cwd, start_new_session=True
            )
        except (OSError, ValueError) as error:
            raise Unavailable(f"{command!r} cannot be run: {error}") from None
        self.pid = self._process.get_pid()
        self._pipe.writer = self._pipes[STDIN]
        self._exit_watcher = asyncio.create_task(self._report_exit(self._process))
        await self._process_group.adopt(self.pid)
        if self._has_sent_message:
            self._process_group.started()

    def send(
        self, message: JsonObject, call: PendingRequest | None = None, headers: dict[str, str] | None = None
    ) -> None:
        if call and self._ending.is_set():
            self._exit_watcher.add_done_callback(lambda _: call.fail(Unavailable(self.ended.result())))
        elif not (backlog := self._pipe.backlog) or backlog <= process_budget() // 2:
            self._pipe.send(message)
        elif call:
            call.fail(Unavailable("is not reading what it is sent"))

    @property
    def exit_code(self) -> int | None:
        return self._process.get_returncode() if self._process else None

    def stderr_tail(self) -> str:
        hint = "" if self._has_sent_message else self.timeout_hint(0)
        return hint + self.stderr.tail()

    def timeout_hint(self, since: float) -> str:
        if self._ignored_message_at is None or self._ignored_message_at < since:
            return ""
        return (
            ". It printed a JSON-RPC message on the same line as other text, and such a line is ignored."
            " Make the server print its logs to stderr"
        )

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == STDERR:
            self._log(fd, data, thread_time())
            return
        began = thread_time() if self.printed else None  # A child that prints only messages is not timed.
        if len(data) > 4096 and data.count(b"\n", 0, 4096) > 100:  # Messages are not this short.
            data, noise = split_flood(data)
            self._noise.append(noise.removesuffix(b"\n"))
        self._pipe.data_received(data)
        if self._noise:
            self._log(fd, self._take_noise(), began or thread_time())

    def _take_noise(self) -> bytes:
        lines = b"\n".join(self._noise)
        self._noise.clear()
        return b"[stdout] %b\n" % lines.replace(b"\n", b"\n[stdout] ")

    def _log(self, fd: int, data: bytes, began: float) -> None:
        """Write to the child's log. A child that floods it is made to wait, so that other work goes on."""
        self.printed += len(data)
        self.stderr.write(data)
        self._noise_time += thread_time() - began
        if self._noise_time > _NOISE_CPU_BUDGET and self._pipes:
            pipe = self._pipes[fd]
            pipe.pause_reading()
            asyncio.get_running_loop().call_later(2 * self._noise_time, _resume, pipe)
            self._noise_time = 0

    def _on_line(self, line: bytes | None) -> None:
        if line is None:
            self.fail_all(TOO_LARGE)
            return
        if len(line) > ALWAYS_CHEAP and (problem := too_costly(line)):
            self.fail_all(problem)
            return
        if self._has_sent_message and self.on_bytes(line):
            return
        messages, noise = split_line(line)
        if noise:
            self._noise.append(noise[:_LONGEST_NOISE])
            if mentions_message(noise):
                self._ignored_message_at = monotonic()
        for message in messages:
            if not self._has_sent_message:
                self._has_sent_message = True
                self._process_group.started()
            self.on_message(message, None)

    def pause_writing(self) -> None:
        self._pipe.pause_writing()

    def resume_writing(self) -> None:
        self._pipe.resume_writing()

    def pipe_connection_lost(self, fd: int, error: Exception | None) -> None:
        if fd == STDOUT:
            self._pipe.eof_received()
            if self._noise:
                self.stderr.write(self._take_noise())
        if fd != STDERR:
            self._ending.set()
        self._open_outputs.discard(fd)
        self._note_if_drained()

    def process_exited(self) -> None:
        self._ending.set()
        self._exited.set()
        self._note_if_drained()

    def _note_if_drained(self) -> None:
        if self._exited.is_set() and not self._open_outputs:
            self._drained.set()

    async def _report_exit(self, process: asyncio.SubprocessTransport) -> None:
        await self._ending.wait()
        await _within(0.3, self._drained)  # Its last replies and its last errors may still be in the pipes.
        if (code := process.get_returncode()) is None:
            how = "closed its stdio"
        elif code >= 0:
            how = f"exited with code {code}"
        else:
            how = f"was ended by signal {-code} ({signal.strsignal(-code)})"
        self.fail_all(how + self.stderr.tail())

    async def close(self) -> None:
        if self._process is None:
            return
        try:
            healthy = not self.ended.done()
            self.end("was stopped")
            self._pipe.close()
            if not (healthy and await _within(_EXIT_TIMEOUT, self._exited)):
                self._process_group.terminate()
                if healthy and not self._has_sent_message:
                    await self._let_it_clean_up()
                else:
                    await _within(_EXIT_TIMEOUT if healthy else 0.2, self._exited)
        finally:
            await self._process_group.kill()
            await _within(_EXIT_TIMEOUT, self._exited)
            self._process.close()
            self._close_pipes()
            self._ending.set()

    def _close_pipes(self) -> None:
        """A process that has left the child's group may still hold their other ends."""
        if self._pipe.writer.get_write_buffer_size():
            self._pipe.writer.abort()
        for pipe in self._pipes:
            pipe.close()

    async def _let_it_clean_up(self) -> None:
        """npx removes a half-made installation when it is told to end. Killed before that, it never starts again."""
        stuck = asyncio.create_task(until_stuck(lambda: self, _CLEANUP_TIMEOUT, _LONGEST_CLEANUP))
        drained = asyncio.create_task(self._drained.wait())  # A shell in front of npx ends before npx does.
        try:
            await asyncio.wait([stuck, drained], return_when=asyncio.FIRST_COMPLETED)
        finally:
            stuck.cancel()
            drained.cancel()


def _resume(pipe: asyncio.ReadTransport) -> None:
    if not pipe.is_closing():
        pipe.resume_reading()


def find_program(command: str, cwd: str, path: str | None) -> str:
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
