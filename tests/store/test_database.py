import re
import sqlite3
from contextlib import closing

import psycopg
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from toolbus import UsageError
from toolbus.store import database
from toolbus.store.database import Store, StoreError
from toolbus.store.tables import metadata, replies


def test_the_migrations_build_exactly_the_tables(tmp_path):
    store = Store(tmp_path / "store.db")
    assert store.transact(lambda connection: compare_metadata(MigrationContext.configure(connection), metadata)) == []


def test_a_new_sqlite_store_is_what_the_migrations_would_make(tmp_path):
    def contents(connection):
        definitions = connection.execute(sa.text("SELECT name, coalesce(sql, '') FROM sqlite_master")).all()
        tables = [*metadata.tables, "alembic_version"]
        rows = sorted(str(row) for name in tables for row in connection.execute(sa.text(f"SELECT * FROM {name}")))
        without_keys_and_times = [re.sub(r"[0-9a-f]{64}|\d+\.\d+", "?", row) for row in rows]
        return {name: sql.split() for name, sql in definitions}, without_keys_and_times

    with sa.create_engine("sqlite://").begin() as migrated:
        database.run_migrations(migrated)
        assert Store(tmp_path / "store.db").transact(contents) == contents(migrated)


def test_a_newer_store_is_left_alone(tmp_path):
    Store(tmp_path / "store.db").transact(
        lambda db: db.execute(sa.text("UPDATE alembic_version SET version_num='v999'"))
    )
    with pytest.raises(UsageError, match="newer toolbus"):
        Store(tmp_path / "store.db")


def test_a_file_that_is_no_database_is_named(tmp_path):
    (tmp_path / "store.db").write_text("words " * 100)
    with pytest.raises(UsageError, match=r"not a database.*store\.db"):
        Store(tmp_path / "store.db")


async def test_a_write_that_is_not_answered_in_time_fails_and_never_lands(tmp_path, monkeypatch):
    store = Store(tmp_path / "store.db")
    monkeypatch.setattr(database, "DEADLINE", 0.2)
    with closing(sqlite3.connect(tmp_path / "store.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match=r"did not answer within 0\.2 s"):
            await store.execute(replies.insert().values(key="k", call="c", at=0))
        other.rollback()
        store.close()  # It waits for the write, which now has its lock.
        assert other.execute("SELECT key FROM replies").fetchall() == []


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_a_database_that_cannot_hold_every_name_is_refused(postgres, encoding):
    with psycopg.connect(postgres.url(), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {encoding} ENCODING '{encoding}' TEMPLATE template0")
    with pytest.raises(UsageError, match="is not UTF8"):
        Store(postgres.url(encoding.lower()))


def test_a_password_is_in_no_message(postgres):
    with pytest.raises(UsageError, match="does not exist") as raised:
        Store(postgres.url("missing").replace("@", ":secret@") + "?password=secret")
    assert "secret" not in str(raised.value)


async def test_a_value_that_postgresql_refuses_is_no_outage(postgres):
    with closing(Store(postgres.database())) as store, pytest.raises(StoreError, match="NUL") as raised:
        await store.rows(sa.select(replies).where(replies.c.key == "\0"))
    assert raised.value.outcome == "invalid"
