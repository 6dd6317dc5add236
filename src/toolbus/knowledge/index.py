"""The passages of the files in SQLite, with full-text search. It holds nothing that cannot be read again."""

import hashlib
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from toolbus.knowledge.formats import Section
from toolbus.protocol.errors import UsageError
from toolbus.text.tokenizer import is_ideographic, keywords, tokens

MAX_TERMS = 64

Found = tuple[str, int, Section]  # A source, the number of a passage in it, and the passage.

# Terms come from our tokenizer. FTS5's `ascii` splits them at spaces and leaves them otherwise alone.
_SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS files (source TEXT PRIMARY KEY, stamp TEXT, problem TEXT) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS passages (
        id INTEGER PRIMARY KEY, source TEXT, number INTEGER, title TEXT, text TEXT, line INTEGER,
        UNIQUE (source, number)
    );
    CREATE VIRTUAL TABLE IF NOT EXISTS terms USING fts5 (heading, body, tokenize = ascii);
"""
_COLUMNS = "source, number, title, text, line"
_SEARCH = f"""
    SELECT {_COLUMNS} FROM passages JOIN (
        SELECT rowid, bm25(terms, 3, 1) AS score FROM terms
        WHERE terms MATCH :match AND (:within = '' OR +rowid IN (
            SELECT id FROM passages WHERE source = :within OR source > :within || '/' AND source < :within || '0'
        ))
        ORDER BY score LIMIT :limit
    ) AS best ON id = best.rowid ORDER BY score, source, number
"""


class Index:
    """One thread writes, and any may read meanwhile. Processes may share the folder."""

    def __init__(self, state: Path, identity: str) -> None:
        """An index that was made under another `identity` is deleted, so a folder once dropped leaves no text."""
        name = f"index-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.db"
        self._reading = threading.Lock()
        try:
            state.mkdir(0o700, parents=True, exist_ok=True)
            _delete(each for each in state.glob("index-*.db*") if not each.name.startswith(name))
            try:
                self._writer = _connect(state / name)
            except sqlite3.DatabaseError as error:
                if isinstance(error, sqlite3.OperationalError):
                    raise
                _delete(state.glob(f"{name}*"))  # It is damaged.
                self._writer = _connect(state / name)
            self._reader = _connect(state / name)
        except (OSError, sqlite3.Error) as error:
            fix = "It needs a folder that it can write, and SQLite with FTS5"
            raise UsageError(f"The knowledge server cannot keep its index in {state}: {error}. {fix}.") from None

    def close(self) -> None:
        with self._reading:
            self._reader.close()
        self._writer.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._writer:
            self._writer.execute("BEGIN IMMEDIATE")
            yield

    def forget(self, source: str) -> None:
        self._writer.execute("DELETE FROM terms WHERE rowid IN (SELECT id FROM passages WHERE source = ?)", [source])
        self._writer.execute("DELETE FROM passages WHERE source = ?", [source])
        self._writer.execute("DELETE FROM files WHERE source = ?", [source])

    def put(self, source: str, stamp: str, passages: Iterable[Section], problem: str | None = None) -> None:
        self.forget(source)
        self._writer.execute("INSERT INTO files VALUES (?, ?, ?)", [source, stamp, problem])
        path = source.partition("/")[2].rpartition(".")[0]
        for number, passage in enumerate(passages, 1):
            values = [source, number, *passage]
            id = self._writer.execute(f"INSERT INTO passages ({_COLUMNS}) VALUES (?, ?, ?, ?, ?)", values).lastrowid
            terms = [" ".join(tokens(text)) for text in (f"{path} {passage.title}", passage.text)]
            self._writer.execute("INSERT INTO terms (rowid, heading, body) VALUES (?, ?, ?)", [id, *terms])

    def stamps(self) -> dict[str, str]:
        return dict(self._writer.execute("SELECT source, stamp FROM files"))

    def problems(self) -> dict[str, str]:
        return dict(self._rows("SELECT source, problem FROM files WHERE problem IS NOT NULL"))

    def passages(self, source: str, first: int, count: int) -> list[Found]:
        query = f"SELECT {_COLUMNS} FROM passages WHERE source = ? AND number >= ? ORDER BY number LIMIT ?"
        return _found(self._rows(query, [source, min(first, 2**31), count]))

    def search(self, query: str, limit: int, within: str) -> list[Found]:
        for match in _matches(query):
            if rows := self._rows(_SEARCH, {"match": match, "limit": limit, "within": within}):
                return _found(rows)
        return []

    def _rows(self, query: str, values: Any = ()) -> list[Any]:
        with self._reading:
            return self._reader.execute(query, values).fetchall()


def _matches(query: str) -> Iterator[str]:
    """FTS5 expressions to try in turn. Each term is quoted, so nothing in a query is syntax."""
    terms = list(dict.fromkeys(keywords(query) or tokens(query)))
    characters = [term for term in terms if len(term) == 1 and is_ideographic(term)]
    # Half of a Chinese word says little: 量子 should not find every 子. Its halves count only if all of them occur.
    halves = {half for term in terms if len(term) == 2 and set(term) <= set(characters) for half in term}
    for operator, chosen in ((" OR ", [term for term in terms if term not in halves]), (" AND ", characters)):
        if chosen:
            yield operator.join(f'"{term}"' for term in chosen[:MAX_TERMS])


def _found(rows: list[Any]) -> list[Found]:
    return [(source, number, Section(*passage)) for source, number, *passage in rows]


def _connect(path: Path) -> sqlite3.Connection:
    if not path.exists():  # Opening and closing a file drops the locks that this process holds on it.
        path.touch(0o600)
    db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
    try:
        db.executescript(_SCHEMA)
    except sqlite3.Error:
        db.close()
        raise
    return db


def _delete(paths: Iterable[Path]) -> None:
    for path in list(paths):
        with suppress(OSError):
            path.unlink()
