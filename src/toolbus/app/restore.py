"""Gives a configuration the state from a backup, or from the state folder that it had before it was moved."""

import gzip
import shutil
import tarfile
import tempfile
import time
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from toolbus.app.backup import FORMAT, LOCK, MANIFEST, database_of
from toolbus.app.cluster_state import move_store
from toolbus.app.project_record import RECORD, write_record
from toolbus.app.restored_state import settle
from toolbus.app.state import State
from toolbus.app.state_copies import COPY_ID
from toolbus.cluster.copy_to_postgres import NotEmpty
from toolbus.config.settings import Config
from toolbus.protocol.errors import UsageError
from toolbus.protocol.json import decode
from toolbus.text.saving import require_writable, save


@dataclass(frozen=True)
class Restored:
    kept: Path | None  # The folder with the state that was replaced, if there was any.
    notes: list[str] = field(default_factory=list)  # Who has access now, and what became of runs and the audit.


def restore(config: Config, state: State, source: Path, old_database: str | None = None) -> Restored:
    """`old_database` is the PostgreSQL database that the backup was made from, if that can still be read."""
    _require_stopped(state)
    if old_database and source.is_dir():
        raise UsageError("--old-database is for a backup file, not a folder. Leave it out.")
    try:
        state.folder.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            return _restore_folder(config, state, source)
        with tempfile.TemporaryDirectory(dir=state.folder.parent, prefix=".restore-") as work:
            return _restore_backup(config, state, source, Path(work), old_database)
    except OSError as error:
        raise UsageError(f"Cannot restore {source}: {error}.") from None


def _require_stopped(state: State) -> None:
    if running := state.running():
        raise UsageError(f"A node at {running['url']} is using {state.folder}. Stop it first.")


def _require_other_state_folder(folder: Path, state: State) -> None:
    if not any((folder / name).exists() for name in ("store.db", "store.cluster")):
        raise UsageError(f"{folder} is not a state folder. Name a file that `toolbus backup` wrote.")
    if folder.resolve() == state.folder.resolve():
        raise UsageError(f"{folder} is already the state folder of this configuration.")
    _require_stopped(State(folder))


def _restore_folder(config: Config, state: State, folder: Path) -> Restored:
    _require_other_state_folder(folder, state)
    if database_of(config) or not (folder / "store.db").exists():  # The store is not in the folder.
        return Restored(_put_in_place(folder, state, config, None))
    settled = settle(config, state, folder, None)
    return Restored(_put_in_place(folder, state, config, settled.replaced_id), settled.notes)


def _restore_backup(config: Config, state: State, file: Path, work: Path, old_database: str | None) -> Restored:
    _unpack(file, work)
    folder = work / "state"
    settled = settle(config, state, folder, old_database)
    lock = config.path.with_name(LOCK) if config.path and (work / LOCK).exists() else None
    if lock and lock.exists() and lock.read_bytes() == (work / LOCK).read_bytes():
        lock = None
    if lock:
        require_writable(lock)
    if database := database_of(config):
        _move_to_cluster(folder, database)
    if lock and lock.exists():
        shutil.copyfile(lock, state.directory() / LOCK)  # It is kept with the rest of what is replaced.
    kept = _put_in_place(folder, state, config, settled.replaced_id)
    if lock:
        save(lock, (work / LOCK).read_bytes())
    return Restored(kept, settled.notes)


def _move_to_cluster(folder: Path, database: str) -> None:
    try:
        move_store(State(folder), database)
    except NotEmpty:
        raise UsageError(
            "Nothing was restored: `cluster.database` already has rows. Use an empty one. "
            "If this one was backed up, pass its address as --old-database, so that its revocations are kept."
        ) from None


def _unpack(file: Path, work: Path) -> None:
    if not hasattr(tarfile, "data_filter"):
        raise UsageError("This Python cannot unpack a backup safely. Use Python 3.11.4 or later.")
    try:
        with gzip.open(file) as data, tarfile.open(fileobj=data, mode="r|") as archive:
            archive.extractall(work, filter=_own_file)
            data.read()  # gzip compares its checksum only at the end.
        is_newer = decode((work / MANIFEST).read_bytes())["format"] > FORMAT
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, KeyError) as error:
        raise UsageError(f"Nothing was restored: {file} is damaged, or is not a toolbus backup ({error}).") from None
    if is_newer:
        raise UsageError(f"{file} was written by a newer toolbus. Upgrade toolbus.")


def _own_file(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo:
    """Refuse what a backup never holds, and give each file to the user who restores it."""
    is_expected = member.name in (MANIFEST, LOCK) or member.name.split("/")[0] == "state"
    is_inner_link = member.issym() and "/" in member.name
    if not (is_expected and (member.isfile() or member.isdir() or is_inner_link)):
        raise ValueError(f"it holds {member.name!r}")
    if is_inner_link:  # A user's folder may link to shared downloads, which the stricter filter would refuse.
        return tarfile.tar_filter(member, folder)
    return tarfile.data_filter(member, folder)


def _put_in_place(folder: Path, state: State, config: Config, replaced_id: str | None) -> Path | None:
    kept = None
    if state.folder.exists():
        suffix = f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**6}"
        kept = state.folder.rename(state.folder.with_name(f"{state.folder.name}.replaced-{suffix}"))
        (kept / RECORD).unlink(missing_ok=True)
        if replaced_id:
            save(kept / COPY_ID, replaced_id.encode())
    shutil.move(folder, state.folder)
    (state.folder / COPY_ID).unlink(missing_ok=True)
    state.folder.chmod(0o700)
    write_record(state.folder, config)
    return kept
