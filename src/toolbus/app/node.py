"""The composition root: builds the store, the catalog, the gateway and every plugin for one configuration."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Self, TypeVar

from toolbus.app.cluster_state import agree_on_bus_id, share_secrets
from toolbus.app.live_config import LiveConfig
from toolbus.app.operations import Operations
from toolbus.app.plugin import Plugin
from toolbus.app.plugins.agents import AgentsPlugin
from toolbus.app.plugins.approvals import ApprovalsPlugin
from toolbus.app.plugins.audit import AuditPlugin
from toolbus.app.plugins.auth import AuthPlugin
from toolbus.app.plugins.browse import BrowsePlugin
from toolbus.app.plugins.catalog import CatalogPlugin
from toolbus.app.plugins.certificate import CertificatePlugin
from toolbus.app.plugins.chat import ChatPlugin
from toolbus.app.plugins.cluster import ClusterPlugin
from toolbus.app.plugins.connecting import ConnectingPlugin
from toolbus.app.plugins.discovery import DiscoveryPlugin
from toolbus.app.plugins.federation import FederationPlugin
from toolbus.app.plugins.file_edits import FileEditsPlugin
from toolbus.app.plugins.logins import LoginsPlugin
from toolbus.app.plugins.market import MarketPlugin
from toolbus.app.plugins.market_entries import MarketEntriesPlugin
from toolbus.app.plugins.monitoring import MonitoringPlugin
from toolbus.app.plugins.moved_project import MovedProjectPlugin
from toolbus.app.plugins.overrides import OverridesPlugin
from toolbus.app.plugins.policy import PolicyPlugin
from toolbus.app.plugins.redaction import RedactionPlugin
from toolbus.app.plugins.runs import RunsPlugin
from toolbus.app.plugins.servers import ServersPlugin
from toolbus.app.plugins.sign_in import SignInPlugin
from toolbus.app.plugins.telemetry import TelemetryPlugin
from toolbus.app.plugins.traces import TracesPlugin
from toolbus.app.plugins.user_secrets import UserSecretsPlugin
from toolbus.app.plugins.versions import VersionsPlugin
from toolbus.app.plugins.views import ViewsPlugin
from toolbus.app.server_set import ServerSet
from toolbus.app.state import State
from toolbus.auth.tokens import ApiTokens
from toolbus.catalog.catalog import Catalog
from toolbus.config.settings import Config
from toolbus.gateway.gateway import Gateway
from toolbus.gateway.pipeline import Contribution, Slot
from toolbus.gateway.task_store import DatabaseTaskStore
from toolbus.protocol.endpoint import Middleware
from toolbus.protocol.subscriptions import SubscriptionHub
from toolbus.server.tasks import Tasks
from toolbus.store.local import open_store
from toolbus.upstreams.providers.python import import_object

P = TypeVar("P", bound=Plugin)


class Node:
    """Use it as `async with Node(config) as node`. Its store, gateway and plugins exist only inside that block."""

    def __init__(self, config: Config, state: State | None = None, middleware: Sequence[Middleware] = ()) -> None:
        self.live_config = LiveConfig(config)
        self.state = state or State.of(config.path)
        self.listeners = SubscriptionHub()
        self.contributions: list[Contribution] = []  # What the plugins have added to the pipeline.
        self._middleware = middleware

    @staticmethod
    @asynccontextmanager
    async def temporary(config: Config) -> AsyncIterator["Node"]:
        """An open node whose state is deleted afterwards. Servers are tried in one."""
        with tempfile.TemporaryDirectory() as folder:
            async with Node(config, State(Path(folder))) as node:
                yield node

    @property
    def config(self) -> Config:
        return self.live_config.current

    async def _add_plugins(self) -> None:
        """One line for each plugin. Hooks are called in this order, and a plugin can use only those above it."""
        add = self._add
        config = self.live_config
        state = self.state
        store = self.store
        catalog = self.catalog
        pool = self.pool
        gateway = self.gateway
        listeners = self.listeners
        servers = self.server_set
        tokens = ApiTokens(store)
        bus_id = await agree_on_bus_id(self.config, store)

        self.telemetry = await add(TelemetryPlugin(config))
        self.cluster = await add(ClusterPlugin(config, state, bus_id))
        self.audit = await add(AuditPlugin(state, store))
        self.policy = await add(PolicyPlugin(config, store, catalog, pool, gateway, listeners, tokens, self.cluster))
        self.operations = Operations(self.policy.has_access)
        self.approvals = await add(ApprovalsPlugin(store, gateway, tokens, self.policy))
        self.auth = await add(AuthPlugin(state, tokens, self.policy, self.approvals))
        self.sign_in = await add(SignInPlugin(state, store, tokens, self.auth, self.policy))
        await add(FederationPlugin(config, catalog, pool, gateway, listeners, servers, self.policy, bus_id))
        await add(DiscoveryPlugin(config, catalog, pool, servers, self.cluster, self.policy))
        logins = await add(LoginsPlugin(state, store, catalog, pool, gateway, self.policy))
        await add(UserSecretsPlugin(store, logins.encryption_key, pool, gateway, tokens, self.policy))
        self.runs = await add(RunsPlugin(store, catalog, gateway, tokens, self.cluster, self.policy, self.approvals))
        self.tasks.on_abandoned_cancel.append(self.runs.cancel_run_of_task)
        self.tools = await add(CatalogPlugin(catalog, pool, gateway, self.operations, self.runs))
        self.agents = await add(AgentsPlugin(config, catalog, pool, gateway, listeners, servers, self.runs, self.tools))
        self.chat = await add(ChatPlugin(self.runs, self.agents, self.policy))
        self.versions = await add(VersionsPlugin(config, store, catalog, pool, gateway, servers, self.agents))
        self.servers = await add(ServersPlugin(config, state, catalog, pool, self.plugins))
        self.market = await add(MarketPlugin(config, state, store, pool, self.policy, self.audit))
        self.views = await add(ViewsPlugin(config, store, gateway, listeners, self.tools, self.auth))
        await add(OverridesPlugin(catalog, gateway))
        await add(RedactionPlugin())
        await add(MovedProjectPlugin(config, state))
        await add(CertificatePlugin(config))
        await add(MonitoringPlugin(config, self.audit, self.servers))
        await add(BrowsePlugin(config, catalog, pool, gateway, self.tools, self.approvals))
        await add(FileEditsPlugin(config, pool, self.versions, Node.temporary))
        await add(MarketEntriesPlugin(config, self.market))
        await add(ConnectingPlugin(config, self.auth))
        await add(TracesPlugin(store, logins.encryption_key, self.audit, self.runs))

    async def _add(self, plugin: P) -> P:
        await plugin.open()
        self._open_plugins.push_async_callback(plugin.close)
        self.plugins.append(plugin)
        return plugin

    async def __aenter__(self) -> Self:
        settings = self.config.settings
        database = settings.cluster.database if settings.cluster else None
        async with AsyncExitStack() as stack:
            self.store = await asyncio.to_thread(open_store, self.state.directory(), database)
            stack.callback(self.store.close)
            if database:
                self.state = await share_secrets(self.state, self.store)
            self.plugins: list[Plugin] = []
            # This is entered before the pool, so that the plugins close after the last call has ended.
            self._open_plugins = await stack.enter_async_context(AsyncExitStack())
            self.catalog = Catalog(self.listeners.changed, self.state.folder / "search")
            self.server_set = ServerSet(self.live_config, self.state, self.store, self.catalog, self.plugins)
            self.pool = self.server_set.pool
            stack.push_async_callback(self.pool.close)
            self.gateway = Gateway(self.catalog, self.pool, self.store, self.listeners)
            stack.push_async_callback(self.gateway.scripts.close)
            stack.push_async_callback(self.gateway.drain, settings.http.drain)
            self.tasks = Tasks(DatabaseTaskStore(self.store))
            stack.push_async_callback(self.tasks.close)
            await self._add_plugins()
            for plugin in self.plugins:
                self.operations.add(plugin)
            await self._configure(self.config)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.server_set.is_active = False
        await self._stack.aclose()

    async def reconfigure(self, config: Config) -> None:
        """Change to another configuration. If a plugin refuses it, the old one stays."""
        earlier = self.config
        try:
            await self._configure(config)
        except Exception:
            await self._configure(earlier)
            raise

    async def _configure(self, config: Config) -> None:
        user_middleware = [*map(import_object, config.settings.middleware), *self._middleware]
        contributions = [Contribution({Slot.CUSTOM: each}) for each in user_middleware]
        self.live_config.current = config
        for plugin in self.plugins:
            contribution = await plugin.configure(config)
            if contribution is not None:
                contributions.append(contribution)
        self.contributions = contributions
        self.pool.context.settings = config.settings.pool
        self.gateway.configure(config.settings, self.contributions)
        self.server_set.is_active = True
        await self.server_set.apply()
        for plugin in self.plugins:
            plugin.commit(config)
