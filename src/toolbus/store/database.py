"""The store: one SQL database, brought up to date when it is opened, and safe for several processes at once."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from toolbus.protocol.endpoint import Caller
from toolbus.protocol.errors import INVALID_PARAMS, UNAVAILABLE, McpError, Unavailable, UsageError
from toolbus.protocol.limiter import ConcurrencyLimiter
from toolbus.store import new_sqlite

T = TypeVar("T")
_MIGRATIONS = Path(__file__).with_name("migrations")
_MIGRATION_LOCK = 0x746F6F6C  # The id of a PostgreSQL advisory lock.
_BUSY_TIMEOUT = 30
_THREADS = 4
_WRITES_FOR_CALLERS = 2  # At once. The other threads stay free for checking tokens and for the audit.
_MAX_WAITING_WRITES = 25_000
_CANNOT_WRITE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY)
DEADLINE = 45.0  # Seconds for one `read` or `write`, its wait for a thread and for SQLite's lock included.
# Either side may vanish without closing its connections. Neither should wait, or hold locks, for hours.
_POSTGRESQL_TIMEOUTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "keepalives_count": 3,
    "tcp_user_timeout": 20_000,
    "options": "-c idle_in_transaction_session_timeout=60s",
}


class StoreError(McpError):
    def __init__(self, error: sa.exc.SQLAlchemyError | str) -> None:
        reason = str(getattr(error, "orig", None) or error).partition("\n")[0]
        if isinstance(error, sa.exc.DataError):  # Such as a NUL in PostgreSQL's text.
            super().__init__(INVALID_PARAMS, f"The store cannot hold that value: {reason}.")
        elif _sqlite_code(getattr(error, "orig", None)) in _CANNOT_WRITE:
            super().__init__(UNAVAILABLE, f"The store cannot be used: {reason}. Its disk may be full or read-only.")
        else:
            super().__init__(UNAVAILABLE, f"The store cannot be used: {reason}.")


class Store:
    """`where` is a SQLite file or a PostgreSQL address. Each `work(connection)` runs in one transaction."""

    def __init__(self, where: Path | str, *, must_exist: bool = False) -> None:
        self.engine = _sqlite(where) if isinstance(where, Path) else _postgresql(where)
        self._location = self.engine.url.set(query={})  # For messages. A password may be among the options.
        self._threads = ThreadPoolExecutor(_THREADS, "toolbus-store")
        self._caller_writes = ConcurrencyLimiter(
            _WRITES_FOR_CALLERS, _MAX_WAITING_WRITES, lambda: StoreError("too many writes are waiting")
        )
        try:
            if isinstance(where, Path) and must_exist:
                self.transact(partial(_check_not_truncated, where), writes=False)
            self._migrate()
        except StoreError as error:
            self.close()
            raise UsageError(f"{error.message} It is at {self._location}. {_advice(where, error)}") from None
        except UsageError:
            self.close()
            raise

    def transact(self, work: Callable[[sa.Connection], T], *, writes: bool = True) -> T:
        """Run work on this thread."""
        try:
            with self.engine.begin() as connection:
                # Take SQLite's write lock first. Taking it after a read fails if another process wrote meanwhile.
                if self.engine.name == "sqlite":
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
                return work(connection)
        except sa.exc.IntegrityError:
            raise
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            raise StoreError(error) from error

    async def write(self, work: Callable[[sa.Connection], T]) -> T:
        """A `StoreError` means that nothing was written, unless the database stopped answering during the commit."""
        return await self._run_with_deadline(work, writes=True)

    async def write_for(self, caller: Caller, work: Callable[[sa.Connection], T]) -> T:
        """A write that a caller can cause as often as it likes. Callers take turns, so that none delays the others."""
        if not self._caller_writes.take(caller):
            try:
                await self._caller_writes.wait(caller, DEADLINE)
            except Unavailable as error:
                raise StoreError(f"it {error.message}") from None
        try:
            return await self.write(work)
        finally:
            self._caller_writes.release(caller)

    async def read(self, work: Callable[[sa.Connection], T]) -> T:
        return await self._run_with_deadline(work, writes=False)

    async def _run_with_deadline(self, work: Callable[[sa.Connection], T], writes: bool) -> T:
        """A frozen database keeps its connections alive, so only a clock can tell that it will not answer."""
        deadline = time.monotonic() + DEADLINE

        def work_or_roll_back(connection: sa.Connection) -> T:
            result = work(connection)
            if time.monotonic() > deadline:  # A late commit could overwrite what the caller has written since.
                raise TimeoutError
            return result

        job = partial(self.transact, work_or_roll_back, writes=writes)
        try:
            async with asyncio.timeout(DEADLINE):
                return await asyncio.get_running_loop().run_in_executor(self._threads, job)
        except TimeoutError:
            raise StoreError(f"it did not answer within {DEADLINE:g} s") from None

    async def rows(self, query: sa.Executable) -> Sequence[sa.Row[Any]]:
        return await self.read(lambda connection: connection.execute(query).all())

    async def execute(self, statement: sa.Executable, values: Any = None) -> int:
        """Run one statement that writes, and return how many rows it changed."""
        return await self.write(lambda connection: connection.execute(statement, values).rowcount)

    def insert(self, table: sa.Table) -> Any:
        """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
        return import_module(f"sqlalchemy.dialects.{self.engine.name}").insert(table)

    def upsert(self, table: sa.Table, **values: Any) -> Any:
        insert = self.insert(table).values(values)
        return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=values)

    def claim(self, table: sa.Table, key: str, /, **values: Any) -> Any:
        """An INSERT that locks an existing row without changing it. `returning` gives the new or the existing row."""
        return self.insert(table).values(values).on_conflict_do_update(index_elements=[key], set_={key: values[key]})

    def close(self) -> None:
        self._threads.shutdown()
        self.engine.dispose()

    def _migrate(self) -> None:
        # Alembic takes longer to import than all the rest, so first see whether it has anything to do.
        known = [file.name.partition("_")[0] for file in (_MIGRATIONS / "versions").glob("v*.py")]
        current = self.transact(_revision, writes=False)
        if current and current not in known:
            raise UsageError(f"The store at {self._location} was written by a newer toolbus. Upgrade toolbus.")
        if current != max(known, key=lambda revision: int(revision[1:])):
            self.transact(_upgrade)
            if self.engine.name == "sqlite":  # A checkpoint syncs the tables to disk, so they outlast a power cut.
                with suppress(sa.exc.DBAPIError), self.engine.connect() as connection:
                    connection.exec_driver_sql("PRAGMA wal_checkpoint")


