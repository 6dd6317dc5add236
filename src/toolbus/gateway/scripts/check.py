"""Checks a script against the tools' schemas before any call is made, so that it does not fail after half its writes.

It reports only what is surely wrong. Each call is validated again when it is made, with its real arguments.
"""

import ast
import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import suppress
from math import inf
from typing import Any, TypeVar

from toolbus.catalog.entry import Entry
from toolbus.catalog.overrides import problems_for_caller
from toolbus.gateway.scripts.inference import Script, Type, arguments_type, text_of
from toolbus.gateway.scripts.program import GIVEN_NAMES, Program
from toolbus.gateway.scripts.state import CALL_TOOL, MAX_CODE, FindTool
from toolbus.protocol.endpoint import Caller
from toolbus.protocol.errors import McpError, ToolError, nearest
from toolbus.protocol.json import decode, encode
from toolbus.protocol.outcome import REFUSALS

_QUICK = 3000  # Characters of a script that is checked on the event loop.
_MAX_PROBLEMS = 10
_MAX_KEYS_NAMED = 30
_NUMBERS = {"integer", "number"}
_T = TypeVar("_T")
_Problem = tuple[int, str]  # A line's number, and what is wrong there.


class CheckFailed(Exception):
    def __init__(self, problems: list[_Problem]) -> None:
        lines = [f"line {line}: {text}" for line, text in sorted(set(problems))[:_MAX_PROBLEMS]]
        super().__init__("\n".join(["The script was not run.", *lines]))


async def check_script(
    code: str, program: Program, find: FindTool, caller: Caller, inputs: Collection[str]
) -> list[str]:
    """Raise `CheckFailed`, or return the texts that the interpreter must run in turn. The last has the script."""
    if len(code) > MAX_CODE:
        raise CheckFailed([(1, f"A script may have at most {MAX_CODE:,} characters.")])

    async def run(step: Callable[..., _T], *arguments: Any) -> _T:
        try:
            return step(*arguments) if len(code) <= _QUICK else await asyncio.to_thread(step, *arguments)
        except (RecursionError, MemoryError):
            raise CheckFailed([(1, "It is nested too deeply.")]) from None

    if CALL_TOOL not in code:  # It can do no harm, so the interpreter finds what is wrong.
        return await run(_unchecked_texts, code, program, inputs)
    script = await run(_parse, code)
    calls = [node for node in script.nodes if isinstance(node, ast.Call) and script.is_call(node)]
    problems = await _find_tools(script, calls, find)
    problems += await run(_type_problems, script, calls)
    problems = problems or await _constant_problems(script, calls, caller)
    if problems:
        raise CheckFailed(problems)
    requirements = await run(_requirements, script, program, inputs)
    return await run(program.texts, script.tree, requirements, inputs)


def _unchecked_texts(code: str, program: Program, inputs: Collection[str]) -> list[str]:
    try:
        return program.texts(ast.parse(code), "", inputs)
    except (SyntaxError, ValueError):  # The interpreter may know newer syntax than this Python.
        return [program.prelude, code]


def _parse(code: str) -> Script:
    try:
        return Script(ast.parse(code))
    except SyntaxError as error:
        hint = " Inside an f-string, use the other kind of quotes." if "f-string" in error.msg else ""
        raise CheckFailed([(error.lineno or 1, f"SyntaxError: {error.msg}.{hint}")]) from None
    except ValueError as error:
        raise CheckFailed([(1, f"It cannot be parsed: {error}.")]) from None


async def _find_tools(script: Script, calls: list[ast.Call], find: FindTool) -> list[_Problem]:
    problems: list[_Problem] = []
    lines = {script.tool_name(call): call.lineno for call in reversed(calls)}
    for name, line in lines.items():
        if name is None or len(problems) == _MAX_PROBLEMS:
            continue
        try:
            script.tools[name] = await find(name)
        except (McpError, ToolError) as error:
            if error.outcome in REFUSALS:  # A server that is down is an error that the script may catch.
                problems.append((line, str(error)))
    return problems


def _checked_calls(script: Script, calls: list[ast.Call]) -> Iterator[tuple[Entry, ast.expr]]:
    """Yield each call's tool and arguments, if the tool is known and the gateway validates its calls."""
    for call in calls:
        entry = script.tools.get(script.tool_name(call) or "")
        if entry and entry.settings.validate and entry.schema and not entry.unavailable_reason:
            arguments = script.argument(call, 1, "arguments")
            is_absent = arguments is None or (isinstance(arguments, ast.Constant) and arguments.value is None)
            if arguments and not is_absent:
                yield entry, arguments
            elif not call.keywords:
                yield entry, ast.Dict([], [], lineno=call.lineno)


def _type_problems(script: Script, calls: list[ast.Call]) -> list[_Problem]:
    problems = [*_missing_awaits(script), *_misspelled_result_keys(script)]
    for call in calls:
        if len(call.args) > 2 or any(each.arg not in ("name", "arguments", None) for each in call.keywords):
            problems.append((call.lineno, 'Write it as call_tool("server:tool", {"name": value}).'))
    for entry, arguments in _checked_calls(script, calls):
        problems += _mismatches(script, arguments, arguments_type(entry), entry.id)
        problems += _fixed_arguments(entry, arguments)
    return problems


def _fixed_arguments(entry: Entry, arguments: ast.expr) -> Iterator[_Problem]:
    if entry.override and isinstance(arguments, ast.Dict):
        for key in map(text_of, arguments.keys):
            if key in entry.override.fixed:
                yield arguments.lineno, f"{entry.id} has no {key!r}. Leave it out."


