"""Making a new SQLite store without Alembic, whose import and migrations would take a quarter of a first start."""

import json
import secrets
import time
from pathlib import Path

import sqlalchemy as sa

from toolbus.store.tables import marks

SCHEMA = Path(__file__).with_name("new_sqlite.sql")  # `make reference` writes it from the migrations.
SEPARATOR = ";\n\n"


def create(connection: sa.Connection) -> None:
    """Make the tables and rows that the migrations would make in an empty database."""
    for statement in SCHEMA.read_text(encoding="utf-8").split(SEPARATOR):
        connection.exec_driver_sql(statement)
    first_values = {
        "audit": secrets.token_hex(32),
        "tokens": secrets.token_hex(32),
        "clock": json.dumps({"seen": time.time(), "gaps": []}),
    }
    connection.execute(marks.insert(), [{"name": name, "value": value} for name, value in first_values.items()])
