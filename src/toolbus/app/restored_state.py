"""Decides what a restored state keeps of the state that it replaces, and says so in notes."""

from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from toolbus.app.backup import database_of
from toolbus.app.cluster_state import is_left_behind
from toolbus.app.restored_access import keep_access, token_names
from toolbus.app.restored_history import ingest_journals, keep_history, stop_unfinished_runs
from toolbus.app.state import State
from toolbus.app.state_copies import COPY_ID, has_diverged_from, is_newer_than, record_copy
from toolbus.config.settings import Config
from toolbus.protocol.errors import UsageError
from toolbus.store.database import Store, StoreError


@dataclass(frozen=True)
class Settled:
    notes: list[str]
    replaced_id: str | None = None  # The replaced folder is now a copy too, and may be restored in its turn.


def settle(config: Config, state: State, folder: Path, old_database: str | None) -> Settled:
    """Give the state in `folder` the access and the history of the one that it replaces, if that is the newer."""
    saved = token_names(folder)
    has_own_store = is_left_behind(state) if database_of(config) else (state.folder / "store.db").exists()
    if has_own_store and not old_database and (settled := _keep_own_store(state, folder, saved)):
        return settled
    if has_own_store and _would_lose_changes(state, folder):
        raise UsageError(
            f"Nothing was restored: {state.folder} has calls or changes of access that the state to restore lacks, "
            "and the two cannot be merged. If you go on without them, its revoked tokens work again, its writes "
            "can run again despite their idempotency keys, and the audit lacks its calls. "
            "To restore anyway, move that folder away first."
        )
    if old_database:
        return _keep_old_database(old_database, None if has_own_store else state.folder, folder, saved)
    return Settled(_unknown_notes(saved, config) + _settle_without_history(folder))


def _keep_own_store(state: State, folder: Path, saved: set[str]) -> Settled | None:
    # A damaged store is a reason to restore, so it must not prevent one.
    with suppress(UsageError, StoreError), closing(Store(state.folder / "store.db", must_exist=True)) as old:
        if is_newer_than(old, folder):
            replaced_id = record_copy(old)
            keep_access(old, state.folder, folder)
            notes = _kept_notes(saved, token_names(folder)) + _settle_history(old, state.folder, folder)
            return Settled(notes, replaced_id)
    return None


def _keep_old_database(address: str, node_folder: Path | None, folder: Path, saved: set[str]) -> Settled:
    with closing(Store(address)) as old:
        if not is_newer_than(old, folder):
            raise UsageError("Nothing was restored: the backup was not made from --old-database. Check its address.")
        keep_access(old, None, folder)
        return Settled(_kept_notes(saved, token_names(folder)) + _settle_history(old, node_folder, folder))


def _would_lose_changes(state: State, folder: Path) -> bool:
    with suppress(UsageError, StoreError), closing(Store(state.folder / "store.db", must_exist=True)) as old:
        ingest_journals(old, state.folder)
        return has_diverged_from(old, state.folder, folder)
    return False


def _settle_history(newer: Store, journals_folder: Path | None, folder: Path) -> list[str]:
    """`journals_folder` is the state folder on this machine whose journals belong to the newer store."""
    notes = []
    try:
        if journals_folder:
            ingest_journals(newer, journals_folder)
    except StoreError as error:
        notes.append(f"The audit lacks the last calls, which stay in the replaced folder's journal. {error}")
    try:
        keep_history(newer, folder)
    except StoreError as error:
        return [f"The newer runs and audit cannot be read. {error}", *_settle_without_history(folder)]
    kept = "Runs, idempotency keys, quotas and charges stay as they were too. The audit has the calls of both states."
    return [kept, *notes]


def _settle_without_history(folder: Path) -> list[str]:
    if not (folder / COPY_ID).exists():  # It is the state of a project that has moved, so nothing came after it.
        return []
    notes = ["Runs, idempotency keys, quotas, charges and the audit lack what was done after this state was saved."]
    if unfinished := stop_unfinished_runs(folder):
        notes.append(f"These runs may have gone on later, so check before you resume one: {', '.join(unfinished)}.")
    return notes


def _kept_notes(saved: set[str], current: set[str]) -> list[str]:
    notes = ["Tokens, sign-ins, secrets and approvals stay as they were before this restore."]
    if revoked := sorted(saved - current):
        notes.append(f"These tokens stay revoked: {', '.join(revoked)}.")
    if added := sorted(current - saved):
        notes.append(f"These tokens were made later, and still work: {', '.join(added)}.")
    return notes


def _unknown_notes(saved: set[str], config: Config) -> list[str]:
    names = ", ".join(["owner", "client", *sorted(saved)])
    notes = [
        "No newer state can be used, so tokens, sign-ins and secrets are as they were when this state was saved.",
        f"These tokens work, even if they were revoked later: {names}.",
        "Before you serve, run `toolbus token revoke NAME` for each that must not.",
        "To replace the owner's or the client's token, delete its .token file in the state folder.",
    ]
    if database_of(config):
        notes.append("Or, if the old database can be read, restore to another empty one with --old-database.")
    return notes
