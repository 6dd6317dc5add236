"""Turns a server's command into one that runs in its sandbox, and runs the sandbox's proxy meanwhile."""

import asyncio
import hashlib
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from filelock import AsyncFileLock

from toolbus._util.state_home import home as state_home
from toolbus.client.process_group import environment
from toolbus.client.settings import Command
from toolbus.client.stdio import StdioTransport, find_program
from toolbus.protocol.errors import Unavailable
from toolbus.protocol.json import canonical
from toolbus.upstreams.private_folders import home_variables
from toolbus.upstreams.providers.base import ConnectContext
from toolbus.upstreams.sandbox.backends import Backend, choose_backend
from toolbus.upstreams.sandbox.download import download_command, named_hosts
from toolbus.upstreams.sandbox.files import Files, is_inside, package_caches, program_files, system_files
from toolbus.upstreams.sandbox.proxy import Proxy
from toolbus.upstreams.sandbox.settings import SandboxSettings

_OFFLINE = {"NPM_CONFIG_OFFLINE": "true", "UV_OFFLINE": "1"}


@asynccontextmanager
async def sandboxed(command: Command, settings: SandboxSettings, context: ConnectContext) -> AsyncIterator[Command]:
    """Yield the command to run. Raises `Unavailable` if the sandbox cannot be enforced."""
    backend = await choose_backend(settings.backend)
    server_folder = context.data_folder("sandbox")
    folder = context.private_folder / "sandbox" if context.private_folder else server_folder
    home = folder / "home"
    home.mkdir(parents=True, exist_ok=True)
    own = [home, context.private_folder / "data"] if context.private_folder else [home]
    hidden = [server_folder.parent, state_home(), *package_caches(os.environ)]
    files = Files(
        read=[Path(path) for path in settings.read],
        write=[Path(path) for path in settings.write],
        hidden=[path.resolve() for path in hidden],
        own=own,
    )
    files.check()
    program = find_program(command.program, command.cwd or "", environment(command.env).get("PATH"))
    command = replace(command, program=os.path.abspath(program))
    env = _home_variables(home) | dict(command.env)
    if download := download_command(command):
        packages = await _download(download, backend, settings, files.hidden, folder, context)
        files = replace(files, own=[*own, packages])
        env |= _cache_variables(packages) | _OFFLINE
    async with _confined(replace(command, env=env), backend, files, Proxy(settings.network)) as confined:
        yield confined


@asynccontextmanager
async def _confined(command: Command, backend: Backend, files: Files, proxy: Proxy) -> AsyncIterator[Command]:
    programs = [command.program]
    if node := shutil.which("node", path=environment(command.env).get("PATH")):
        programs.append(node)  # npm's programs are scripts that find it in PATH.
    # The server could turn a program that it can change into a link to any file.
    writable = [*files.write, *(path.resolve() for path in files.write)]
    fixed_programs = [Path(program) for program in programs if not is_inside(Path(program), writable)]
    needed = system_files() + [path for program in fixed_programs for path in program_files(program)]
    visible = [path for path in needed if not is_inside(path.resolve(), files.hidden)]
    files = replace(files, read=[*visible, *files.read])
    try:
        async with backend.prefix(files, Path(command.cwd or ".").resolve(), proxy) as (program, *args):
            yield replace(command, program=program, args=(*args, command.program, *command.args))
    finally:
        await proxy.close()


async def _download(
    download: Command,
    backend: Backend,
    settings: SandboxSettings,
    hidden: list[Path],
    folder: Path,
    context: ConnectContext,
) -> Path:
    """Download the package once, and return its cache folder.

    The download may reach any public host, so it starts from an empty folder and gets none of the server's files.
    """
    digest = hashlib.sha256(canonical([download.program, download.args])).hexdigest()[:16]
    packages = folder / f"packages-{digest}"
    finished = packages.with_suffix(".finished")
    async with AsyncFileLock(packages.with_suffix(".lock")):
        if finished.exists() and packages.exists():
            return packages
        finished.unlink(missing_ok=True)
        await asyncio.to_thread(shutil.rmtree, packages, ignore_errors=True)
        packages.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
            env = _home_variables(Path(home)) | dict(download.env) | _cache_variables(packages)
            files = Files([], [], hidden, [packages, Path(home)])
            proxy = Proxy(("*", *settings.network, *named_hosts(download)))
            async with _confined(replace(download, env=env, cwd=home), backend, files, proxy) as command:
                await _run_to_end(command, proxy, context)
        finished.touch()
    return packages


async def _run_to_end(command: Command, proxy: Proxy, context: ConnectContext) -> None:
    """It runs as a transport, so that the pool watches its progress and its output goes to the server's log."""
    transport = StdioTransport(command, context.log)
    context.on_transport(transport)
    try:
        await transport.open()
        how = await asyncio.shield(transport.ended)
    finally:
        await transport.close()
    if transport.exit_code != 0:
        # The runner reports a refusal of ours as if the registry had sent it.
        causes = [f"the download of its package {how}", *(refusal.removesuffix(".") for refusal in proxy.refusals)]
        raise Unavailable(". ".join(causes))


def _home_variables(home: Path) -> dict[str, str]:
    folders = home_variables(home) | {"XDG_RUNTIME_DIR": home}
    return {name: str(path) for name, path in folders.items()}


def _cache_variables(packages: Path) -> dict[str, str]:
    return {
        "NPM_CONFIG_CACHE": str(packages / "npm"),
        "npm_config_cache": str(packages / "npm"),
        "NPM_CONFIG_UPDATE_NOTIFIER": "false",
        "UV_CACHE_DIR": str(packages / "uv"),
        "UV_PYTHON_INSTALL_DIR": str(packages / "python"),
    }