def damage_advice(file: Path) -> str:
    return (
        f"Run `toolbus restore` with a backup. Or move the whole folder {file.parent} away to start again, "
        "without its tokens, audit and runs."
    )


def _advice(where: Path | str, error: StoreError) -> str:
    if not isinstance(where, Path):
        return "Check that it is up."
    code = _sqlite_code(getattr(error.__cause__, "orig", None))
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
        return f"It is damaged. {damage_advice(where)}"
    if code == sqlite3.SQLITE_BUSY:
        return "Another process holds its lock. Try again when that has ended."
    return "Free some disk space, or check that you may write to it and its folder."


def _sqlite_code(error: object) -> int:
    """The primary result code, which is the lowest byte of the extended one."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _check_not_truncated(file: Path, connection: sa.Connection) -> None:
    """SQLite accepts a file that is cut inside its last page, or anywhere if it has a write-ahead log."""
    has_tables = _revision(connection) is not None
    pages = connection.exec_driver_sql("PRAGMA page_count").scalar_one()
    page_size = connection.exec_driver_sql("PRAGMA page_size").scalar_one()
    # The log is measured first, because a checkpoint moves pages from it to the file.
    parts = (file.with_name(f"{file.name}-wal"), file)
    size = sum(part.stat().st_size for part in parts if part.exists())
    if not has_tables or size < pages * page_size:
        raise UsageError(f"The store is damaged: {file} is empty or truncated. {damage_advice(file)}")


def _revision(connection: sa.Connection) -> str | None:
    if connection.dialect.name == "postgresql" and connection.scalar(sa.text("SHOW server_encoding")) != "UTF8":
        raise UsageError("cluster.database is not UTF8. Make it with `createdb --encoding UTF8 --template template0`.")
    exists = sa.inspect(connection).has_table("alembic_version")
    return connection.scalar(sa.text("SELECT version_num FROM alembic_version")) if exists else None


def _upgrade(connection: sa.Connection) -> None:
    if connection.dialect.name == "sqlite" and _revision(connection) is None:
        new_sqlite.create(connection)
    else:
        run_migrations(connection)


def run_migrations(connection: sa.Connection) -> None:
    from alembic import command, config

    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    command.upgrade(settings, "head")


def _sqlite(path: Path) -> sa.Engine:
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)), connect_args={"timeout": _BUSY_TIMEOUT})

    @sa.event.listens_for(engine, "connect")
    def prepare(connection: Any, _: object) -> None:
        connection.isolation_level = None
        deadline = time.monotonic() + _BUSY_TIMEOUT
        while True:
            try:
                connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL")
                return
            except sqlite3.OperationalError as error:  # Switching a new file to WAL does not wait for its lock.
                if _sqlite_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    return engine


def _postgresql(address: str) -> sa.Engine:
    try:
        url = sa.make_url(address).set(drivername="postgresql+psycopg")
        timeouts = {name: value for name, value in _POSTGRESQL_TIMEOUTS.items() if name not in url.query}
        return sa.create_engine(
            url, pool_pre_ping=True, pool_timeout=5, connect_args=timeouts | {"client_encoding": "utf8"}
        )
    except ImportError:
        raise UsageError("PostgreSQL needs the cluster extra: install toolbus[cluster].") from None
    except (sa.exc.ArgumentError, ValueError):
        raise UsageError("cluster.database must look like postgresql://user:password@host/name.") from None
