"""Templates in a step's arguments. A value that is one `{{ ... }}` keeps its type, and what it yields is only data.

A person's templates are sandboxed Jinja. A model's are *plain*: they may only point at a value, and any other
braces in them are text.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any

from toolbus.orchestration.settings import Step
from toolbus.protocol.errors import did_you_mean
from toolbus.protocol.wire import MAX_MESSAGE, Json, as_text, decode, encode

_POINTER = re.compile(r"\{\{\s*((?:steps\.[\w-]+|inputs|item|request)(?:\.\w+|\[-?\d{1,9}\])*)\s*\}\}")
_ATTEMPT = re.compile(r"(?<!\$)\{\{\s*(?:steps|inputs)\b[^{}]*\}\}")
# What is never closed takes the rest of the text, which would otherwise be scanned again from each later opening.
_CODE = re.compile(r"\{%-?\s*raw\s*-?%\}.*?(?:endraw\s*-?%\}|\Z)|(\{\{.*?\}\}|\{%.*?%\})|\{[{%].*", re.DOTALL)
_WHOLE = re.compile(r"\s*\{\{((?:(?!\{\{|\}\}).)*)\}\}\s*", re.DOTALL)
_NAMES = {"steps", "inputs", "item", "index", "request"}
_PARTS = ("text", "data", "content", "ok", "skipped", "error", "items")
_PART = re.compile(r"""(?<![\w.'"])steps\.[\w-]+\.(\w+)\b(?!\()""")
_DASHED = re.compile(r"""(?<![\w.'"])steps\.(\w*-[\w-]*)""")  # An id, which Jinja would take for a subtraction.
_ITEM = re.compile(r"\{\{\s*(?:not\s+)?(?:item|index)\b")


class TemplateError(Exception):
    pass


def templates_of(step: Step) -> list[Any]:
    """Its `when`, its `for_each` and its arguments. The first two may be written without braces."""
    braced = [
        each if not isinstance(each, str) or "{{" in each else f"{{{{ {each} }}}}"
        for each in (step.when, step.for_each)
    ]
    return [{"true": True, "false": False}.get(step.when or "", braced[0]), braced[1], step.arguments]


def render(value: Any, scope: Json, plain: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: render(each, scope, plain) for key, each in value.items()}
    if isinstance(value, list):
        return [render(each, scope, plain) for each in value]
    if not _is_template(value):
        return value
    if whole := _POINTER.fullmatch(value.strip()):
        return _follow(whole[1], scope)
    if plain or _only_points(value):
        return _POINTER.sub(lambda found: as_text(_follow(found[1], scope)), value)
    try:
        return _compiled(value)(scope)
    except Exception as error:  # An expression can raise whatever Python can.
        raise TemplateError(f"{value[:100]!r} cannot be filled in: {error}") from None


def holds(condition: Any, scope: Json, plain: bool) -> bool:
    """A tool's `false` may come as text."""
    value = render(condition, scope, plain)
    return bool(value) and not (isinstance(value, str) and value.strip().lower() == "false")


def check(value: Any, plain: bool = False) -> None:
    """Raise `TemplateError` for what could never be filled in."""
    for text in _templates(value):
        if not plain and not _only_points(text):
            _compiled(text)
        elif odd := _ATTEMPT.search(_POINTER.sub("", text)):
            raise TemplateError(f"{odd[0][:100]} may only point at a value, as {{{{ steps.ID.data.key[0] }}}} does")
    for part in (part for span in _spans(value, plain) for part in _PART.findall(span) if part not in _PARTS):
        hint = did_you_mean(part, _PARTS) or f" It has: {', '.join(_PARTS)}."
        raise TemplateError(f"a step's result has no {part!r}.{hint}")


def check_step(step: Step, plain: bool) -> None:
    when, items, arguments = templates_of(step)
    check([when, items, arguments], plain)
    if isinstance(when, str) and not _WHOLE.fullmatch(when):  # It would yield text, which is true even if "false".
        raise TemplateError(f"when: {when[:100]!r} needs one pair of braces around the whole condition, or none.")
    unbound = [when, items, arguments if items is None else None]
    if not any("{%" in text for text in _templates(unbound)) and any(map(_ITEM.match, _spans(unbound, plain))):
        raise TemplateError("`item` and `index` exist only in the `with` of a step that has `for_each`.")


def _spans(value: Any, plain: bool) -> Iterator[str]:
    """Each piece of code in a value's templates."""
    for text in _templates(value):
        yield from (found[0] for found in _POINTER.finditer(text)) if plain else _CODE.findall(text)


def mentions(value: Any, root: str, plain: bool = False) -> dict[str, str]:
    """Each name under `steps` or `inputs` that templates use, with an expression that uses it."""
    word = r"[\w-]+" if root == "steps" else r"\w+"
    name = re.compile(rf"""(?<![\w.'"]){root}(?:\.({word})|\[['"]([^'"]+)['"]\])""")
    return {dotted or quoted: span for span in _spans(value, plain) for dotted, quoted in name.findall(span)}


def varies(value: Any, plain: bool = False) -> bool:
    """Whether a value holds a template."""
    return any(not plain or _POINTER.search(text) for text in _templates(value))


def _is_template(value: Any) -> bool:
    return isinstance(value, str) and ("{{" in value or "{%" in value)


def _only_points(text: str) -> bool:
    return not _is_template(_POINTER.sub("", text))


def _templates(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _templates(each)
    elif _is_template(value):
        yield value


def _follow(path: str, scope: Json) -> Any:
    value: Any = scope
    for part in re.findall(r"[\w-]+", path):
        try:
            value = value[int(part) if isinstance(value, list) else part]
        except (LookupError, TypeError, ValueError):
            raise TemplateError(f"{path} has no value: there is no {part!r}.{_instead(path, part, value)}") from None
    return value


def _instead(path: str, part: str, value: Any) -> str:
    """What a path that ended at `value` could have named."""
    if isinstance(value, dict) and value:
        return did_you_mean(part, value) or f" It has: {', '.join(value)[:200]}."
    if not isinstance(value, dict | list) and (step := re.fullmatch(r"(steps\.[\w-]+)\.data\.\w+", path)):
        return f" The result's text is {step[1]}.text."
    return ""


@lru_cache(maxsize=1024)
def _compiled(text: str) -> Callable[[Json], Any]:
    from jinja2 import TemplateSyntaxError, meta

    jinja, code = _sandbox(), _CODE.sub(lambda span: _DASHED.sub(r"steps['\1']", span[1] or "") or span[0], text)
    try:
        for name in meta.find_undeclared_variables(jinja.parse(code)) - _NAMES:
            hint = did_you_mean(name, _NAMES) or " Put text with braces between {% raw %} and {% endraw %}."
            raise TemplateError(f"{text[:100]!r} uses {name!r}, which is not known.{hint}")
        if whole := _WHOLE.fullmatch(code):
            expression = jinja.compile_expression(whole[1], undefined_to_none=False)
            return lambda scope: _data(expression(scope))
        return jinja.from_string(code).render  # type: ignore[no-any-return]
    except TemplateSyntaxError as error:
        raise TemplateError(f"{text[:100]!r} is not a valid template: {error.message}") from None
    except (RecursionError, ValueError):
        raise TemplateError(f"{text[:100]!r} nests too deeply, or has a number that is too long.") from None


def _data(value: Any) -> Any:
    """The value as JSON has it."""
    if isinstance(value, dict):
        return {str(key): _data(each) for key, each in value.items()}
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(type(value), "__iter__"):  # What is undefined raises its error here.
        return [_data(each) for each in value]
    return decode(encode(value))


@cache
def _sandbox() -> Any:
    from jinja2 import StrictUndefined
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Sandbox(ImmutableSandboxedEnvironment):
        intercepted_binops = frozenset({"*", "**"})

        def getattr(self, obj: Any, attribute: str) -> Any:
            """`data.items` is the key `items` where there is one, not the method."""
            return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            if _size(operator, left, right) > MAX_MESSAGE:
                raise OverflowError("the result would be too large")
            return super().call_binop(context, operator, left, right)

    jinja = Sandbox(undefined=StrictUndefined, keep_trailing_newline=True, finalize=lambda each: as_text(_data(each)))
    jinja.filters |= {"tojson": lambda each: encode(_data(each)).decode(), "fromjson": lambda t: decode(t.encode())}
    return jinja


def _size(operator: str, left: Any, right: Any) -> float:
    """A bound on the work that multiplying or raising to a power would take."""
    if operator == "**":
        return abs(right) * left.bit_length() * 1000 if isinstance(left, int) else 0
    items, times = (right, left) if isinstance(left, int) else (left, right)
    return len(items) * times if isinstance(items, str | list | tuple) and isinstance(times, int) else 0
