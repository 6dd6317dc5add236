import importlib
import pkgutil

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import toolbus.store
from toolbus import UsageError
from toolbus.store.database import Store
from toolbus.store.tables import metadata


def test_the_migrations_build_exactly_the_tables(tmp_path):
    for module in pkgutil.iter_modules(toolbus.store.__path__, "toolbus.store."):
        importlib.import_module(module.name)
    store = Store(tmp_path / "store.db")
    assert store.transact(lambda connection: compare_metadata(MigrationContext.configure(connection), metadata)) == []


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
