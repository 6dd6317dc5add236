"""Reading the rows on which a gateway's lists depend, before SQLAlchemy is imported and the store is open."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

STORE_FILE = "store.db"
# SQLite would make a new database of a smaller file, and delete the write-ahead log that is beside it.
SMALLEST_STORE = 512
_BUSY_TIMEOUT = 0.05


class ListingRows(NamedTuple):
    """Both are by the server's name."""

    listings: dict[str, tuple[str, bytes]]  # The fingerprint of its settings, and its last listing.
    changes: dict[str, tuple[str, bytes]]  # The digest of its tools, and the changes that nobody has accepted yet.


def read_listing_rows(folder: Path) -> ListingRows | None:
    """Return None if the folder's store cannot be read now. Opening the store will then report the cause."""
    file = (folder / STORE_FILE).absolute()
    try:
        if file.stat().st_size < SMALLEST_STORE:
            return None
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", timeout=_BUSY_TIMEOUT, uri=True)) as connection:
            listings = connection.execute("SELECT server, fingerprint, offer FROM offers").fetchall()
            changes = connection.execute("SELECT server, digest, waiting FROM tool_lists").fetchall()
    except (OSError, sqlite3.Error):
        return None
    return ListingRows(
        {server: (fingerprint, listing) for server, fingerprint, listing in listings},
        {server: (digest, waiting) for server, digest, waiting in changes},
    )
