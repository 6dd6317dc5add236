"""Writes the state of one configuration to a gzipped tar file, also while a node is serving.

The file holds `backup.json`, `toolbus.lock` and `state/`. The store in it is SQLite, whichever database it came from.
"""

import os
import re
import shutil
import sqlite3
import tarfile
import tempfile
import time
from contextlib import closing, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO

import sqlalchemy as sa

from toolbus._version import TOOLBUS_VERSION
from toolbus.app.project_record import RECORD, find_earlier_state, moved_notes
from toolbus.app.restored_history import ingest_journals
from toolbus.app.state import State
from toolbus.app.state_copies import COPY_ID, digest_of, record_copy, record_digest
from toolbus.audit.ingest import end_open_calls
from toolbus.audit.spool import damage_in
from toolbus.cluster.shared_values import secret_mark
from toolbus.config.settings import Config
from toolbus.protocol.errors import UsageError
from toolbus.protocol.json import encode
from toolbus.store.database import Store
from toolbus.store.local import open_store
from toolbus.store.snapshot import snapshot
from toolbus.store.tables import marks
from toolbus.text.saving import save

FORMAT = 1
MANIFEST = "backup.json"
LOCK = "toolbus.lock"
_COPY_TRIES = 5
# The store and the journals are saved another way. The rest belongs to running processes, or is made again.
_NOT_COPIED = (
    "store.*",
    "journal",
    "run",
    "logs",
    "search",
    "lists",
    "market-search",
    "workflows.db*",
    "*.alone",
    "*.shared",
    RECORD,
)
# A sandbox downloads its packages again. They take tens of megabytes for each user and server.
_SANDBOX_PACKAGES = re.compile(r"state/(sandbox-[^/]+|users/[^/]+/[^/]+/sandbox)/packages-[^/]+")


def database_of(config: Config) -> str | None:
    return config.settings.cluster.database if config.settings.cluster else None


def back_up(config: Config, state: State, file: Path) -> list[str]:
    """Return notes on what the backup lacks. An earlier backup is replaced only when the new one is complete."""
    if not (database_of(config) or state.folder.exists()):
        raise UsageError(f"There is nothing to back up: this configuration has no state at {state.folder}.")
    file = file.resolve()
    if file.is_relative_to(state.folder.resolve()):
        raise UsageError(f"{file} is inside the state folder. Choose a place outside it.")
    try:
        if file.exists() and not _may_replace(file):
            raise UsageError(f"{file} exists and is not a backup. Choose another name.")
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".toolbus-backup-") as temporary:
            work = Path(temporary)
            _copy_store(config, state, work / "state")
            save(work / MANIFEST, encode({"format": FORMAT, "version": TOOLBUS_VERSION, "time": time.time()}))
            draft = work / "draft"
            draft.touch(mode=0o600)
            with draft.open("wb") as output:
                with tarfile.open(fileobj=output, mode="w:gz", compresslevel=3) as archive:
                    unsteady = _fill(archive, config, state, work)
                output.flush()
                os.fsync(output.fileno())
            draft.replace(file)
    except (OSError, sqlite3.Error) as error:
        raise UsageError(f"No backup was written to {file}: {error}.") from None
    notes = [
        f"{path} kept changing, so its copy may be damaged. Stop its server and back up again." for path in unsteady
    ]
    return [*notes, *damage_in(state.folder / "journal"), *moved_notes(find_earlier_state(state.folder), config)]


def _may_replace(file: Path) -> bool:
    """Whether it is an empty file or an earlier backup."""
    if not file.is_file():
        return False
    if file.stat().st_size == 0:
        return True
    try:
        with tarfile.open(file) as archive:
            first = archive.next()
    except (tarfile.TarError, EOFError):
        return False
    return first is not None and first.name == MANIFEST


def _copy_store(config: Config, state: State, folder: Path) -> None:
    """Copy the store, with what the audit's journals hold, and the secrets that a cluster keeps in it."""
    folder.mkdir(mode=0o700)
    prefix = secret_mark("")
    secrets = sa.select(marks).where(marks.c.name.startswith(prefix))
    with closing(open_store(state.directory(), database_of(config))) as store:
        ingest_journals(store, state.folder)
        id = record_copy(store)
        save(folder / COPY_ID, id.encode())
        snapshot(store, folder / "store.db")
        with closing(Store(folder / "store.db")) as copy:
            end_open_calls(copy)
            digest = digest_of(copy, state.folder)
            record_digest(store, id, digest)
            record_digest(copy, id, digest)
            rows = copy.transact(lambda connection: connection.execute(secrets).all())
    for row in rows if database_of(config) else ():
        save(folder / row.name.removeprefix(prefix), row.value.encode(), private=True)


def _fill(archive: tarfile.TarFile, config: Config, state: State, work: Path) -> list[Path]:
    """Return the files that changed during each try to copy them."""
    unsteady: list[Path] = []
    archive.add(work / MANIFEST, MANIFEST)
    archive.add(work / "state", "state")
    if config.path and config.path.with_name(LOCK).exists():
        archive.add(config.path.with_name(LOCK).resolve(), LOCK)
    for path in sorted(state.folder.iterdir()):
        is_left_out = any(fnmatchcase(path.name, pattern) for pattern in _NOT_COPIED)
        if not (is_left_out or (work / "state" / path.name).exists()):
            _add(archive, path, state.folder, work, unsteady)
    return unsteady


def _add(archive: tarfile.TarFile, path: Path, root: Path, work: Path, unsteady: list[Path]) -> None:
    """Add a file, link or folder that a server may be changing. Sockets and pipes hold no data."""
    name = str("state" / path.relative_to(root))
    if _SANDBOX_PACKAGES.fullmatch(name):
        return
    with suppress(FileNotFoundError):  # It was deleted meanwhile.
        info = archive.gettarinfo(path, name)
        if path.is_symlink():
            if Path(info.linkname).is_relative_to(root):  # The link must still work under another path.
                info.linkname = os.path.relpath(info.linkname, path.parent)
            archive.addfile(info)
        elif path.is_dir():
            archive.addfile(info)
            for child in sorted(path.iterdir()):
                _add(archive, child, root, work, unsteady)
        elif path.is_file():
            # A tar file needs the size first, so it reads a copy that cannot change.
            with path.open("rb") as source, tempfile.TemporaryFile(dir=work) as copy:
                if not _copy_one_version(source, copy):
                    unsteady.append(path)
                info.type = tarfile.REGTYPE
                info.size = copy.tell()
                copy.seek(0)
                archive.addfile(info, copy)


def _copy_one_version(source: IO[bytes], copy: IO[bytes]) -> bool:
    """Copy again while the file changes during the copy. Return whether a copy was made without a change."""
    for _try in range(_COPY_TRIES):
        before = os.fstat(source.fileno())
        source.seek(0)
        copy.seek(0)
        shutil.copyfileobj(source, copy)
        copy.truncate()
        after = os.fstat(source.fileno())
        if (after.st_mtime_ns, after.st_size) == (before.st_mtime_ns, before.st_size):
            return True
    return False
