"""Patterns that name things on the bus, and the JSON Schemas that put conditions on their arguments."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from toolbus.catalog.entry import Entry
from toolbus.protocol.errors import UsageError
from toolbus.protocol.revisions import RESOURCE, TEMPLATE
from toolbus.protocol.schema import Schema

TAG = "tag:"
_KEYWORDS = {
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("required", "dependentRequired", "dependentSchemas", "minProperties", "maxProperties"),
    *("allOf", "anyOf", "oneOf", "not", "if", "const", "enum", "$ref"),
}


def wildcard(pattern: str) -> str:
    """A regular expression in which only `*` is special, as URIs hold `?` and `[`. It never backtracks far."""
    first, *rest = map(re.escape, pattern.split("*"))
    return first + "".join(f"(?>.*?{part})" for part in rest[:-1]) + (f".*{rest[-1]}" if rest else "")


class Patterns:
    """Ids with `*` in them, aliases, and `tag:NAME`. A resource also goes by `server:URI`."""

    def __init__(self, patterns: Iterable[str], aliases: Mapping[str, str], where: str) -> None:
        self.ids: list[str] = []
        self.tags: set[str] = set()
        for pattern in patterns:
            if pattern.startswith(TAG):
                self.tags.add(pattern.removeprefix(TAG))
            elif pattern in aliases:
                self.ids.append(aliases[pattern])
            elif ":" in pattern or ("*" in pattern and "__" not in pattern):
                self.ids.append(pattern)
            else:  # It would match nothing, and a `deny` that matches nothing is a hole.
                meant = pattern.replace("__", ":", 1) if "__" in pattern else f"{pattern}:*' or '*:{pattern}"
                raise UsageError(f"{where}: {pattern!r} is not `server:name`, a tag or an alias. Try '{meant}'.")
        self.fits = re.compile("|".join(map(wildcard, self.ids)) or "(?!)", re.DOTALL).fullmatch

    def __contains__(self, entry: Entry) -> bool:
        if self.fits(entry.id) or not self.tags.isdisjoint(entry.settings.tags):
            return True
        # A resource's id turns from its name to its URI when another takes the same name.
        names = (entry.key, entry.definition.get("name", entry.key)) if entry.kind in (RESOURCE, TEMPLATE) else ()
        return any(self.fits(f"{entry.server}:{name}") for name in names)


def condition(schema: dict[str, Any], where: str) -> Schema:
    # JSON Schema ignores a keyword that it does not know, so a condition made only of such would let all pass.
    if not schema.keys() & _KEYWORDS:
        raise UsageError(f"{where} would accept any arguments. Write {{properties: {{NAME: ...}}, required: [NAME]}}.")
    try:
        return Schema(schema)
    except ValueError as error:
        raise UsageError(f"{where} is not a JSON Schema: {str(error).partition(chr(10))[0]}") from None
