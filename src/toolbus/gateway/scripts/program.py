"""What the interpreter runs: a prelude of definitions, and the script with a few parts replaced.

No replacement adds or removes a line, so a line's number leads back to the script.
"""

import ast
import re
from collections.abc import Collection, Iterator

from toolbus.gateway.scripts.state import CALL_TOOL
from toolbus.gateway.scripts.values import AS_JSON, QUICK

HOST_FUNCTION = "_send_call"
# Names that surely exist. The interpreter is asked about any other before the script starts.
GIVEN_NAMES = {
    *(CALL_TOOL, "ToolError", "Exception", "print", "isinstance", "len", "range", "enumerate", "zip", "sorted"),
    *("all", "any", "max", "min", "round", "sum", "dict", "float", "int", "list", "set", "str"),
}
_PRELUDE_FILE = "<python-input-0>"  # Its name in a traceback.
_MODULE_USE = re.compile(r"\b(asyncio|collections|datetime|json|math|re)\.")

# Monty has no exception classes of the host's, so `ToolError` is another name for one that it has.
# A large value leaves the worker as JSON text, because building 10 MB of objects holds the event loop for 0.7 s.
_BASICS = f"""
ToolError = RuntimeError
def _plain(value, list=list, type=type):
    return list(value) if type(value).__name__ in ("set", "frozenset") else value.isoformat()
def _packed(value, len=len, list=list, type=type):
    kind = type(value).__name__
    if kind == "coroutine":
        raise TypeError("an async function was called without `await`, so it has not run")
    if kind in ("dict_keys", "dict_values", "dict_items", "range", "map", "filter"):
        value = list(value)
    elif kind not in ("list", "dict", "tuple", "set", "defaultdict", "Counter"):
        return value
    try:
        text = _json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False, default=_plain)
    except (AttributeError, TypeError, ValueError, RecursionError):
        return value
    return ({AS_JSON!r}, text) if len(text) > {QUICK} else value
"""
_CALLS = f"""
def call_tool(name, arguments=None):
    return _receive({HOST_FUNCTION}(name, {{}} if arguments is None else _packed(arguments)))
async def _receive(answer, tuple=tuple, type=type):
    is_json, value = answer if type(answer) is tuple else await answer
    return _json.loads(value) if is_json else value
"""
# Monty's own `gather` has no `return_exceptions`.
_GATHER = """
import asyncio as _asyncio
async def _settled(awaitable):
    try:
        return await awaitable
    except Exception as error:
        return error
def _gather(*awaitables, return_exceptions=False):
    return _asyncio.gather(*[_settled(each) if return_exceptions else each for each in awaitables])
"""
_Edit = tuple[int, int, int, str]  # A line's number, the first and last byte to replace in it, and the new text.


class Program:
    def __init__(self, code: str) -> None:
        self._lines = code.encode(errors="replace").splitlines()  # Only bytes are split where Python splits them.
        self._has_gather = "return_exceptions" in code
        awaits_each_call = code.count(CALL_TOOL) == code.count(f"await {CALL_TOOL}(")
        # Such a script has nothing else to do while a call runs.
        self.is_sequential = awaits_each_call and "asyncio" not in code and "gather" not in code
        self.modules = set(_MODULE_USE.findall(code))  # They need no import.
        imports = ", ".join(["import json as _json", *sorted(self.modules)])
        self.prelude = imports + _BASICS + (_CALLS if CALL_TOOL in code else "") + (_GATHER if self._has_gather else "")

    def texts(self, tree: ast.Module, requirements: str, inputs: Collection[str]) -> list[str]:
        """Each text costs a message to the worker, so the prelude is joined to the script where that is possible.

        It must run before an input can hide a built-in name, and an import from `__future__` must come first.
        """
        script = self._edited(tree)
        if requirements or inputs or "__future__" in script:
            return [self.prelude + requirements, script]
        return [self.prelude + script]

    def _edited(self, tree: ast.Module) -> str:
        lines = list(self._lines)
        for number, start, end, new in sorted(self._edits(tree), reverse=True):
            line = lines[number - 1]
            lines[number - 1] = line[:start] + new.encode() + line[end:]
        return b"\n".join(lines).decode()

    def described_line(self, file: str, number: int) -> str | None:
        """Return the script's own line for a frame of a traceback, or None if that is in the prelude."""
        if file == _PRELUDE_FILE:  # The script or its requirements follow the prelude.
            number -= self.prelude.count("\n")
        if not 0 < number <= len(self._lines):
            return None
        return f"line {number}: {self._lines[number - 1].decode().strip()[:200]}"

    def _edits(self, tree: ast.Module) -> Iterator[_Edit]:
        for result in _results(tree):
            end = result.end_col_offset or 0
            yield result.lineno, result.col_offset, result.col_offset, "_packed(("
            yield result.end_lineno or 0, end, end, "))"
        for node in ast.walk(tree) if self._has_gather else ():
            if isinstance(node, ast.Call) and _gathers_exceptions(node) and node.func.lineno == node.func.end_lineno:
                yield node.func.lineno, node.func.col_offset, node.func.end_col_offset or 0, "_gather"


def _gathers_exceptions(call: ast.Call) -> bool:
    has_keyword = any(each.arg == "return_exceptions" for each in call.keywords)
    return has_keyword and ast.unparse(call.func) in ("asyncio.gather", "gather")


def _results(tree: ast.Module) -> Iterator[ast.expr]:
    """Yield each expression that may be the script's result: the last one, and any `return` outside a function."""
    if tree.body and isinstance(last := tree.body[-1], ast.Expr):
        yield last.value
    nodes: list[ast.AST] = list(tree.body)
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Return) and node.value:
            yield node.value
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
            nodes += ast.iter_child_nodes(node)
