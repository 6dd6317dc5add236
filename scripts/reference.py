"""Writes the generated references under docs/, and a new store's SQL. With --check, fails if any is stale."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from config_schema import json_schema

from toolbus.cli.commands import app
from toolbus.store import new_sqlite
from toolbus.store.database import run_migrations

DOCS = Path(__file__).parent.parent / "docs"
NOTICE = "<!-- Written by scripts/reference.py. -->"
BUILT_IN = {"DeviceSettings": "`builtin: device`", "KnowledgeSettings": "`builtin: knowledge`"}
WORDS = {"string": "text", "integer": "whole number", "boolean": "true or false", "object": "keys"}


def kind(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        return "keys, below"
    if "anyOf" in schema:
        return " or ".join(kind(each) for each in schema["anyOf"] if each.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{each}`" for each in schema.get("enum") or [schema["const"]])
    match schema.get("type"):
        case ["number", "string"]:
            return "amount"
        case ["array", *_]:
            return f"list of {kind(schema.get('items', {}))}"
        case ["object", *_] if isinstance(schema.get("additionalProperties"), dict):
            return f"by name: {kind(schema['additionalProperties'])}"
        case [name, *_] | str(name):
            return WORDS.get(name, name)
    return "anything"


def references(schema: Any, at: str) -> Iterator[tuple[str, str]]:
    """Each definition under a schema, and the path of keys that leads to it."""
    if isinstance(schema, dict):
        if "$ref" in schema:
            yield schema["$ref"].rpartition("/")[2], at
        yield from references(schema.get("items"), f"{at}[]")
        yield from references(schema.get("additionalProperties"), f"{at}.NAME")
        for each in schema.get("anyOf", ()):
            yield from references(each, at)


def tables(title: str, at: str, schema: dict[str, Any], unseen: dict[str, Any]) -> Iterator[str]:
    keys = {
        key: each
        for key, each in schema.get("properties", {}).items()
        if key not in ("$schema", "mcpServers") and not each.get("description", "").startswith("With `builtin")
    }
    yield f"\n## {title}\n\n| Key | Value | Default | Meaning |\n|---|---|---|---|"
    for key, each in keys.items():
        default = "" if each.get("default") in (None, [], "") else f"`{json.dumps(each['default'])}`"
        cells = f"`{key}`", kind(each), "required" if key in schema.get("required", ()) else default
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in (*cells, each.get("description", ""))) + " |"
    for key, each in keys.items():
        for name, path in references(each, f"{at}.{key}".lstrip(".")):
            if name in unseen:
                yield from tables(f"`{path}`", path, unseen.pop(name), unseen)


def configuration(schema: dict[str, Any]) -> str:
    unseen = dict(schema["$defs"])
    lines = [
        f"{NOTICE}\n# Configuration reference\n",
        "Every key. [Configuration](configuration.md) explains the file. An amount is a number of seconds or bytes, or",
        "has a unit, as in `20s` or `512MB`.",
        *tables("Top level", "", schema, unseen),
    ]
    for name, title in BUILT_IN.items():
        lines += tables(title, "servers.NAME", unseen.pop(name), unseen)
    return "\n".join(lines) + "\n"


def configuration_pages() -> dict[str, str]:
    schema = json_schema()
    return {
        "toolbus.schema.json": json.dumps(schema, indent=2) + "\n",
        "reference-configuration.md": configuration(schema),
    }


def command_pages() -> dict[str, str]:
    return {"reference-commands.md": f"{NOTICE}\n{app.generate_docs().strip()}\n"}


def new_store() -> dict[str, str]:
    """The statements that make what the migrations make in an empty SQLite database."""
    with sa.create_engine("sqlite://").begin() as connection:
        run_migrations(connection)
        tables_first = "SELECT sql FROM sqlite_master WHERE name NOT LIKE 'sqlite_%' ORDER BY type <> 'table', name"
        statements = [" ".join(sql.split()) for sql in connection.scalars(sa.text(tables_first))]
        revision = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    statements.append(f"INSERT INTO alembic_version VALUES ('{revision}');\n")
    notice = "-- Written by scripts/reference.py, from the migrations.\n"
    return {new_sqlite.SCHEMA.name: notice + new_sqlite.SEPARATOR.join(statements)}


def main(pages: dict[str, str], check: bool, folder: Path = DOCS) -> int:
    stale = 0
    for name, text in pages.items():
        if not check:
            (folder / name).write_text(text, encoding="utf-8")
        elif not (folder / name).exists() or (folder / name).read_text(encoding="utf-8") != text:
            print(f"{folder.name}/{name} is stale. Run: python scripts/reference.py")
            stale = 1
    return stale


if __name__ == "__main__":
    check = "--check" in sys.argv
    stale_pages = main(configuration_pages() | command_pages(), check)
    stale_store = main(new_store(), check, new_sqlite.SCHEMA.parent)
    sys.exit(stale_pages or stale_store)