def _mismatches(script: Script, written: ast.expr, expected: Type, place: str) -> Iterator[_Problem]:
    if not expected.names:
        return
    node = script.resolve(written)
    found = script.type_of(node).names
    allowed = expected.names | _NUMBERS if expected.names & _NUMBERS else expected.names
    if found and not found & allowed:
        yield written.lineno, f"{place} must be {_either(expected.names)}, not {_either(found)}."
    elif isinstance(node, ast.List | ast.Tuple):
        for item in node.elts:
            yield from _mismatches(script, item, expected.item(), f"{place}[]")
    elif isinstance(node, ast.Dict):
        yield from _key_problems(node, expected, place)
        for key, value in zip(map(text_of, node.keys), node.values, strict=True):
            if key is not None:
                yield from _mismatches(script, value, expected.member(key), f"{place}.{key}")


def _either(names: set[str]) -> str:
    return " or ".join(sorted(names))


def _key_problems(node: ast.Dict, expected: Type, place: str) -> Iterator[_Problem]:
    given = [text_of(key) for key in node.keys]
    unused = [key for key in expected.keys if key not in given]
    for key in given:
        if key is not None and (problem := _unknown_key(key, expected, unused)):
            yield node.lineno, f"{place} {problem}"
    if None not in given:  # No key is computed, and there is no `**more`.
        for key in expected.required:
            if key not in given:
                yield node.lineno, f"{place} needs {key!r}."


def _unknown_key(key: str, expected: Type, candidates: list[str]) -> str | None:
    """Most schemas allow other keys than they name. A key is then wrong only if it looks like a misspelling."""
    if key in expected.keys or expected.expects_other_keys:
        return None
    if meant := nearest(key, candidates, cutoff=0.8):
        return f"has no {key!r}. Did you mean {meant!r}?"
    if expected.is_closed:
        return f"has no {key!r}. It has: {', '.join(expected.keys[:_MAX_KEYS_NAMED]) or 'nothing'}."
    return None


def _misspelled_result_keys(script: Script) -> Iterator[_Problem]:
    reads = [node for node in script.nodes if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)]
    if not reads:
        return
    # A key that the script also tests for, or assigns to, may be there although the schema does not name it.
    mentions = Counter(map(text_of, script.nodes)) - Counter(text_of(node.slice) for node in reads)
    for node in reads:
        key = text_of(node.slice)
        if key is None or mentions[key] or None in script.stored_keys:
            continue
        found = script.type_of(node.value)
        if found.names == {"array"}:
            yield node.lineno, f"{ast.unparse(node.value)[:100]} is a list, so it has no {key!r}."
        elif problem := _unknown_key(key, found, found.keys):
            yield node.lineno, f"{ast.unparse(node.value)[:100]} {problem}"


def _missing_awaits(script: Script) -> Iterator[_Problem]:
    for node in script.nodes:
        if isinstance(node, ast.Expr | ast.Subscript | ast.Attribute | ast.FormattedValue):
            used = node.value
        elif isinstance(node, ast.For | ast.comprehension):
            used = node.iter
        elif isinstance(node, ast.Assign) and _is_never_read(script, node.targets[0]):
            used = node.value
        else:
            continue
        call = script.resolve(used)
        if script.is_call(call):
            yield (
                call.lineno,
                "call_tool needs `await`. To use a part of its result, write (await call_tool(...))[key].",
            )


def _is_never_read(script: Script, target: ast.expr) -> bool:
    return isinstance(target, ast.Name) and not script.uses[target.id]


async def _constant_problems(script: Script, calls: list[ast.Call], caller: Caller) -> list[_Problem]:
    """Arguments that are all constants get the whole validation, with its ranges, patterns and allowed values."""
    problems = []
    for entry, node in _checked_calls(script, calls):
        arguments = _constant(node)
        if entry.override and isinstance(arguments, dict):
            arguments = entry.override.defaults | arguments | entry.override.fixed
        if arguments is None or entry.schema is None or entry.schema.accepts_at_once(arguments):
            continue
        with suppress(ValueError):  # The schema does not compile, so only the server checks the arguments.
            found = await problems_for_caller(entry.schema, arguments, entry.override, caller.name)
            problems += [(node.lineno, f"{entry.id}: {problem}") for problem in found]
        if len(problems) >= _MAX_PROBLEMS:
            break
    return problems


def _constant(node: ast.expr) -> Any:
    try:
        return decode(encode(ast.literal_eval(node)))
    except (ValueError, TypeError):
        return None


def _requirements(script: Script, program: Program, inputs: Container[str]) -> str:
    """Return the script's imports, and the names and modules' members that it uses, each on its own line's number."""
    imports = [node for node in script.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    imports = [node for node in imports if getattr(node, "module", None) != "__future__"]
    aliases = [alias for node in imports if isinstance(node, ast.Import) for alias in node.names]
    imported_at = {alias.asname or alias.name: alias.lineno for alias in aliases}
    annotations = [getattr(node, field, None) for node in script.nodes for field in ("annotation", "returns")]
    never_evaluated = {part for annotation in annotations if annotation for part in ast.walk(annotation)}
    needed: list[ast.stmt | ast.expr] = [*imports]
    for node in script.nodes:
        if node in never_evaluated:
            continue
        if isinstance(node, ast.Name) and not any(node.id in names for names in (script.bindings, GIVEN_NAMES, inputs)):
            needed.append(node)
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            module = node.value.id
            is_imported = script.bindings[module] == 1 and imported_at.get(module, inf) <= node.lineno
            if is_imported or (module in program.modules and module not in script.bindings and module not in inputs):
                needed.append(node)
    if not needed:
        return ""
    lines: dict[int, list[str]] = {}
    for node in needed:
        lines.setdefault(node.lineno, []).append(ast.unparse(node))
    source = ["; ".join(lines.get(number, ())) for number in range(1, max(lines) + 1)]
    return "\n".join([*source, "None"])
