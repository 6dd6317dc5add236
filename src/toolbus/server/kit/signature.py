"""What a function says of itself in its parameters, type hints and docstring."""

import inspect
from collections.abc import Callable
from functools import partial
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from toolbus.protocol.errors import UsageError
from toolbus.protocol.schema import invalid_arguments, unknown_arguments
from toolbus.protocol.wire import Json
from toolbus.server.kit.content import is_content
from toolbus.server.kit.context import Context
from toolbus.server.kit.hints import OPTIONAL, REQUIRED, Field, Shapes
from toolbus.server.kit.values import is_pydantic


class Signature:
    """Raises `UsageError` for a function that cannot be described."""

    def __init__(self, function: Callable[..., Any]) -> None:
        inner = function.func if isinstance(function, partial) else function
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        self.description, notes = _read_docstring(inspect.getdoc(inner) or "")
        self.context: str | None = None  # The parameter that takes the `Context`.
        self._defaults: dict[str, Callable[[], Any]] = {}
        self._takes_others = False
        self._fixed: Json = getattr(function, "keywords", {})  # Bound by `partial`: not the caller's to see or change.
        try:
            hints = get_type_hints(inner if inspect.isroutine(inner) else type(inner).__call__, include_extras=True)
            self._returns = hints.get("return", Any)
            shapes, fields = Shapes(), self._fields(function, hints, notes)
            schema, self._load = shapes.record(fields, others=self._takes_others)
        except (UsageError, NameError) as error:
            advice = "Use JSON's types, dataclasses or pydantic models, defined above the function at the top level."
            raise UsageError(f"Cannot describe {self.name}(): {error}. {advice}") from None
        self.schema = shapes.whole(schema)

    def _fields(self, function: Callable[..., Any], hints: Json, notes: dict[str, str | None]) -> list[Field]:
        fields = []
        for name, parameter in inspect.signature(function).parameters.items():
            hint, default = hints.get(name, Any), parameter.default
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise UsageError(f"{name} cannot be passed by name")
            if parameter.kind is parameter.VAR_KEYWORD:
                self._takes_others = True
            elif Context in _arms(hint) or (name == "ctx" and name not in hints):
                self.context = name
            elif name in self._fixed:
                continue
            elif is_pydantic(default) and hasattr(default, "is_required"):  # `days: int = Field(1, ge=1)`
                if not default.is_required():
                    self._defaults[name] = partial(default.get_default, call_default_factory=True)
                fields.append(Field(name, Annotated[hint, default], REQUIRED if default.is_required() else OPTIONAL))
            else:
                fields.append(Field(name, hint, default, notes.get(name)))
        return fields

    def output_schema(self) -> Json | None:
        """None unless the function always returns data, of a type that can be described."""
        if self._returns is str or any(arm in (Any, type(None)) for arm in _arms(self._returns)):
            return None
        try:
            shapes = Shapes(output=True)
            return None if is_content(self._returns) else shapes.whole(shapes.of(self._returns).schema)
        except (UsageError, NameError):
            return None

    def bind(self, name: str, arguments: Json, ctx: Context) -> Json:
        """The function's keyword arguments, from JSON that has passed the schema."""
        if not self._takes_others and not arguments.keys() <= self.schema["properties"].keys():
            raise invalid_arguments(name, unknown_arguments(self.schema, arguments) or ["It takes no arguments."])
        try:
            bound: Json = self._load(arguments) if self._load else arguments
        except (ValueError, RecursionError) as error:
            raise invalid_arguments(name, [str(error)]) from None
        if self._defaults or self._fixed:
            bound = {name: make() for name, make in self._defaults.items()} | bound | self._fixed
        return bound | {self.context: ctx} if self.context else bound


def _arms(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _read_docstring(text: str) -> tuple[str, dict[str, str | None]]:
    """The description, and what is said of each parameter in Google's, NumPy's or Sphinx's style."""
    if not any(sign in text for sign in ("Args:", "Arguments:", "Parameters", ":param")):
        return text, {}
    from docstring_parser import compose, parse

    parsed = parse(text)
    notes = {each.arg_name: each.description for each in parsed.params}
    parsed.meta = [each for each in parsed.meta if each not in parsed.params]
    return compose(parsed).strip() if notes else text, notes
