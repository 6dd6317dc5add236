"""Saving a person's file, so that whoever reads it finds all of the old one or all of the new."""

import os
from pathlib import Path


def save(path: Path, data: bytes, private: bool = False) -> None:
    """The file keeps its permissions, less other users' if it is `private`. A link to it stays a link."""
    path = path.resolve()
    draft, exists = path.with_name(f".{path.name}.{os.urandom(4).hex()}"), path.exists()
    mode = (path.stat().st_mode if exists else 0o666) & (0o700 if private else 0o777)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if exists:
            draft.chmod(mode)  # The umask may have taken some away.
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
