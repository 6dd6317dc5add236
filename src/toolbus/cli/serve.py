"""`toolbus serve`, and `toolbus console`."""

import asyncio
import gc
import json
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from toolbus._util.runtime import on_stop_signal, run, share_one_heap, tune_gc
from toolbus.app.early_dispatcher import EarlyDispatcher
from toolbus.app.saved_lists import SavedLists
from toolbus.app.state import State
from toolbus.cli.connection import HERE, GlobalOptions, operate
from toolbus.cli.output import note, say
from toolbus.cli.servers import show_status
from toolbus.config import without_self
from toolbus.config.settings import Config
from toolbus.protocol.endpoint import CLIENT, RequestContext
from toolbus.protocol.errors import UsageError
from toolbus.server.settings import HttpSettings
from toolbus.server.stdio import StdioServer, claim_stdio
from toolbus.telemetry import logs

if TYPE_CHECKING:
    from toolbus.app.service import Service


def serve(
    *,
    port: Annotated[int | None, Parameter(help="The port to listen on. Default: 18900.")] = None,
    host: Annotated[str | None, Parameter(help="The address to listen on. Default: 127.0.0.1.")] = None,
    stdio: Annotated[bool, Parameter(help="Serve one client over stdin and stdout.")] = False,
    search: Annotated[bool, Parameter(help="List only a search tool and a call tool, instead of every tool.")] = False,
    view: Annotated[str | None, Parameter(help="With --stdio, serve this view.")] = None,
    no_auth: Annotated[bool, Parameter(help="Accept clients without a token. Allowed only on loopback.")] = False,
    where: GlobalOptions = HERE,
) -> None:
    if view is not None and not stdio:
        raise UsageError(f"--view needs --stdio. Over HTTP, `toolbus serve` has this view at /mcp/{view}.")
    if view is not None and search:
        raise UsageError(f"--search does not apply to a view. Set `mode: search` under `views.{view}`.")
    gc.set_threshold(0)  # A start makes little garbage. `tune_gc` turns collection on again.
    share_one_heap()
    claimed = claim_stdio() if stdio else None
    logs.configure()
    config = where.load()
    if view is not None:
        config.settings.require_view(view)
    http = HttpSettings(port=0, memory=config.settings.http.memory) if stdio else config.settings.http
    http = replace(http, host=host or http.host, port=http.port if port is None else port)
    config = without_self(config, http.port)

    async def main() -> None:
        stop = asyncio.Event()
        on_stop_signal(stop.set)
        async with AsyncExitStack() as stack:
            state = where.state(stack)
            if claimed:
                early = EarlyDispatcher(config.settings, SavedLists(config, state.folder, search))
                talk = asyncio.create_task(StdioServer(early, claimed, replace(CLIENT, view=view)).serve(http.drain))
                talk.add_done_callback(lambda _: stop.set())
                await early.head_start()
                await asyncio.to_thread(import_module, "toolbus.app.service")  # The client is served meanwhile.
            service = await stack.enter_async_context(_serving(config, state, http, search, no_auth))
            tune_gc()
            greeting = asyncio.create_task(_greet(service, where, stdio, search, no_auth))
            stack.callback(greeting.cancel)
            if claimed:
                early.attach(service)
                stack.push_async_callback(early.finish)
                stack.push_async_callback(asyncio.wait, [talk])
                stack.callback(talk.cancel)
            await stop.wait()

    run(main())


@asynccontextmanager
async def _serving(
    config: Config, state: State, http: HttpSettings, search: bool, no_auth: bool
) -> AsyncIterator["Service"]:
    # These take most of the time of a start, and a client on stdio may be answered without them.
    from toolbus.app.node import Node
    from toolbus.app.service import Service
    from toolbus.console import mount

    async with Node(config, state) as node:
        service = Service(node, http, search=search, auth=not no_auth)
        mount(service)
        async with service.open():
            yield service


async def _greet(service: "Service", where: GlobalOptions, stdio: bool, search: bool, no_auth: bool) -> None:
    node = service.node
    if not stdio:
        url = f"{service.server.public_url}/mcp"
        views = "".join(f"The view {name} is at {url}/{name}\n" for name in node.config.settings.views)
        note(f"toolbus is serving {url}\n{views}")
    show_status(await node.servers.node_status(RequestContext()), sys.stderr)
    if stdio:
        return
    entry: dict[str, object] = {"type": "http", "url": f"{service.server.public_url}/mcp"}
    token = node.auth.client_token
    on_terminal = sys.stderr.isatty()
    if not no_auth:
        entry["headers"] = {"Authorization": f"Bearer {token if on_terminal else 'TOKEN'}"}
    note(f"\nPaste this into your client:\n{json.dumps({'mcpServers': {'toolbus': entry}}, indent=2)}")
    if not (no_auth or on_terminal):  # A secret never goes into a log.
        note(f"TOKEN is in {node.state.folder / 'client.token'}")
    if not where.url:
        from toolbus.config.client_install import local_entry

        options = ["--search"] if search else []
        started = local_entry([*options, "-c", str(where.file)] if where.file else options)
        note(f"\nIf your client takes only commands, as Claude Desktop does, use this entry:\n{json.dumps(started)}")
    if on_terminal and service.server.console_link:
        note(f"\nOpen the console with this link, which works once:\n{service.server.console_link()}")
    else:
        command = where.command("console")
        note(f"\nThe console is at {service.server.public_url}/ and `{command}` prints a link that signs you in.")


def console(*, where: GlobalOptions = HERE) -> None:
    say(operate(where, "console_link")["url"])
