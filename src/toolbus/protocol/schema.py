"""Checking values against JSON Schema: jsonschema-rs where it is installed, fastjsonschema elsewhere.

fastjsonschema compiles a schema to code, so the portable profile may be given only its author's own schemas.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from toolbus.protocol.errors import ToolError, did_you_mean
from toolbus.protocol.wire import Json, encode

_MOST_PROBLEMS, _LONGEST_PROBLEM = 5, 300
_Checks = tuple[Callable[[Any], bool], Callable[[Any], Iterator[str]]]


def _compiled(schema: Json) -> _Checks:
    import jsonschema_rs

    # Offline: a server's schema must not make us fetch an address or read a file.
    validator = jsonschema_rs.validator_for(schema, validate_formats=False, offline=True)

    def problems(value: Any) -> Iterator[str]:
        for error in validator.iter_errors(value):
            place, message = ".".join(map(str, error.instance_path)), error.message
            if len(message) > _LONGEST_PROBLEM:  # The value comes first, and what was expected last.
                message = f"{message[:60]}...{message[-200:]}"
            if error.schema_path and error.schema_path[-1] in ("anyOf", "oneOf"):
                message += f": {encode(_follow(schema, error.schema_path)).decode()[:_LONGEST_PROBLEM]}"
            yield f"{place}: {message}" if place else message

    return validator.is_valid, problems


def _follow(node: Any, path: list[Any]) -> Any:
    try:
        for step in path:
            node = node[step]
    except (LookupError, TypeError):
        return []
    return node


def _with_older_tuples(node: Any) -> Any:
    """fastjsonschema knows `prefixItems` only by its name in draft 7."""
    if not isinstance(node, dict):
        return [*map(_with_older_tuples, node)] if isinstance(node, list) else node
    names = {"prefixItems": "items", "items": "additionalItems"} if isinstance(node.get("prefixItems"), list) else {}
    return {names.get(name, name): _with_older_tuples(value) for name, value in node.items()}


def _pure(schema: Json) -> _Checks:
    import fastjsonschema

    validate = fastjsonschema.compile(_with_older_tuples(schema), use_default=False, use_formats=False)

    def problems(value: Any) -> Iterator[str]:
        try:
            validate(value)
        except fastjsonschema.JsonSchemaValueException as error:
            yield error.message.removeprefix("data").lstrip(". ")[:_LONGEST_PROBLEM]

    return lambda value: next(problems(value), None) is None, problems


class Schema:
    """A compiled schema. Raises `ValueError` if it is not a valid one."""

    def __init__(self, schema: Json) -> None:
        self.source = schema
        try:
            self.accepts, self._problems = _compiled(schema)
        except ImportError:
            self.accepts, self._problems = _pure(schema)

    def problems(self, value: Any) -> list[str]:
        """What is wrong with a value: which field, and what was expected."""
        return list(islice(self._problems(value), _MOST_PROBLEMS))

    def check_arguments(self, tool: str, arguments: Json) -> None:
        """Raise a `ToolError` that a model can act on."""
        try:
            if self.accepts(arguments):
                return
            problems = self.problems(arguments) + unknown_arguments(self.source, arguments)
        except ValueError as error:
            problems = [str(error)]
        raise invalid_arguments(tool, problems)


def unknown_arguments(schema: Json, arguments: Json) -> list[str]:
    """A sentence for each argument that the schema does not name."""
    known = schema.get("properties") or {}
    unknown = islice((name for name in arguments if name not in known), _MOST_PROBLEMS)
    unused = [name for name in known if name not in arguments]
    return [f"There is no argument {name[:100]!r}.{did_you_mean(name, unused)}" for name in unknown] if known else []


def invalid_arguments(tool: str, problems: list[str]) -> ToolError:
    return ToolError("\n- ".join([f"Invalid arguments for {tool}:", *problems]), outcome="invalid")
