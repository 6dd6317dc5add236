"""The state that a cluster's nodes share: its secrets and its id. Also moves a lone node's store to a cluster."""

import asyncio
import os
from contextlib import closing
from pathlib import Path
from secrets import token_urlsafe

from toolbus.app.state import State, read_secret
from toolbus.cluster.shared_values import agree, secret_mark
from toolbus.config.settings import Config
from toolbus.protocol.errors import UsageError
from toolbus.store.database import Store
from toolbus.store.tables import marks
from toolbus.text.saving import save


def is_left_behind(state: State) -> bool:
    """Whether the folder has a SQLite store that has not been moved to the cluster."""
    return (state.folder / "store.db").exists() and not (state.folder / "store.moved").exists()


def _mark_shared(folder: Path, name: str) -> None:
    """Record that this folder has had the cluster's token. A key is never replaced, because data depends on it."""
    marker = folder / f"{name}.shared"
    if name.endswith(".token") and not marker.exists():
        save(marker, b"")


class SharedState(State):
    """A state folder whose secrets are those in the shared store."""

    def __init__(self, folder: Path, store: Store) -> None:
        super().__init__(folder)
        self._store = store
        self._agreed: dict[str, str] = {}

    def secret(self, name: str) -> str:
        if name not in self._agreed:
            if self._was_deleted(name):
                self._replace(name)
            own = super().secret(name)
            agreed = agree(self._store, secret_mark(name), own)
            self._agreed[name] = agreed
            if agreed != own:  # People read tokens from these files, so they must hold the ones that work.
                if is_left_behind(self):  # The data in the old store may need the old secret.
                    os.replace(self.folder / name, self.folder / f"{name}.alone")
                save(self.folder / name, agreed.encode(), private=True)
            _mark_shared(self.folder, name)
        return self._agreed[name]

    def _was_deleted(self, name: str) -> bool:
        """Deleting a token's file revokes the token. A new node has no file either, but must take the cluster's."""
        return (self.folder / f"{name}.shared").exists() and not (self.folder / name).exists()

    def _replace(self, name: str) -> None:
        upsert = self._store.upsert(marks, name=secret_mark(name), value=token_urlsafe(32))
        self._store.transact(lambda connection: connection.execute(upsert))


async def share_secrets(state: State, store: Store) -> SharedState:
    """Agree on the built-in secrets now, so that no request waits for them and they work while the store is down."""
    shared = SharedState(state.folder, store)
    for name in ("owner.token", "client.token", "console.key"):
        await asyncio.to_thread(shared.secret, name)
    return shared


async def agree_on_bus_id(config: Config, store: Store) -> str:
    """Return the id that all the nodes of one gateway have.

    Nodes with neither a file nor a cluster may share a store without being one gateway, so each gets its own id.
    """
    proposal = os.urandom(8).hex()
    if config.path or config.settings.cluster:
        return await asyncio.to_thread(agree, store, "bus", proposal)
    return proposal


def move_store(state: State, database: str) -> dict[str, int]:
    """Copy a lone node's store and secrets to PostgreSQL. Its audit journals follow at its next start."""
    from toolbus.cluster.copy_to_postgres import move

    file = state.folder / "store.db"
    if not file.exists():
        raise UsageError(f"There is nothing to move: this configuration has no store at {file}.")
    if running := state.running():
        raise UsageError(f"A node is running for this file, at {running['url']}. Stop it first.")
    # A `.alone` file has the node's own secret from before it joined a cluster. It comes last, so it wins.
    files = [each for pattern in ("*.token", "*.key", "*.alone") for each in state.folder.glob(pattern)]
    secrets = {each.name.removesuffix(".alone"): read_secret(each) for each in files}
    with closing(Store(file)) as source, closing(Store(database)) as target:
        counts = move(source, target, secrets)
    (state.folder / "store.moved").touch()
    for name in secrets:
        _mark_shared(state.folder, name)
    return counts
